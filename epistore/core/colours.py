"""From a decoded video frame to the pixels of a field. Everything that decodes video uses this."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array

if TYPE_CHECKING:
    from av import VideoFormat, VideoFrame
    from av.video.reformatter import VideoReformatter

# FFmpeg's numbers for colour matrices and ranges.
_BT470BG, BT601 = 5, 6  # one matrix under two names
_OTHER_MATRICES = (1, 4, 7, 9)  # BT.709, FCC, SMPTE 240M, BT.2020
LIMITED_RANGE, _FULL_RANGE = 1, 2
# libswscale's flags. Without the second it scales to one colour for every two pixels, which is up
# to twice as fast. Only small frames have detail so fine that it shows.
_BILINEAR, _FULL_CHROMA = 0x2, 0x2000
_SMALL_FRAME_PIXELS = 2**17

DEPTH_BITS = 12


class DepthScale(msgspec.Struct, frozen=True):
    """How distances in metres were quantised to a video's codes."""

    minimum: float
    maximum: float
    shift: float
    is_logarithmic: bool

    def metres(self, codes: Array) -> Array:
        return _metres_by_code(self).take(codes)


@lru_cache(maxsize=16)
def _metres_by_code(scale: DepthScale) -> Array:
    share = np.linspace(0, 1, 2**DEPTH_BITS)
    if scale.is_logarithmic:
        near, far = scale.minimum + scale.shift, scale.maximum + scale.shift
        metres = near ** (1 - share) * far**share - scale.shift
    else:
        metres = scale.minimum + share * (scale.maximum - scale.minimum)
    return metres.astype(np.float32)


def video_field(format: "VideoFormat", height: int, width: int, is_depth: bool = False) -> Field:
    """RGB uint8, except that grey or depth video of 9 to 16 bits is one channel of uint16."""
    is_one_plane = format.name.startswith(("gray", "yuv") if is_depth else "gray")
    if is_one_plane and 8 < format.components[0].bits <= 16:
        return Field(np.dtype(np.uint16), (height, width, 1))
    return Field(np.dtype(np.uint8), (height, width, 3))


def frame_pixels(
    frame: "VideoFrame",
    field: Field,
    reformatter: "VideoReformatter",
    size: tuple[int, int] | tuple[None, None] = (None, None),
) -> Array:
    """One step of a `video_field`. A frame without tags is BT.601 in the limited range.

    RGB is scaled to `size`, a height and a width, with antialiasing.
    Give each thread one reformatter and reuse it: a new one has to compute its tables first.
    """
    if field.dtype == np.uint16:
        plane = frame.planes[0]
        codes = np.frombuffer(memoryview(plane), ">u2" if frame.format.is_big_endian else "<u2")
        return codes.reshape(frame.height, -1)[:, : frame.width, None].astype(np.uint16)
    is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith(("yuvj", "gray"))
    options = _one_thread() | {
        "src_colorspace": frame.colorspace if frame.colorspace in _OTHER_MATRICES else BT601,
        "src_color_range": _FULL_RANGE if is_full else LIMITED_RANGE,
        # RGB has no matrix, but PyAV 15 and 16 apply the source's only if this one differs.
        "dst_colorspace": _BT470BG,
        "dst_color_range": _FULL_RANGE,
    }
    if size[0] is not None and frame.height * frame.width <= _SMALL_FRAME_PIXELS:
        options["interpolation"] = _BILINEAR | _FULL_CHROMA
    return reformatter.reformat(frame, size[1], size[0], "rgb24", **options).to_ndarray()


def is_bt601_limited(colorspace: int, color_range: int) -> bool:
    """Whether video with these tags has the colours that `yuv_frame` makes."""
    return colorspace not in _OTHER_MATRICES and color_range != _FULL_RANGE


def yuv_frame(pixels: Array, format: str, reformatter: "VideoReformatter") -> "VideoFrame":
    """RGB pixels as a frame to encode: BT.601 in the limited range."""
    import av

    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
    options = _one_thread() | {"dst_colorspace": _BT470BG, "dst_color_range": LIMITED_RANGE}
    return reformatter.reformat(frame, format=format, **options)


def _one_thread() -> dict[str, Any]:
    """Handing a frame to threads costs more than converting it."""
    return {"threads": 1} if av_version() >= 18 else {}


@cache
def av_version() -> int:
    """PyAV's major version."""
    import av

    return int(av.__version__.partition(".")[0])
