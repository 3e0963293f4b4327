"""Decoding the chunks of many frames in one call.

A call per small frame costs more than the decoding, and threads then queue for the interpreter's
lock. `pieces` hold the chunks end to end, and `sizes` is the size of each chunk. On anything
unusual these functions return False. The frames are then decoded one by one, which names damage.
"""

import struct
from collections.abc import Sequence

import numpy as np
from numcodecs import blosc, zstd

from epistore.core.rows import Array, as_bytes
from epistore.format.disk import Bytes

# Blosc 1's chunk format: a header, the offset of each block, and the blocks, each after its size.
_BLOSC_HEADER = struct.Struct("<4s3I")
_BLOSC_KIND = bytes([2, 1, 0x20, 1])  # the versions, lz4 with no shuffle, values of one byte
_ONLY_BLOCK_AT = _BLOSC_HEADER.size + 4

_ZSTD_MAX_HEADER_BYTES = 18
_CANARY = np.frombuffer(bytes.fromhex("9e3779b97f4a7c15"), np.uint8)


def lz4_into(pieces: Sequence[memoryview], sizes: Array, frames: Array) -> bool:
    """Chunks of one block each become the blocks of one chunk. Blosc checks the size of each."""
    count, frame_bytes = len(sizes), frames[0].nbytes
    expected = _BLOSC_HEADER.pack(_BLOSC_KIND, frame_bytes, frame_bytes, 0)[:12]
    if pieces[0][:12] != expected or sizes.min() <= _ONLY_BLOCK_AT + 4:
        return False
    ends = _BLOSC_HEADER.size + 4 * count + sizes.cumsum()
    if max(ends[-1], frames.nbytes) > blosc.MAX_BUFFERSIZE:
        return False
    starts = ends - sizes
    header = _BLOSC_HEADER.pack(_BLOSC_KIND, frames.nbytes, frame_bytes, ends[-1])
    whole = b"".join([header, (starts + _ONLY_BLOCK_AT).astype("<u4").tobytes(), *pieces])
    heads = _heads(whole, starts, _ONLY_BLOCK_AT + 4).view("<u4")
    is_regular = (
        (heads[:, :3] == heads[0, :3]).all()
        and (heads[:, 3] == sizes).all()
        and (heads[:, 4] == _ONLY_BLOCK_AT).all()
        and (heads[:, 5] == sizes - _ONLY_BLOCK_AT - 4).all()
    )
    if not is_regular:
        return False
    try:
        blosc.decompress(whole, as_bytes(frames))
    except RuntimeError:
        return False
    return True


def zstd_into(pieces: Sequence[memoryview], sizes: Array, frames: Array) -> bool:
    """Zstandard frames that lie end to end are a valid stream."""
    out = as_bytes(frames)
    if sizes.min() < _ZSTD_MAX_HEADER_BYTES or frames[0].nbytes < len(_CANARY):
        return False
    whole = b"".join(pieces)
    heads = _heads(whole, sizes.cumsum() - sizes, _zstd_size_field(whole).stop)
    if zstd_content_size(whole) != frames[0].nbytes or (heads != heads[0]).any():
        return False
    # numcodecs does not tell how much it wrote, and a stream can hide a chunk in a skipped frame.
    out[-len(_CANARY) :] = _CANARY
    try:
        zstd.decompress(whole, out)
    except (RuntimeError, ValueError):
        return False
    return bool((out[-len(_CANARY) :] != _CANARY).any())


def zstd_content_size(chunk: Bytes) -> int:
    """RFC 8878, section 3.1.1.1. numcodecs does not expose it."""
    if len(chunk) < 6:
        raise ValueError("the chunk is too short")
    size = bytes(chunk[_zstd_size_field(chunk)])
    return int.from_bytes(size, "little") + (256 if len(size) == 2 else 0)


def _zstd_size_field(chunk: Bytes) -> slice:
    flags = int(chunk[4])
    single_segment = flags >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    return slice(start, start + (single_segment, 2, 4, 8)[flags >> 6])


def _heads(whole: bytes, starts: Array, width: int) -> Array:
    heads: Array = np.frombuffer(whole, np.uint8)[starts[:, None] + np.arange(width)]
    return heads
