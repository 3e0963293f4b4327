"""Which packets of a video file some frames need, and whether they can be kept as they are.

A tick is a time in the units of the file's own clock.
"""

import zlib
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.clips import CLIP_BYTES, Clip, Packet, Stream, VideoCodec, keyframes_for
from epistore.core.colours import DepthScale
from epistore.core.orientation import Orientation
from epistore.core.rows import Array
from epistore.sources.containers.bitstreams import READERS, Headers

if TYPE_CHECKING:
    import av


class CannotKeepError(Exception):
    """Says why these frames might not decode to the same pixels away from their file."""


class PacketEntry(NamedTuple):
    tick: int
    size: int
    headers: Headers


class ClipPlan(NamedTuple):
    stream: Stream
    packets: range
    ticks: list[int]
    """The tick of each step's frame."""


class PacketTable:
    """A stretch of a file's packets, in the order of decoding, without their bytes.

    It lists those too that an edit list hides, since others may refer to them.
    """

    def __init__(self, stream: "av.VideoStream") -> None:
        context = stream.codec_context
        self.entries: list[PacketEntry] = []
        self.has_open_h264_groups = False
        self._codec = context.codec.canonical_name
        self._extradata = context.extradata or b""
        self._colours = int(context.colorspace), int(context.color_range)
        self._obstacle = ""
        if self._codec not in READERS:
            self._obstacle = f"a store cannot hold {self._codec} video"
        elif stream.container.format.name == "avi" and context.has_b_frames:
            self._obstacle = "an AVI file does not say in which order B-frames are shown"

    def add(self, packet: "av.Packet[av.VideoStream]") -> None:
        if packet.pts is None:
            if packet.size:
                self._obstacle = "some packets have no time"
            return
        headers = Headers()
        if hasattr(packet, "has_sidedata") and packet.has_sidedata("new_extradata"):  # PyAV 16
            self._obstacle = "the file changes its encoding midway"
        if self._codec in READERS:
            try:
                headers = READERS[self._codec](bytes(packet), self._extradata)
            except (ValueError, IndexError) as error:
                self._obstacle = str(error) if type(error) is ValueError else "a packet is cut off"
        self.has_open_h264_groups |= packet.is_keyframe and headers.continues
        headers = headers._replace(is_key=headers.is_key and packet.is_keyframe)
        self.entries.append(PacketEntry(packet.pts, packet.size, headers))

    def plan(
        self, ticks: Array, depth: DepthScale | None, orientation: Orientation
    ) -> list[ClipPlan]:
        """The clips of the frames at these ascending ticks."""
        if self._obstacle:
            raise CannotKeepError(self._obstacle)
        all_ticks, by_tick, keyframes, offsets = self._arrays
        shown = by_tick[np.searchsorted(all_ticks, ticks, sorter=by_tick)]
        starts = keyframes[shown]
        if starts.min() < 0:
            raise CannotKeepError("some frames have no keyframe from which they decode exactly")
        if (np.diff(starts) < 0).any() or (np.diff(ticks) < 0).any():
            raise CannotKeepError("its frames are out of order")
        cuts, is_av1 = [0], self._codec == "av1"
        for step in (np.flatnonzero(np.diff(starts)) + 1).tolist():
            first, key = starts[cuts[-1]], starts[step]
            is_full = offsets[key] - offsets[first] >= CLIP_BYTES
            settings = {self.entries[at].headers.parameters for at in (first, key)}
            if is_full or (is_av1 and len(settings) > 1):
                cuts.append(step)
        spans = [
            (range(starts[a], shown[a:b].max() + 1), ticks[a:b].tolist())
            for a, b in pairwise([*cuts, len(ticks)])
        ]
        # A keyframe's settings stay in the decoder, so all clips are judged together. Only a
        # keyframe of AV1 always replaces all of them.
        shared = None if is_av1 else self._parameters(range(starts[0], shown.max() + 1))
        codec, plans = cast(VideoCodec, self._codec), []
        for packets, clip_ticks in spans:
            parameters = self._parameters(packets) if shared is None else shared
            stream = Stream(
                codec, self._extradata, *self._colours, parameters, depth, None, *orientation
            )
            plans.append(ClipPlan(stream, packets, clip_ticks))
        if any(offsets[plan.packets.stop] - offsets[plan.packets.start] >> 31 for plan in plans):
            raise CannotKeepError("its keyframes are gigabytes apart")
        return plans

    def clip(self, plan: ClipPlan, datas: Iterable[bytes]) -> Clip:
        entries = self.entries[plan.packets.start : plan.packets.stop]
        packets = [
            Packet(data, entry.tick, entry.headers.is_key, entry.headers.is_disposable)
            for entry, data in zip(entries, datas, strict=False)
        ]
        return Clip.pack(plan.stream, packets, plan.ticks)

    @cached_property
    def _arrays(self) -> tuple[Array, Array, Array, Array]:
        """Each packet's tick, the packets by tick, each one's keyframe, and the bytes before it."""
        ticks = np.array([entry.tick for entry in self.entries])
        if len(np.unique(ticks)) < len(ticks):
            raise CannotKeepError("some packets have the same time")
        keyframes = keyframes_for(ticks, np.array([entry.headers.is_key for entry in self.entries]))
        offsets = np.cumsum([0, *(entry.size for entry in self.entries)])
        return ticks, np.argsort(ticks), keyframes, offsets

    def _parameters(self, packets: range) -> int:
        """A checksum of the decoder's settings in these packets, or 0 if the extradata has them
        all. Decoding may start at any keyframe, so all keyframes must carry the same ones."""
        entries = self.entries[packets.start : packets.stop]
        found = {each for entry in entries for each in entry.headers.parameters}
        if all(each in self._extradata for each in found):
            return 0
        if any(set(e.headers.parameters) != found for e in entries if e.headers.is_key):
            raise CannotKeepError("its encoding changes within an episode")
        return zlib.crc32(b"".join(sorted(found)))
