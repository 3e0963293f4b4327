"""Drawing samples with replacement, each as often as its weight says."""

from collections.abc import Callable
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.hashing import key_of, scramble
from epistore.core.indices import as_positions
from epistore.core.rows import Array
from epistore.sampling.order import Picks

WEIGHTED_BATCHES = 4
"""How many batches are drawn at once. More would be faster, but follow `set_weights` later."""


class Weights:
    """A binary tree of sums: node n holds nodes 2n and 2n + 1, and the leaves are the weights.

    Drawing and changing a weight each take one step per level. A step is one NumPy call for many
    samples, so changes are collected, and carried up the tree only before the next draw.
    """

    _count: int
    _levels: int
    _first_leaf: int
    _tree: Array

    def __init__(self, weights: Any, count: int) -> None:
        values = checked_weights(weights)
        if values.shape != (count,):
            raise UsageError(
                f"weights takes one number for each of {count} windows, not {values.shape}."
            )
        self._largest = float(values.max(initial=0))
        self._changed: list[Array] = []
        self._build(values)
        if count:
            self.total()

    def set(self, indices: Any, weights: Any) -> None:
        positions = as_positions(on_host(indices), self._count, "window").reshape(-1)
        values = checked_weights(weights).reshape(-1)
        if len(values) not in (1, len(positions)):
            raise UsageError(f"there are {len(values)} weights for {len(positions)} windows.")
        self._largest = max(self._largest, float(values.max(initial=0)))
        self._changed.append(nodes := positions + self._first_leaf)
        self._tree[nodes] = values

    def grow(self, count: int) -> None:
        """Add samples up to `count`. They get the largest weight so far, so each is soon seen."""
        before, self._count = self._count, count
        if count > self._first_leaf:
            self._build(np.pad(self._tree[self._first_leaf :][:before], (0, count - before)))
        self.set(np.arange(before, count), self._largest or 1)

    def renumber(self, new_indices: Callable[[Array], Array], count: int) -> None:
        """Move each weight to its sample's new index. New samples are weighted as in `grow`."""
        places, weights = new_indices(np.arange(self._count)), np.full(count, self._largest or 1.0)
        weights[places[places >= 0]] = self._tree[self._first_leaf :][: self._count][places >= 0]
        self._build(weights)

    def total(self) -> float:
        """The sum of all weights. This first carries the collected changes up the tree."""
        if self._changed:
            nodes, children = np.concatenate(self._changed), self._tree.reshape(-1, 2)
            self._changed.clear()
            for _ in range(self._levels):
                nodes >>= 1
                pairs = children.take(nodes, axis=0)
                self._tree[nodes] = pairs[:, 0] + pairs[:, 1]
        if not 0 < self._tree[1] < np.inf:
            raise UsageError(f"the weights add up to {self._tree[1]}, so nothing can be drawn.")
        return float(self._tree[1])

    def probabilities(self, indices: Array) -> Array:
        shares: Array = self._tree.take(indices + self._first_leaf) / self.total()
        return shares

    def at(self, shares: Array) -> Array:
        """The samples found at these shares, from 0 to 1, of the running sum of the weights."""
        rest, nodes = shares * self.total(), np.ones(len(shares), np.int64)
        for _ in range(self._levels):
            nodes <<= 1
            left = self._tree.take(nodes)
            goes_right = rest >= left
            rest -= left * goes_right
            nodes += goes_right
        if not (weights := self._tree.take(nodes)).all():  # rounding led just past the last one
            nodes[weights == 0] = self._first_leaf + self._tree[self._first_leaf :].argmax()
        return nodes - self._first_leaf

    def _build(self, weights: Array) -> None:
        self._count, self._levels = len(weights), max(1, (len(weights) - 1).bit_length())
        self._first_leaf = first = 2**self._levels
        self._tree = np.zeros(2 * first)
        self._tree[first:][: len(weights)] = weights
        self._changed.clear()
        while first := first // 2:
            self._tree[first : 2 * first] = self._tree[2 * first : 4 * first].reshape(-1, 2).sum(1)


class WeightedOrder:
    """Draws by weight. Each position has its own random number, so a resumed run draws the same."""

    def __init__(self, weights: Weights, seed: int, ahead: int) -> None:
        """`ahead` positions are drawn at a time, with the weights as they are then."""
        self._weights, self._seed, self._ahead = weights, seed, ahead
        self._epoch, self._start = -1, 0
        self._indices = self._probabilities = np.zeros(0)

    def pick(self, epoch: int, start: int, stop: int) -> Picks:
        if epoch != self._epoch or start < self._start or stop > self._start + len(self._indices):
            positions = np.arange(start, max(stop, start + self._ahead), dtype=np.uint64)
            shares = (scramble(positions, key_of(self._seed, epoch)) >> np.uint64(11)) / 2**53
            self._epoch, self._start, self._indices = epoch, start, self._weights.at(shares)
            self._probabilities = self._weights.probabilities(self._indices)
        chosen = slice(start - self._start, stop - self._start)
        return Picks(self._indices[chosen], probabilities=self._probabilities[chosen])


def on_host(values: Any) -> Any:
    """A tensor on the CPU and without gradients. Anything else is left as it is."""
    return values.detach().cpu() if hasattr(values, "detach") else values


def checked_weights(weights: Any) -> Array:
    weights = on_host(weights)
    try:
        values = np.asarray(weights.double() if hasattr(weights, "double") else weights, np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"weights must be numbers ({error}).") from error
    if values.size and not (values.min() >= 0 and values.max() < np.inf):
        raise UsageError("weights must be finite and not negative. Look for a NaN in the loss.")
    return values
