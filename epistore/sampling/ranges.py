"""Which of many consecutive ranges holds a number, as an episode holds its samples."""

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.rows import Array

# For fewer numbers, the extra calls cost more than the binary searches that they save.
_MIN_LOOKED_UP = 200


class Ranges:
    """The first starts at 0, and each of the others at the end of the one before."""

    def __init__(self, ends: Array) -> None:
        self.ends = ends

    def containing(self, numbers: Array) -> Array:
        """The same as a binary search of `ends`, which mispredicts a branch at every level.

        So numbers are looked up in a table with a few entries per range. Only those that lie more
        than one range past their entry are searched for.
        """
        if len(numbers) < _MIN_LOOKED_UP:
            return self.ends.searchsorted(numbers, side="right")
        shift, table = self._table
        found: Array = table.take(numbers >> shift)
        found += self.ends.take(found) <= numbers
        (missed,) = (self.ends.take(found) <= numbers).nonzero()
        if len(missed):
            found[missed] = self.ends.searchsorted(numbers[missed], side="right")
        return found

    @cached_property
    def _table(self) -> tuple[int, Array]:
        """A shift, and the range that holds each multiple of two to its power."""
        count = int(self.ends[-1])
        shift = max(0, (count // len(self.ends)).bit_length() - 1)
        entries_so_far = -(-self.ends >> shift)
        return shift, np.repeat(np.arange(len(self.ends)), np.diff(entries_so_far, prepend=0))
