"""A camera whose messages each hold one packet of a video stream."""

import re
import zlib
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from epistore.core import clips
from epistore.core.clips import Clip, ClipError, Packet, VideoCodec, keyframes_for
from epistore.core.colours import video_field
from epistore.core.fields import Field
from epistore.core.images import MAX_PIXELS
from epistore.core.rows import Array
from epistore.core.video import EncodedVideo, decode
from epistore.sources.containers.bitstreams import READERS
from epistore.sources.containers.video_rows import VideoRows
from epistore.sources.formats.mcap.decoding import MessageValues
from epistore.sources.formats.mcap.frame_counter import FrameCounter
from epistore.sources.formats.mcap.grid import MessageStream, max_age
from epistore.sources.formats.mcap.images import payload_of
from epistore.sources.formats.mcap.options import McapOptions
from epistore.sources.formats.mcap.topics import Topic
from epistore.sources.source import Note

# What a format or an encoder's name contains, such as "h265" or "libx264".
_CODECS: dict[str, VideoCodec] = {
    "264": "h264", "265": "hevc", "hevc": "hevc", "av1": "av1", "vp9": "vp9",
}  # fmt: skip
_START_CODE = b"\0\0\1"
_UNIT_START = re.compile(_START_CODE + b"(.)", re.DOTALL)
_SAMPLED_PACKETS = 16
_GAP_INTERVALS = 1.5
_REORDERED_FRAMES = 17  # a frame may come before as many as 16 B-frames that are shown earlier


def codec_of(values: MessageValues) -> VideoCodec | None:
    name = str(values.get("format", values.get("encoding"))).lower()
    return next((codec for sign, codec in _CODECS.items() if sign in name), None)


