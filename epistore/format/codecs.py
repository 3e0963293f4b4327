"""The codecs of frames. But for video, each chunk that they make holds exactly one frame."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from numcodecs import blosc, zstd

from epistore.core.rows import Array, as_bytes
from epistore.format import batch_decoding
from epistore.format.disk import Bytes
from epistore.format.h264 import encode_h264

JPEG_QUALITY = 90
# At this level Blosc keeps a frame of up to 256 KiB in one block, so that chunks can be joined.
# It is part of the format: a reader accepts only the exact metadata that a writer makes.
_LZ4_LEVEL = 9

# As zarr-python sets it. Blosc's own threads share one lock and double the time of a small frame.
blosc.use_threads = False


@dataclass(frozen=True)
class Codec:
    name: str
    zarr_codecs: Callable[[int], list[dict[str, Any]]]
    """The Zarr metadata, given the size of one value."""
    encode: Callable[[Array], Bytes]
    decode_into: Callable[[Bytes, Array], None]
    """Fills a contiguous frame whole, or raises ValueError or RuntimeError.

    All three libraries accept a chunk smaller than the buffer and leave the rest stale.
    """
    decode_joined: Callable[[Sequence[memoryview], Array, Array], bool] | None = None
    """Fills contiguous frames, a chunk each, in one call, or returns False."""
    format: int = 1
    """The format version of a part that is written with it."""


def _copy_into(chunk: Bytes, frame: Array) -> None:
    as_bytes(frame)[:] = np.frombuffer(chunk, np.uint8)


def _zstd(frame: Array) -> bytes:
    chunk: bytes = zstd.compress(as_bytes(frame), 1)
    return chunk


def _zstd_into(chunk: Bytes, frame: Array) -> None:
    _check_size(batch_decoding.zstd_content_size(chunk), frame)
    zstd.decompress(chunk, as_bytes(frame))


def _lz4(frame: Array) -> bytes:
    chunk: bytes = blosc.compress(as_bytes(frame), b"lz4", _LZ4_LEVEL, blosc.NOSHUFFLE, 0)
    return chunk


def _lz4_into(chunk: Bytes, frame: Array) -> None:
    if len(chunk) < 16:
        raise ValueError("the chunk is too short")
    size, _, stored = struct.unpack("<3I", bytes(chunk[4:16]))
    if stored != len(chunk):  # Blosc trusts this, and would read past the chunk
        raise ValueError(f"the chunk claims {stored} bytes and has {len(chunk)}")
    _check_size(size, frame)
    blosc.decompress(chunk, as_bytes(frame))


def encode_jpeg(frame: Array, quality: int = JPEG_QUALITY) -> bytes:
    colorspace, subsampling = ("RGB", "444") if frame.shape[2] == 3 else ("GRAY", "Gray")
    pixels = np.ascontiguousarray(frame)
    chunk: bytes = simplejpeg.encode_jpeg(pixels, quality, colorspace, subsampling)
    return chunk


def _jpeg_into(chunk: Bytes, frame: Array) -> None:
    colorspace = "RGB" if frame.shape[-1] == 3 else "GRAY"
    pixels = simplejpeg.decode_jpeg(chunk, colorspace=colorspace, buffer=frame)
    if pixels.shape != frame.shape[-3:]:
        raise ValueError(f"the image is {pixels.shape}, not {frame.shape[-3:]}")


def _clip(frame: Array) -> bytes:
    return next(encode_h264([frame]))


def _needs_clip(chunk: Bytes, frame: Array) -> None:
    raise ValueError("a chunk of video holds many frames: decode it as a Clip")


def _check_size(size: int, frame: Array) -> None:
    if size != frame.nbytes:
        raise ValueError(f"the chunk holds {size} bytes, not {frame.nbytes}")


_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}


def _blosc(itemsize: int) -> dict[str, Any]:
    settings = {"cname": "lz4", "clevel": _LZ4_LEVEL, "shuffle": "noshuffle", "blocksize": 0}
    return {"name": "blosc", "configuration": {**settings, "typesize": itemsize}}


RAW = Codec("raw", lambda _: [_BYTES], as_bytes, _copy_into)
ZSTD = Codec("zstd", lambda _: [_BYTES, _ZSTD], _zstd, _zstd_into, batch_decoding.zstd_into)
LZ4 = Codec(
    "lz4", lambda itemsize: [_BYTES, _blosc(itemsize)], _lz4, _lz4_into, batch_decoding.lz4_into
)
JPEG = Codec("jpeg", lambda _: [{"name": "imagecodecs_jpeg"}], encode_jpeg, _jpeg_into)
CODECS = {codec.name: codec for codec in (RAW, ZSTD, LZ4, JPEG)}
VIDEO = Codec("video", lambda _: [{"name": "epistore.video"}], _clip, _needs_clip, format=3)
