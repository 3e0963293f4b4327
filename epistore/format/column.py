"""A column is one field of one part. This is what every kind of column offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from epistore.core.errors import StoreError
from epistore.core.fields import Field
from epistore.core.resize import Resize
from epistore.core.rows import BLOCK_BYTES, Array, LazyRows, Rows
from epistore.format import nodes
from epistore.format.array_file import ArrayFile, RowBytes, crc32c
from epistore.format.codecs import Codec
from epistore.format.disk import Bytes


class Run(NamedTuple):
    """Consecutive rows of a column, which go to `out[place : place + length]`."""

    column: "Column"
    row: int
    length: int
    out: Array
    """Contiguous, with one entry per row."""
    place: int


class RowError(StoreError):
    """A row that does not decode. Whoever knows the store can say which episode it is in."""

    path: str
    row: int
    cause: str

    @classmethod
    def of(cls, column: "Column", row: int, cause: Exception) -> Self:
        error = cls(*nodes.damaged(column.file.path, f"row {row} does not decode ({cause})").args)
        error.path, error.row, error.cause = str(column.file.path), row, str(cause)
        return error


class Column(ABC):
    plain_file: ArrayFile | None = None
    """The file, if it starts with all rows as a plain array, which a reader may map and index."""
    lead_in: float = 0
    """How many earlier rows must be decoded, on average, to reach a row at random."""

    def __init__(self, file: ArrayFile, field: Field, rows: int) -> None:
        self.file = file
        self.field = field
        self.rows = rows
        self.codec = file.codec
        self.size = file.size
        """The column's bytes on disk."""

    @classmethod
    @abstractmethod
    def read_runs(cls, runs: Sequence[Run]) -> None:
        """Read runs from columns of this kind.

        All runs of a batch come in one call, in the batch's order, so that a kind can share work
        between them. No row is asked for twice.
        """

    @classmethod
    def read_resized(cls, runs: Sequence[Run], resize: Resize) -> None:
        """As `read_runs`, for frames that go to their places at another size."""
        for column, row, length, out, place in runs:
            for at in range(length):
                resize.apply(column.read(row + at, row + at + 1)[0], out[place + at])

    @abstractmethod
    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        """Which bytes of `file` are needed to read the rows `start:stop`."""

    def loaded(self) -> Self:
        """This column, after reading whatever index `byte_range` needs."""
        self.byte_range(0, self.rows)
        return self

    def reading_from(self, row_bytes: RowBytes) -> Self:
        """The same column, with the bytes of its rows from elsewhere."""
        other = copy(self)
        other.file, other.plain_file = copy(self.file), None
        other.file.row_bytes = row_bytes
        return other

    def map(self) -> None:
        self.file.map()

    def check_not_cut(self) -> None:
        self.file.check_not_cut()

    def will_need(self, start: int, stop: int) -> None:
        """Have the disk start on the rows `start:stop`."""
        self.file.will_need(*self.byte_range(start, stop))

    def stored_rows(self, start: int, stop: int) -> Rows:
        """The rows `start:stop` of one episode. Frames stay encoded, and arrays are read lazily.

        The episode's checksum is not checked: `Part.check_episode` does that.
        """
        if self.field.kind != "array":
            return self.read(start, stop)
        stride = max(1, BLOCK_BYTES // max(1, self.field.step_bytes))
        starts = range(start, stop, stride)
        return LazyRows(
            stop - start, self.field, lambda: (self.read(n, min(n + stride, stop)) for n in starts)
        )

    def describe(self) -> dict[str, Any]:
        """How it is stored. Video adds its "video_codecs" and its mean "keyframe_distance"."""
        return {"codec": self.codec.name}

    @abstractmethod
    def pieces(self, bounds: Sequence[int]) -> Iterator[tuple[int, Bytes]]:
        """The stored bytes of consecutive episodes, as a `ColumnWriter` takes them.

        `bounds` holds each episode's first row, and the end of the last. Each piece comes with the
        number of its episode, counted from 0 within `bounds`.
        """

    def summed_pieces(self, bounds: Sequence[int], checksums: list[int]) -> Iterator[Bytes]:
        """Yield the stored pieces, and continue each episode's entry in `checksums` over them."""
        for episode, piece in self.pieces(bounds):
            checksums[episode] = self.checksum(piece, checksums[episode])
            yield piece

    @staticmethod
    def checksum(piece: Bytes, crc: int) -> int:
        """An episode's checksum, continued over one more piece."""
        return crc32c(piece, crc)

    def check(self) -> None:
        """Raise if the bytes that belong to no episode, such as an index, are damaged."""
        self.file.check()

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        count = (self.rows if stop is None else stop) - start
        out = np.empty((count, *self.field.array_shape), self.field.array_dtype)
        self.read_runs([Run(self, start, count, out, 0)])
        return out


class ColumnWriter(Protocol):
    @property
    def field(self) -> Field: ...

    @property
    def codec(self) -> Codec: ...

    def write(self, piece: Bytes, crc: int = 0) -> int:
        """Append a piece, and return the episode's checksum continued over it."""

    def truncate(self, rows: int) -> None:
        """Take back all but the first rows."""

    def finish(self, rows: int) -> None: ...

    def abandon(self) -> None: ...


def episodes_of_rows(bounds: Sequence[int]) -> list[int]:
    """For a column with one piece per row, the episode of each piece."""
    episodes: list[int] = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds)).tolist()
    return episodes
