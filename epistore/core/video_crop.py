"""Cropping a decoded video frame before its colour conversion, which can then also scale it.

FFmpeg's own crop filter is not used, since it starts threads, which a forked worker would lose.
"""

import math
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from epistore.core.orientation import Orientation
from epistore.core.resize import Box, Resize
from epistore.core.rows import Array

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.plane import VideoPlane


def cropped(frame: "VideoFrame", resize: Resize, orientation: Orientation) -> "VideoFrame | None":
    """The part of a frame that `resize` takes, or None if an edge of it falls on an odd pixel.

    Video stores one colour for up to 2x2 pixels, and such a block cannot be cut in two. A frame
    also says where in its block that colour was measured. PyAV cannot set this on the new frame, so
    the block's centre is assumed, which moves colours by at most half a pixel.
    """
    box = _box_before_turning(frame.height, frame.width, resize, orientation)
    top, left, (height, width) = box.rows.start, box.columns.start, box.size
    if (height, width) == (frame.height, frame.width):
        return frame
    if any(pixels % 2 for pixels in (top, left, height, width)):
        return None
    part = type(frame)(width, height, frame.format.name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    value_bytes = math.ceil(frame.format.components[0].bits / 8)
    for source, target in zip(frame.planes, part.planes, strict=True):
        # A plane of colours may have half as many rows or columns as the frame.
        first_row = top * target.height // height
        first_byte = left * target.width // width * value_bytes
        row_bytes = target.width * value_bytes
        _rows(target)[:, :row_bytes] = _rows(source)[
            first_row : first_row + target.height, first_byte : first_byte + row_bytes
        ]
    return part


@lru_cache(maxsize=64)
def _box_before_turning(height: int, width: int, resize: Resize, orientation: Orientation) -> Box:
    """`resize` crops the picture as it is shown, after any turn or mirroring. This is where those
    pixels lie in the decoded frame."""
    shown, _ = resize.boxes(*orientation.sides(height, width))
    # Turn each pixel's row and column number as the picture is turned, and see which are taken.
    rows, columns = (
        orientation.apply(np.broadcast_to(numbers, (height, width)))[shown]
        for numbers in np.indices((height, width), sparse=True)
    )
    return Box(*(slice(int(taken.min()), int(taken.max()) + 1) for taken in (rows, columns)))


def _rows(plane: "VideoPlane") -> Array:
    return np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)
