"""The steps of one field of one episode, in memory or produced on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from epistore.core.errors import EpisodeError
from epistore.core.fields import BYTES, TEXT, Field
from epistore.core.images import clean_jpeg_shape, decode_image, is_jpeg, jpeg_shape

Array: TypeAlias = NDArray[Any]

# Large enough to amortise a call, small enough to stay in the processor's cache.
BLOCK_BYTES = 2**22


class LazyRows:
    """Rows that are read or decoded a block at a time, and only if the field is kept.

    This is how an episode larger than memory is written, and why a dropped camera costs nothing.
    `read` returns arrays whose rows, end to end, are the `length` rows of the field.
    """

    def __init__(self, length: int, field: Field, read: Callable[[], Iterable[Array]]) -> None:
        self.length = length
        self.field = field
        self._read = read

    def __len__(self) -> int:
        return self.length

    def blocks(self) -> Iterator[Array]:
        """Read the rows, checking their type and their number."""
        done = 0
        for block in self._read():
            found = Field(block.dtype, block.shape[1:])
            if found != self.field:
                raise EpisodeError(f"step {done} is {found}, not {self.field} like the others.")
            done += len(block)
            if done > self.length:
                break
            yield block
        if done != self.length:
            raise EpisodeError(f"expected {self.length} steps and found {done}.")


class Encoded(ABC):
    """Frames that come encoded, and may be stored as they are. They can be read many times."""

    obstacle = ""
    """For a note to the user: why `pieces` returned None."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def field(self) -> Field: ...

    @property
    @abstractmethod
    def codec(self) -> str | None:
        """The name of the store's codec that matches their encoding, or None if none does."""

    @abstractmethod
    def pieces(self) -> Iterable[bytes] | None:
        """The bytes for a column of that codec, or None if these frames must be encoded anew."""

    @abstractmethod
    def frames(self) -> Iterator[Array]:
        """Each frame decoded, at whatever size it has."""

    @abstractmethod
    def between(self, start: int, stop: int) -> "Encoded":
        """The steps `start:stop`, still encoded as they are."""

    def head(self, steps: int) -> "Encoded":
        return self.between(0, steps)

    def blocks(self) -> Iterator[Array]:
        blocks = (frame[None] for frame in self.frames())
        return LazyRows(len(self), self.field, lambda: blocks).blocks()


class EncodedImages(Encoded):
    """One image file per step. Regular JPEGs are stored as they are, without a full decode."""

    obstacle = "some JPEG files are irregular"

    def __init__(
        self, files: Sequence[bytes], channels: int | None = None, places: Sequence[object] = ()
    ) -> None:
        """`places` says where each file came from, for a message about a damaged one."""
        self.files, self._places = files, places
        self.channels = channels
        self._field: Field | None = None

    def __len__(self) -> int:
        return len(self.files)

    @property
    def field(self) -> Field:
        if self._field is None:
            shape = jpeg_shape(self.files[0])
            if shape is not None and self.channels in (None, shape[2]):
                self._field = Field(np.dtype(np.uint8), shape)
            else:
                first = self.decode(0)
                self._field = Field(first.dtype, first.shape)
        return self._field

    def decode(self, step: int) -> Array:
        try:
            return decode_image(self.files[step], self.channels)
        except EpisodeError as error:
            place = f", {self._places[step]}" if self._places else ""
            raise EpisodeError(f"step {step}{place}: {error}.") from error

    @property
    def codec(self) -> str | None:
        return "jpeg" if is_jpeg(self.files[0]) else None

    def pieces(self) -> Iterable[bytes] | None:
        is_clean = all(clean_jpeg_shape(file) == self.field.shape for file in self.files)
        return self.files if is_clean else None

    def frames(self) -> Iterator[Array]:
        return map(self.decode, range(len(self)))

    def between(self, start: int, stop: int) -> Encoded:
        return EncodedImages(self.files[start:stop], self.channels, self._places[start:stop])


Rows: TypeAlias = Array | LazyRows | Encoded


def sliced_rows(array: Any, start: int, stop: int) -> LazyRows:
    """Rows `start:stop` of anything sliced like an array, such as an HDF5 or Zarr one."""
    field = Field(np.dtype(array.dtype).newbyteorder("="), tuple(array.shape[1:]))
    stride = max(1, BLOCK_BYTES // max(1, field.step_bytes))

    def read() -> Iterator[Array]:
        for at in range(start, stop, stride):
            yield np.asarray(array[at : min(at + stride, stop)], dtype=field.dtype)

    return LazyRows(stop - start, field, read)


def as_bytes(array: Array) -> Array:
    """Flat uint8: a view if the array is contiguous, and else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def decode_text(data: bytes) -> str:
    """As UTF-8. Sources do not always keep to that, so other bytes are escaped and not lost."""
    return data.decode("utf-8", "surrogateescape")


def object_rows(cells: Sequence[Any]) -> Array:
    """One Python object per step: strings, bytes, or arrays that may differ in shape."""
    return np.fromiter(cells, dtype=object, count=len(cells))


def blank_rows(field: Field, steps: int) -> Array:
    """Steps that hold nothing: zeros, or empty texts, bytes or arrays."""
    if field.kind == "array":
        return np.zeros((steps, *field.shape), field.dtype)
    return object_rows([field.padding]).repeat(steps)


def field_of(rows: Rows) -> Field:
    if not isinstance(rows, np.ndarray):
        return rows.field
    if rows.dtype != object:
        return _array_field(rows.dtype, rows.shape[1:])
    return field_of_cell(rows[0])


# Cached because `field_of` is called often, and comparing a Field with itself is fastest.
_array_field = lru_cache(maxsize=1024)(Field)


def field_of_cell(cell: object) -> Field:
    """The type of a field whose steps vary in size, from the value of one step."""
    if isinstance(cell, np.ndarray):
        return Field(cell.dtype, (-1,) * cell.ndim, "ragged")
    if isinstance(cell, str | bytes):
        return TEXT if isinstance(cell, str) else BYTES
    raise EpisodeError(f"a {type(cell).__name__} is not a number, an array, text or bytes.")


def blocks_of(rows: Rows) -> Iterator[Array]:
    if not isinstance(rows, np.ndarray):
        return rows.blocks()
    if rows.nbytes <= BLOCK_BYTES or rows.dtype == object:
        return iter([rows])
    return sliced_rows(rows, 0, len(rows)).blocks()


def to_array(rows: Rows) -> Array:
    """All rows in memory."""
    return rows if isinstance(rows, np.ndarray) else np.concatenate(list(rows.blocks()))


def to_numpy(values: Any) -> Array:
    """As an array, also from a tensor on any device. A bfloat16 tensor becomes float32."""
    if hasattr(values, "new_tensor"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return np.asarray(values)


def identical(left: Any, right: Any) -> bool:
    """Whether two arrays or cells are equal in type and in every bit, so that NaN equals NaN."""
    if isinstance(left, Encoded) or isinstance(right, Encoded):
        return left is right
    if isinstance(left, str | bytes):
        return isinstance(right, str | bytes) and left == right
    left, right = np.asarray(left), np.asarray(right)
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    if left.dtype == object:
        pairs = zip(left.flat, right.flat, strict=True)
        return all(a is b or identical(a, b) for a, b in pairs) if left.ndim else left is right
    return bool(left.tobytes() == right.tobytes())
