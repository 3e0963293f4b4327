"""Noticing whether reads come from the disk or from the page cache.

Left alone, the kernel reads far around each page fault, one fault at a time. If it is told what a
batch needs, it reads just that, all at once. But on cached data the telling costs as much as the
copy, so it is done only while the data is cold.
"""

import resource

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
