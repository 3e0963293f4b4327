"""What the checks keep of one episode of a camera: a few numbers a frame, and some small stills."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array

SAMPLE_FRAMES = 8

# Up to so many pixels each way are looked at, which costs less than reading the frame.
GRID = 32
# A covered lens gives noise up to about here. Depth, labels and grid worlds mean something by
# such values, so they are black only at zero.
_BLACK_LEVEL = 8
# Encoding one picture twice changes it by up to about so many levels.
_CODEC_NOISE = 6
_FULL_CHANGE = 48


def steps_to_check(masks: Array, everything: bool) -> Array:
    """The valid steps of an episode, or some that are spread evenly from the first to the last."""
    steps = np.flatnonzero(masks)
    if everything or len(steps) <= SAMPLE_FRAMES:
        return steps
    spread: Array = steps[np.arange(SAMPLE_FRAMES) * (len(steps) - 1) // (SAMPLE_FRAMES - 1)]
    return spread


def is_photo(field: Field) -> bool:
    *sides, channels = field.shape
    return field.dtype == np.uint8 and channels >= 3 and min(sides) >= GRID


class Footage:
    """The measures of one camera in one episode.

    Each array has an entry for each of `steps`, and a frame is compared with the one before it.
    """

    def __init__(self, field: Field, steps: Array, blocks: Iterable[Array]) -> None:
        """`blocks` hold the frames of those steps, in order."""
        self.steps = steps
        self.is_black = np.zeros(len(steps), bool)
        self.is_repeat = np.zeros(len(steps), bool)
        self.motion = np.zeros(len(steps), np.float32)
        """How much of the picture changed, from 0 to 1."""
        self.contrast = np.zeros(len(steps), np.float32)
        self.still_frames = steps_to_check(np.ones(len(steps), bool), everything=False)
        """Which of the frames are kept as `stills`."""
        self._is_photo = is_photo(field)
        places = _places(field.shape)
        stills, done, last = [np.empty((0, *places.shape), field.dtype)], 0, None
        for frames in blocks:
            own = slice(done, done + len(frames))
            self._measure(frames, frames[0] if last is None else last, own)
            kept = self.still_frames[(self.still_frames >= done) & (self.still_frames < own.stop)]
            stills += [frames[at].take(places)[None] for at in (kept - done).tolist()]
            done, last = own.stop, frames[-1].copy()
        self.is_repeat[:1] = False
        self.stills = np.concatenate(stills)
        """A few small frames, by still, colour and pixel of the grid."""

    def _measure(self, frames: Array, before: Array, own: slice) -> None:
        points = np.concatenate([_points(before[None]), _points(frames)])
        now, then = points[1:], points[:-1]
        brightest = now.max(axis=1)
        if self._is_photo:
            change = np.maximum(now, then)
            change -= np.minimum(now, then)
            # Noise changes many pixels a little, and motion changes some by much.
            change.clip(np.uint8(_CODEC_NOISE), np.uint8(_CODEC_NOISE + _FULL_CHANGE), out=change)
            totals = np.add.reduce(change, axis=1, dtype=np.uint16) / change.shape[1]
            self.motion[own] = (totals - _CODEC_NOISE) / _FULL_CHANGE
            self.contrast[own] = brightest - now.min(axis=1)
        else:
            self.motion[own] = np.mean(now != then, axis=1)
        # The grid only says which frames to look at whole.
        level = _BLACK_LEVEL if self._is_photo else 0
        for at in np.flatnonzero(brightest <= level).tolist():
            self.is_black[own.start + at] = frames[at].max() <= level and frames[at].min() >= 0
        for at in np.flatnonzero((now == then).all(axis=1)).tolist():
            previous = frames[at - 1] if at else before
            self.is_repeat[own.start + at] = np.array_equal(frames[at], previous)


def _colours(channels: int) -> range:
    """The channels to look at, up to three.

    Of stacked frames they are the last, which is the newest.
    """
    return range(channels)[-3:] if channels % 3 == 0 else range(channels)[:3]


def _points(frames: Array) -> Array:
    """Evenly spaced pixels, each row in one colour. Slices are faster than an index."""
    down, across = (-(-side // GRID) for side in frames.shape[1:3])
    pixels = frames[:, down // 2 :: down, across // 2 :: across]
    colours, points = _colours(frames.shape[3]), np.empty(pixels.shape[:3], frames.dtype)
    for first, colour in enumerate(colours):
        points[:, first :: len(colours)] = pixels[:, first :: len(colours), :, colour]
    return points.reshape(len(frames), -1)


@cache
def _places(shape: tuple[int, ...]) -> Array:
    """By colour, where the pixels of a still are in a flattened frame."""
    height, width, channels = shape
    rows, columns = ((np.arange(GRID) * 2 + 1) * side // (2 * GRID) for side in (height, width))
    places: Array = np.add.outer(_colours(channels), (rows[:, None] * width + columns) * channels)
    return places.reshape(len(places), -1)
