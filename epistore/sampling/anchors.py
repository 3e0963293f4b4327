"""From the index of a sample to its episode and step, in memory that grows only with episodes."""

from typing import NamedTuple

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.rows import Array
from epistore.sampling.episodes import Episodes


class Places(NamedTuple):
    """Where each sample of a batch is anchored."""

    episode: Array
    """Its position in the view."""
    step: Array
    length: Array
    """This and what follows are the episode's."""
    part: Array
    first_row: Array


class Anchors:
    """The steps that `chosen` selects in each episode, with room for `before` and `after`."""

    def __init__(self, episodes: Episodes, chosen: slice, before: int = 0, after: int = 0) -> None:
        bounds = (chosen.start, chosen.stop, chosen.step) if isinstance(chosen, slice) else [0.5]
        is_slice = all(isinstance(bound, int | np.integer | None) for bound in bounds)
        if not is_slice or (chosen.step is not None and chosen.step < 1):
            raise UsageError(f"anchors must be a forward slice, such as slice(-7), not {chosen!r}.")
        lengths = episodes.lengths
        self._stride = chosen.step or 1
        first = _bound(chosen.start or 0, lengths)
        stop = lengths if chosen.stop is None else _bound(chosen.stop, lengths)
        first = first + _strides(before - first, self._stride) * self._stride
        counts = _strides(np.minimum(stop, lengths - after) - first, self._stride)
        self.ends = np.cumsum(counts)
        """For each episode, the index after that of its last sample."""
        self.count = int(counts.sum())
        origins = first - (self.ends - counts) * self._stride
        # One row per episode, so that a sample costs one cache miss and a batch one call.
        self._table = np.stack([origins, lengths, *episodes.locations(slice(None))], axis=1)
        self.origins = self._table[:, 0]
        """For each episode, the step that index 0 would have if its samples went back that far."""

    def locate(self, indices: Array) -> Places:
        episode = self.ends.searchsorted(indices, side="right")
        origin, length, part, first_row = self._table.take(episode, axis=0).T
        return Places(episode, origin + indices * self._stride, length, part, first_row)


def _bound(bound: int, lengths: Array) -> Array:
    bounded: Array = np.clip(lengths + bound if bound < 0 else bound, 0, lengths)
    return bounded


def _strides(distance: Array, stride: int) -> Array:
    """How many strides it takes to cover a distance, and 0 for a negative one."""
    strides: Array = np.maximum(0, -(-distance // stride))
    return strides
