"""Encoding frames as H.264 that is fast to read at random. docs/video.md has the measurements."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.clips import CLIP_BYTES, Clip, Packet, Stream
from epistore.core.colours import BT601, LIMITED_RANGE, yuv_frame
from epistore.core.errors import EpisodeError
from epistore.core.fields import Field
from epistore.core.rows import Array

if TYPE_CHECKING:
    from av import VideoCodecContext

DEFAULT_CRF = 21
# Closed groups of three frames: a keyframe, a B-frame that nothing refers to, and a P-frame.
_GROUPS = "keyint=3:min-keyint=3:scenecut=0:bframes=1:b-adapt=0:rc-lookahead=3"
# Without this, x264 on a processor with AVX-512 gives other pixels each time that it encodes.
_SETTINGS = f"{_GROUPS}:cpu-independent=1"
_OPTIONS = {"preset": "veryfast", "tune": "fastdecode", "flags": "+global_header"}
# x264 spends its bits by the second, so one rate for all gives a CRF one meaning.
_RATE = Fraction(30)
_MAX_SIDE = 16384


def fits_h264(field: Field) -> bool:
    return field.dtype == np.uint8 and field.shape[2:] == (3,) and max(field.shape) <= _MAX_SIDE


def encode_h264(
    frames: Iterable[Array], crf: int = DEFAULT_CRF, settings_number: int = 0
) -> Iterator[bytes]:
    """The clips of RGB frames, which are taken one at a time and not held on to."""
    import av

    frames = iter(frames)
    first = next(frames)
    packets: list[Packet] = []
    size = 0
    try:
        encoder = _open_encoder(first.shape[0], first.shape[1], crf, settings_number)
        stream = Stream("h264", encoder.extradata or b"", BT601, LIMITED_RANGE, crf=crf)
        for packet in _packets(encoder, chain([first], frames)):
            if packet.is_key and size >= CLIP_BYTES:
                yield _clip(stream, packets)
                packets, size = [], 0
            packets.append(packet)
            size += len(packet.data)
    except av.FFmpegError as error:
        raise EpisodeError(f"it cannot be encoded as H.264 ({error.strerror}).") from error
    yield _clip(stream, packets)


def _open_encoder(height: int, width: int, crf: int, settings_number: int) -> "VideoCodecContext":
    import av

    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = height, width
    # Colour at half the resolution needs even sides.
    encoder.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
    encoder.colorspace, encoder.color_range = BT601, LIMITED_RANGE
    encoder.time_base, encoder.framerate = 1 / _RATE, _RATE
    encoder.thread_count = 1  # so that the bytes do not depend on the number of cores
    settings = f"{_SETTINGS}:sps-id={settings_number}"
    encoder.options = {**_OPTIONS, "crf": str(crf), "x264-params": settings}
    encoder.open()
    return encoder


def _packets(encoder: "VideoCodecContext", frames: Iterable[Array]) -> Iterator[Packet]:
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()

    def encoded() -> Iterator[Any]:
        for step, pixels in enumerate(frames):
            frame = yuv_frame(pixels, str(encoder.pix_fmt), reformatter)
            frame.pts = step
            yield from encoder.encode(frame)
        yield from encoder.encode(None)

    latest = -1
    for packet in encoded():
        is_b_frame = packet.pts < latest
        latest = max(latest, packet.pts)
        yield Packet(bytes(packet), packet.pts, packet.is_keyframe, is_b_frame)


def _clip(stream: Stream, packets: list[Packet]) -> bytes:
    return bytes(Clip.pack(stream, packets, sorted(packet.order for packet in packets)).content)
