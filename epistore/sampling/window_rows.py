"""Which rows the windows of a batch hold, and which of their slots are padding."""

import numpy as np

from epistore.core.rows import Array
from epistore.core.slots import Consecutive, Slots
from epistore.sampling.anchors import Places


class Pattern:
    """The offsets of a window from its anchor."""

    def __init__(self, offsets: Array, align_right: bool, row_of: Array | None = None) -> None:
        """Where episodes differ in their offsets, `row_of` names each one's row of `offsets`."""
        self.offsets = offsets
        self.align_right = align_right
        self.row_of = row_of
        self.low, self.high = int(offsets.min()), int(offsets.max())
        is_one_row = row_of is None and len(offsets) > 1
        self.is_consecutive = is_one_row and bool((np.diff(offsets) == 1).all())


class WindowRows:
    """A pattern laid over the anchors of a batch.

    Few windows reach past their episode, so only those are looked at slot by slot.
    """

    def __init__(self, places: Places, pattern: Pattern) -> None:
        self.parts = places.part
        self._anchors, self._pattern = places, pattern
        self._offsets = pattern.offsets
        if pattern.row_of is not None:
            self._offsets = pattern.offsets[pattern.row_of[places.episode]]
        self._anchor_rows = places.first_row + places.step
        self._rows: Array | None = None
        self.inside = np.ones((len(places.step), pattern.offsets.shape[-1]), bool)
        """Which slots lie within their episode."""
        reaches_out = (places.step < -pattern.low) | (places.length - places.step <= pattern.high)
        (self._padded,) = reaches_out.nonzero()
        self.has_padding = bool(len(self._padded))
        self._padded_rows, self._padded_inside = self._padded[:, None], self.inside[:0]
        if self.has_padding:
            self._pad(places)

    def places(self) -> Places:
        anchors = Places(*(each[:, None] for each in self._anchors))
        return anchors._replace(step=self.rows() - anchors.first_row)

    def slots(self, edge: bool) -> Slots:
        return _WindowSlots(self, self.has_padding and not edge)

    def rows(self) -> Array:
        if self._rows is None:
            self._rows = self._anchor_rows[:, None] + self._offsets
            if self.has_padding:
                self._rows[self._padded] = self._padded_rows
        return self._rows

    def consecutive(self, is_zero_padded: bool) -> Consecutive | None:
        if not self._pattern.is_consecutive:
            return None
        real = self._padded_inside if is_zero_padded else None
        padded = Slots(self.parts[self._padded], self._padded_rows, real)
        return Consecutive(self._anchor_rows + self._pattern.offsets[0], self._padded, padded)

    def _pad(self, places: Places) -> None:
        offsets = self._offsets if self._offsets.ndim == 1 else self._offsets[self._padded]
        steps = places.step[self._padded, None] + offsets
        length = places.length[self._padded, None]
        inside = (steps >= 0) & (steps < length)
        if self._pattern.align_right:
            order = np.argsort(inside, axis=1, kind="stable")
            steps, inside = (np.take_along_axis(a, order, axis=1) for a in (steps, inside))
            first_real = np.take_along_axis(steps, inside.argmax(axis=1)[:, None], axis=1)
            steps = np.where(inside, steps, first_real)
        nearest = np.minimum(np.maximum(steps, 0), length - 1)
        self._padded_rows = nearest + places.first_row[self._padded, None]
        self.inside[self._padded] = self._padded_inside = inside


class _WindowSlots(Slots):
    """Spells out the row of each slot only on request: narrow fields do not need it."""

    def __init__(self, windows: WindowRows, is_zero_padded: bool) -> None:
        self.parts = windows.parts
        self.real = windows.inside if is_zero_padded else None
        self._windows = windows

    @property
    def rows(self) -> Array:
        return self._windows.rows()

    @property
    def width(self) -> int:
        return int(self._windows.inside.shape[1])

    def consecutive(self) -> Consecutive | None:
        return self._windows.consecutive(self.real is not None)
