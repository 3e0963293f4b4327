"""Columns that hold their rows as they are in memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from epistore.core.rows import BLOCK_BYTES, as_bytes
from epistore.format.array_file import ArrayFile
from epistore.format.column import Column, Run
from epistore.format.disk import Bytes


class RawColumn(Column):
    def __init__(self, file: ArrayFile) -> None:
        super().__init__(file, file.field, file.rows)
        self.plain_file = file

    @classmethod
    def read_runs(cls, runs: Sequence[Run]) -> None:
        for column, row, length, out, place in runs:
            start, _ = column.byte_range(row, row + length)
            column.file.read_into(start, as_bytes(out[place : place + length]))

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        return start * self.field.step_bytes, stop * self.field.step_bytes

    def pieces(self, bounds: Sequence[int]) -> Iterator[tuple[int, Bytes]]:
        """A long episode comes in several pieces, since it may not fit in memory."""
        step_bytes = self.field.step_bytes
        stride = max(1, BLOCK_BYTES // max(1, step_bytes))
        episodes, edges = [], []
        for episode, (start, stop) in enumerate(pairwise(bounds)):
            for row in range(start, stop, stride):
                episodes.append(episode)
                edges.append(row * step_bytes)
        return zip(episodes, self.file.slices([*edges, bounds[-1] * step_bytes]), strict=True)
