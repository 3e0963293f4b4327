"""Encoding and writing the steps of one episode in the background, as they come."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from queue import Full, Queue
from threading import Thread

import numpy as np

from epistore.core.fields import MASKS, Field, is_frames, without_next
from epistore.core.rows import Array, LazyRows, Rows
from epistore.writing.assembly import Assembly
from epistore.writing.encoding import Encoder

# Two cameras of 640x480 at 30 Hz fill this in two and a half seconds.
_BACKLOG_BYTES = 2**27
_BACKLOG_STEPS = 4096
# Small rows go to their thread many at a time, since waking it costs more than writing them.
_BLOCK_BYTES = 2**16
_BLOCK_STEPS = 256
_WAITING_BLOCKS = 4

Step = dict[str, Rows]
"""One row of each field, and of "masks"."""


class StepStream:
    """Each field has a thread, since a camera's encoder runs from the first step to the last.

    A step is taken whole, through one queue, so Ctrl-C cannot leave fields of different lengths.
    """

    def __init__(self, part: Assembly, encoder: Encoder, fields: dict[str, Field]) -> None:
        self.steps = 0
        self.masked = 0
        """Both are final once `end` has returned."""
        self._part = part
        self._encoder = encoder
        self._errors: list[BaseException] = []
        size = sum(field.step_bytes for field in fields.values() if field.kind == "array")
        room = min(_BACKLOG_STEPS, max(2, _BACKLOG_BYTES // max(1, size)))
        self._backlog: Queue[Step | None] = Queue(room)
        self._blocks: dict[str, Queue[Rows | None]] = {
            name: Queue(_WAITING_BLOCKS) for name in (MASKS, *fields)
        }
        # Daemons, so that an episode which is never ended does not keep the program alive.
        self._dealer = Thread(target=self._deal, name="epistore steps", daemon=True)
        self._dealer.start()

    def put(self, step: Step, before_waiting: Callable[[], None]) -> None:
        if self._errors:
            raise self._errors[0]
        try:
            self._backlog.put_nowait(step)
        except Full:
            before_waiting()
            self._backlog.put(step)

    def end(self) -> None:
        """Wait until every column is written."""
        self._backlog.put(None)
        self._dealer.join()
        if self._errors:
            raise self._errors[0]

    def _deal(self) -> None:
        if hasattr(os, "SCHED_BATCH"):
            # Waking this thread, or those that it starts, must not push the caller off its core.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        threads = [Thread(target=self._write, args=[name], daemon=True) for name in self._blocks]
        for thread in threads:
            thread.start()
        gathered: dict[str, list[Array]] = {name: [] for name in self._blocks}
        while (step := self._backlog.get()) is not None:
            self.steps += 1
            self.masked += not np.all(np.asarray(step[MASKS]))
            for name, row in step.items():
                if not isinstance(row, np.ndarray) or _size(row) >= _BLOCK_BYTES:
                    self._pass_on(name, gathered[name])
                    self._blocks[name].put(row)
                    continue
                gathered[name].append(row)
                if len(gathered[name]) >= min(_BLOCK_STEPS, _BLOCK_BYTES / max(1, _size(row))):
                    self._pass_on(name, gathered[name])
        for name, rows in gathered.items():
            self._pass_on(name, rows)
            self._blocks[name].put(None)
        for thread in threads:
            thread.join()

    def _pass_on(self, name: str, rows: list[Array]) -> None:
        if rows:
            self._blocks[name].put(np.concatenate(rows))
            rows.clear()

    def _write(self, name: str) -> None:
        blocks = _until_none(self._blocks[name])
        try:
            if (first := next(blocks, None)) is None:
                return
            if isinstance(first, np.ndarray) and is_frames(without_next(name)):
                column = self._encoder.encode_rows(name, _ArrivingFrames(first, blocks))
            else:  # these are stored block by block, as they come
                column = self._encoder.encode_rows(name, first)
                later = (p for rows in blocks for p in self._encoder.encode_rows(name, rows).pieces)
                column = column._replace(pieces=chain(column.pieces, later))
            self._part.write(name, [column], lambda: self.steps)
        except BaseException as error:
            self._errors.append(error)
            for _ in blocks:  # or the caller would wait for ever on a full queue
                pass


class _ArrivingFrames(LazyRows):
    """Frames that can be read once, and whose number is not known before."""

    def __init__(self, first: Array, later: Iterator[Rows]) -> None:
        blocks = chain([first], map(np.asarray, later))
        super().__init__(0, Field(first.dtype, first.shape[1:]), lambda: blocks)

    def blocks(self) -> Iterator[Array]:
        return iter(self._read())


def _until_none(queue: Queue[Rows | None]) -> Iterator[Rows]:
    while (rows := queue.get()) is not None:
        yield rows


def _size(row: Array) -> int:
    cell = row[0] if row.dtype == object else row
    return len(cell) if isinstance(cell, str | bytes) else int(cell.nbytes)
