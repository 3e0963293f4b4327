"""Writing packets to an MP4 file as they are, one frame every 1/fps seconds."""

import io
import struct
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av

from epistore.core.clips import Packet, Stream
from epistore.format import disk

_RAW_FORMATS = {"h264": "h264", "hevc": "hevc", "mpeg4": "m4v"}
_IVF_TAGS = {"av1": b"AV01", "vp9": b"VP90"}
_IVF_HEADER = struct.Struct("<4sHH4sHHIIQ")


class CameraPackets(NamedTuple):
    """One camera of one episode."""

    stream: Stream
    packets: Iterable[Packet]
    """The packets, whose `order` counts the frames from 0 without gaps."""
    delay: int
    """By how many frames, at most, a packet comes later than it is shown."""
    encoded: int
    """How many of the frames were encoded for the export, and not copied."""


class Mp4File:
    def __init__(
        self, path: Path, first: CameraPackets, shape: tuple[int, ...], fps: float
    ) -> None:
        self.frames = 0
        self._settings, self._delay = first.stream, first.delay
        self._tick = 1 / Fraction(fps).limit_denominator(10_000)
        disk.make_folder(path.parent)
        # Without this flag, a colour matrix is written only if all other colour tags are known too.
        self._container = av.open(str(path), "w", options={"movflags": "write_colr"})
        with _empty_video(first.stream.codec, shape) as empty:
            template = empty.streams.video[0]
            self._stream = self._container.add_stream_from_template(template, opaque=True)
        self._stream.time_base = self._tick
        context = self._stream.codec_context
        context.height, context.width, context.pix_fmt = shape[0], shape[1], "yuv420p"
        context.extradata = first.stream.extradata or None
        context.colorspace, context.color_range = first.stream.colorspace, first.stream.color_range

    def takes(self, footage: CameraPackets) -> bool:
        """Whether this may follow what the file has.

        A keyframe of H.264 or HEVC may open a group that is numbered on from the frames before it,
        which would then be another episode's. epistore's own H.264 has no such groups.
        """
        stream = footage.stream
        starts_afresh = stream.codec in _IVF_TAGS or stream.crf is not None
        return starts_afresh and stream == self._settings and footage.delay <= self._delay

    def write(self, footage: CameraPackets) -> None:
        first = self.frames
        for data, order, is_key, _ in footage.packets:
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = self._stream, self._tick, is_key
            packet.pts, packet.dts, packet.duration = first + order, self.frames - self._delay, 1
            self._container.mux(packet)
            self.frames += 1

    def close(self) -> None:
        self._container.close()


def _empty_video(codec: str, shape: tuple[int, ...]) -> Any:
    """PyAV 15 adds a stream only for an encoder, or as the copy of a stream that it has read."""
    if codec in _RAW_FORMATS:
        return av.open(io.BytesIO(), format=_RAW_FORMATS[codec])
    tag, (height, width, _) = _IVF_TAGS[codec], shape
    header = _IVF_HEADER.pack(b"DKIF", 0, _IVF_HEADER.size, tag, width, height, 1, 1, 0)
    return av.open(io.BytesIO(header), format="ivf")
