"""Decoding clips, and an episode's frames as video."""

import os
import threading
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from epistore.core.clips import Clip, ClipError, Stream
from epistore.core.colours import frame_pixels, video_field
from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import Array, Encoded
from epistore.core.video_crop import cropped

if TYPE_CHECKING:
    from av import VideoCodecContext, VideoFrame

_NEVER_CONCEAL = {"err_detect": "explode"}
# A store may come from anywhere, so no decoder but these is ever opened.
_DECODERS: dict[str, tuple[str, dict[str, str]]] = {
    # Without "strict" it guesses how far frames are reordered, and drops one if it guessed low.
    # With "explode" it would refuse to start on an open group. It marks what it conceals.
    "h264": ("h264", {"strict": "strict"}),
    "hevc": ("hevc", _NEVER_CONCEAL),
    "av1": ("libdav1d", {"max_frame_delay": "1"} | _NEVER_CONCEAL),
    "vp9": ("vp9", _NEVER_CONCEAL),
    "mpeg4": ("mpeg4", _NEVER_CONCEAL),
}
# Smoothing the edges of blocks takes a fifth of the time, and reads nothing from the packets.
_CHECK_ONLY = {"skip_loop_filter": "all"}
_MAX_IDLE_DECODERS = 8
# Decoders round each side up to whole blocks, and hold their scratch space to the same limit.
_MARGIN_PIXELS = 320


class EncodedVideo(Encoded):
    """One camera of one episode, as the packets of a video."""

    codec = "video"
    origin = ""
    """The video file that it comes from, for messages."""

    @abstractmethod
    def clips(self) -> Iterator[Clip] | None:
        """Clips whose steps, end to end, are these. None if the packets cannot be kept."""

    def pieces(self) -> Iterable[bytes] | None:
        clips = self.clips()
        return None if clips is None else (bytes(clip.content) for clip in clips)

    @property
    def crf(self) -> int | None:
        """The quality that epistore encoded it with, if it did."""
        return None


def decode(
    clip: Clip, steps: Iterable[int], field: Field, resize: Resize | None = None
) -> Iterator[tuple[int, Array]]:
    """Each of these steps with its pixels, in the order of display.

    A packet is decoded once at most, and only if one of the steps needs it.
    """
    with _decoder_for(_DecoderSettings(clip.stream, field)) as decoder:
        for shown_by, frame in decoder.frames(clip, steps):
            pixels = decoder.pixels(frame, resize)
            for step in shown_by:
                yield step, pixels


def check(clip: Clip, steps: Iterable[int], field: Field) -> None:
    """Raises ClipError where `decode` would, in less time, as it makes no pixels."""
    with _decoder_for(_DecoderSettings(clip.stream, field, only_checks=True)) as decoder:
        deque(decoder.frames(clip, steps), maxlen=0)


class _DecoderSettings(NamedTuple):
    stream: Stream
    field: Field
    only_checks: bool = False


@contextmanager
def _decoder_for(settings: _DecoderSettings) -> Iterator["_ClipDecoder"]:
    decoder = _idle.take(settings)
    yield decoder
    _idle.put_back(decoder)  # one that failed or was left halfway is not used again


def _passes(clip: Clip, steps: Iterable[int]) -> list[tuple[int, dict[int, list[int]]]]:
    """The keyframes to decode from, each with the steps that it leads to, by packet."""
    by_packet = defaultdict(list)
    for step in steps:
        by_packet[clip.shown[step]].append(step)
    passes: list[tuple[int, dict[int, list[int]]]] = []
    reached = -1
    for packet in sorted(by_packet, key=clip.orders.__getitem__):
        if (keyframe := clip.keyframe_for(packet)) > reached:
            passes.append((keyframe, {}))
        passes[-1][1][packet] = by_packet[packet]
        reached = max(reached, packet)
    return passes


