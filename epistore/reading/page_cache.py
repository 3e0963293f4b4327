"""Noticing whether reads come from the disk (cold) or from the page cache (warm).

Left alone, the kernel reads far around each page fault, one fault at a time. Given hints of what a
batch needs, it reads just that, all at once. But on cached data the hints cost as much as the copy,
so they are given only while the data is cold.
"""

import resource

_MIN_HITS_TO_BE_WARM = 2
_MAX_HITS_TO_BE_WARM = 64
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class PageCacheWatch:
    """Starts cold, turns warm after some batches without a disk read, and cold again on one."""

    def __init__(self) -> None:
        self._hits = 0
        self._hits_to_be_warm = _MIN_HITS_TO_BE_WARM

    @property
    def is_cold(self) -> bool:
        return self._hits < self._hits_to_be_warm

    def observe(self, reads_before: int) -> None:
        """Call this after a batch, with what `disk_reads` gave before it."""
        if disk_reads() == reads_before:
            self._hits += 1
            return
        if not self.is_cold:  # the data is only partly cached, so trust a run of hits less
            self._hits_to_be_warm = min(2 * self._hits_to_be_warm, _MAX_HITS_TO_BE_WARM)
        self._hits = 0


def disk_reads() -> int:
    """A count that grows whenever this thread reads from the disk."""
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt
