"""Fields whose steps vary in size: a group of `bytes`, all steps end to end, and their `ends`."""

import math
from array import array
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.fields import COUNT, Field
from epistore.core.rows import Array, as_bytes, object_rows
from epistore.format import nodes
from epistore.format.array_file import ArrayFile, ArrayWriter, crc32c, write_array
from epistore.format.codecs import RAW
from epistore.format.disk import Bytes

_BYTE = Field(np.dtype(np.uint8))
_CELLS_PER_READ = 1024


def encode_cell(cell: Any) -> bytes:
    if isinstance(cell, str):
        try:
            # Sources hold strings that are UTF-8 by habit only; this keeps their bytes.
            return cell.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError as error:
            raise EpisodeError(f"the text is not valid Unicode ({error}).") from error
    if isinstance(cell, np.ndarray):
        return np.array(cell.shape, "<i8").tobytes() + as_bytes(cell).tobytes()
    return bytes(cell)


def empty_cell(field: Field) -> Any:
    """What stands for padding."""
    if field.kind == "ragged":
        return np.zeros((0,) * len(field.shape), field.dtype)
    return "" if field.kind == "text" else b""


def _checksum(cell: Bytes, crc: int) -> int:
    return crc32c(cell, crc32c(len(cell).to_bytes(8, "little"), crc))


class CellsWriter:
    """Writes as `ArrayWriter` does, with one encoded cell as a piece."""

    codec = RAW

    def __init__(self, folder: Path, field: Field) -> None:
        self.field = field
        self._folder = folder
        self._ends = array("q")
        self._bytes = ArrayWriter(folder / "bytes", _BYTE)

    def write(self, piece: Bytes, crc: int = 0) -> int:
        self._bytes.write(piece)
        self._ends.append(self.size)
        return _checksum(piece, crc)

    @property
    def size(self) -> int:
        return self._bytes.size

    def truncate(self, rows: int) -> None:
        del self._ends[rows:]
        self._bytes.truncate(self._ends[-1] if rows else 0)

    def finish(self, rows: int) -> None:
        self._bytes.finish(self.size)
        write_array(self._folder / "ends", np.array(self._ends, np.int64))
        nodes.write_group(self._folder)

    def abandon(self) -> None:
        self._bytes.abandon()


class Cells:
    """Reads as `ArrayFile` does."""

    codec = RAW
    checksum = staticmethod(_checksum)

    def __init__(self, folder: Path, field: Field, rows: int) -> None:
        self.field = field
        self.rows = rows
        self.path = folder
        self._ends = ArrayFile(folder / "ends", COUNT, rows)
        self._bytes = ArrayFile(folder / "bytes", _BYTE, max(0, int(self._ends.read(rows - 1)[0])))
        self.size = self._ends.size + self._bytes.size

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, _CELLS_PER_READ):
            ends = self._ends.read(max(0, at - 1), min(at + _CELLS_PER_READ, stop)).tolist()
            bounds = ends if at else [0, *ends]
            if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > self._bytes.rows:
                raise nodes.damaged(self._ends.path, f"the offsets from row {at} are out of order")
            data = self._bytes.read(bounds[0], bounds[-1]).tobytes()
            for first, last in pairwise(bounds):
                yield data[first - bounds[0] : last - bounds[0]]

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        pieces = self.pieces(start, self.rows if stop is None else stop)
        return object_rows([self._decode(piece) for piece in pieces])

    def read_into(self, start: int, out: Array) -> None:
        out[:] = self.read(start, start + len(out))

    def check(self) -> None:
        self._ends.check()
        self._bytes.check()

    def _decode(self, piece: bytes) -> Any:
        if self.field.kind == "text":
            return piece.decode("utf-8", "surrogateescape")
        if self.field.kind == "bytes":
            return piece
        rank = len(self.field.shape)
        try:
            shape = np.frombuffer(piece, "<i8", rank).tolist()
            values = np.frombuffer(piece, np.uint8, offset=8 * rank).copy().view(self.field.dtype)
            if min(shape, default=0) < 0 or math.prod(shape) != len(values):
                raise ValueError(f"{len(values)} values for the shape {shape}")
            return values.reshape(shape)
        except ValueError as error:
            raise nodes.damaged(self.path, f"a step does not decode ({error})") from error
