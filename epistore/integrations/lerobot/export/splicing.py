"""Letting groups that epistore encodes stand among those of another encoder's H.264.

An MP4 file may declare several sets of decoder settings, and each frame names its own by number.
So the new groups get a number that the others do not use. See ISO/IEC 14496-15, section 5.3.3.
"""

import re

from epistore.core.clips import Packet

SETTINGS_NUMBER = 31

_UP_TO_HIGH = (66, 77, 88, 100)  # the profiles of 8-bit colour at half the resolution
_HIGH_PROFILE_TAIL = b"\xfd\xf8\xf8\x00"


def joint_extradata(theirs: bytes, ours: bytes) -> bytes | None:
    """An `avcC` record with both. None unless theirs is the usual one, with one set numbered 0."""
    if len(theirs) < 8 or (theirs[0], theirs[4] & 3, theirs[5] & 0x1F) != (1, 3, 1):
        return None
    end = 8 + int.from_bytes(theirs[6:8])
    sequence, pictures = theirs[8:end], theirs[end : end + 1]
    picture = theirs[end + 3 : end + 3 + int.from_bytes(theirs[end + 1 : end + 3])]
    if pictures != b"\1" or len(sequence) < 5 or len(picture) < 2:
        return None
    if sequence[1] not in _UP_TO_HIGH or not sequence[4] & picture[1] & 0x80:  # the bit 1 codes 0
        return None
    new_sequence, new_picture = _units(ours)[:2]
    level = max(sequence[3], new_sequence[3])
    head = bytes([1, _UP_TO_HIGH[-1], 0, level, 0xFF, 0xE2])
    sets = _framed([sequence, new_sequence], 2) + b"\2" + _framed([picture, new_picture], 2)
    return head + sets + _HIGH_PROFILE_TAIL


def with_lengths(packet: Packet) -> Packet:
    """epistore's packet, whose units follow start codes, as such a record has them."""
    return packet._replace(data=_framed(_units(packet.data), 4))


def _units(data: bytes) -> list[bytes]:
    return re.split(b"\0\0+\1", data)[1:]


def _framed(units: list[bytes], width: int) -> bytes:
    return b"".join(len(unit).to_bytes(width) + unit for unit in units)
