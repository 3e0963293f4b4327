"""Which rows the transitions of a batch span, and where each finds its next observation."""

import numpy as np

from epistore.core.fields import MASKS
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.sampling.anchors import Places
from epistore.sampling.episodes import Episodes


class TransitionRows:
    """Up to `n_step` steps from each anchor. They stop at the episode's end, and at a flag."""

    def __init__(self, episodes: Episodes, places: Places, n_step: int) -> None:
        self._episodes = episodes
        self.places = places
        self.first = places.slots()
        """The anchor itself."""
        first = self.first.rows
        self.count: Array | int = 1
        """How many steps each transition spans."""
        self.spanned = self.first
        if n_step > 1:
            offsets = np.arange(n_step)
            inside = offsets < (places.length - places.step)[:, None]
            self.spanned = Slots(places.part, first + offsets, inside)
        terminated, truncated = self._flags("terminated"), self._flags("truncated")
        if (spans := self.spanned.real) is not None:
            # Flags may be set before the last row, where a recording went on past them.
            spans[:, 1:] &= ~np.logical_or.accumulate(terminated | truncated, axis=1)[:, :-1]
            terminated, truncated = np.logical_or.reduce([terminated & spans, truncated & spans], 2)
            self.count = spans.sum(axis=1)
        self.terminated, self.truncated = terminated.reshape(-1), truncated.reshape(-1)
        self.is_last = places.step + self.count == places.length
        """Whether the transition ends with its episode."""
        goes_on = ~(self.is_last | self.truncated)  # after a time limit comes a reset
        self.following = Slots(places.part, (first[:, 0] + self.count)[:, None], goes_on[:, None])
        """The row after the last one spanned, where that holds the next observation."""

    def last(self) -> Slots:
        return Slots(self.places.part, self.following.rows - 1)

    def valid(self, slots: Slots) -> Array:
        """Which slots are real and hold a valid step."""
        if self._episodes.has_masked_steps:
            return take(self._episodes.values(MASKS), slots)
        return np.ones(slots.rows.shape, bool) if slots.real is None else slots.real

    def _flags(self, name: str) -> Array:
        shape = self.spanned.rows.shape
        if name not in self._episodes.fields:
            return np.zeros(shape, bool)
        flags = take(self._episodes.values(name), self.spanned)
        return flags.reshape(shape).astype(bool, copy=False)
