"""Encoding and writing the steps of one episode in the background, as they come."""

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from epistore.core.episode import NamingField
from epistore.core.fields import FLAG, MASKS, Field, is_frames, without_next
from epistore.core.rows import EncodedImages, LazyRows, Rows, field_of, object_rows
from epistore.format.column import ColumnWriter
from epistore.writing.assembly import Assembly
from epistore.writing.background import Work, WriterThreads
from epistore.writing.encoding import Encoder

# Two cameras of 640x480 at 30 Hz fill this in two and a half seconds.
_BACKLOG_BYTES = 2**27
# Small rows go to their thread many at a time, since waking it costs more than writing them.
_BLOCK_BYTES = 2**16
_BLOCK_STEPS = 256

Step = dict[str, Rows]
"""One row of each field, and of "masks"."""


@dataclass
class _ColumnInProgress:
    thread: int
    fewest_steps: int
    """The fewest steps that are encoded together."""
    waiting_steps: int = 0
    waiting_bytes: int = 0
    written: int = 0
    writer: ColumnWriter | None = None
    checksum: int = 0


class StepStream:
    """Each column is written by one of the Writer's threads, a block of steps at a time.

    A step is taken whole, by one assignment, so Ctrl-C cannot leave fields of different lengths.
    """

    def __init__(
        self, part: Assembly, encoder: Encoder, background: WriterThreads, fields: dict[str, Field]
    ) -> None:
        self.fields = fields
        """An array among them may become ragged on the way."""
        self.steps = 0
        self.masked = 0
        """How many steps are masked. The count is final once `end` has returned."""
        self._part, self._encoder, self._background = part, encoder, background
        self._unwritten: dict[int, Step] = {}
        self._errors: list[BaseException] = []
        self._columns = {
            name: _ColumnInProgress(
                background.next_thread(is_frames(without_next(name))),
                encoder.fewest_steps(name, field),
            )
            for name, field in ({MASKS: FLAG} | fields).items()
        }
        blocks = sum(self._columns[name].fewest_steps * f.step_bytes for name, f in fields.items())
        self._room = max(_BACKLOG_BYTES, 2 * blocks)  # or large frames would wait for each block

    def put(self, step: Step, before_waiting: Work) -> None:
        if self._errors:
            raise self._errors[0]
        self._background.wait_for_room(self._room, before_waiting)
        self._unwritten[self.steps] = dict(step)
        self.steps += 1
        for name, column in self._columns.items():
            column.waiting_steps += 1
            column.waiting_bytes += _size(step[name])
            is_full = column.waiting_bytes >= _BLOCK_BYTES or column.waiting_steps >= _BLOCK_STEPS
            if is_full and column.waiting_steps >= column.fewest_steps:
                write = partial(self._write, name, self.steps)
                self._background.submit(column.thread, write, column.waiting_bytes)
                column.waiting_steps = column.waiting_bytes = 0

    def end(self) -> None:
        """Wait until every column is written."""
        self._on_each_thread(lambda name: self._write(name, self.steps))
        if self._errors:
            raise self._errors[0]
        for name, column in self._columns.items():
            if column.writer is not None:
                self._part.complete(name, column.writer, self.steps, [column.checksum])

    def close(self) -> None:
        """Write no more, and let go of the files."""
        self._errors.append(InterruptedError())
        self._on_each_thread(lambda name: None)
        for column in self._columns.values():
            if column.writer is not None:
                column.writer.abandon()

    def _on_each_thread(self, work: Callable[[str], None]) -> None:
        columns = self._columns.items()
        wait([self._background.submit(each.thread, partial(work, name)) for name, each in columns])

    def _write(self, name: str, stop: int) -> None:
        """Write what a column lacks of the steps before `stop`."""
        column = self._columns[name]
        try:
            rows = [self._take(number, name) for number in range(column.written, stop)]
            if self._errors:
                return
            if self.fields.get(name, FLAG).kind == "ragged":
                self._make_ragged(name, column)
                rows = [row if _is_cell(row) else object_rows([*np.asarray(row)]) for row in rows]
            if rows:
                self._append(name, column, block := _joined(name, rows))
                if name == MASKS:
                    self.masked += int(np.sum(~np.asarray(block)))
        except BaseException as error:
            self._errors.append(error)
        finally:
            column.written = stop

    def _take(self, number: int, name: str) -> Rows:
        step = self._unwritten[number]
        row = step.pop(name)
        if not step:
            self._unwritten.pop(number, None)
        return row

    def _append(self, name: str, column: _ColumnInProgress, rows: Rows) -> None:
        field, codec, pieces = self._encoder.encode_rows(name, rows)
        column.writer = column.writer or self._part.start(name, field, codec)
        with NamingField(name):
            for piece in pieces:
                column.checksum = column.writer.write(piece, column.checksum)

    def _make_ragged(self, name: str, column: _ColumnInProgress) -> None:
        """Write again, as cells, the steps from before the field first changed its length."""
        if (fixed := column.writer) is not None and fixed.field.kind == "array":
            column.writer, column.checksum = None, 0
            for block in self._part.take_back(name, fixed, column.written):
                self._append(name, column, object_rows(list(block)))


def _joined(name: str, rows: list[Any]) -> Rows:
    if isinstance(rows[0], EncodedImages):
        return EncodedImages([row.files[0] for row in rows])
    if is_frames(without_next(name)) and not _is_cell(rows[0]):  # too large to copy again
        return LazyRows(len(rows), field_of(rows[0]), lambda: rows)
    return np.concatenate(rows)


def _is_cell(row: Rows) -> bool:
    return isinstance(row, np.ndarray) and row.dtype == object


def _size(row: Any) -> int:
    cell = row.files[0] if isinstance(row, EncodedImages) else row[0] if _is_cell(row) else row
    return len(cell) if isinstance(cell, str | bytes) else int(cell.nbytes)
