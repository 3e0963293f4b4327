"""Which rows the transitions of a batch span, and where each finds its next observation."""

import numpy as np

from epistore.core.agents import TERMINATED, TRUNCATED, Departures
from epistore.core.fields import MASKS
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.sampling.anchors import StepLocations
from epistore.sampling.episodes import Episodes


class TransitionRows:
    """Up to `n_step` steps from each anchor. They stop at the episode's end, and at a flag."""

    def __init__(
        self, episodes: Episodes, places: StepLocations, n_step: int, departures: Departures | None
    ) -> None:
        self._episodes = episodes
        self.places = places
        self.first = places.slots()
        """The anchor's own row."""
        first = self.first.rows
        self.count: Array | int = 1
        """How many steps each transition spans."""
        self.spanned = self.first
        """The rows whose rewards are summed."""
        if n_step > 1:
            offsets = np.arange(n_step)
            inside = offsets < (places.length - places.step)[:, None]
            self.spanned = Slots(places.part, first + offsets, inside)
        self.steps_left: Array | None = None
        """Where agents leave one by one: how many steps each still takes, from the anchor on."""
        if departures is None:
            self.terminated, self.truncated = self._stop_at_flags()
        else:
            self.terminated, self.truncated = self._stop_at_departures(departures, n_step)
        self.is_last = places.step + self.count == places.length
        """Whether the transition ends with its episode."""
        goes_on = ~(self.is_last | self.truncated)  # after a time limit comes a reset
        self.following = Slots(places.part, (first[:, 0] + self.count)[:, None], goes_on[:, None])
        """The row after the last one spanned, where that holds the next observation."""

    def last(self) -> Slots:
        """The last row that each transition spans."""
        return Slots(self.places.part, self.following.rows - 1)

    def valid(self, slots: Slots) -> Array:
        """Which slots are real and hold a valid step."""
        if self._episodes.has_masked_steps:
            return take(self._episodes.values(MASKS), slots)
        return np.ones(slots.rows.shape, bool) if slots.real is None else slots.real

    def _stop_at_flags(self) -> tuple[Array, Array]:
        """Cut each transition at its first end flag. Returns which are terminated and truncated."""
        terminated, truncated = self._flags(TERMINATED), self._flags(TRUNCATED)
        if (spans := self.spanned.real) is not None:
            # Flags may be set before the last row, where a recording went on past them.
            spans[:, 1:] &= ~np.logical_or.accumulate(terminated | truncated, axis=1)[:, :-1]
            terminated, truncated = np.logical_or.reduce([terminated & spans, truncated & spans], 2)
            self.count = spans.sum(axis=1)
        return terminated.reshape(-1), truncated.reshape(-1)

    def _stop_at_departures(self, departures: Departures, n_step: int) -> tuple[Array, Array]:
        """Cut each transition where agents leave one by one.

        All agents share the next observation, so one that is truncated stops them all there.
        Returns which agents are terminated, and whether the transition ends with all gone and some
        truncated.
        """
        last_steps, is_terminated, is_truncated = (each[self.places.episode] for each in departures)
        self.steps_left = left = last_steps - self.places.step[:, None] + 1
        until_cut = np.where(is_truncated & (left > 0), left, n_step).min(axis=1)
        self.count = count = np.clip(np.minimum(until_cut, left.max(axis=1)), 1, n_step)
        if (spans := self.spanned.real) is not None:
            spans &= np.arange(n_step) < count[:, None]
        has_left = left <= count[:, None]
        is_cut = has_left.all(axis=1) & (is_truncated & (left > 0)).any(axis=1)
        return (is_terminated & has_left) | (left <= 0), is_cut

    def _flags(self, name: str) -> Array:
        shape = self.spanned.rows.shape
        if name not in self._episodes.fields:
            return np.zeros(shape, bool)
        flags = take(self._episodes.values(name), self.spanned)
        return flags.reshape(shape).astype(bool, copy=False)
