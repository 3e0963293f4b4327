"""Columns of frames that are compressed one by one, with lz4, zstd or JPEG."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, Encoded, Rows
from epistore.format.array_file import ArrayFile
from epistore.format.column import Column, RowError, Run, episodes_of_rows
from epistore.format.disk import Bytes

# Decoding many chunks in one call has a fixed cost of about this many calls for one frame.
_MIN_JOINED_FRAMES = 6


class FramesColumn(Column):
    def __init__(self, file: ArrayFile) -> None:
        super().__init__(file, file.field, file.rows)

    @classmethod
    def read_runs(cls, runs: Sequence[Run]) -> None:
        for neighbours in _neighbours(runs):
            if not _decode_joined(neighbours):
                for column, first, length, out, place in neighbours:
                    for at in range(length):
                        cls.decode_row(column, first + at, out[place + at])

    @staticmethod
    def decode_row(column: Column, row: int, frame: Array) -> None:
        chunk = np.frombuffer(column.file.chunks_at(row, row + 1), np.uint8)
        try:
            column.codec.decode_into(chunk, frame)
        except (ValueError, RuntimeError, KeyError) as error:
            raise RowError.of(column, row, error) from error

    def stored_rows(self, start: int, stop: int) -> Rows:
        return _StoredFrames(self, range(start, stop))

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        return self.file.chunk_range(start, stop)

    def pieces(self, bounds: Sequence[int]) -> Iterator[tuple[int, Bytes]]:
        start, _ = self.byte_range(bounds[0], bounds[-1])
        ends = start + self.file.chunk_sizes(bounds[0], bounds[-1]).cumsum()
        return zip(episodes_of_rows(bounds), self.file.slices([start, *ends.tolist()]), strict=True)


class _StoredFrames(Encoded):
    def __init__(self, column: Column, rows: range) -> None:
        self._column, self._rows = column, rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def field(self) -> Field:
        return self._column.field

    @property
    def codec(self) -> str:
        return self._column.codec.name

    def pieces(self) -> Iterable[bytes]:
        return (bytes(piece) for _, piece in self._column.pieces([self._rows[0], self._rows.stop]))

    def frames(self) -> Iterator[Array]:
        return (self._column.read(row, row + 1)[0] for row in self._rows)

    def between(self, start: int, stop: int) -> Encoded:
        return _StoredFrames(self._column, self._rows[start:stop])


def _neighbours(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs in groups that have one codec and fill one stretch of a batch."""
    groups = [[runs[0]]]
    for before, run in pairwise(runs):
        follows = run.place == before.place + before.length and run.out is before.out
        if not follows or run.column.codec is not before.column.codec:
            groups.append([])
        groups[-1].append(run)
    return groups


def _decode_joined(runs: list[Run]) -> bool:
    frames = runs[0].out[runs[0].place : runs[-1].place + runs[-1].length]
    decode = runs[0].column.codec.decode_joined
    if decode is None or len(frames) < _MIN_JOINED_FRAMES:
        return False
    chunks = [column.file.chunks_at(row, row + length) for column, row, length, _, _ in runs]
    sizes = [column.file.chunk_sizes(row, row + length) for column, row, length, _, _ in runs]
    return decode(chunks, np.concatenate(sizes), frames)
