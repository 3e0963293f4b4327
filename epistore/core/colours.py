"""From a decoded video frame to the pixels of a field. Everything that decodes video uses this."""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array

if TYPE_CHECKING:
    from av import VideoFormat, VideoFrame
    from av.video.reformatter import VideoReformatter

# FFmpeg's numbers for colour matrices and ranges.
_BT470BG, _BT601 = 5, 6  # one matrix under two names
_OTHER_MATRICES = (1, 4, 7, 9)  # BT.709, FCC, SMPTE 240M, BT.2020
_LIMITED, _FULL = 1, 2


def video_field(format: "VideoFormat", height: int, width: int, is_depth: bool = False) -> Field:
    """RGB uint8, except that grey or depth video of 9 to 16 bits is one channel of uint16."""
    is_one_plane = format.name.startswith(("gray", "yuv") if is_depth else "gray")
    if is_one_plane and 8 < format.components[0].bits <= 16:
        return Field(np.dtype(np.uint16), (height, width, 1))
    return Field(np.dtype(np.uint8), (height, width, 3))


def frame_pixels(frame: "VideoFrame", field: Field, reformatter: "VideoReformatter") -> Array:
    """One step of a `video_field`. A frame without tags is BT.601 in the limited range.

    Give each thread one reformatter and reuse it: a new one has to compute its tables first.
    """
    if field.dtype == np.uint16:
        plane = frame.planes[0]
        codes = np.frombuffer(memoryview(plane), ">u2" if frame.format.is_big_endian else "<u2")
        return codes.reshape(frame.height, -1)[:, : frame.width, None].astype(np.uint16)
    # Handing a frame to threads costs more than converting it.
    options: dict[str, Any] = {"threads": 1} if av_version() >= 18 else {}
    is_full = frame.color_range == _FULL or frame.format.name.startswith(("yuvj", "gray"))
    options |= {
        "src_colorspace": frame.colorspace if frame.colorspace in _OTHER_MATRICES else _BT601,
        "src_color_range": _FULL if is_full else _LIMITED,
        # RGB has no matrix, but PyAV 15 and 16 apply the source's only if this one differs.
        "dst_colorspace": _BT470BG,
        "dst_color_range": _FULL,
    }
    return reformatter.reformat(frame, format="rgb24", **options).to_ndarray()


@cache
def av_version() -> int:
    """PyAV's major version."""
    import av

    return int(av.__version__.partition(".")[0])