class TopicVideo:
    """The video on a topic: an index of the packets that can be decoded, in the file's order."""

    def __init__(self, topic: Topic, codec: VideoCodec, options: McapOptions, note: Note) -> None:
        self.topic, self._codec = topic, codec
        self._missing_settings: dict[int, bytes] = {}
        """By message, the decoder's settings where a keyframe came without them."""
        self._first_keyframe_by_settings: dict[bytes, int] = {}
        """For each set of settings, the first keyframe under it."""
        self._numbers, self._is_key, self._sizes, is_break = self._scan()
        self._settings = clips.Stream(
            codec, parameters=zlib.crc32(b"".join(self._first_keyframe_by_settings))
        )
        count, times = len(self._numbers), topic.times[self._numbers]
        # Many packets may have been lost in a silence, which a counter that wraps need not show.
        is_break[1:] |= np.diff(times) > max_age(topic, times, options)
        self._keep_decodable(is_break)
        self.field = self._find_field()
        if codec != "h264":
            self._keep_decodable(self._failures_after_gaps())
        self._decode_samples()
        if len(self._numbers) < count:
            note(
                f"{topic.name}: frames are left out until a keyframe, where the video starts "
                "without one or some of it was lost"
            )
        self.stream = MessageStream(topic, self._numbers, options, _REORDERED_FRAMES)

    def rows(self, step_times: Array) -> EncodedVideo:
        shown = np.searchsorted(self._numbers, self.stream.numbers_at(step_times))
        return VideoRows(shown, self.field, self.frames, self.clips)

    def clips(self, shown: Array) -> Iterator[Clip]:
        """The clips for steps that show the packets at these positions."""
        starts, cuts = self._keyframes[shown], [0]
        for step in (np.flatnonzero(np.diff(starts)) + 1).tolist():
            size = self._offsets[starts[step]] - self._offsets[starts[cuts[-1]]]
            if size >= clips.CLIP_BYTES:
                cuts.append(step)
        for a, b in pairwise([*cuts, len(shown)]):
            packets = [self._packet(at) for at in range(starts[a:b].min(), shown[a:b].max() + 1)]
            yield Clip.pack(self._settings, packets, self._orders[shown[a:b]].tolist())

    def frames(self, shown: Array) -> Iterator[Array]:
        try:
            yield from self._decoded(shown)
        except ClipError as error:
            cause = (
                f"the video does not decode ({error}). Each message must hold one whole "
                "frame, and with B-frames, its time must be when that frame is shown"
            )
            raise self.topic.fault(int(self._numbers[shown[error.step]]), cause) from error

    def _decoded(self, shown: Array) -> Iterator[Array]:
        done = 0
        for clip in self.clips(shown):
            try:
                yield from (pixels for _, pixels in decode(clip, range(len(clip)), self.field))
            except ClipError as error:
                raise ClipError(str(error), done + error.step) from error
            done += len(clip)

    def _keep_decodable(self, is_break: Array) -> None:
        """Keep only the packets that a keyframe leads to, with no break on the way."""
        times = self.topic.times[self._numbers]
        is_edge = self._is_key | is_break
        usable = self._is_key[np.maximum.accumulate(np.arange(len(times)) * is_edge)]
        usable[usable] = keyframes_for(times[usable], self._is_key[usable]) >= 0
        if not usable.any():
            raise self.topic.fault(0, "the video has no keyframe, with its settings, to start from")
        self._numbers, self._is_key = self._numbers[usable], self._is_key[usable]
        self._sizes = self._sizes[usable]
        self._orders = np.argsort(np.argsort(times[usable], kind="stable"))
        self._keyframes = keyframes_for(self._orders, self._is_key)
        self._offsets = np.cumsum(np.append(0, self._sizes))

    def _failures_after_gaps(self) -> Array:
        """For each packet, whether it fails to decode. Only those near a gap in time, where a
        message may be missing, are tried."""
        by_time = np.argsort(self._orders)
        gaps = np.diff(self.topic.times[self._numbers[by_time]])
        failures = np.zeros(len(by_time), bool)
        late = by_time[1:][gaps > _GAP_INTERVALS * np.median(gaps)] if len(gaps) else by_time[:0]
        for keyframe in np.unique(self._keyframes[late]):
            group = by_time[self._keyframes[by_time] == keyframe]
            try:
                deque(self._decoded(group), 0)
            except ClipError as error:
                failures[group[error.step :]] = True
        return failures

    def _scan(self) -> tuple[Array, Array, Array, Array]:
        """Each frame's message, whether it is a keyframe, its size, and if it follows a loss."""
        found, counter = array("q"), FrameCounter()
        settings: dict[int, bytes] = {}
        for number in range(self.topic.count):
            values = self.topic.values(number)
            try:
                data = payload_of(values)
                has_frame = self._has_frame(data)
                headers = READERS[self._codec](data, b"")
                is_break = self._codec == "h264" and counter.follows_a_loss(data)
            except (ValueError, IndexError) as error:
                raise self.topic.fault(number, str(error)) from error
            own: dict[int, bytes] = {}
            for unit in headers.parameters:
                kind = self._kind(unit[0])
                own[kind] = own.get(kind, b"") + _START_CODE + unit
            settings |= own
            if is_key := headers.is_key and bool(settings):
                in_force = b"".join(settings[kind] for kind in sorted(settings))
                self._first_keyframe_by_settings.setdefault(in_force, number)
                if own != settings:
                    self._missing_settings[number] = in_force
            if has_frame and number >= self.topic.untimed_count:
                found.extend((number, is_key, len(data), is_break))
        numbers, keys, sizes, breaks = np.array(found, np.int64).reshape(-1, 4).T
        return numbers, keys.astype(bool), sizes, breaks.astype(bool)

    def _kind(self, first_byte: int) -> int:
        """The type of a NAL unit. The other codecs have one kind of settings."""
        return {"h264": first_byte & 0x1F, "hevc": first_byte >> 1 & 0x3F}.get(self._codec, 0)

    def _has_frame(self, data: bytes) -> bool:
        if self._codec not in ("h264", "hevc"):
            return True
        if data and not data.startswith((_START_CODE, b"\0" + _START_CODE)):
            raise ValueError("its video is not in Annex B, with start codes")
        slices = range(1, 6) if self._codec == "h264" else range(32)
        return any(self._kind(unit[1][0]) in slices for unit in _UNIT_START.finditer(data))

    def _packet(self, at: int) -> Packet:
        number = int(self._numbers[at])
        data = self._missing_settings.get(number, b"") + payload_of(self.topic.values(number))
        return Packet(data, int(self._orders[at]), bool(self._is_key[at]), False)

    def _first_keyframes(self) -> list[int]:
        """The positions of the first keyframe, and of the first under each set of settings."""
        is_first = np.isin(self._numbers, list(self._first_keyframe_by_settings.values()))
        return sorted({0, *np.flatnonzero(is_first).tolist()})

    def _find_field(self) -> Field:
        field = self._field_at(0)
        for at in self._first_keyframes()[1:]:
            if (other := self._field_at(at)) != field:
                cause = f"the video changes from {field} to {other}"
                raise self.topic.fault(int(self._numbers[at]), cause)
        return field

    def _decode_samples(self) -> None:
        """Decode a few frames, since an ingest that keeps the video decodes no others."""
        for at in self._first_keyframes():
            stretch = np.arange(at, min(at + _SAMPLED_PACKETS, len(self._numbers)))
            stretch = stretch[self._orders[stretch] >= self._orders[at]]
            deque(self.frames(stretch[np.argsort(self._orders[stretch])]), 0)

    def _field_at(self, keyframe: int) -> Field:
        import av

        context = av.CodecContext.create("libdav1d" if self._codec == "av1" else self._codec, "r")
        assert isinstance(context, av.VideoCodecContext)
        context.options, context.thread_count = {"max_pixels": str(MAX_PIXELS)}, 1
        data = self._packet(keyframe).data
        packet = av.Packet(len(data))  # with the padding that decoders read into
        packet.update(data)
        try:
            [frame] = context.decode(packet) + context.decode(None)
        except (av.FFmpegError, ValueError) as error:
            number = int(self._numbers[keyframe])
            raise self.topic.fault(number, "its keyframe does not decode to one frame") from error
        return video_field(frame.format, frame.height, frame.width)
