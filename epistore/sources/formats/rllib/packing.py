"""RLlib's packed values: base64 of an LZ4 frame of a pickle or, until 2019, of Arrow data."""

import base64
import struct
from collections.abc import Sequence
from typing import Any

import lz4.frame
import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.limits import MAX_RECORD_BYTES, check_expansion
from epistore.sources.containers.pickles import unpickle

_PREFIX = "BCJNG"  # LZ4's magic number in base64
_ONE_TENSOR = (0, 1, 0, 0)
_ALIGNMENT = 64
_HEADER_BYTES = 15
_BLOCK_BYTES = 2**20


def is_packed(value: object) -> bool:
    """Whether it is a packed value, and not plain text such as an episode's id."""
    if isinstance(value, bytes):
        return value.startswith(_PREFIX.encode())
    return isinstance(value, str) and value.startswith(_PREFIX)


def unpacked(value: Any, place: str) -> Any:
    """The value behind a packed one. Any other is returned as it is."""
    if not is_packed(value):
        return value
    try:
        frame = base64.b64decode(value)
        data = _decompressed(frame, place)
    except SourceError:
        raise
    except (ValueError, RuntimeError) as error:
        raise _corrupt(place, error) from error
    return _arrow_tensor(data, place) if data[:1] == b"\0" else unpickle(data, place, len(frame))


def unpacked_alike(values: Sequence[Any]) -> Array | None:
    """Packed arrays of one type and shape, stacked. None for anything else, or any damage.

    Their pickles differ only in the array's bytes, so one is unpickled and the rest are compared
    with it. Unpickling each took most of the time of reading a file of one step a row.
    """
    try:
        first = unpacked(values[0], "")
        if not isinstance(first, np.ndarray) or first.dtype.kind not in "iuf" or not first.size:
            return None
        frames = list(map(base64.b64decode, values))
        # The header holds the unpacked size, which has passed the limits for the first.
        has_size = lz4.frame.get_frame_info(frames[0])["content_size"]
        if not has_size or len({frame[:_HEADER_BYTES] for frame in frames}) > 1:
            return None
        pickles = np.stack([np.frombuffer(lz4.frame.decompress(f), np.uint8) for f in frames])
        # With its length before it, since an array of zeros is also found one byte early.
        length = struct.pack("<Q", first.nbytes) if pickles[0, 1] >= 5 else b""
        start = pickles[0].tobytes().index(length + first.tobytes()) + len(length)
        slot = slice(start, start + first.nbytes)
        # The same bytes may lie elsewhere by chance. In the right place, changing them shows.
        probe = pickles[0].copy()
        probe[slot] ^= np.random.default_rng(0).integers(1, 256, first.nbytes, np.uint8)
        if unpickle(probe.tobytes(), "").tobytes() != probe[slot].tobytes():
            return None
    except (ValueError, RuntimeError, TypeError, AttributeError):
        return None
    rest = np.delete(pickles, slot, axis=1)
    if (rest != rest[0]).any():
        return None
    return np.ascontiguousarray(pickles[:, slot]).view(first.dtype).reshape(-1, *first.shape)


def _decompressed(frame: bytes, place: str) -> bytes:
    check_expansion(place, len(frame), lz4.frame.get_frame_info(frame)["content_size"])
    decompressor = lz4.frame.LZ4FrameDecompressor()
    blocks = [decompressor.decompress(frame, max_length=min(_BLOCK_BYTES, 16 * len(frame)))]
    size = len(blocks[0])
    while not decompressor.eof:
        if not blocks[-1]:
            raise ValueError("it is cut off")
        blocks.append(decompressor.decompress(b"", max_length=_BLOCK_BYTES))
        size += len(blocks[-1])
        check_expansion(place, len(frame), size)
        if size > MAX_RECORD_BYTES:
            raise ValueError(f"it unpacks to over {size:,} bytes")
    return b"".join(blocks)


def _arrow_tensor(data: bytes, place: str) -> Any:
    """What `pyarrow.serialize` made of one array: counts, a table that points to it, a tensor."""
    import pyarrow as pa

    try:
        if struct.unpack_from("<4i", data) != _ONE_TENSOR:
            raise ValueError("of pyarrow.serialize's output only a single array can be read")
        stream = pa.BufferReader(data)
        stream.seek(16)
        pa.ipc.open_stream(stream).read_all()
        stream.seek(-(-stream.tell() // _ALIGNMENT) * _ALIGNMENT)
        tensor = pa.ipc.read_tensor(stream)
        if not tensor.is_contiguous or tensor.size * tensor.type.byte_width > len(data):
            raise ValueError("its tensor is larger than its data")
        return tensor.to_numpy().copy()
    except MemoryError:  # pyarrow's is also an ArrowException
        raise
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise _corrupt(place, error) from error


def _corrupt(place: str, error: Exception) -> SourceError:
    return SourceError(
        f"{place}: the packed value cannot be read ({error}). "
        "Fetch the file again, or go on without the row with --skip-bad."
    )
