"""One field across all parts, and the gather that every read comes down to."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.format.array_file import ArrayFile
from epistore.format.codecs import RAW
from epistore.format.part import Part, is_per_step
from epistore.reading.apart import Apart
from epistore.reading.prefetch import Warmth, disk_reads, prefetch_rows
from epistore.reading.table import Table

# Smaller columns are soon cached whole, whatever the kernel reads around a fault.
_MIN_PREFETCHED_BYTES = 2**24
# Up to here, copying a row at a time costs more than copying each window twice.
_NARROW_ROW_BYTES = 256
# The first of those two copies is made in pieces that stay in a core's cache.
_CACHED_BYTES = 2**17
# From here on, a call per window costs less than a second copy.
_WIDE_WINDOW_BYTES = 2**15
# Touching a mapped page that has been cut off is a bus error. Sizes are checked before mapping,
# and afterwards for as many parts as it takes no noticeable time to.
_BYTES_PER_SIZE_CHECK = 2**20


class Column:
    """Opens each part when a gather first touches it.

    No locks are taken, since a fork could inherit one that is held. Opening a part twice is
    harmless instead.
    """

    def __init__(self, name: str, field: Field, parts: Sequence[Part]) -> None:
        self.name = name
        self.field = field
        self._parts = parts
        per_step = is_per_step(name)
        self._rows = [part.entry.steps if per_step else part.entry.episodes for part in parts]
        self._tables: list[Table] = []
        self._in_table = np.zeros(len(parts), bool)
        self._all_in_table = False
        self._apart = Apart(field, self._rows)
        is_large = sum(self._rows) * field.step_bytes >= _MIN_PREFETCHED_BYTES
        self._warmth = Warmth() if is_large and field.kind == "array" else None

    def gather(
        self, parts: Array, rows: Array, real: Array | None, out: Array, at: Array | None = None
    ) -> None:
        """Set `out[b, k]` to row `rows[b, k]` of part `parts[b]`, or to zeros where not `real`.

        With `at`, window b goes to `out[at[b]]`. Real rows must exist: nothing checks that here.
        """
        reads = disk_reads() if self._warmth else 0
        self._check_sizes(parts, out)
        if self.open(parts):
            self._take(parts, rows, real, out, at)
        else:
            real = np.ones(rows.shape, bool) if real is None else real
            at = np.arange(len(parts)) if at is None else at
            tabled = self._in_table[parts]
            if tabled.any():
                self._take(parts[tabled], rows[tabled], real[tabled], out, at[tabled])
            is_cold = bool(self._warmth and self._warmth.is_cold)
            rest = ~tabled
            self._apart.gather(parts[rest], rows[rest], real[rest], out, at[rest], is_cold)
        if self._warmth:
            self._warmth.observe(reads)

    def gather_runs(self, parts: Array, starts: Array, out: Array, at: Array | None) -> bool:
        """The shortcut for windows of consecutive narrow rows: one copy per window, not per row.

        Rows that lie outside their episode are left as junk for the caller to replace. Returns
        False, with nothing done, where the shortcut does not apply.
        """
        is_narrow = 0 < self.field.step_bytes <= _NARROW_ROW_BYTES
        if not is_narrow or (self._warmth and self._warmth.is_cold) or not self.open(parts):
            return False
        table = self._tables[0]
        runs, index = table.runs(out.shape[1]), starts + table.first_rows[parts]
        if index.view(np.uint64).max() >= len(runs):  # before the table's start or past its end
            return False
        reads = disk_reads() if self._warmth else 0
        self._check_sizes(parts, out)
        if out.flags.c_contiguous:
            windows, count = out.reshape(-1).view(runs.dtype), 1 + _CACHED_BYTES // runs.itemsize
            for start in range(0, len(index), count):
                some = slice(start, start + count)
                windows[some if at is None else at[some]] = runs[index[some]]
        else:
            out[at] = runs[index].view(self.field.dtype).reshape(-1, *out.shape[1:])
        if self._warmth:
            self._warmth.observe(reads)
        return True

    def open(self, parts: Array) -> bool:
        """Open and check these parts. True if all of them are in the table."""
        if self._all_in_table:
            return True
        for part in set(parts[~self._in_table[parts]].tolist()) - self._apart.parts:
            shard = self._parts[part].column(self.name)
            if isinstance(shard, ArrayFile) and shard.codec is RAW and self._load(part, shard):
                self._in_table[part] = True
                self._all_in_table = bool(self._in_table.all())
            else:
                self._apart.open(part, shard)
        return bool(self._tables and self._in_table[parts].all())

    def _check_sizes(self, parts: Array, out: Array) -> None:
        touched = np.flatnonzero(np.bincount(parts)) if len(self._parts) > 1 else parts[:1]
        for part in touched[: 2 + out.nbytes // _BYTES_PER_SIZE_CHECK].tolist():
            if isinstance(shard := self._parts[part].column(self.name), ArrayFile):
                shard.check_not_cut()

    def _load(self, part: int, shard: ArrayFile) -> bool:
        if not self._tables:
            with suppress(OSError, OverflowError, MemoryError):
                self._tables.append(Table(self.field, self._rows))
        # Of two tables made at once, all use the first.
        return bool(self._tables) and self._tables[0].load(part, shard)

    def _take(
        self, parts: Array, rows: Array, real: Array | None, out: Array, at: Array | None
    ) -> None:
        table = self._tables[0]
        index = rows + table.first_rows[parts][:, None]
        if real is not None:
            index *= real
        if self._warmth and self._warmth.is_cold and table.region is not None and index.size:
            prefetch_rows(table.region, index, self.field.step_bytes)
        # In any mode but "clip", NumPy takes into a buffer of its own and copies that.
        if at is None:
            table.rows.take(index, axis=0, out=out, mode="clip")
        elif out[:1].nbytes < _WIDE_WINDOW_BYTES:
            out[at] = table.rows.take(index, axis=0, mode="clip")
        else:
            for window, place in zip(index, at.tolist(), strict=True):
                table.rows.take(window, axis=0, out=out[place], mode="clip")
