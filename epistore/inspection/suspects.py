"""Finding the copies among a store's episodes by their checksums, without reading them all."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from epistore.core.fields import MASKS
from epistore.core.hashing import scramble
from epistore.core.rows import Array
from epistore.inspection.blocks import read_blocks
from epistore.inspection.budget import (
    EPISODE_COST,
    affordable,
    columns_of,
    fetch_costs,
    frame_costs,
)
from epistore.inspection.checks.duplicates import (
    EpisodeDigest,
    Splits,
    identifying_fields,
    is_leak,
    min_length,
)
from epistore.inspection.checks.footage import steps_to_check
from epistore.reading.view import View, episodes_of


class Suspects:
    """The episodes whose stored checksums agree. Among many, some of those agree by chance."""

    def __init__(self, store: View, everything: bool) -> None:
        self._store = store
        self._names = identifying_fields(store.fields)
        self._stored = episodes_of(store)
        # A checksum is of the stored bytes, so it says nothing across codecs.
        summed = [n for n in self._names if len({c.codec.name for c in columns_of(store, n)}) == 1]
        # If the checksums of a camera agree, comparing a few of its frames rules out chance.
        self._sampled = [] if everything else [n for n in summed if len(store.fields[n].shape) == 3]
        self._checksums = {name: self._stored.checksums(name) for name in self._sampled}
        self.groups = self._agreeing([MASKS, *summed]) if len(store) and self._names else []

    def worth_confirming(self, splits: Sequence[Splits], budget: float) -> list[int]:
        """The suspects to compare by value: as many as fit in the budget, and at least two.

        Those that would be a leak between splits come first.
        """
        groups = sorted(self.groups, key=lambda g: not is_leak(splits[e] for e in g))
        episodes = np.fromiter(chain.from_iterable(groups), np.int64)
        lengths = self._store.seq_lengths[episodes]
        costs = np.full(len(episodes), EPISODE_COST, float)
        for name in self._names:
            costs += fetch_costs(self._store, name)[episodes]
            if name in self._sampled:
                costs += frame_costs(self._store, name, skim=True)[episodes] - EPISODE_COST
            else:
                costs += lengths * self._store.fields[name].step_bytes
        chosen: list[int] = episodes[: max(2, affordable(costs, budget))].tolist()
        return chosen

    def digest(self, episode: int) -> bytes:
        masks = self._store.read(episode, fields=())[MASKS]
        digest = EpisodeDigest(masks)
        for name in self._names:
            steps = steps_to_check(np.ones_like(masks), name not in self._sampled)
            for block in read_blocks(self._store, episode, name, steps):
                digest.add(name, block)
        for name in self._sampled:
            digest.add(name, self._checksums[name][episode : episode + 1])
        return digest.digest()

    def _agreeing(self, names: Sequence[str]) -> list[list[int]]:
        lengths = self._store.seq_lengths
        keys: Array = lengths.astype(np.uint64)
        for name in names:
            keys = scramble(keys, 0) ^ self._stored.checksums(name)
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        episodes = np.flatnonzero((counts[inverse] > 1) & (lengths >= min_length(self._names)))
        episodes = episodes[np.argsort(keys[episodes], kind="stable")]
        edges = [*np.flatnonzero(np.diff(inverse[episodes], prepend=-1)).tolist(), len(episodes)]
        return sorted(episodes[start:stop].tolist() for start, stop in pairwise(edges))
