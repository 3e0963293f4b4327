"""The memory of a shuffle buffer: decoded rows, each held until the last batch that needs it.

It is only a cache. A row that it does not hold is read from the store, so a batch is right whatever
was planned. Rows are added and dropped on the caller's thread alone. The threads that gather take
no lock: they use a row only if it is held at least until their own batch, and such a row stays.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.slots import Read, Values, all_or
from epistore.loading.threads import succeeds
from epistore.reading.raw_rows import take_into
from epistore.sampling.lane_choice import BOOKKEEPING_BYTES, is_buffered, row_keys, slots_of

Wanted = Mapping[Values, Mapping[int, float]]
"""For each field, the keys of some rows, and the last batch that needs each."""


@dataclass(slots=True)
class _HeldRow:
    place: int
    until: float
    load: Future[None]


class _Pool:
    """Room for rows of one type. Only the places that were ever used take up memory."""

    def __init__(self, field: Field, size: int) -> None:
        self.row_bytes = field.step_bytes + BOOKKEEPING_BYTES
        self.rows = np.empty((1 + size // self.row_bytes, *field.shape), field.dtype)
        self.rows[0] = 0  # so that padding is a row like any other
        self.used = 0
        self.free: list[int] = []

    def take_place(self) -> int:
        if self.free:
            return self.free.pop()
        self.used += 1
        return self.used


class ShuffleBuffer:
    def __init__(self, size: int) -> None:
        self._size = size
        self._pools: dict[Field, _Pool] = {}
        self._held: defaultdict[Values, dict[int, _HeldRow]] = defaultdict(dict)
        self._expiring: defaultdict[float, list[tuple[Values, int]]] = defaultdict(list)

    def load(self, wanted: Wanted, threads: Executor) -> bool:
        """Start reading the rows that are not here yet. False, and nothing done, if no room."""
        new = {v: sorted(k for k in keys if k not in self._held[v]) for v, keys in wanted.items()}
        if not self._has_room(new):
            return False
        for values, untils in wanted.items():
            held, pool = self._held[values], self._pools[values.field]
            if keys := new[values]:
                places = [pool.take_place() for _ in keys]
                read = Read(slots_of(np.array(keys)), pool.rows[:, None], np.array(places))
                load = threads.submit(values.gather, read)
                held.update((k, _HeldRow(p, -1, load)) for k, p in zip(keys, places, strict=True))
            for key, until in untils.items():
                if until > held[key].until:
                    held[key].until = until
                    if until < math.inf:
                        self._expiring[until].append((values, key))
        return True

    def release(self, batch: int) -> None:
        """This batch and all before it have been gathered."""
        for values, key in self._expiring.pop(batch, ()):
            if self._held[values][key].until == batch:
                self._drop(values, key)

    def start_over(self) -> None:
        """Keep only the rows that are held for good, and that were read whole."""
        self._expiring.clear()
        for values, held in self._held.items():
            for key in [
                k for k, row in held.items() if row.until < math.inf or not succeeds(row.load)
            ]:
                self._drop(values, key)

    def values_for(self, batch: int, values: Values) -> Values:
        if not is_buffered(values.field) or values.field not in self._pools:
            return values
        return _Buffered(values, self._pools[values.field].rows, self._held.get(values, {}), batch)

    def _drop(self, values: Values, key: int) -> None:
        row = self._held[values].pop(key)
        succeeds(row.load)  # nothing may be writing to a place that is free
        self._pools[values.field].free.append(row.place)

    def _has_room(self, new: Mapping[Values, list[int]]) -> bool:
        needed: dict[Field, int] = defaultdict(int)
        for values, keys in new.items():
            needed[values.field] += len(keys)
            if values.field not in self._pools:
                self._pools[values.field] = _Pool(values.field, self._size)
        return self._size >= sum(
            (pool.used + max(0, needed[field] - len(pool.free))) * pool.row_bytes
            for field, pool in self._pools.items()
        )


@dataclass
class _Buffered:
    """A field as one batch reads it: from the buffer if a sample is all there, else as usual."""

    source: Values
    rows: Array
    held: Mapping[int, _HeldRow]
    batch: int

    @property
    def field(self) -> Field:
        return self.source.field

    def gather(self, *reads: Read) -> None:
        missed = []
        for read in reads:
            places = self._places(row_keys(read.slots))
            is_held = (places >= 0).all(axis=1)
            if not is_held.all():
                missed.append(read.only(np.flatnonzero(~is_held)))
                read, places = read.only(np.flatnonzero(is_held)), places[is_held]
            if read.out.flags.c_contiguous and read.out.dtype == self.rows.dtype:
                take_into(self.rows, places, read.out, read.at)
            else:
                read.out[all_or(read.at)] = self.rows[places]
        if missed:
            self.source.gather(*missed)

    def _places(self, keys: Array) -> Array:
        """0 for padding and -1 for a miss. A row that failed to load is a miss, and fails again."""
        places, last_good = [], None
        for key in keys.reshape(-1).tolist():
            row = self.held.get(key)
            if row is None or row.until < self.batch:
                places.append(0 if key < 0 else -1)
            elif row.load is last_good or succeeds(row.load):
                places.append(row.place)
                last_good = row.load
            else:
                places.append(-1)
        return np.array(places, np.int64).reshape(keys.shape)
