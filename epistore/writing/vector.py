"""Recording many environments that step together."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from queue import Empty, Queue
from typing import Any, NamedTuple, Self

import numpy as np

from epistore.core.episode import ValidEpisode, attrs_as_json, checked_final, flatten, validate
from epistore.core.errors import EpisodeError, UsageError, counted
from epistore.core.fields import FLAG, MASKS, Field
from epistore.core.progress import log_note
from epistore.core.rows import Array, Rows, object_rows, to_array, to_numpy
from epistore.format.widening import check_joinable
from epistore.writing.autoreset import ResetSteps
from epistore.writing.background import without_interruption
from epistore.writing.recording import KnownFields, as_cell, copied, difference

_COMMIT_SECONDS = 2.0
# Steps are sorted into episodes a block at a time. As many again may wait for their turn.
_BLOCK_BYTES = 2**25
_BLOCK_STEPS = 250


class _Ending(NamedTuple):
    environment: int
    final: dict[str, Rows]
    attrs_json: str


class _VectorStep(NamedTuple):
    rows: dict[str, Array]
    """For each field, and for "masks", one row for each environment."""
    is_reset: Array
    endings: list[_Ending]


class VectorRecording:
    """Environments being recorded. Their finished episodes are committed every few seconds.

    `attrs[i]` is a dict that may be changed. Environment i's episode gets what it holds when that
    ends. The episodes that are open when the `with` block ends are kept, as incomplete.

    `add` only checks and copies a step. One thread does the rest, out of the reach of Ctrl-C.
    """

    def __init__(
        self,
        attrs: list[dict[str, Any]],
        resets: ResetSteps,
        schema: KnownFields,
        store: Callable[[ValidEpisode], None],
        commit: Callable[[], None],
    ) -> None:
        self.attrs = attrs
        self.has_ended = False
        self._count, self._resets, self._schema = len(attrs), resets, schema
        self._store, self._commit = store, commit
        self._pid = os.getpid()
        self._fields: dict[str, Field] = {}
        self._steps = 0
        self._queue: Queue[_VectorStep | None] = Queue()
        self._thread = threading.Thread(target=self._run, name="epistore", daemon=True)
        self._errors: list[BaseException] = []
        self._open: list[list[dict[str, Array]]] = [[] for _ in attrs]
        """For each environment, its episode so far, in pieces."""

    def add(
        self, step: Mapping[str, Any], done: Any = None, final: Mapping[str, Any] | None = None
    ) -> None:
        """Add one step of every environment. Each value has a first axis of them, and is copied.

        `done` says whose episodes end with this step, and `final` has what those saw after it.
        A step that is refused leaves all episodes as they were.
        """
        if self.has_ended or self._pid != os.getpid():
            raise UsageError(
                "this recording has ended, or belongs to another process. "
                "Start another with writer.vector()."
            )
        if self._errors:
            raise self._errors[0]
        try:
            valid = self._validated(step)
            rows = {name: copied(to_array(values)) for name, values in valid.rows.items()}
            endings = self._endings(done, final, valid.fields)
        except EpisodeError as error:
            raise EpisodeError(f"step {self._steps}: {error}") from error
        is_reset = self._resets.find(rows, {each.environment: each.final for each in endings})
        if not self._fields:
            size = sum(values.nbytes for values in rows.values())
            self._queue.maxsize = min(_BLOCK_STEPS, max(1, _BLOCK_BYTES // max(1, size)))
            self._fields = valid.fields
            self._thread.start()
        self._queue.put(_VectorStep(rows | {MASKS: valid.masks}, is_reset, endings))
        self._steps += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.has_ended and self._pid == os.getpid():
            self.has_ended = True
            if self._thread.ident is not None:
                without_interruption(self._end)

    def _validated(self, step: Mapping[str, Any]) -> ValidEpisode:
        values = flatten(step)
        for name, value in values.items():
            self._check_count(repr(name), value)
            if self._schema.is_ragged(name):
                values[name] = object_rows([as_cell(name, cell, FLAG) for cell in value])
        valid = validate(values, names=None if self._fields else self._schema.names)
        if not self._fields:
            check_joinable(valid.fields, self._schema.stored())
        elif valid.fields != self._fields:
            raise EpisodeError(difference(valid.fields, self._fields))
        return valid

    def _endings(
        self, done: Any, final: Mapping[str, Any] | None, fields: dict[str, Field]
    ) -> list[_Ending]:
        flags = np.zeros(self._count, bool) if done is None else to_numpy(done)
        if flags.size != self._count or not (flags.dtype == bool or np.isin(flags, (0, 1)).all()):
            raise EpisodeError(
                f"done takes one flag for each of {counted(self._count, 'environment')}, not "
                f"{flags.dtype}{list(flags.shape)}."
            )
        ended = np.flatnonzero(flags).tolist()
        seen = flatten(final or {}) if ended else {}
        for name, value in seen.items():
            self._check_count(f"final {name!r}", value)
            if hasattr(value, "detach"):  # one copy from the device, and not one for each
                seen[name] = dict(zip(ended, value[ended].detach().cpu(), strict=True))
        endings = []
        for number in ended:
            # For a dict space, Gymnasium's `final_obs` has a dict for each environment.
            own = flatten({name: value[number] for name, value in seen.items()})
            last = {k: copied(to_array(checked_final(k, v, fields))) for k, v in own.items()}
            endings.append(_Ending(number, dict(last), attrs_as_json(self.attrs[number])))
        return endings

    def _check_count(self, what: str, value: Any) -> None:
        has_axis = not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0
        if not (has_axis and isinstance(value, Sized) and len(value) == self._count):
            raise EpisodeError(
                f"{what} needs a first axis of {counted(self._count, 'environment')}."
            )

    def _end(self) -> None:
        self._queue.put(None)
        self._thread.join()
        if self._errors:
            raise self._errors[0]
        faults = []
        unfinished = [number for number, pieces in enumerate(self._open) if pieces]
        for number in unfinished:
            try:
                attrs = attrs_as_json({**self.attrs[number], "incomplete": True})
            except EpisodeError as error:  # a bad attr must not cost the episode
                attrs = attrs_as_json({"incomplete": True})
                faults.append(error)
            self._finish(_Ending(number, {}, attrs))
        self._commit()
        if unfinished:
            log_note(f"kept and marked incomplete: {counted(len(unfinished), 'open episode')}")
        if faults:
            raise EpisodeError(f"an episode was stored without its attrs: {faults[0]}")

    def _run(self) -> None:
        block: list[_VectorStep] = []
        due = time.monotonic() + _COMMIT_SECONDS
        is_last = False
        while not is_last:
            with suppress(Empty):
                step = self._queue.get(timeout=max(0, due - time.monotonic()))
                block += [step] if step else []
                is_last = step is None
            is_due = time.monotonic() >= due
            if is_last or is_due or len(block) >= self._queue.maxsize:
                try:
                    if block and not self._errors:
                        self._sort(block)
                    if is_due and not self._errors:
                        self._commit()
                except BaseException as error:  # the queue is still emptied, or `add` would wait
                    self._errors.append(error)
                block = []
            due = time.monotonic() + _COMMIT_SECONDS if is_due else due

    def _sort(self, block: list[_VectorStep]) -> None:
        """Give each environment its rows of these steps, and store the episodes that end."""
        rows = {name: np.stack([step.rows[name] for step in block], 1) for name in block[0].rows}
        starts = [0] * self._count

        def piece(number: int, stop: int) -> dict[str, Array]:
            start, starts[number] = starts[number], stop
            start += start < stop and bool(block[start].is_reset[number])
            return {name: values[number, start:stop] for name, values in rows.items()}

        for at, step in enumerate(block):
            for ending in step.endings:
                self._open[ending.environment].append(piece(ending.environment, at + 1))
                self._finish(ending)
        for number, pieces in enumerate(self._open):
            if len((rest := piece(number, len(block)))[MASKS]):
                pieces.append({name: values.copy() for name, values in rest.items()})

    def _finish(self, ending: _Ending) -> None:
        pieces, self._open[ending.environment] = self._open[ending.environment], []
        rows: dict[str, Any] = pieces[0]
        if pieces[1:]:
            rows = {name: np.concatenate([piece[name] for piece in pieces]) for name in rows}
        if len(masks := rows.pop(MASKS)):
            self._store(
                ValidEpisode(len(masks), self._fields, rows, masks, ending.final, ending.attrs_json)
            )
