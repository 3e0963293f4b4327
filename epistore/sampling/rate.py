"""Offsets that count the ticks of a clock, as steps of episodes that have any frame rate."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.rows import Array

FPS = "fps"
# As floats, 29.97 and 100 / 3 are a little off, and rounding down would then be a whole step off.
_MAX_DENOMINATOR = 100_000


class Rate:
    """Converts ticks of `rate` Hz to steps, for episodes whose frame rates may differ."""

    def __init__(self, rate: float, fps: Sequence[Any]) -> None:
        """`fps` has an entry for each episode."""
        if not _is_frequency(rate):
            raise UsageError(f"rate is a number of ticks a second, above 0, not {rate!r}.")
        for episode, value in enumerate(fps):
            if not _is_frequency(value):
                raise UsageError(
                    f"rate= needs a number in each episode's attrs['fps'], and episode {episode} "
                    f"has {value!r}. Set it with `epistore edit STORE --fps N`."
                )
        distinct, self.fps_index = np.unique(np.array(fps, np.float64), return_inverse=True)
        """For each episode, which of the distinct frame rates it has."""
        self.steps_per_tick = [_fraction(each) / _fraction(rate) for each in distinct.tolist()]

    def steps(self, ticks: Array) -> Array:
        """A row for each distinct frame rate, with the step that is in force at each tick."""
        exact = ticks.astype(object)  # Python's integers, which cannot overflow
        rows = [exact * ratio.numerator // ratio.denominator for ratio in self.steps_per_tick]
        return np.array(rows, np.int64).reshape(-1, len(ticks))


def _is_frequency(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and 1 / _MAX_DENOMINATOR <= value < math.inf


def _fraction(value: float) -> Fraction:
    return Fraction(float(value)).limit_denominator(_MAX_DENOMINATOR)
