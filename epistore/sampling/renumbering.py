"""Which samples of a store are still there after episodes were dropped or edited, and where."""

import numpy as np

from epistore.core.rows import Array
from epistore.sampling.sampler import Sampler


class Renumbering:
    """Maps samples' indices from before a `refresh` to after it. `added` counts the new samples.

    An episode is known by its id. If it was trimmed, or has other anchors, it counts as new.
    """

    def __init__(self, before: Sampler, after: Sampler) -> None:
        """Both samplers must read a single store."""
        (old,), (new,) = before.stores(), after.stores()
        self._old_ends = before.episode_ends()[: len(old.lengths)]
        new_ends = after.episode_ends()[: len(new.lengths)]
        _, was, now = np.intersect1d(old.ids(), new.ids(), return_indices=True)
        counts = np.diff(self._old_ends, prepend=0)[was]
        is_same = (old.lengths[was] == new.lengths[now]) & (
            counts == np.diff(new_ends, prepend=0)[now]
        )
        was, now = was[is_same], now[is_same]
        self.added = len(after) - int(counts[is_same].sum())
        self._is_kept = np.zeros(len(old.lengths), bool)
        self._shifts = np.zeros(len(old.lengths), np.int64)
        self._is_kept[was], self._shifts[was] = True, new_ends[now] - self._old_ends[was]

    def new_indices(self, indices: Array) -> Array:
        """Each sample's index now, or -1 if it is gone."""
        episodes = self._old_ends.searchsorted(indices, side="right")
        return np.where(self._is_kept[episodes], indices + self._shifts[episodes], -1)
