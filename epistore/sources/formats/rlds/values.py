"""From a record's flat lists to the values that a leaf declares."""

import base64
import json
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.fields import Field, dtype_named
from epistore.core.images import decode_image
from epistore.core.rows import (
    BLOCK_BYTES,
    Array,
    EncodedImages,
    LazyRows,
    Rows,
    decode_text,
    object_rows,
)
from epistore.io.limits import expansion_limit
from epistore.sources.formats.rlds.example import Example
from epistore.sources.formats.rlds.features import UNKNOWN, Leaf

# Values of size zero take no room in a record, so nothing else bounds their number.
_MAX_EMPTY_VALUES = 2**22


def step_rows(leaf: Leaf, example: Example, steps: int) -> Rows:
    """One row per step. Whether they are an array, ragged or text depends on the leaf alone."""
    if len(leaf.lengths) == 1 and leaf.encoding == "image":
        return _frames(leaf, _values(leaf, example, steps))
    if len(leaf.lengths) == 1 and leaf.encoding == "zlib" and UNKNOWN not in leaf.shape:
        return _inflated_rows(leaf, _values(leaf, example, steps))
    rows = _nested(leaf, example, steps)
    is_plain = len(leaf.lengths) == 1 and not leaf.shape
    if is_plain or _holds_arrays(leaf):
        return rows
    if len(leaf.lengths) == 2 and leaf.is_numeric and leaf.encoding in ("none", "image"):
        return object_rows([_stacked_sequence(leaf, items) for items in rows])
    return object_rows([json.dumps(_plain(row), ensure_ascii=False) for row in rows])


