"""Small edits that wait in the commit record, and are applied as a column is read.

Writing a column anew for each would take longer the larger the part is, and leave a copy behind.
"""

import json
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from epistore.core.episode import attrs_as_json
from epistore.core.fields import Field
from epistore.core.rows import Array, as_bytes, blank_rows, decode_text
from epistore.format import nodes
from epistore.format.array_file import ArrayFile, crc32c
from epistore.format.cells import CellsColumn, encode_cell
from epistore.format.column import Column, Run
from epistore.format.disk import Bytes
from epistore.format.record import Amendment


def overwrite(rows: Array, value: bytes) -> None:
    """Give each of these rows of text or numbers the stored value."""
    if rows.dtype == object:
        rows[:] = decode_text(value)
    else:
        rows[:] = np.frombuffer(value, rows.dtype).reshape(rows.shape[1:])


def update_attrs(rows: Array, value: bytes) -> None:
    """Merge attrs into an episode's.

    An amendment holds only those that change, since the others may be long.
    """
    rows[0] = attrs_as_json({**json.loads(rows[0]), **json.loads(value)})


def checksum_of(rows: Array) -> int:
    """The checksum of an episode that has these rows of text or numbers."""
    if rows.dtype != object:
        return crc32c(as_bytes(rows))
    cells = {text: encode_cell(text) for text in set(rows)}
    sized = {text: len(cell).to_bytes(8, "little") + cell for text, cell in cells.items()}
    return crc32c(b"".join(map(sized.__getitem__, rows)))


class AmendedColumn(Column):
    """A column with its amendments applied.

    No file holds these rows, so they can be had only by `read` and `pieces`.
    """

    def __init__(
        self,
        stored: Column | None,
        file: ArrayFile,
        field: Field,
        bounds: Array,
        amendments: Sequence[Amendment],
        set_rows: Callable[[Array, bytes], None],
    ) -> None:
        """`stored` is None if the part has no array for it, and `file` then any of the part's."""
        super().__init__(file, field, int(bounds[-1]))
        self.size = stored.size if stored else 0
        self._stored, self._set_rows = stored, set_rows
        by_episode: defaultdict[int, list[Amendment]] = defaultdict(list)
        for amendment in amendments:
            by_episode[amendment.episode].append(amendment)
        episodes = np.array(sorted(by_episode), np.int64)
        self._amendments = [by_episode[episode] for episode in episodes.tolist()]
        self._starts, self._stops = bounds[episodes].tolist(), bounds[episodes + 1].tolist()

    @classmethod
    def read_runs(cls, runs: Sequence[Run]) -> None:
        for column, row, length, out, place in runs:
            out[place : place + length] = column.read(row, row + length)

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self.rows if stop is None else stop
        stored = self._stored
        rows = stored.read(start, stop) if stored else blank_rows(self.field, stop - start)
        for at in self._amended_within(start, stop):
            offset = self._starts[at] - start
            for amendment in self._amendments[at]:
                self._apply(amendment, rows, offset, self._stops[at] - self._starts[at])
        return rows

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        return self._stored.byte_range(start, stop) if self._stored else (0, 0)

    def pieces(self, bounds: Sequence[int]) -> Iterator[tuple[int, Bytes]]:
        def is_as_stored(episode: int) -> bool:
            return not self._amended_within(bounds[episode], bounds[episode + 1])

        for as_stored, run in groupby(range(len(bounds) - 1), is_as_stored):
            episodes = list(run)
            if as_stored and self._stored:
                for at, piece in self._stored.pieces(bounds[episodes[0] : episodes[-1] + 2]):
                    yield episodes[at], piece
                continue
            for episode in episodes:
                rows = self.read(bounds[episode], bounds[episode + 1])
                for piece in map(encode_cell, rows) if rows.dtype == object else [as_bytes(rows)]:
                    yield episode, piece

    def checksum(self, piece: Bytes, crc: int) -> int:  # type: ignore[override]
        return (Column if self.field.kind == "array" else CellsColumn).checksum(piece, crc)

    def check(self) -> None:
        if self._stored:
            self._stored.check()

    def _amended_within(self, start: int, stop: int) -> range:
        return range(bisect_right(self._stops, start), bisect_left(self._starts, stop))

    def _apply(self, amendment: Amendment, rows: Array, offset: int, length: int) -> None:
        """The episode has `length` rows, and starts at `rows[offset]`, which may lie outside."""
        try:
            for start, stop, value in amendment.spans:
                if not 0 <= start < stop <= length:
                    raise ValueError(f"it has no steps {start} to {stop}")
                self._set_rows(rows[max(0, offset + start) : max(0, offset + stop)], value)
        except (ValueError, TypeError) as error:
            cause = f"the edit of episode {amendment.episode} of this part does not apply ({error})"
            raise nodes.damaged(self.file.path, cause) from error


def blank_checksums(field: Field, lengths: Array) -> Array:
    """The checksums of episodes whose steps all lack a label.

    An empty text counts as its size, which is 8 bytes of zeros.
    """
    step_bytes = field.step_bytes if field.kind == "array" else 8
    distinct, which = np.unique(lengths, return_inverse=True)
    checksums = [crc32c(bytes(length * step_bytes)) for length in distinct.tolist()]
    return np.array(checksums, np.uint32)[which]
