"""What `torch.save` writes, read without torch. Tensors come out as NumPy arrays.

`torch.load(weights_only=True)` does not do: ingesting does not require torch, versions before 2.6
run a file's code despite that flag (CVE-2025-32434), and it compares no checksum, so a damaged
tensor loads as wrong values.
"""

import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, cast

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import dtype_named
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.limits import expansion_limit
from epistore.sources.containers.pickles import Unpickler, content_of

_Content = bytes | mmap.mmap

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<4s22xHH")  # signature, and the sizes of the name and the extra field
_STORAGE_DTYPES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32",
    "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
    "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip


def load_pth(file: File) -> Any:
    """The saved value. A large file is mapped, so only the rows that are used take memory."""
    content = content_of(file)
    try:
        if content[:2] == b"PK":
            return _load_zip(file, content)
        if content[:1] == b"\x80":
            return _load_legacy(file, content)
        raise ValueError(f"it starts with {content[:16]!r}")
    except SourceError:
        raise
    except (ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error, struct.error) as error:
        raise _damaged(file, error) from error


def load_tensor(file: File) -> Array:
    value = load_pth(file)
    if not isinstance(value, np.ndarray):
        raise SourceError(f"{file}: it holds a {type(value).__name__}. Save one tensor in it.")
    return value


def _load_zip(file: File, content: _Content) -> Any:
    stream = io.BytesIO(content) if isinstance(content, bytes) else cast(IO[bytes], content)
    with zipfile.ZipFile(stream) as archive:
        # The top folder is named after whatever the file was first called.
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if sum(entry.file_size for entry in entries.values()) > expansion_limit(len(content)):
        raise ValueError("its members would unpack past the expansion limit")
    members: dict[str, memoryview] = {}

    def member(name: str) -> memoryview:
        if name not in entries:
            raise ValueError(f"it has no member {name!r}")
        if name not in members:
            members[name] = _member(content, entries[name])
        return members[name]

    is_big_endian = "byteorder" in entries and bytes(member("byteorder")) == b"big"

    def storage(key: str, dtype: np.dtype[Any], count: int) -> Array:
        data = member(f"data/{key}")
        if len(data) != count * dtype.itemsize:
            raise ValueError(f"a storage of {count:,} {dtype} values has {len(data):,} bytes")
        values = np.frombuffer(data, dtype)
        return values.byteswap() if is_big_endian else values

    return _unpickler(bytes(member("data.pkl")), file, storage).load()


def _member(content: _Content, entry: zipfile.ZipInfo) -> memoryview:
    signature, *sizes = _ZIP_HEADER.unpack_from(content, entry.header_offset)
    start = entry.header_offset + _ZIP_HEADER.size + sum(sizes)
    data = memoryview(content)[start : start + entry.compress_size]
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        data = memoryview(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, entry.file_size + 1))
    if signature != b"PK\3\4" or len(data) != entry.file_size:
        raise ValueError(f"the member {entry.filename!r} is not where the index says")
    if entry.CRC and zlib.crc32(data) != entry.CRC:  # torch can be told to write 0 instead
        raise ValueError(f"the member {entry.filename!r} fails its checksum")
    return data


def _load_legacy(file: File, content: _Content) -> Any:
    """Before torch 1.6: five pickles, then the storages. Tensors are made first, filled after."""
    storages: dict[str, Array] = {}
    room = len(content)

    def storage(key: str, dtype: np.dtype[Any], count: int) -> Array:
        nonlocal room
        if key not in storages:
            room -= count * dtype.itemsize
            if room < 0:
                raise _damaged(file, "its tensors are larger than the file")
            storages[key] = np.empty(count, dtype)
        return storages[key]

    unpickler = _unpickler(content, file, storage)
    magic = unpickler.load()
    if not isinstance(magic, int) or magic != _LEGACY_MAGIC:
        raise ValueError("it is a plain pickle")
    _version, _machine, value, keys = (unpickler.load() for _ in range(4))
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(storages):
        raise ValueError("its storages are not those that its tensors name")
    at = unpickler.position
    for values in (storages[str(key)] for key in keys):
        if struct.unpack_from("<Q", content, at) != (len(values),):
            raise ValueError(f"the storage at byte {at:,} has the wrong size")
        values[:] = np.frombuffer(content, values.dtype, len(values), at + 8)
        at += 8 + values.nbytes
    return value


def _unpickler(
    data: _Content, file: File, storage: Callable[[str, np.dtype[Any], int], Array]
) -> Unpickler:
    def persistent_load(reference: object) -> Array:
        # The device is passed over: the bytes are the same wherever the tensor lived.
        match reference:
            case ("storage", str(dtype), str(key), _, int(count), *view) if not any(view):
                return storage(key, dtype_named(dtype), _natural(count))
        raise ValueError("it refers to something that is not a storage")

    return Unpickler(data, file, _GLOBALS, persistent_load, packed_bytes=file.size)


def _tensor(storage: object, offset: object, shape: object, strides: object, *rest: Any) -> Array:
    """A view of a storage. The offset and the strides count elements."""
    if not (isinstance(storage, np.ndarray) and storage.ndim == 1 and not storage.dtype.hasobject):
        raise ValueError("a tensor has no storage")
    if not (isinstance(shape, tuple) and isinstance(strides, tuple) and len(shape) == len(strides)):
        raise ValueError("a tensor has no shape")
    if any(rest[2:]):
        raise ValueError("a tensor is a negated or conjugated view")
    first, sizes, steps = _natural(offset), list(map(_natural, shape)), list(map(_natural, strides))
    if 0 in sizes:
        return np.empty(sizes, storage.dtype)
    last = first + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    if last >= len(storage):
        raise ValueError(f"a tensor reaches value {last:,} of a storage of {len(storage):,}")
    width = storage.itemsize
    view = np.ndarray(
        sizes, storage.dtype, storage.view(np.uint8), first * width, [s * width for s in steps]
    )
    if view.nbytes > expansion_limit(storage.nbytes):
        raise ValueError("a tensor repeats its storage past the expansion limit")
    return view


def _tensor_of_dtype(storage: Any, *arguments: Any) -> Array:
    """The form for dtypes that have no storage class of their own, such as uint16."""
    return _tensor(storage.view(dtype_named(arguments[5])), *arguments[:5], *arguments[6:])


def _natural(number: object) -> int:
    if not isinstance(number, int) or not 0 <= number < 2**56:
        raise ValueError("a tensor has a size, stride or offset that is out of range")
    return number


def _damaged(file: File, cause: object) -> SourceError:
    return SourceError(
        f"{file}: cut off, corrupt or not written by torch.save ({cause}). Fetch it again."
    )


_GLOBALS: dict[str, object] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_dtype,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.storage.UntypedStorage": "uint8",
    **{f"torch.{name}": name for name in ("uint16", "uint32", "uint64")},
    **{
        f"{module}.{kind}Storage": dtype
        for module in ("torch", "torch.cuda")
        for kind, dtype in _STORAGE_DTYPES.items()
    },
}
