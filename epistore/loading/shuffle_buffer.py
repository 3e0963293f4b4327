"""The memory of a shuffle buffer: tables of decoded rows, each held until its last batch.

It is only a cache. A row that it does not hold is read from the store, so a batch is right whatever
was planned. Rows are added, looked up and dropped on the caller's thread alone. Other threads and
processes get places in a table, which stay theirs until their batch has been handed over.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import repeat

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes
from epistore.core.slots import Read, Slots, StoredValues
from epistore.io.shared_memory import HUGE_PAGE, use_huge_pages
from epistore.loading.workers import Started, Workers
from epistore.reading.row_table import RowTable, zeroed_bytes
from epistore.sampling.lane_choice import BOOKKEEPING_BYTES
from epistore.sampling.plan import PendingBatch

WantedRows = Mapping[StoredValues, Mapping[int, float]]
"""For each field, the keys of some rows, and the last batch that needs each."""

# Short runs are read several at a time, since each job has a fixed cost.
_JOB_BYTES = 2**21
_NOT_HELD = 0


class _Pool:
    """Room for rows of one type. Only the places that were ever used take up memory."""

    def __init__(self, field: Field, size: int, workers: Workers, values: StoredValues) -> None:
        self.row_bytes = field.step_bytes + BOOKKEEPING_BYTES
        decoders = workers.decoders_of(values)
        new_memory = partial(decoders.new_memory, is_reserved=False) if decoders else zeroed_bytes
        self.table = RowTable(field, 1 + size // self.row_bytes, new_memory)
        self._small_pages = as_bytes(self.table.rows)[: None if decoders else 0]
        """The shared memory that is not in use yet. It gets huge pages as it comes into use."""
        self.last_batches: list[float] = [-1]
        """For each place that was ever used, the last batch that needs its row, or inf for good."""
        self.loads: list[Started[None] | None] = [None]
        """For each place, the work that writes its row."""
        self.free: list[int] = []

    def take_place(self) -> int:
        if not self.free:
            self.free.append(len(self.last_batches))
            self.last_batches.append(-1)
            self.loads.append(None)
            unused = (len(self.table.rows) - len(self.last_batches)) * self.table.field.step_bytes
            while len(self._small_pages) > unused:
                use_huge_pages(self._small_pages[:HUGE_PAGE])
                self._small_pages = self._small_pages[HUGE_PAGE:]
        return self.free.pop()


class ShuffleBuffer:
    def __init__(self, size: int) -> None:
        self._size = size
        self._pools: dict[Field, _Pool] = {}
        self._places: defaultdict[StoredValues, dict[int, int]] = defaultdict(dict)
        """For each field, the place in its pool of each row that is held, by the row's key."""
        self._unread: defaultdict[StoredValues, list[int]] = defaultdict(list)
        """The keys of the rows that have a place, and no job yet."""
        self._expiring: defaultdict[float, list[tuple[StoredValues, int]]] = defaultdict(list)
        """For each batch, the rows that it may be the last to need."""
        self.readers = deque[Started[object]]()
        """The batches that may still be taking rows."""

    def hold(self, wanted: WantedRows, workers: Workers) -> bool:
        """Give places to the rows that have none. False, and nothing done, if there is no room."""
        new = {v: sorted(keys.keys() - self._places[v].keys() - {-1}) for v, keys in wanted.items()}
        if not self._has_room(new, workers):
            return False
        for values, last_batches in wanted.items():
            places, pool = self._places[values], self._pools[values.field]
            places.update((key, pool.take_place()) for key in new[values])
            for key, last_batch in last_batches.items():
                if key >= 0 and last_batch > pool.last_batches[place := places[key]]:
                    pool.last_batches[place] = last_batch
                    if last_batch < math.inf:
                        self._expiring[last_batch].append((values, key))
            self._unread[values] += new[values]
            if len(self._unread[values]) * pool.row_bytes >= _JOB_BYTES:
                self._read(values, workers)
        return True

    def start_reading(self, workers: Workers) -> None:
        """Start on all rows that have a place and no job yet."""
        for values in [values for values, keys in self._unread.items() if keys]:
            self._read(values, workers)

    def serve(self, pending: PendingBatch, batch: int) -> list[Started[None]]:
        """Take over the samples whose rows are all here. Returns the copies that are then due."""
        copies: list[Started[None]] = []
        for values in self._places.keys() & pending.reads.keys():
            if (pool := self._pools.get(values.field)) is None:
                continue
            for read in pending.reads.pop(values):
                keys = read.slots.keys()
                places = list(map(self._places[values].get, keys.flat, repeat(_NOT_HELD)))
                is_held = [pool.last_batches[place] >= batch for place in places]
                is_whole = (np.reshape(is_held, keys.shape) | (keys < 0)).all(axis=1)
                index = np.reshape(places, keys.shape)
                if not is_whole.all():
                    missed = read.only(np.flatnonzero(~is_whole))
                    pending.reads.setdefault(values, []).append(missed)
                    read, index = read.only(np.flatnonzero(is_whole)), index[is_whole]
                loads = {pool.loads[place] for place in index.flat}
                copies.append(_Copy(pool.table, index, read, [job for job in loads if job]))
        return copies

    def release(self, batch: int) -> None:
        """This batch and all before it have been handed over."""
        self.readers.popleft()
        for values, key in self._expiring.pop(batch, ()):
            if self._pools[values.field].last_batches[self._places[values][key]] == batch:
                self._drop(values, key)

    def start_over(self) -> None:
        """Keep only the rows that are held for good, and that were read whole."""
        while self.readers:
            _succeeds(self.readers.pop())
        self._expiring.clear()
        self._unread.clear()
        for values, places in self._places.items():
            for key, place in list(places.items()):
                pool = self._pools[values.field]
                if pool.last_batches[place] < math.inf or not _succeeds(pool.loads[place]):
                    self._drop(values, key)

    def _read(self, values: StoredValues, workers: Workers) -> None:
        keys, pool = self._unread.pop(values), self._pools[values.field]
        places = [self._places[values][key] for key in keys]
        slots = Slots.of_keys(np.array(keys), are_kept=pool.last_batches[places[0]] == math.inf)
        read = Read(slots, pool.table.rows[:, None], np.array(places))
        load = workers.start_reading(values, read)
        for place in places:
            pool.loads[place] = load

    def _drop(self, values: StoredValues, key: int) -> None:
        pool, place = self._pools[values.field], self._places[values].pop(key)
        _succeeds(pool.loads[place])  # nothing may be writing to a place that is free
        pool.last_batches[place], pool.loads[place] = -1, None
        pool.free.append(place)

    def _has_room(self, new: Mapping[StoredValues, list[int]], workers: Workers) -> bool:
        needed: dict[Field, int] = defaultdict(int)
        for values, keys in new.items():
            needed[values.field] += len(keys)
            if values.field not in self._pools:
                self._pools[values.field] = _Pool(values.field, self._size, workers, values)
        return self._size >= sum(
            (len(pool.last_batches) - 1 + max(0, needed[field] - len(pool.free))) * pool.row_bytes
            for field, pool in self._pools.items()
        )


class _Copy:
    """From a table into a batch, once the rows are there."""

    def __init__(
        self, table: RowTable, index: Array, read: Read, loads: list[Started[None]]
    ) -> None:
        self._table, self._index, self._read, self._loads = table, index, read, loads

    def result(self) -> None:
        for load in self._loads:
            load.result()
        self._table.take(self._index, self._read.out, self._read.at)


def _succeeds(work: Started[object] | None) -> bool:
    """Waits for it to end."""
    with suppress(Exception):
        if work is not None:
            work.result()
            return True
    return False
