"""Whether stored frames are their source's as another release of PyAV would have stored them.

Releases agree on brightness but for rounding. They may place the colour of 10-bit video a part of
a pixel apart, which changes single pixels by much and blocks of them by little. Their encoders
write other bytes of the same quality.
"""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from epistore.core.resize import Resize
from epistore.core.rows import Array

# Root mean squares of brightness and of colour, in levels of 255. PyAV 15 and 18 differ by 0.3 and
# 0.7 on real footage, and by 1.1 and 1.8 on saturated noise.
_ROUNDING = np.array([1.5, 3.0])
_ENCODER_MARGIN = 1.5
_BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLES_PER_SIDE, _BLOCK_PIXELS = 64, 16


def is_alike(stored: Iterable[Array], source: Iterable[Array], here: Iterable[Array]) -> bool:
    """Whether no stored frame is much further from the source's than this release would store it.

    Each gives blocks of RGB frames. They are read in turn, since they may share a decoder.
    """
    originals = [_sketch(frame) for frame in chain.from_iterable(source)]
    allowed = _distances(here, originals) * _ENCODER_MARGIN + _ROUNDING
    return bool((_distances(stored, originals) <= allowed).all())


def _distances(blocks: Iterable[Array], originals: list[tuple[Array, Array]]) -> Array:
    """The distance of each frame from its original, in brightness and in colour."""
    pairs = zip(map(_sketch, chain.from_iterable(blocks)), originals, strict=True)
    squares = [[np.square(a - b).mean() for a, b in zip(*pair, strict=True)] for pair in pairs]
    distances: Array = np.sqrt(squares)
    return distances


def _sketch(frame: Array) -> tuple[Array, Array]:
    """The brightness of a grid of pixels, and the colour of blocks: small enough to hold many."""
    stride = max(1, max(frame.shape) // _SAMPLES_PER_SIDE)
    rows, columns = (max(1, side // max(_BLOCK_PIXELS, 4 * stride)) for side in frame.shape[:2])
    colours = Resize(rows, columns).apply(frame, np.empty((rows, columns, 3), np.float32))
    return frame[::stride, ::stride] @ _BRIGHTNESS, colours
