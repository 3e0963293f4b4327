"""An excerpt is some consecutive episodes of a column. They are fetched and checked together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from epistore.core.rows import Array
from epistore.core.slots import Slots
from epistore.format.part import Part

TEXT_STEP_BYTES = 64
"""A guess at the size of a step that varies in size, by which to cut its column into excerpts."""


class Excerpt(NamedTuple):
    """The episodes `first:stop` of a part, counted within that part."""

    part: int
    first: int
    stop: int


def first_episodes(bounds: Array, rows: int) -> Array:
    """The first episode of each excerpt, which has about `rows` rows or one longer episode."""
    return np.flatnonzero(np.diff(bounds[:-1] // rows, prepend=-1))


class Excerpts:
    """The excerpts of one field in all parts, numbered in order."""

    def __init__(self, name: str, parts: Sequence[Part], rows: int) -> None:
        none = np.zeros(0, np.int64)
        bounds = [part.episode_bounds(name) for part in parts]
        firsts = [first_episodes(edges, rows) for edges in bounds]
        self._parts = np.repeat(np.arange(len(parts)), np.array([*map(len, firsts)], np.int64))
        self._firsts = np.concatenate([none, *firsts])
        self._episodes = [len(edges) - 1 for edges in bounds]
        first_rows = np.concatenate([none, *map(np.take, bounds, firsts)])
        self._first_keys = Slots(self._parts, first_rows[:, None]).keys()[:, 0]

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, number: int) -> Excerpt:
        part = int(self._parts[number])
        is_last = number + 1 == len(self) or self._parts[number + 1] != part
        stop = self._episodes[part] if is_last else int(self._firsts[number + 1])
        return Excerpt(part, int(self._firsts[number]), stop)

    def holding(self, slots: Slots, skipped: Array) -> list[int]:
        """The numbers of the excerpts that these slots lie in, in order of use.

        `skipped` has a bool for each excerpt, and those that are true are left out.
        """
        # A sample lies within one episode, so any of its real rows will do.
        keys = slots.keys().max(axis=1, initial=-1)
        numbers = self._first_keys.searchsorted(keys[keys >= 0], side="right") - 1
        return list(dict.fromkeys(numbers[~skipped[numbers]].tolist()))
