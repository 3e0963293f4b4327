"""The memory of a shuffle buffer: tables of decoded rows, each held until its last batch.

It is only a cache. A row that it does not hold is read from the store, so a batch is right whatever
was planned. Rows are added, looked up and dropped on the caller's thread alone. Other threads and
processes get places in a table, which stay theirs until their batch has been handed over.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import repeat

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes
from epistore.core.slots import Read, Slots, StoredValues
from epistore.io.shared_memory import HUGE_PAGE, use_huge_pages
from epistore.loading.decoders import Decoders
from epistore.loading.workers import PendingWork, Workers
from epistore.reading.row_table import RowTable, zeroed_bytes
from epistore.sampling.lane_choice import BOOKKEEPING_BYTES
from epistore.sampling.plan import PendingBatch

WantedRows = Mapping[StoredValues, Mapping[int, float]]
"""For each field, the keys of some rows, and the last batch that needs each."""

# Short runs are read several at a time, since each job has a fixed cost.
_JOB_BYTES = 2**22
_NOT_HELD = 0
_FREE = -1.0


class _RowPool:
    """A table for rows of one type, and which row is at each of its places.

    Only the places that were ever used take up memory.
    """

    def __init__(self, field: Field, size: int, decoders: Decoders | None) -> None:
        self.row_bytes = field.step_bytes + BOOKKEEPING_BYTES
        count = 1 + size // self.row_bytes
        new_memory = partial(decoders.new_memory, is_reserved=False) if decoders else zeroed_bytes
        self.table = RowTable(field, count, new_memory)
        self._small_pages = as_bytes(self.table.rows)[: None if decoders else 0]
        """The shared memory that is not in use yet. It gets huge pages as it comes into use."""
        self.used = 0
        """How many places were ever used, besides place 0, which is for padding."""
        self.free: list[int] = []
        self.last_batches = np.full(count, _FREE)
        """For each place, the last batch that needs its row, or inf if that is held for good."""
        self.loads = np.full(count, None)
        """For each place, the work that writes its row."""
        self._keys, self._indexes = np.zeros(count, np.int64), np.full(count, None)
        """For each place, its row's key, and the dict in which that key leads to it."""

    def add(self, keys: list[int], index: dict[int, int]) -> None:
        """Give places to these rows, and enter them in the index of their field."""
        more = max(0, len(keys) - len(self.free))
        self.free += range(self.used + 1, self.used + 1 + more)
        self.used += more
        unused_bytes = (len(self.table.rows) - 1 - self.used) * self.table.field.step_bytes
        while len(self._small_pages) > unused_bytes:
            use_huge_pages(self._small_pages[:HUGE_PAGE])
            self._small_pages = self._small_pages[HUGE_PAGE:]
        places = self.free[len(self.free) - len(keys) :]
        del self.free[len(self.free) - len(keys) :]
        self._keys[places], self._indexes[places] = keys, index
        index.update(zip(keys, places, strict=True))

    def drop(self, places: Array) -> None:
        """Free these places, and take their rows out of the index of their field."""
        for load in set(self.loads[places]):
            _succeeds(load)  # nothing may be writing to a place that is free
        for index, key in zip(self._indexes[places], self._keys[places].tolist(), strict=True):
            index.pop(key, None)  # Ctrl-C may have cut an earlier attempt short
        self.last_batches[places], self.loads[places] = _FREE, None
        self.free += places.tolist()


