"""The index arithmetic of a batch: which rows its windows hold, and which slots are padding."""

import numpy as np

from epistore.core.rows import Array
from epistore.sampling.anchors import Places


class Pattern:
    def __init__(self, offsets: Array, align_right: bool) -> None:
        self.offsets = offsets
        self.align_right = align_right
        self.low, self.high = int(offsets.min()), int(offsets.max())
        self.is_run = len(offsets) > 1 and not align_right and bool((np.diff(offsets) == 1).all())


class Steps:
    """A pattern laid over a batch's anchors. Arrays are (windows, slots) unless said otherwise."""

    def __init__(self, places: Places, pattern: Pattern, at: Array | None) -> None:
        self.places = places
        self.pattern = pattern
        self._at = at
        self._rows: Array | None = None
        step, length = places.step, places.length
        self.starts = places.first_row + step + pattern.offsets[0]
        """Per window, the row of its first slot, were there no padding."""
        self.inside = np.ones((len(step), len(pattern.offsets)), bool)
        # Few windows reach past their episode, so only those are looked at slot by slot.
        (self._cut,) = ((step < -pattern.low) | (length - step <= pattern.high)).nonzero()
        self.has_padding = bool(len(self._cut))
        if self.has_padding:
            self._pad(step[self._cut, None] + pattern.offsets, length[self._cut, None])

    def _pad(self, steps: Array, length: Array) -> None:
        inside = (steps >= 0) & (steps < length)
        if self.pattern.align_right:
            order = np.argsort(inside, axis=1, kind="stable")
            steps, inside = (np.take_along_axis(a, order, axis=1) for a in (steps, inside))
            first_real = np.take_along_axis(steps, inside.argmax(axis=1)[:, None], axis=1)
            steps = np.where(inside, steps, first_real)
        nearest = np.minimum(np.maximum(steps, 0), length - 1)
        self._cut_rows = nearest + self.places.first_row[self._cut, None]
        self._cut_padding = np.nonzero(~inside)
        self.inside[self._cut] = inside

    @property
    def rows(self) -> Array:
        """Within the part. Padding has the row that edge padding repeats."""
        if self._rows is None:
            self._rows = self.starts[:, None] + (self.pattern.offsets - self.pattern.offsets[0])
            if self.has_padding:
                self._rows[self._cut] = self._cut_rows
        return self._rows

    @property
    def padding(self) -> tuple[Array, Array]:
        """An index of the padded slots of the batch that is being filled, if it `has_padding`."""
        windows = self._cut[self._cut_padding[0]]
        return windows if self._at is None else self._at[windows], self._cut_padding[1]

    @property
    def edges(self) -> tuple[Array, Array]:
        """For each padded slot the part and the row, as a window of one, that it would repeat."""
        parts = self.places.part[self._cut[self._cut_padding[0]]]
        return parts, self._cut_rows[self._cut_padding][:, None]
