"""An order in which samples that share frames come close together, and batches still mix well.

The episodes are shuffled, laid end to end, and cut into `lanes` equal lanes. The order takes one
sample from each lane in turn, so a batch holds samples of as many places as it has lanes. Each lane
is cut into runs of `run` neighbouring samples. It serves them one run at a time, so only one run
per lane has to be in memory. A lane's runs come in a random order, and so do a run's samples.

If the batches of all ranks together divide the lanes, each rank meets only lanes of its own.

Saved loader states depend on this order, so it may never change.
"""

from typing import NamedTuple

import numpy as np

from epistore.core.hashing import key_of, scramble, shuffled
from epistore.core.rows import Array
from epistore.sampling.order import Picks

_BLOCK = 2**13
_ROUNDS = 6
_KEPT_BLOCKS = 3


class Lanes(NamedTuple):
    """The shape of a `LaneOrder`: how many lanes it has, and how many samples a run has."""

    lanes: int
    run: int
    group: int = 0
    """How many neighbouring runs of a lane are shuffled among each other, or 0 for all of them.

    Small groups keep few episodes in use at a time, for a store that is fetched by the episode.
    """


class LaneOrder:
    def __init__(self, episode_ends: Array, lanes: Lanes, seed: int) -> None:
        self._ends = episode_ends
        self._count = int(episode_ends[-1]) if len(episode_ends) else 0
        self._lanes = lanes
        self._seed = seed
        self._epochs: dict[int, _EpochOfLanes] = {}
        self._blocks: dict[tuple[int, int], Array] = {}

    def pick(self, epoch: int, start: int, stop: int) -> Picks:
        numbers = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
        blocks = [self._block(epoch, number) for number in numbers]
        joined = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
        indices, runs = joined[:, start % _BLOCK :][:, : stop - start]
        # A loader may look from one epoch into the next, so their runs get different numbers.
        return Picks(indices, 2 * runs + epoch % 2)

    def _block(self, epoch: int, number: int) -> Array:
        """`_EpochOfLanes.at` for one block of positions. The last few blocks are kept."""
        if epoch not in self._epochs:
            self._epochs[epoch] = _EpochOfLanes(self._ends, self._lanes, key_of(self._seed, epoch))
        if (epoch, number) not in self._blocks:
            positions = np.arange(number * _BLOCK, min(self._count, (number + 1) * _BLOCK))
            self._blocks[epoch, number] = self._epochs[epoch].at(positions)
        block = self._blocks[epoch, number]
        for cache in (self._epochs, self._blocks):
            if len(cache) > _KEPT_BLOCKS:
                del cache[next(iter(cache))]  # type: ignore[arg-type]
        return block


class _EpochOfLanes:
    """One epoch's lanes, from which the sample at any position is computed directly."""

    def __init__(self, ends: Array, lanes: Lanes, key: int) -> None:
        self._shape = lanes
        order = shuffled(len(ends), key, 0)
        sizes = np.diff(ends, prepend=0)[order]
        self._shuffled_ends = np.cumsum(sizes)
        self._shifts = ends[order] - self._shuffled_ends
        length, longer = divmod(int(ends[-1]), lanes.lanes)
        self._lengths = length + (np.arange(lanes.lanes) < longer)
        # Neighbouring lanes may lie in one episode, so they must not take their turns together.
        laid_out = shuffled(lanes.lanes, key, 1)
        self._starts = np.empty(lanes.lanes, np.int64)
        self._starts[laid_out] = np.cumsum(self._lengths[laid_out]) - self._lengths[laid_out]
        self._keys = scramble(np.arange(lanes.lanes, dtype=np.uint64), key_of(key, 2))
        # A first run of any length, so that the lanes do not all need a new run at once.
        self._first_run_lengths = np.minimum(_random_below(self._keys, 0, lanes.run), self._lengths)
        # Each lane is also rotated. Otherwise, in episodes of equal length, all those first runs
        # could be at the same step.
        self._rotations = _random_below(self._keys, 1, np.maximum(self._lengths, 1)) * (
            lanes.group == 0
        )

    def at(self, positions: Array) -> Array:
        """Two rows: the index of the sample at each position, and a number unique to its run."""
        count, run, group = self._shape
        turn, lane = np.divmod(positions, count)
        head, length, key = self._first_run_lengths[lane], self._lengths[lane], self._keys[lane]
        number = (turn - head) // run  # -1 for the first run
        start = np.maximum(head + number * run, 0)
        size = np.minimum(head + (number + 1) * run, length) - start
        within = _permuted(turn - start, size, scramble(key + number.astype(np.uint64), 2))
        whole_runs = (length - head) // run
        moved = np.flatnonzero((number >= 0) & (number < whole_runs))
        first = number[moved] // group * group if group else np.zeros_like(moved)
        among = np.minimum(whole_runs[moved] - first, group or whole_runs[moved])
        keys = scramble(key[moved] + first.astype(np.uint64), 3)
        start[moved] = head[moved] + (first + _permuted(number[moved] - first, among, keys)) * run
        places = self._starts[lane] + (start + within + self._rotations[lane]) % length
        indices = places + self._shifts[self._shuffled_ends.searchsorted(places, side="right")]
        return np.stack([indices, (number + 1) * count + lane])


def _random_below(keys: Array, salt: int, bounds: Array | int) -> Array:
    """For each key, a random number from 0 to just below its bound."""
    values: Array = (scramble(keys, salt) >> np.uint64(1)).astype(np.int64) % bounds
    return values


def _permuted(values: Array, sizes: Array, keys: Array) -> Array:
    """Each value under a permutation of `range(size)` that its key decides.

    A Feistel network permutes the next even power of two. Applying it again until the value is
    back in range makes that a permutation of the range itself.
    """
    result, outside = values.astype(np.uint64), np.arange(len(values))
    half_bits = ((np.frexp(np.maximum(sizes, 2) - 1)[1] + 1) // 2).astype(np.uint64)
    while len(outside):
        bits, key = half_bits[outside], keys[outside]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = result[outside] >> bits, result[outside] & mask
        for round in range(_ROUNDS):
            left, right = right, left ^ (scramble(right ^ key, round << 56) & mask)
        result[outside] = left << bits | right
        outside = outside[result[outside].astype(np.int64) >= sizes[outside]]
    return result.astype(np.int64)
