"""Recording one episode, a step at a time."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from epistore.core.episode import ValidEpisode, as_final, flatten, validate
from epistore.core.errors import EpisodeError, EpistoreError, UsageError, counted
from epistore.core.fields import FLAG, MASKS, Field
from epistore.core.progress import log_note
from epistore.core.rows import Encoded, Rows, to_array
from epistore.format.record import PartEntry
from epistore.format.widening import check_joinable
from epistore.writing.assembly import Assembly
from epistore.writing.encoding import Encoder, is_kept
from epistore.writing.step_stream import StepStream


class Recording:
    """An episode that is being recorded. It is committed when its `with` block ends.

    Until then, `attrs` and `final` are dicts that may be changed. An exception, Ctrl-C included,
    keeps the steps so far, with `attrs["incomplete"]` set.
    """

    def __init__(
        self,
        part: Assembly,
        encoder: Encoder,
        codec: str,
        fields: dict[str, Field],
        names: Mapping[str, Sequence[str]],
        commit: Callable[[PartEntry, dict[str, Field]], None],
    ) -> None:
        self.attrs: dict[str, Any] = {}
        self.final: dict[str, Any] = {}
        """The observations after the last action."""
        self._part, self._encoder, self._codec, self._commit = part, encoder, codec, commit
        self._fields, self._names = fields, names
        self._pid = os.getpid()
        self._stream: StepStream | None = None
        self._first: dict[str, Rows] = {}
        self._steps = 0
        self._has_waited = False
        self.has_ended = False

    def __len__(self) -> int:
        return self._steps

    def add(self, step: Mapping[str, Any]) -> None:
        """Add one step: a dict with one value per field, which is copied.

        A step that is refused leaves the episode as it was. If the encoder or the disk has fallen
        behind, this waits.
        """
        if self.has_ended or self._pid != os.getpid():
            raise UsageError(
                "this episode has ended, or belongs to another process. "
                "Start another with writer.episode()."
            )
        try:
            valid = self._validated(step)
            rows = {name: self._copied(name, row) for name, row in valid.rows.items()}
        except EpisodeError as error:
            raise EpisodeError(f"step {self._steps}: {error}") from error
        if self._stream is None:
            self._encoder.note_if_unused(valid.fields)
            self._fields, self._first = valid.fields, rows
            self._stream = StepStream(self._part, self._encoder, valid.fields)
        self._stream.put(rows | {MASKS: valid.masks}, self._say_waiting)
        self._steps += 1

    def discard(self) -> None:
        """End the episode, and store nothing of it."""
        if not self.has_ended:
            self.has_ended = True
            if self._stream is not None:
                with suppress(EpistoreError):
                    self._stream.end()
            self._part.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.has_ended or self._pid != os.getpid():
            return
        self.has_ended = True
        if error_type is not None:
            self.attrs = {**self.attrs, "incomplete": True}
        if self._stream is not None:
            _without_interruption(self._store)
        elif error_type is None:
            log_note("an episode ended without any step, so it was not stored")

    def _validated(self, step: Mapping[str, Any]) -> ValidEpisode:
        # Any field of the kind "array" will do for a value whose field is not known yet.
        rows = {
            name: as_final(name, value, self._fields.get(name, FLAG))
            for name, value in flatten(step).items()
        }
        valid = validate(rows, names=None if self._stream else self._names)
        if valid.length != 1:
            raise EpisodeError(f"it holds {valid.length} steps. Add them one by one.")
        if self._stream and valid.fields != self._fields:
            raise EpisodeError(_difference(valid.fields, self._fields))
        check_joinable(valid.fields, self._fields)
        return valid

    def _copied(self, name: str, row: Rows) -> Rows:
        """JPEG files stay as they are if the episode starts with one, and all else is pixels."""
        is_file = is_kept(row, self._codec) and row.pieces() is not None
        if isinstance(self._first.get(name, row if is_file else None), Encoded):
            if not is_file:
                raise EpisodeError(
                    f"{name!r} began as JPEG files, and this is no clean one. Pass pixels from "
                    "the start, or choose a codec that encodes them anew."
                )
            return row
        array = to_array(row)
        return deepcopy(array) if array.dtype == object else array.copy()

    def _say_waiting(self) -> None:
        if not self._has_waited:
            self._has_waited = True
            log_note(
                f"step {self._steps}: the encoder or the disk has fallen behind, so add() waits. "
                "No step is dropped. Smaller frames or another codec would help."
            )

    def _store(self) -> None:
        assert self._stream is not None
        try:
            self._stream.end()
            if not (steps := self._stream.steps):
                return
            ending, faults = self._ending()
            for name, column in self._encoder.encode(ending).columns.items():
                if name != MASKS:
                    self._part.write(name, [column], lambda: 1)
            entry = self._part.finish(np.array([steps]), self._stream.masked)
        except BaseException:
            self._part.abandon()
            raise
        self._commit(entry, self._fields)
        if self.attrs.get("incomplete"):
            log_note(f"an episode was kept with its {counted(steps, 'step')}, marked incomplete")
        if faults:
            raise EpisodeError(f"the episode was stored, but without {' '.join(faults)}")

    def _ending(self) -> tuple[ValidEpisode, list[str]]:
        """The attrs and final observations. A bad one must not cost the whole episode."""
        good: dict[str, dict[str, Any]] = {"attrs": {}, "final": {}}
        faults = []
        for kind, values in (("attrs", self.attrs), ("final", self.final)):
            for key, value in values.items():
                try:
                    validate(self._first, **{kind: {key: value}})
                    good[kind][key] = value
                except EpisodeError as error:
                    faults.append(f"{kind}[{key!r}]: {error}")
        return replace(validate(self._first, **good), rows={}), faults


def _difference(found: Mapping[str, Field], first: Mapping[str, Field]) -> str:
    differences = [
        f"{name!r} is {found.get(name, 'missing')} here and {first.get(name, 'missing')} in step 0"
        for name in {**first, **found}
        if found.get(name) != first.get(name)
    ]
    return f"{'; '.join(differences)}. Give every step the same fields, shapes and dtypes."


def _without_interruption(work: Callable[[], None]) -> None:
    """Signals reach only the main thread. So this works in another, and raises them afterwards."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    thread = threading.Thread(target=run)
    try:
        thread.start()
        done.exception()
    except (KeyboardInterrupt, SystemExit):
        log_note("the episode is being committed first")
        while thread in threading.enumerate() and not done.done():  # else it never started
            with suppress(KeyboardInterrupt):
                done.exception()
        raise
    finally:
        if done.done():
            done.result()
