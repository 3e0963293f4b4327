"""Telling the kernel what a batch needs, for as long as the data comes from the disk.

Left alone, the kernel reads far around each page fault and one fault at a time. Advice has it
read just the batch, all at once; but on cached data the advice costs as much as the copy.
"""

import resource

import numpy as np

from epistore.core.rows import Array
from epistore.reading.mapping import Region

# The kernel cuts longer advice off at the device's read-ahead size, which is at least this.
_PIECE_BYTES = 2**17
_FIRST_PATIENCE = 2
_MAX_PATIENCE = 64
_WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Warmth:
    """Starts cold, turns warm after some batches without a disk read, and cold again on one."""

    def __init__(self) -> None:
        self._hits = 0
        self._patience = _FIRST_PATIENCE

    @property
    def is_cold(self) -> bool:
        return self._hits < self._patience

    def observe(self, reads_before: int) -> None:
        if disk_reads() == reads_before:
            self._hits += 1
            return
        if not self.is_cold:  # the data is only partly cached, so trust a run of hits less
            self._patience = min(2 * self._patience, _MAX_PATIENCE)
        self._hits = 0


def disk_reads() -> int:
    usage = resource.getrusage(_WHO)
    return usage.ru_inblock + usage.ru_majflt


def prefetch_rows(region: Region, rows: Array, row_bytes: int) -> None:
    rows = np.sort(rows, axis=None)
    gaps = np.flatnonzero(np.diff(rows) > 1)
    firsts, lasts = rows[np.append(0, gaps + 1)], rows[np.append(gaps, -1)]
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        prefetch(region, first * row_bytes, (last + 1 - first) * row_bytes)


def prefetch(region: Region, offset: int, size: int) -> None:
    for at in range(offset, offset + size, _PIECE_BYTES):
        region.will_need(at, min(_PIECE_BYTES, offset + size - at))