class ShuffleBuffer:
    """Rows of any fields, in up to `size` bytes. `Lookahead` decides which rows it holds."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._pools: dict[Field, _RowPool] = {}
        self._places: defaultdict[StoredValues, dict[int, int]] = defaultdict(dict)
        """For each field, the place in its pool of each row that is held, by the row's key."""
        self._unread: defaultdict[StoredValues, list[int]] = defaultdict(list)
        """The keys of the rows that have a place, and whose reading has not started."""
        self.readers = deque[PendingWork[object]]()
        """The work of the batches that may still be copying rows out, oldest first."""

    def hold(self, wanted: WantedRows, workers: Workers) -> bool:
        """Hold these rows until their last batches. Returns False, and holds none, without room."""
        new = {v: sorted(self._lacking(v, keys)) for v, keys in wanted.items()}
        if not self._has_room(new, workers):
            return False
        for values, last_batches in wanted.items():
            pool = self._pools[values.field]
            pool.add(new[values], self._places[values])
            places = self._places_of(values, last_batches)
            lasts = np.maximum(pool.last_batches[places], list(last_batches.values()))
            pool.last_batches[places], pool.last_batches[_NOT_HELD] = lasts, _FREE
            self._unread[values] += new[values]
            if len(self._unread[values]) * pool.row_bytes >= _JOB_BYTES:
                self._read(values, workers)
        return True

    def start_reading(self, workers: Workers) -> None:
        """Start reading all rows that have a place and are still unread."""
        for values in [values for values, keys in self._unread.items() if keys]:
            self._read(values, workers)

    def serve(self, pending: PendingBatch, batch: int) -> list[PendingWork[None]]:
        """Take from `pending` the reads of the samples whose rows are all held.

        Returns the copies into the batch, which the caller must carry out.
        """
        copies: list[PendingWork[None]] = []
        for values in self._places.keys() & pending.reads.keys():
            if (pool := self._pools.get(values.field)) is None:
                continue
            for read in pending.reads.pop(values):
                keys = read.slots.keys()
                places = self._places_of(values, keys.ravel().tolist()).reshape(keys.shape)
                is_whole = ((pool.last_batches[places] >= batch) | (keys < 0)).all(axis=1)
                if not is_whole.all():
                    missed = read.only(np.flatnonzero(~is_whole))
                    pending.reads.setdefault(values, []).append(missed)
                    read, places = read.only(np.flatnonzero(is_whole)), places[is_whole]
                loads = set(pool.loads[places].flat) - {None}
                copies.append(_CopyFromBuffer(pool.table, places, read, loads))
        return copies

    def release(self, batch: int) -> None:
        """Drop the rows that no later batch needs, once this batch has been handed over."""
        self.readers.popleft()
        for pool in self._pools.values():
            pool.drop(np.flatnonzero(pool.last_batches[: 1 + pool.used] == batch))

    def start_over(self) -> None:
        """For a new loop, keep only the rows that are held for good and were read without error."""
        while self.readers:
            _succeeds(self.readers.pop())
        self._unread.clear()
        for pool in self._pools.values():
            held = np.flatnonzero(pool.last_batches != _FREE)
            pool.drop(held[pool.last_batches[held] < math.inf])
            held = held[pool.last_batches[held] == math.inf]
            failed = {load for load in set(pool.loads[held]) if not _succeeds(load)}
            pool.drop(held[np.array([load in failed for load in pool.loads[held]], bool)])

    def _lacking(self, values: StoredValues, keys: Iterable[int]) -> Iterable[int]:
        places = self._places[values]
        return [key for key in keys if key not in places and key >= 0]

    def _places_of(self, values: StoredValues, keys: Iterable[int]) -> Array:
        return np.fromiter(map(self._places[values].get, keys, repeat(_NOT_HELD)), np.int64)

    def _read(self, values: StoredValues, workers: Workers) -> None:
        keys, pool = self._unread.pop(values), self._pools[values.field]
        places = self._places_of(values, keys)
        slots = Slots.of_keys(np.array(keys), are_kept=pool.last_batches[places[0]] == math.inf)
        read = Read(slots, pool.table.rows[:, None], places)
        pool.loads[places] = workers.start_reading(values, read)

    def _has_room(self, new: Mapping[StoredValues, list[int]], workers: Workers) -> bool:
        needed: dict[Field, int] = defaultdict(int)
        for values, keys in new.items():
            needed[field := values.field] += len(keys)
            if field not in self._pools:
                self._pools[field] = _RowPool(field, self._size, workers.decoders_of(values))
        return self._size >= sum(
            (pool.used + max(0, needed[field] - len(pool.free))) * pool.row_bytes
            for field, pool in self._pools.items()
        )


class _CopyFromBuffer:
    """A copy from a table into a batch, made by `result` once the rows have been read."""

    def __init__(
        self, table: RowTable, index: Array, read: Read, loads: Iterable[PendingWork[None]]
    ) -> None:
        self._table, self._index, self._read, self._loads = table, index, read, loads

    def result(self) -> None:
        for load in self._loads:
            load.result()
        self._table.take(self._index, self._read.out, self._read.at)


def _succeeds(work: PendingWork[object] | None) -> bool:
    """Wait for some work to end, and say whether it succeeded."""
    with suppress(Exception):
        if work is not None:
            work.result()
            return True
    return False
