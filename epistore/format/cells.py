"""Columns whose steps vary in size: text, bytes and ragged arrays. One step's bytes are a cell.

Such a column is a group of two arrays: `bytes`, all cells end to end, and `ends`, where each ends.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.fields import COUNT, Field
from epistore.core.rows import Array, as_bytes, decode_text, object_rows
from epistore.format import nodes
from epistore.format.array_file import ArrayFile, crc32c
from epistore.format.array_writer import ArrayWriter, write_array
from epistore.format.codecs import RAW
from epistore.format.column import Column, Run, episodes_of_rows
from epistore.format.disk import Bytes
from epistore.io.storage import ReadablePath

_BYTE = Field(np.dtype(np.uint8))
_CELLS_PER_READ = 2**16


def encode_cell(cell: Any) -> bytes:
    if isinstance(cell, str):
        try:
            return cell.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError as error:
            raise EpisodeError(f"the text is not valid Unicode ({error}).") from error
    if isinstance(cell, np.ndarray | np.generic):
        return np.array(cell.shape, "<i8").tobytes() + as_bytes(np.asarray(cell)).tobytes()
    return bytes(cell)


def _checksum(piece: Bytes, crc: int) -> int:
    return crc32c(piece, crc32c(len(piece).to_bytes(8, "little"), crc))


class CellsWriter:
    """Writes a column of text, bytes or ragged arrays. A piece is one encoded cell."""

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


class CellsColumn(Column):
    checksum = staticmethod(_checksum)

    def __init__(self, folder: ReadablePath, field: Field, rows: int) -> None:
        self._folder = folder
        self._ends = ArrayFile(folder / "ends", COUNT, rows)
        total = max(0, self._read_ends(rows - 1, rows)[0])
        super().__init__(ArrayFile(folder / "bytes", _BYTE, total), field, rows)
        self.size += self._ends.size

    @classmethod
    def read_runs(cls, runs: Sequence[Run]) -> None:
        for column, row, length, out, place in runs:
            out[place : place + length] = cast(CellsColumn, column)._cells(row, row + length)  # noqa: SLF001

    def loaded(self) -> Self:
        self._ends.load_rows()
        return super().loaded()

    def map(self) -> None:
        self._ends.map()
        super().map()

    def check_not_cut(self) -> None:
        self._ends.check_not_cut()
        super().check_not_cut()

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        edges = self._edges(start, stop)
        return edges[0], edges[-1]

    def pieces(self, bounds: Sequence[int]) -> Iterator[tuple[int, Bytes]]:
        starts = range(bounds[0], bounds[-1], _CELLS_PER_READ)
        edges = (self._edges(at, min(at + _CELLS_PER_READ, bounds[-1])) for at in starts)
        cells = chain.from_iterable(map(self.file.slices, edges))
        return zip(episodes_of_rows(bounds), cells, strict=True)

    def check(self) -> None:
        self._ends.check()
        self.file.check()
        nodes.check_group(self._folder)

    def _cells(self, start: int, stop: int) -> Array:
        edges = self._edges(start, stop)
        cells, first = self.file.view(edges[0], edges[-1]), edges[0]
        return object_rows(
            [self._decode(bytes(cells[a - first : b - first])) for a, b in pairwise(edges)]
        )

    def _read_ends(self, start: int, stop: int) -> list[int]:
        return self._ends.view(start * COUNT.step_bytes, stop * COUNT.step_bytes).cast("q").tolist()

    def _edges(self, start: int, stop: int) -> list[int]:
        """Where each of these cells starts, and where the last one ends."""
        ends = self._read_ends(max(0, start - 1), stop)
        edges = ends if start else [0, *ends]
        if edges != sorted(edges) or edges[0] < 0 or edges[-1] > self.file.rows:
            cause = f"the offsets from row {start} are out of order"
            raise nodes.damaged(self._ends.path, cause)
        return edges

    def _decode(self, cell: bytes) -> Any:
        if self.field.kind != "ragged":
            return decode_text(cell) if self.field.kind == "text" else cell
        rank = len(self.field.shape)
        try:
            shape = np.frombuffer(cell, "<i8", rank).tolist()
            values = np.frombuffer(cell, np.uint8, offset=8 * rank).copy().view(self.field.dtype)
            if min(shape, default=0) < 0 or math.prod(shape) != len(values):
                raise ValueError(f"{len(values)} values for the shape {shape}")
            return values.reshape(shape)
        except ValueError as error:
            raise nodes.damaged(self._folder, f"a step does not decode ({error})") from error
