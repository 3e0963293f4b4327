"""From the number of a window to its episode and step, in memory that grows only with episodes."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.rows import Array
from epistore.format.part import MASKS
from epistore.reading.view import View


class Places(NamedTuple):
    """Where each window of a batch is anchored."""

    position: Array
    """Of the episode within the view."""
    step: Array
    length: Array
    part: Array
    first_row: Array


class Anchors:
    """The steps that `chosen` selects in each episode, with room for `before` and `after`."""

    def __init__(self, view: View, chosen: slice, before: int = 0, after: int = 0) -> None:
        bounds = (chosen.start, chosen.stop, chosen.step) if isinstance(chosen, slice) else [0.5]
        is_slice = all(isinstance(bound, int | np.integer | None) for bound in bounds)
        if not is_slice or (chosen.step is not None and chosen.step < 1):
            raise UsageError(f"anchors must be a forward slice, such as slice(-7), not {chosen!r}.")
        lengths = view.seq_lengths
        self._stride = chosen.step or 1
        first = _bound(chosen.start or 0, lengths)
        stop = lengths if chosen.stop is None else _bound(chosen.stop, lengths)
        first = first + _strides(before - first, self._stride) * self._stride
        counts = _strides(np.minimum(stop, lengths - after) - first, self._stride)
        self._ends = np.cumsum(counts)
        self.count = int(counts.sum())
        snapshot, episodes = view._snapshot, view._episodes
        # One row per episode, so that a window costs one cache miss and a batch one call.
        origin = first - (self._ends - counts) * self._stride
        columns = origin, lengths, snapshot.part_of[episodes], snapshot.first_rows[episodes]
        self._episodes = np.stack(columns, axis=1)
        self._view = view

    def locate(self, indices: Array) -> Places:
        position = self._ends.searchsorted(indices, side="right")
        origin, length, part, first_row = self._episodes.take(position, axis=0).T
        return Places(position, origin + indices * self._stride, length, part, first_row)

    def identity(self, names: Iterable[str]) -> bytes:
        """A digest of the anchors and of the stored checksums of these fields in each episode."""
        digest = hashlib.sha256(self._ends.tobytes() + self._episodes[:, :2].tobytes())
        snapshot = self._view._snapshot
        for name in (MASKS, *(name for name in names if name in snapshot.fields)):
            if snapshot.parts:
                checksums = np.concatenate([part.checksums(name) for part in snapshot.parts])
                digest.update(checksums[self._view._episodes].tobytes())
        return digest.digest()


def _bound(bound: int, lengths: Array) -> Array:
    bounded: Array = np.clip(lengths + bound if bound < 0 else bound, 0, lengths)
    return bounded


def _strides(distance: Array, stride: int) -> Array:
    """How many strides it takes to cover a distance, and 0 for a negative one."""
    strides: Array = np.maximum(0, -(-distance // stride))
    return strides