class _ClipDecoder:
    """An open decoder.

    It starts no threads: loaders decode in parallel already, and a fork would lose them.
    """

    def __init__(self, settings: _DecoderSettings) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self.settings = settings
        stream, field, only_checks = settings
        self._depth, self._orientation = stream.depth, stream.orientation
        self._new_packet, self._failures = av.Packet, (av.FFmpegError, ClipError)
        self._reformatter = VideoReformatter()
        height, width = stream.orientation.sides(*field.shape[:2])
        name, options = _DECODERS[stream.codec]
        max_pixels = (height + _MARGIN_PIXELS) * (width + _MARGIN_PIXELS)
        self._context = context = cast("VideoCodecContext", av.CodecContext.create(name, "r"))
        context.options = (
            options | {"max_pixels": str(max_pixels)} | (_CHECK_ONLY if only_checks else {})
        )
        context.height, context.width, context.thread_count = height, width, 1
        context.extradata = stream.extradata or None
        context.colorspace, context.color_range = stream.colorspace, stream.color_range
        dtype = np.dtype(np.uint16) if stream.depth else field.dtype
        self._coded = Field(dtype, (height, width, field.shape[2]))
        self._is_depth = dtype == np.uint16

    def frames(self, clip: Clip, steps: Iterable[int]) -> Iterator[tuple[list[int], "VideoFrame"]]:
        """Each frame that these steps need, paired with the steps that show it."""
        for keyframe, wanted in _passes(clip, steps):
            try:
                for packet, frame in self._from_keyframe(clip, keyframe, wanted):
                    found = video_field(frame.format, frame.height, frame.width, self._is_depth)
                    if found != self._coded:
                        raise ClipError(f"a frame is {found}, not {self._coded}")
                    yield wanted.pop(packet), frame
            except self._failures as error:
                failed = min((min(each) for each in wanted.values()), default=0)
                raise ClipError(str(getattr(error, "strerror", error)), failed) from error

    def _from_keyframe(
        self, clip: Clip, keyframe: int, wanted: Mapping[int, object]
    ) -> Iterator[tuple[int, "VideoFrame"]]:
        """The frames of the wanted packets. Every packet that goes in must come out, in order."""
        orders = clip.orders
        packets = [
            packet
            for packet in range(keyframe, max(wanted) + 1)
            if packet in wanted
            or not (clip.is_disposable(packet) or orders[packet] < orders[keyframe])
        ]
        due = sorted(packets, key=orders.__getitem__, reverse=True)
        for number in (*packets, None):
            packet = None
            if number is not None:
                data = clip.data(number)
                packet = self._new_packet(len(data))  # with the padding that decoders read into
                packet.update(data)
                packet.pts = number
            for frame in self._context.decode(packet):
                if not due or frame.pts != due[-1] or frame.is_corrupt:
                    raise ClipError("a frame is missing or corrupt")
                if (done := due.pop()) in wanted:
                    yield done, frame
            if not due:
                self._context.flush_buffers()
                return
        raise ClipError("a frame is missing")

    def pixels(self, frame: "VideoFrame", resize: Resize | None) -> Array:
        if resize is not None and not self._is_depth:
            part = cropped(frame, resize, self._orientation) if resize.fit == "crop" else frame
            if part is not None:
                return self._scaled(part, resize)
        pixels = self._orientation.apply(frame_pixels(frame, self._coded, self._reformatter))
        if resize is not None:
            pixels = resize.apply(pixels, np.empty(resize.field(self._coded).shape, pixels.dtype))
        return pixels if self._depth is None else self._depth.metres(pixels)

    def _scaled(self, frame: "VideoFrame", resize: Resize) -> Array:
        """A frame's pixels at another size. The colour conversion does the scaling."""
        _, filled = resize.boxes(*self._orientation.sides(frame.height, frame.width))
        size = self._orientation.sides(*filled.size)
        scaled = self._orientation.apply(frame_pixels(frame, self._coded, self._reformatter, size))
        if filled.size == (resize.height, resize.width):
            return scaled
        padded = np.zeros((resize.height, resize.width, 3), np.uint8)
        padded[filled] = scaled
        return padded


class _IdleDecoders(threading.local):
    """Each thread keeps the few decoders that it used last, since opening one takes long."""

    def __init__(self) -> None:
        self._decoders: dict[_DecoderSettings, _ClipDecoder] = {}

    def take(self, settings: _DecoderSettings) -> _ClipDecoder:
        return self._decoders.pop(settings, None) or _ClipDecoder(settings)

    def put_back(self, decoder: _ClipDecoder) -> None:
        self._decoders[decoder.settings] = decoder
        if len(self._decoders) > _MAX_IDLE_DECODERS:
            del self._decoders[next(iter(self._decoders))]

    def clear(self) -> None:
        self._decoders.clear()


_idle = _IdleDecoders()
os.register_at_fork(after_in_child=_idle.clear)
