"""The frames of a camera whose messages each hold a whole picture, raw or compressed."""

import base64
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from epistore.core.colours import frame_pixels
from epistore.core.errors import EpisodeError
from epistore.core.fields import Field
from epistore.core.images import MAX_PIXELS, decode_image
from epistore.core.rows import Array, EncodedImages, LazyRows, Rows
from epistore.sources.formats.mcap.decoding import MessageValues
from epistore.sources.formats.mcap.records import Channel
from epistore.sources.formats.mcap.topics import Topic
from epistore.sources.source import Note

_CAMERA_TYPES = ("Image", "RawImage", "CompressedImage", "CompressedVideo", "FFMPEGPacket")
_COLOURS = re.compile(r"(rgba?|bgra?|mono|bayer_[rgb]{4})(8|16)")
_OPENCV = re.compile(r"(8|16|32(?=[sf])|64(?=f))([us]|(?<!8)f)c([1-4]?)")
_YUYV, _UYVY = ("yuyv", "yuv422_yuy2"), ("uyvy", "yuv422")
_DEPTH_HEAD = struct.Struct("<4xff")  # how the inverse of a float depth was quantised


def is_camera(channel: Channel) -> bool:
    return re.split("[./]", channel.type)[-1] in _CAMERA_TYPES


def is_unnamed_bgr(channel: Channel, values: MessageValues) -> bool:
    """Whether an image is BGR without saying so. Foxglove defines 8UC3 as BGR, while in ROS's own
    Image it is any three channels."""
    return channel.type.endswith("RawImage") and str(values.get("encoding")).lower() == "8uc3"


def payload_of(values: MessageValues) -> bytes:
    data = values.get("data")
    if isinstance(data, str):  # JSON
        return base64.b64decode(data)
    if not isinstance(data, np.ndarray):
        raise ValueError("it has no data")
    return data.astype(np.uint8, copy=False).tobytes()


def image_rows(topic: Topic, numbers: Array, note: Note) -> Rows:
    first = topic.values(int(numbers[0]))
    encoding = str(first.get("format", first.get("encoding"))).lower()
    if "format" not in first:
        if is_unnamed_bgr(topic.channel, first):
            return _pixel_rows(topic, numbers, lambda values: _swapped(_raw_pixels(values)))
        if encoding.startswith("bayer"):
            note(f"{topic.name} is stored as its Bayer mosaic, {encoding}, in one channel")
        elif encoding.endswith(("c3", "c4")):
            note(f"{topic.name} is {encoding}, which names no colours; their order is left as is")
        return _pixel_rows(topic, numbers, _raw_pixels)
    if "compresseddepth" in encoding:
        return _pixel_rows(topic, numbers, _depth_pixels)
    if "compressed rgb" in encoding:
        note(f"{topic.name} has red and blue swapped back, as ROS does, and is stored as pixels")
        return _pixel_rows(
            topic, numbers, lambda values: _swapped(decode_image(payload_of(values)))
        )
    return EncodedImages(_ImageFiles(topic, numbers))


class _ImageFiles(Sequence[bytes]):
    def __init__(self, topic: Topic, numbers: Array) -> None:
        self._topic, self._numbers = topic, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, at: int) -> bytes: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[bytes]: ...
    def __getitem__(self, at: int | slice) -> bytes | Sequence[bytes]:
        if isinstance(at, slice):
            return _ImageFiles(self._topic, self._numbers[at])
        number = int(self._numbers[at])
        values = self._topic.values(number)
        try:
            return payload_of(values)
        except ValueError as error:
            raise self._topic.fault(number, str(error)) from error


def _pixel_rows(
    topic: Topic, numbers: Array, convert: Callable[[MessageValues], Array]
) -> LazyRows:
    def frame(number: int) -> Array:
        values = topic.values(number)
        try:
            return convert(values)
        except (ValueError, TypeError, EpisodeError, struct.error) as error:
            raise topic.fault(number, str(error)) from error

    def read() -> Iterator[Array]:
        return (frame(number)[None] for number in numbers.tolist())

    first = frame(int(numbers[0]))
    return LazyRows(len(numbers), Field(first.dtype, first.shape), read)


def _raw_pixels(values: MessageValues) -> Array:
    encoding = str(values.get("encoding")).lower()
    height, width, step = (int(values.get(key, 0)) for key in ("height", "width", "step"))
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"it claims {height}x{width} pixels")
    dtype, channels = _pixel_type(encoding)
    rows = height * 3 // 2 if encoding == "nv12" else height
    data, row_bytes = payload_of(values), width * channels * dtype.itemsize
    step = step or row_bytes
    if step < row_bytes or len(data) != rows * step:
        raise ValueError(
            f"{len(data):,} bytes are not {height}x{width} pixels of {encoding} in rows of "
            f"{step:,} bytes"
        )
    unpadded = np.frombuffer(data, np.uint8).reshape(rows, step)[:, :row_bytes]
    stored = dtype.newbyteorder(">" if values.get("is_bigendian") else "<")
    pixels = unpadded.view(stored).astype(dtype, copy=False).reshape(rows, width, channels)
    if encoding in (*_YUYV, *_UYVY, "nv12"):
        return _from_yuv(pixels, encoding, height)
    return _swapped(pixels) if encoding.startswith("bgr") else pixels


def _pixel_type(encoding: str) -> tuple[np.dtype[Any], int]:
    if found := _COLOURS.fullmatch(encoding):
        is_colour = found[1].startswith(("rgb", "bgr"))
        return np.dtype(f"uint{found[2]}"), len(found[1]) if is_colour else 1
    if found := _OPENCV.fullmatch(encoding):
        return np.dtype(f"{found[2].replace('s', 'i')}{int(found[1]) // 8}"), int(found[3] or 1)
    if encoding in (*_YUYV, *_UYVY, "nv12"):
        return np.dtype(np.uint8), 1 if encoding == "nv12" else 2
    raise ValueError(f"the encoding {encoding[:40]!r} is not one that epistore reads")


def _swapped(pixels: Array) -> Array:
    """The pixels with red and blue swapped. A fourth channel stays last."""
    channels = pixels.shape[2]
    return pixels if channels < 3 else pixels.take([2, 1, 0, 3][:channels], axis=2)


def _from_yuv(pixels: Array, encoding: str, height: int) -> Array:
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

    width = pixels.shape[1]
    if width % 2 or height % 2:
        raise ValueError(f"{encoding} cannot be {height}x{width} pixels")
    if encoding == "nv12":
        frame = VideoFrame.from_ndarray(np.ascontiguousarray(pixels[..., 0]), "nv12")
    else:
        luma_first = pixels[..., ::-1] if encoding in _UYVY else pixels
        frame = VideoFrame.from_ndarray(np.ascontiguousarray(luma_first), "yuyv422")
    return frame_pixels(frame, Field(np.dtype(np.uint8), (height, width, 3)), VideoReformatter())


def _depth_pixels(values: MessageValues) -> Array:
    """ROS's compressedDepth: a header, then a PNG of the depth or of its quantised inverse."""
    encoding, data = str(values["format"]).lower(), payload_of(values)
    if "rvl" in encoding:
        raise ValueError("its depth is compressed with RVL, and only PNG is read")
    codes = decode_image(data[_DEPTH_HEAD.size :])
    if not encoding.startswith("32f"):
        return codes
    scale, shift = map(np.float32, _DEPTH_HEAD.unpack_from(data))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(codes, scale / (codes.astype(np.float32) - shift), np.float32("nan"))
