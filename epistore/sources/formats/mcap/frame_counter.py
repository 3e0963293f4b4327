"""Noticing that a frame of an H.264 stream was lost.

FFmpeg paints over such a loss and reports nothing, so the frames up to the next keyframe would be
wrong in silence. Sections are those of ITU-T H.264.
"""

_SLICE, _IDR_SLICE, _SEQUENCE_SETTINGS = 1, 5, 7
_PROFILES_WITH_CHROMA = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_HEADER_BYTES = {_SLICE: 32, _IDR_SLICE: 32, _SEQUENCE_SETTINGS: 2048}


class FrameCounter:
    """Follows `frame_num`, which goes up by one after each frame that others refer to."""

    def __init__(self) -> None:
        self._plane_bits = self._counter_bits = self._last = 0

    def follows_a_loss(self, packet: bytes) -> bool:
        """Whether a frame was lost just before this packet. Give it every packet in order. Raises
        ValueError if a header is cut off."""
        for unit in filter(None, packet.split(b"\0\0\1")[1:]):
            if (kind := unit[0] & 0x1F) not in _HEADER_BYTES:
                continue
            bits = _Bits(unit[1 : _HEADER_BYTES[kind]])
            if kind == _SEQUENCE_SETTINGS:
                self._read_settings(bits)
            elif self._counter_bits:
                for _ in range(3):  # 7.3.3: the first block, the slice's type, its settings
                    bits.code()
                bits.take(self._plane_bits)
                number = bits.take(self._counter_bits)
                step = (number - self._last) % 2**self._counter_bits
                if unit[0] & 0x60:
                    self._last = number
                return kind == _SLICE and step > 1
        return False

    def _read_settings(self, bits: "_Bits") -> None:
        """Reads a sequence parameter set (7.3.2.1.1) as far as the width of `frame_num`."""
        profile = bits.take(24) >> 16
        bits.code()
        self._plane_bits = 0
        if profile in _PROFILES_WITH_CHROMA:
            if is_444 := bits.code() == 3:
                self._plane_bits = 2 * bits.take(1)
            bits.code(), bits.code(), bits.take(1)  # the bit depths, and a flag
            for matrix in range((12 if is_444 else 8) * bits.take(1)):
                scale = 8
                for _ in range((16 if matrix < 6 else 64) * bits.take(1)):
                    change = bits.code()
                    scale += (change + 1) // 2 if change % 2 else -change // 2
                    if scale % 256 == 0:
                        break
        self._counter_bits = min(bits.code() + 4, 16)


class _Bits:
    def __init__(self, data: bytes) -> None:
        data = data.replace(b"\0\0\3", b"\0\0")  # the byte that keeps a start code from forming
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def take(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise ValueError("a header of its video is cut off")
        taken = self._value >> self._left
        self._value ^= taken << self._left
        return taken

    def code(self) -> int:
        """9.1: an Exp-Golomb code has as many digits after its first 1 as zeros before it."""
        return self.take(2 * (self._left - self._value.bit_length()) + 1) - 1
