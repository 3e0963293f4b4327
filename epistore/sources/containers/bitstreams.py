"""What a video packet's own headers say about it.

A container's keyframe flag is not enough: it also marks frames from which a decoder only slowly
recovers the picture. FFmpeg tells the rest only by decoding.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_START_CODE = b"\0\0\1"
_RECOVERY_POINT = 6
_AV1_FRAMES = (3, 6)


class Headers(NamedTuple):
    is_key: bool = False
    """Decoding from here gives exactly the pixels that decoding from the start gives."""
    is_disposable: bool = False
    """No other frame refers to this one."""
    parameters: tuple[bytes, ...] = ()
    """Settings for the decoder, which last beyond this packet."""
    continues: bool = False
    """For H.264: the frame is no IDR frame, so its headers may name frames that came before it."""


def _h264(data: bytes, extradata: bytes) -> Headers:
    """The headers of an H.264 packet (ITU-T H.264, section 7.3.1)."""
    is_key, is_disposable, parameters, continues = False, True, [], False
    for unit in _units(data, extradata, length_at=4):
        kind = unit[0] & 0x1F
        is_key = is_key or kind == 5 or (kind == 6 and _recovers_at_once(bytes(unit[1:])))
        is_disposable = is_disposable and not unit[0] & 0x60 and kind not in (10, 11)
        continues = continues or kind == 1
        if kind in (7, 8):
            parameters.append(bytes(unit))
    return Headers(is_key, is_disposable, tuple(parameters), continues)


def _recovers_at_once(messages: bytes) -> bool:
    """Whether a recovery point, as it starts an open group, promises exact frames from here on."""
    at = 0
    while at + 2 < len(messages) and 0xFF not in messages[at : at + 2]:
        if messages[at] == _RECOVERY_POINT:
            return messages[at + 2] >> 6 == 0b11  # no frames to wait for, and an exact match
        at += 2 + messages[at + 1]
    return False


def _hevc(data: bytes, extradata: bytes) -> Headers:
    """The headers of an H.265 packet (ITU-T H.265, table 7-1)."""
    kinds = [(unit[0] >> 1 & 0x3F, unit) for unit in _units(data, extradata, length_at=21)]
    # A higher temporal layer may refer to a frame that its own layer does not.
    has_one_layer = extradata[:1] == b"\1" and extradata[21] >> 3 & 7 == 1
    return Headers(
        any(16 <= kind <= 21 for kind, _ in kinds),
        has_one_layer and all(kind in (0, 2, 4, 6, 8, 35, 39, 40) for kind, _ in kinds),
        tuple(bytes(unit) for kind, unit in kinds if 32 <= kind <= 34),
    )


def _units(data: bytes, extradata: bytes, length_at: int) -> Iterator[bytes | memoryview]:
    """A packet's NAL units, which follow either their lengths or start codes."""
    if extradata[:1] != b"\1":
        yield from filter(None, (unit.rstrip(b"\0") for unit in data.split(_START_CODE)))
        return
    view, at, width = memoryview(data), 0, (extradata[length_at] & 3) + 1
    while at < len(data):
        start = at + width
        at = start + int.from_bytes(data[at:start])
        if not start < at <= len(data):
            raise ValueError("a packet is malformed")
        yield view[start:at]


def _av1(data: bytes, extradata: bytes) -> Headers:
    """The headers of an AV1 packet (section 5.9.2 of its specification)."""
    parameters = []
    for kind, unit in _av1_units(data):
        if kind == 1:
            parameters.append(bytes(unit))
        elif kind in _AV1_FRAMES:  # is it new, a keyframe and shown?
            return Headers(bool(parameters) and unit[0] >> 4 == 1, False, tuple(parameters))
    raise ValueError("a packet has no frame")


def _av1_units(data: bytes) -> Iterator[tuple[int, memoryview]]:
    """The type and content of each OBU (section 5.3)."""
    at = 0
    while at < len(data):
        kind, has_size = data[at] >> 3 & 0xF, data[at] & 2
        at += 2 if data[at] & 4 else 1
        size, shift, goes_on = (0, 0, True) if has_size else (len(data) - at, 0, False)
        while goes_on:
            size, goes_on = size | (data[at] & 0x7F) << shift, data[at] > 0x7F
            at, shift = at + 1, shift + 7
        yield kind, memoryview(data)[at : at + size]
        at += size


def _vp9(data: bytes, extradata: bytes) -> Headers:
    """The headers of a VP9 packet (section 6.2 of its specification). A keyframe's first bytes give
    its colours and size."""
    is_key = data[0] & 0xCE == 0x82 and data[1:4] == b"\x49\x83\x42"
    return Headers(is_key, False, (data[:8],) if is_key else ())


def _mpeg4(data: bytes, extradata: bytes) -> Headers:
    """The headers of an MPEG-4 packet (ISO/IEC 14496-2, section 6.2)."""
    before, *frames = data.split(_START_CODE + b"\xb6")
    if len(frames) != 1:
        raise ValueError("its B-frames are packed into other frames' packets")
    settings, kind = before.partition(_START_CODE + b"\xb3")[0], frames[0][0] >> 6
    return Headers(kind == 0, kind == 2 and not settings, (settings,) if settings else ())


READERS: dict[str, Callable[[bytes, bytes], Headers]] = {
    "h264": _h264,
    "hevc": _hevc,
    "av1": _av1,
    "vp9": _vp9,
    "mpeg4": _mpeg4,
}
"""The reader of each codec's headers. It takes a packet and the extradata, and may raise ValueError
or IndexError."""


def has_unshown_frames(codec: str, packets: Iterable[bytes]) -> bool:
    """Whether these packets may hold the picture of a frame that comes after them.

    AV1 and VP9 send a later picture ahead, hidden in another frame's packet.
    """
    if codec == "vp9":  # such a packet ends with an index of its frames
        return any(data[-1] & 0xE0 == 0xC0 for data in packets)
    if codec != "av1":
        return False
    units = (unit for data in packets for unit in _av1_units(data))
    try:
        firsts = [unit[0] for kind, unit in units if kind in _AV1_FRAMES]
    except IndexError:  # there is no telling what a malformed packet holds
        return True
    # The first bit says that a hidden frame is shown now, and the fourth that a new one is.
    return sum(not first & 0x90 for first in firsts) > sum(first >> 7 for first in firsts)
