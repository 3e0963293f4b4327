"""A clip: the video packets of some consecutive steps, with all that is needed to decode them.

A clip stands alone, so it is copied between stores as plain bytes. docs/format.md has the layout.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple, Self

import google_crc32c
import msgspec
import numpy as np

from epistore.core.colours import DepthScale
from epistore.core.orientation import Orientation, Turns
from epistore.core.rows import Array

VideoCodec = Literal["h264", "hevc", "av1", "vp9", "mpeg4"]

CLIP_BYTES = 2**21
"""A clip of this size ends at the next keyframe, so a long episode is never in memory whole."""

_HEADER = struct.Struct("<4I")  # the checksum, the steps, the packets, the stream's bytes
_CRC_BYTES = 4
_KEY, _DISPOSABLE = 1, 2


class ClipError(ValueError):
    """A clip that is damaged or does not decode. `step` counts from the clip's first."""

    def __init__(self, cause: str, step: int = 0) -> None:
        super().__init__(cause)
        self.step = step


class Stream(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How to set up a decoder. Clips with equal streams can share one."""

    codec: VideoCodec
    extradata: bytes = b""
    colorspace: int = 2
    color_range: int = 0
    """FFmpeg's numbers, as the container gave them. Tags within the packets come first."""
    parameters: int = 0
    """A checksum of the settings that each keyframe carries in place of those in `extradata`."""
    depth: DepthScale | None = None
    crf: int | None = None
    """Set if epistore encoded it."""
    turns: Turns = 0
    is_mirrored: bool = False

    @property
    def orientation(self) -> Orientation:
        return Orientation(self.turns, self.is_mirrored)


class Packet(NamedTuple):
    """One encoded frame. Packets are listed in the order of decoding."""

    data: bytes
    order: int
    """Frames are shown in ascending order of this."""
    is_key: bool
    """Decoding can start here, for this frame and all that are shown after it."""
    is_disposable: bool
    """No other frame refers to it."""


class Clip:
    """A view of a clip's bytes. Nothing is copied, so a clip is cheap to make for each read."""

    def __init__(self, content: bytes | memoryview) -> None:
        self.content = view = memoryview(content)
        if len(view) < _HEADER.size:
            raise ClipError("the clip is cut off")
        crc, steps, packets, stream_bytes = _HEADER.unpack_from(view)
        sizes = (4 * steps, 4 * packets + 4, 4 * packets, 4 * packets, packets, stream_bytes)
        a, b, c, d, e, f, end = accumulate(sizes, initial=_HEADER.size)
        if end > len(view) or not steps or _crc(view[_CRC_BYTES:end]) != crc:
            raise ClipError("the clip's table fails its checksum")
        self.shown = view[a:b].cast("I")
        """For each step, the number of the packet that it shows."""
        self._edges, self._crcs = view[b:c].cast("I"), view[d:e].cast("I")
        self.orders = view[c:d].cast("I")
        self._flags = view[e:f]
        self.stream = _parse_stream(bytes(view[f:end]))
        self._data_start = end

    @classmethod
    def pack(cls, stream: Stream, packets: Sequence[Packet], shown: Iterable[int]) -> Self:
        """`shown` has the `order` of each step's frame. Packets that no step needs are left out."""
        shown = list(shown)
        wanted = set(shown)
        packets = [each for each in packets if each.order in wanted or not each.is_disposable]
        number_of = {packet.order: number for number, packet in enumerate(packets)}
        numbers = [
            *(number_of[order] for order in shown),
            *accumulate((len(packet.data) for packet in packets), initial=0),
            *np.argsort(np.argsort([packet.order for packet in packets])).tolist(),
            *(google_crc32c.value(packet.data) for packet in packets),
        ]
        flags = bytes(_KEY * each.is_key + _DISPOSABLE * each.is_disposable for each in packets)
        settings = msgspec.json.encode(stream)
        counts = struct.pack("<3I", len(shown), len(packets), len(settings))
        table = b"".join([counts, np.array(numbers, "<u4").tobytes(), flags, settings])
        crc = google_crc32c.value(table).to_bytes(_CRC_BYTES, "little")
        return cls(b"".join([crc, table, *(packet.data for packet in packets)]))

    def __len__(self) -> int:
        return len(self.shown)

    def data(self, packet: int) -> bytes:
        """A packet's bytes. They are checked, since a decoder would paint over most damage."""
        data = bytes(self.content[slice(*self.byte_range(packet, packet))])
        if not data or google_crc32c.value(data) != self._crcs[packet]:
            raise ClipError("a packet fails its checksum")
        return data

    def byte_range(self, first: int, last: int) -> tuple[int, int]:
        """Where the packets from `first` to `last` lie in the clip."""
        return self._data_start + self._edges[first], self._data_start + self._edges[last + 1]

    def packets(self, numbers: Iterable[int] | None = None) -> list[Packet]:
        return [
            Packet(self.data(n), self.orders[n], bool(self._flags[n] & _KEY), self.is_disposable(n))
            for n in (range(len(self.orders)) if numbers is None else numbers)
        ]

    def is_disposable(self, packet: int) -> bool:
        return bool(self._flags[packet] & _DISPOSABLE)

    def keyframe_for(self, packet: int) -> int:
        """Where decoding starts. A frame that is shown before its keyframe needs the one before."""
        flags, orders = self._flags, self.orders
        for earlier in range(packet, -1, -1):
            if flags[earlier] & _KEY and orders[earlier] <= orders[packet]:
                return earlier
        raise ClipError("a frame has no keyframe")

    def group_starts(self) -> list[int]:
        """The first step, and each that is decoded from another keyframe than the one before."""
        starts = keyframes_for(np.asarray(self.orders), np.asarray(self._flags) & _KEY)
        steps: list[int] = np.flatnonzero(
            np.diff(starts[np.asarray(self.shown)], prepend=-2)
        ).tolist()
        return steps

    def between(self, start: int, stop: int) -> "Clip":
        """The steps `start:stop`, with their packets as they are."""
        if (start, stop) == (0, len(self)):
            return self
        shown = self.shown[start:stop].tolist()
        packets = self.packets(range(self.keyframe_for(shown[0]), max(shown) + 1))
        return Clip.pack(self.stream, packets, (self.orders[packet] for packet in shown))

    @property
    def keyframes(self) -> int:
        return int(np.count_nonzero(np.asarray(self._flags) & _KEY))

    @property
    def lead_in(self) -> int:
        """How many other frames are decoded to reach a step, added up over all steps."""
        flags, shown = np.asarray(self._flags), np.asarray(self.shown)
        starts = keyframes_for(np.asarray(self.orders), flags & _KEY)
        needed_before = np.concatenate([[0], np.cumsum(flags & _DISPOSABLE == 0)])
        return int((needed_before[shown] - needed_before[starts[shown]]).sum())


def keyframes_for(orders: Array, is_key: Array) -> Array:
    """`Clip.keyframe_for` of all packets at once, and -1 where there is none."""
    latest = np.maximum.accumulate(np.where(is_key, np.arange(len(orders)), -1))
    starts = latest.copy()
    while (early := (starts >= 0) & (orders < orders[starts])).any():
        starts[early] = np.append(-1, latest)[starts[early]]
    return starts


def _crc(view: memoryview) -> int:
    crc: int = google_crc32c.value(bytes(view))
    return crc


@lru_cache(maxsize=64)
def _parse_stream(settings: bytes) -> Stream:
    try:
        return msgspec.json.decode(settings, type=Stream)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ClipError(f"the clip's stream is of an unknown kind: {error}") from error
