"""Which sample comes at each position of an epoch, computed so as to need no memory per sample.

Saved loader states depend on these orders, so none of them may ever change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from epistore.core.hashing import key_of, scramble, shuffled
from epistore.core.rows import Array

_BLOCK = 2**14
_ROUNDS = 6


class Picks(NamedTuple):
    """The samples at some positions of an epoch."""

    indices: Array
    runs: Array | None = None
    """A number that is equal for samples whose frames are best read together."""
    probabilities: Array | None = None
    """With weights, each sample's chance in one draw."""


class Order(Protocol):
    def pick(self, epoch: int, start: int, stop: int) -> Picks:
        """The samples at the positions `start:stop` of an epoch."""


class Unshuffled:
    def pick(self, epoch: int, start: int, stop: int) -> Picks:
        return Picks(np.arange(start, stop))


@dataclass(frozen=True)
class Shuffled:
    count: int
    seed: int

    def pick(self, epoch: int, start: int, stop: int) -> Picks:
        return Picks(epoch_order(self.count, self.seed, epoch, start, stop))


@dataclass(frozen=True)
class Resumed:
    """For a loaded state: its `epoch` goes on in the order `begun`, and all others are `usual`."""

    epoch: int
    begun: Order
    usual: Order

    def pick(self, epoch: int, start: int, stop: int) -> Picks:
        return (self.begun if epoch == self.epoch else self.usual).pick(epoch, start, stop)


@dataclass(frozen=True)
class InProportion:
    """Takes turns between consecutive ranges of indices, each in an order of its own.

    The first range gets evenly spaced positions, the second gets evenly spaced ones among those
    left, and so on. So any stretch of positions holds the ranges in proportion, up to rounding.
    """

    sizes: Sequence[int]
    orders: Sequence[Order]

    def pick(self, epoch: int, start: int, stop: int) -> Picks:
        indices, runs = np.empty((2, stop - start), np.int64)
        free, total, first_index = np.arange(stop - start), sum(self.sizes), 0
        for number, (size, order) in enumerate(zip(self.sizes, self.orders, strict=True)):
            if size:
                before, rest = divmod(start * size, total)
                is_own = np.diff((rest + np.arange(len(free) + 1) * size) // total) > 0
                if count := int(np.count_nonzero(is_own)):
                    own = order.pick(epoch, before, before + count)
                    indices[free[is_own]] = first_index + own.indices
                    own_runs = own.indices if own.runs is None else own.runs
                    runs[free[is_own]] = own_runs * len(self.sizes) + number
                free, start = free[~is_own], start - before
                total, first_index = total - size, first_index + size
        return Picks(indices, runs)


def epoch_order(count: int, seed: int, epoch: int, start: int, stop: int) -> Array:
    """The positions `start:stop` of an epoch's shuffle of `range(count)`."""
    numbers = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
    blocks = [_block(count, seed, epoch, number) for number in numbers]
    joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    return joined[start % _BLOCK :][: stop - start]


@lru_cache(maxsize=8)
def _block(count: int, seed: int, epoch: int, number: int) -> Array:
    if count <= _BLOCK:  # a Feistel network shuffles small ranges poorly
        return shuffled(count, seed, epoch)
    permute = _feistel_network((count - 1).bit_length(), seed, epoch)
    values = permute(np.arange(number * _BLOCK, min(count, (number + 1) * _BLOCK)))
    # The network permutes the next power of two. Following a value's cycle until it is back in
    # range makes that a permutation of the range itself.
    outside = np.flatnonzero(values >= count)
    while len(outside):
        values[outside] = following = permute(values[outside])
        outside = outside[following >= count]
    return values


@lru_cache(maxsize=8)
def _feistel_network(bits: int, seed: int, epoch: int) -> Callable[[Array], Array]:
    """A permutation of the numbers of so many bits."""
    left_bits, right_bits = bits // 2, bits - bits // 2
    widths = [(right_bits, left_bits), (left_bits, right_bits)]
    rounds = [_hash(key_of(seed, epoch, n), *widths[n % 2]) for n in range(_ROUNDS)]

    def permute(values: Array) -> Array:
        left, right = values >> right_bits, values & 2**right_bits - 1
        for hashed in rounds:
            left ^= hashed(right)
            left, right = right, left
        permuted: Array = left << right_bits | right
        return permuted

    return permute


def _hash(key: int, bits_in: int, bits_out: int) -> Callable[[Array], Array]:
    """One round's function of a Feistel network, from numbers of `bits_in` bits to `bits_out`."""

    def hashed(values: Array) -> Array:
        return (scramble(values.view(np.uint64), key) >> np.uint64(64 - bits_out)).view(np.int64)

    # Looking up a table takes one pass over the values, and computing the hash takes eleven.
    return hashed(np.arange(2**bits_in)).take if 2**bits_in <= _BLOCK else hashed
