"""Which sample comes at each position of an epoch, computed so as to need no memory per sample.

Saved loader states depend on these orders, so none of them may ever change.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from epistore.core.hashing import key_of, scramble, shuffled
from epistore.core.rows import Array

_BLOCK = 2**14
_ROUNDS = 6


class Order(Protocol):
    def indices(self, epoch: int, start: int, stop: int) -> Array:
        """The samples at the positions `start:stop` of an epoch."""


class Unshuffled:
    def indices(self, epoch: int, start: int, stop: int) -> Array:
        return np.arange(start, stop)


@dataclass(frozen=True)
class Shuffled:
    count: int
    seed: int

    def indices(self, epoch: int, start: int, stop: int) -> Array:
        return epoch_order(self.count, self.seed, epoch, start, stop)


def epoch_order(count: int, seed: int, epoch: int, start: int, stop: int) -> Array:
    numbers = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
    blocks = [_block(count, seed, epoch, number) for number in numbers]
    joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    return joined[start % _BLOCK :][: stop - start]


@lru_cache(maxsize=8)
def _block(count: int, seed: int, epoch: int, number: int) -> Array:
    if count <= _BLOCK:  # a Feistel network shuffles small ranges poorly
        return shuffled(count, seed, epoch)
    keys = [key_of(seed, epoch, round) for round in range(_ROUNDS)]
    values = np.arange(number * _BLOCK, min(count, (number + 1) * _BLOCK), dtype=np.uint64)
    # The network permutes the next power of two. Following a value's cycle until it is back in
    # range makes that a permutation of the range itself.
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = _feistel(values[outside], (count - 1).bit_length(), keys)
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def _feistel(values: Array, bits: int, keys: list[int]) -> Array:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64(2**right_bits - 1)
    for key in keys:
        left, right = right, left ^ (scramble(right, key) >> np.uint64(64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    permuted: Array = left << np.uint64(right_bits) | right
    return permuted
