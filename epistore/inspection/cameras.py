"""Checking frames: cameras that are black, or that keep sending one picture."""

from collections.abc import Iterable, Iterator

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.inspection.fault import Fault
from epistore.inspection.roles import is_floats
from epistore.inspection.values import ValueCheck
from epistore.inspection.wording import numbered

SAMPLE_FRAMES = 8

# A covered lens gives noise up to about here. Depth, labels and grid worlds mean something by
# such values, so they are black only at zero.
_NOISE_LEVEL = 8
_MIN_PHOTO_SIDE = 32
# Fewer equal frames are a pause, or an episode too short to tell.
_MIN_FROZEN_FRAMES = 4


def steps_to_check(masks: Array, everything: bool) -> Array:
    """The valid steps of an episode, or some that are spread evenly from the first to the last."""
    steps = np.flatnonzero(masks)
    if everything or len(steps) <= SAMPLE_FRAMES:
        return steps
    spread: Array = steps[np.linspace(0, len(steps) - 1, SAMPLE_FRAMES).round().astype(int)]
    return spread


class CameraCheck:
    """Takes one camera's frames, an episode at a time."""

    def __init__(self, name: str, field: Field) -> None:
        self.name = name
        self.steps = 0
        *sides, channels = field.shape
        is_photo = field.dtype == np.uint8 and channels >= 3 and min(sides) >= _MIN_PHOTO_SIDE
        self._black_level = _NOISE_LEVEL if is_photo else 0
        self._values = ValueCheck(name, field) if is_floats(field) else None
        self._black: list[int] = []
        self._frozen: list[int] = []

    def add(self, episode: int, frames: Iterable[Array]) -> None:
        count = black = run = longest_run = 0
        previous = b""
        for frame in frames:
            count += 1
            if self._values is not None:
                self._values.add(np.array([episode]), frame[None])
            if frame.max() <= self._black_level and frame.min() >= 0:
                black += 1
                previous = b""
            else:
                pixels = frame.tobytes()
                run = run + 1 if pixels == previous else 1
                previous, longest_run = pixels, max(longest_run, run)
        self.steps += count
        # Simulators often start on one black frame, and a scene often rests for a while.
        if black and (black == count or black >= max(2, count / 4)):
            self._black.append(episode)
        if longest_run >= max(_MIN_FROZEN_FRAMES, count / 2) and "goal" not in self.name:
            self._frozen.append(episode)

    def faults(self) -> Iterator[Fault]:
        if self._values is not None:
            yield from self._values.faults()
        if self._black:
            message = f"{self.name} is black in {numbered('episode', self._black)}."
            yield Fault("black", message, self.name, episodes=self._black)
        if self._frozen:
            message = f"{self.name} is frozen in {numbered('episode', self._frozen)}."
            yield Fault("frozen", message, self.name, episodes=self._frozen)