def episode_value(leaf: Leaf, example: Example) -> Any:
    """The value of a leaf outside the steps, as JSON can hold it."""
    if leaf.encoding == "image":
        leaf = Leaf(leaf.key, "binary", lengths=leaf.lengths)
    if not leaf.lengths:
        return _plain(_nested(leaf, example, 1)[0])
    # The outermost sequence's length is not stored.
    counted = _list(example, (*leaf.row_lengths_keys, leaf.values_key)[0])
    width = math.prod(leaf.shape) if len(leaf.lengths) == 1 and leaf.encoding == "none" else 1
    if width < 0:
        raise EpisodeError("the length of the sequence cannot be told from the record.")
    return _plain(_nested(leaf, example, len(counted) // max(1, width)))


def _holds_arrays(leaf: Leaf) -> bool:
    """Whether a step is one array: only its outermost sequence may vary in length."""
    inner = (*leaf.lengths[2:], *leaf.shape) if len(leaf.lengths) > 1 else ()
    return leaf.is_numeric and UNKNOWN not in inner


def _stacked_sequence(leaf: Leaf, items: Array) -> Array:
    """One step's sequence as one array. Its values must share a shape, though none is declared."""
    if len({item.shape for item in items}) > 1:
        raise EpisodeError("the images of one step differ in size.")
    empty = np.empty([0, *(max(0, size) for size in leaf.shape)], dtype_named(leaf.dtype))
    return np.stack(list(items)) if len(items) else empty


def _nested(leaf: Leaf, example: Example, count: int) -> Array:
    """The `count` items of the outermost sequence, each with the sequences inside it."""
    levels = []
    for key in leaf.row_lengths_keys:
        sizes = _list(example, key, np.int64, count)
        if (sizes >> 32).any():
            raise EpisodeError(f"{key} holds a length that is out of range.")
        levels.append(sizes)
        count = int(sizes.sum())
    items = _elements(leaf, example, count)
    for length, sizes in reversed(list(zip(leaf.lengths[1:], levels, strict=True))):
        if length == UNKNOWN:
            items = object_rows(np.split(items, sizes.cumsum())[:-1])
        elif (sizes == length).all():
            items = items.reshape(len(sizes), length, *items.shape[1:])
        else:
            raise EpisodeError(f"a sequence does not have its declared length of {length}.")
    return items


def _elements(leaf: Leaf, example: Example, count: int) -> Array:
    """`count` values: stacked, or as an array of arrays if the leaf's shape is not fixed."""
    if leaf.encoding in ("none", "characters"):
        return _listed(leaf, _values(leaf, example), count)
    strings = _values(leaf, example, count)
    if leaf.encoding == "image":
        return _stacked(leaf, [_pixels(leaf, file) for file in strings])
    if leaf.shapes_key is None:
        return _unpacked(leaf, strings, [leaf.shape] * count)
    shapes = _list(example, leaf.shapes_key, np.int64, count * len(leaf.shape))
    return _unpacked(leaf, strings, shapes.reshape(count, len(leaf.shape)).tolist())


def _listed(leaf: Leaf, values: Array, count: int) -> Array:
    shape = _resolved(leaf.shape, len(values) // max(1, count))
    if len(values) != count * math.prod(shape) or count > max(len(values), _MAX_EMPTY_VALUES):
        raise EpisodeError(
            f"{len(values):,} values are not {count:,} of the shape {[*leaf.shape]}."
        )
    if leaf.encoding == "characters":
        codes = _cast(values, np.dtype(np.uint8)).reshape(count, *shape)
        return object_rows([decode_text(row.tobytes().replace(b"\0", b"")) for row in codes])
    if leaf.dtype == "string":
        values = object_rows([decode_text(string) for string in values])
    elif leaf.is_numeric:
        values = _cast(values, dtype_named(leaf.dtype))
    stacked = values.reshape(count, *shape)
    # The writer makes sizes agree within an episode, but not between episodes.
    return object_rows(list(stacked)) if UNKNOWN in leaf.shape else stacked


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.dtype != np.int64:
        return values.astype(dtype, copy=False)
    if dtype == np.uint64:
        return values.view(dtype)
    cast = values.astype(dtype, copy=False)
    if not np.array_equal(cast, values):
        raise EpisodeError(f"it holds integers that are not {dtype}.")
    return cast


def _unpacked(leaf: Leaf, strings: Array, shapes: list[Any]) -> Array:
    """Tensors that are stored as their raw bytes."""
    dtype = dtype_named(leaf.dtype)
    datas = list(_inflated(strings) if leaf.encoding == "zlib" else strings)
    if UNKNOWN not in leaf.shape:
        for size in set(map(len, datas)):
            _check_size(size, leaf.shape, dtype)
        return np.frombuffer(b"".join(datas), dtype).reshape(len(datas), *leaf.shape)
    arrays = []
    for data, shape in zip(datas, shapes, strict=True):
        sizes = _resolved(shape, len(data) // dtype.itemsize)
        _check_size(len(data), sizes, dtype)
        arrays.append(np.frombuffer(data, dtype).reshape(sizes))
    return object_rows(arrays)


def _check_size(size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if size != math.prod(shape) * dtype.itemsize or min(shape, default=0) < 0:
        raise EpisodeError(f"a value of {size:,} bytes is not {Field(dtype, shape)}.")


def _resolved(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The shape with its unknown dimension worked out from the number of values."""
    known = math.prod(each for each in shape if each != UNKNOWN)
    return tuple(size // max(1, known) if each == UNKNOWN else each for each in shape)


def _inflated(strings: Array) -> Iterator[bytes]:
    """Each string decompressed. `zlib.decompress` has no limit on its output, so with it a small
    record could fill the memory."""
    room = expansion_limit(sum(map(len, strings)))
    for string in strings:
        inflater = zlib.decompressobj()
        try:
            data = inflater.decompress(string, room + 1)
        except zlib.error as error:
            raise EpisodeError(f"a zlib value is corrupt ({error}).") from error
        if (room := room - len(data)) < 0:
            raise EpisodeError("its zlib values would unpack past the expansion limit.")
        if not inflater.eof:
            raise EpisodeError("a zlib value is cut off.")
        yield data


def _inflated_rows(leaf: Leaf, strings: Array) -> Rows:
    field = Field(dtype_named(leaf.dtype), leaf.shape)
    stride = max(1, BLOCK_BYTES // max(1, field.step_bytes))

    def read() -> Iterator[Array]:
        for at in range(0, len(strings), stride):
            block = strings[at : at + stride]
            yield _unpacked(leaf, block, [leaf.shape] * len(block))

    return next(read()) if len(strings) <= stride else LazyRows(len(strings), field, read)


def _frames(leaf: Leaf, files: Array) -> Rows:
    if not all(files):
        step = list(files).index(b"")
        raise EpisodeError(f"the image of step {step} is empty, as in cut-down datasets.")
    if leaf.dtype != "float32":
        return EncodedImages(list(files), _channels(leaf))
    first = _pixels(leaf, files[0])
    field = Field(first.dtype, first.shape)
    return LazyRows(len(files), field, lambda: (_pixels(leaf, file)[None] for file in files))


def _pixels(leaf: Leaf, file: bytes) -> Array:
    if leaf.dtype != "float32":
        return decode_image(file, _channels(leaf))
    pixels = decode_image(file)
    if pixels.dtype != np.uint8 or pixels.shape[2] != 4:
        raise EpisodeError("a float32 image is not a PNG with the four bytes of each value.")
    return np.ascontiguousarray(pixels).view("<f4")


def _channels(leaf: Leaf) -> int | None:
    return leaf.shape[2] if leaf.shape[2:] in ((1,), (2,), (3,), (4,)) else None


def _stacked(leaf: Leaf, images: list[Array]) -> Array:
    if UNKNOWN in leaf.shape:
        return object_rows(images)
    declared = Field(dtype_named(leaf.dtype), leaf.shape)
    for found in {Field(image.dtype, image.shape) for image in images} - {declared}:
        raise EpisodeError(f"an image is {found}, not {declared}.")
    return np.array(images, declared.dtype).reshape(len(images), *leaf.shape)


def _values(leaf: Leaf, example: Example, count: int | None = None) -> Array:
    kind: type = object
    if leaf.is_numeric and leaf.encoding in ("none", "characters"):
        kind = np.float32 if "float" in leaf.dtype else np.int64
    return _list(example, leaf.values_key, kind, count)


def _list(example: Example, key: str, kind: type | None = None, count: int | None = None) -> Array:
    if key not in example:
        raise EpisodeError(f"the record has no key {key!r}.")
    values = example[key]
    if kind is not None and values.dtype != kind:
        if len(values):
            kinds = f"{values.dtype} values, not {np.dtype(kind)}".replace("object", "bytes")
            raise EpisodeError(f"the record holds {kinds}.")
        values = np.empty(0, kind)  # an empty list need not say what it is a list of
    if count is not None and len(values) != count:
        raise EpisodeError(f"the record holds {len(values):,} values, not {count:,}.")
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
