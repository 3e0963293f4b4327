"""Random orders that are the same on every machine and in every release.

NumPy promises no such thing of its generators, and a saved position must outlive an upgrade.
"""

import hashlib
import operator

import numpy as np

from epistore.core.rows import Array


def key_of(*numbers: int) -> int:
    """A 63-bit key that depends on all of the numbers."""
    text = ",".join(str(operator.index(number)) for number in numbers)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def scramble(values: Array, key: int) -> Array:
    """A keyed bijection of uint64 values, made of SplitMix64's finaliser."""
    mixed: Array = (values + np.uint64(key)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def shuffled(count: int, *seeds: int) -> Array:
    """The numbers below `count` in an order that the seeds decide."""
    return np.argsort(scramble(np.arange(count, dtype=np.uint64), key_of(*seeds)))
