"""Cutting a decoded video frame down, so that its colour conversion can also do the scaling."""

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from epistore.core.orientation import Orientation
from epistore.core.resize import Resize
from epistore.core.rows import Array

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.plane import VideoPlane


class _Area(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def cropped(frame: "VideoFrame", resize: Resize, orientation: Orientation) -> "VideoFrame | None":
    """The part of a frame that `resize` takes, or None if its edges would cut a colour sample.

    FFmpeg's own crop filter starts threads, which a fork would lose. PyAV cannot copy where a
    colour sample lies among its pixels, so it counts as centred: at most half a pixel off.
    """
    area = _coded_area(frame.height, frame.width, resize, orientation)
    if (area.height, area.width) == (frame.height, frame.width):
        return frame
    if any(pixels % 2 for pixels in area):  # a colour sample covers up to 2x2 pixels
        return None
    part = type(frame)(area.width, area.height, frame.format.name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    sample_bytes = -(-frame.format.components[0].bits // 8)
    for source, target in zip(frame.planes, part.planes, strict=True):
        top = area.top * target.height // area.height
        left = area.left * target.width // area.width * sample_bytes
        width = target.width * sample_bytes
        _rows(target)[:, :width] = _rows(source)[top : top + target.height, left : left + width]
    return part


@lru_cache(maxsize=64)
def _coded_area(height: int, width: int, resize: Resize, orientation: Orientation) -> _Area:
    """`resize` takes its part from the picture as it is shown. This is where that part is coded."""
    shown, _ = resize.boxes(*orientation.sides(height, width))
    top, left = (
        int(orientation.apply(np.broadcast_to(numbers, (height, width)))[shown].min())
        for numbers in np.indices((height, width), sparse=True)
    )
    return _Area(top, left, *orientation.sides(*shown.size))


def _rows(plane: "VideoPlane") -> Array:
    return np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)
