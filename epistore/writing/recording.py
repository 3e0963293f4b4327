"""Recording one episode, a step at a time."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from epistore.core.episode import ValidEpisode, as_final, flatten, validate
from epistore.core.errors import EpisodeError, UsageError, counted
from epistore.core.fields import FLAG, MASKS, Field, in_group, is_frames, without_next
from epistore.core.progress import log_note
from epistore.core.rows import Array, Encoded, EncodedImages, Rows, field_of, object_rows, to_array
from epistore.format.codecs import encode_jpeg
from epistore.format.record import PartEntry
from epistore.format.widening import check_joinable
from epistore.writing.assembly import Assembly
from epistore.writing.background import WriterThreads, without_interruption
from epistore.writing.encoding import Encoder
from epistore.writing.step_stream import StepStream


@dataclass(frozen=True)
class KnownFields:
    """What a Writer knows of the fields. All episodes that it has open share this."""

    stored: Callable[[], dict[str, Field]]
    """The fields of the episodes that have ended."""
    names: Mapping[str, Sequence[str]]
    ragged: set[str]

    def is_ragged(self, name: str) -> bool:
        return name in self.ragged or self.stored().get(name, FLAG).kind == "ragged"

    def may_become_ragged(self, name: str, first: Field, found: Field) -> bool:
        """Whether only the first axis differs, in a field whose shape nothing has fixed yet."""
        is_fixed = name in self.stored() or is_frames(without_next(name)) or first.names
        forms = {
            (each.kind, each.dtype, len(each.shape), each.shape[1:]) for each in (first, found)
        }
        return not is_fixed and len(forms) == 1 and first.shape != found.shape


class Recording:
    """An episode that is being recorded. It is committed when its `with` block ends.

    Until then, `attrs` and `final` are dicts that may be changed. An exception, Ctrl-C included,
    keeps the steps so far, with `attrs["incomplete"]` set.
    """

    def __init__(
        self,
        part: Assembly,
        encoder: Encoder,
        background: WriterThreads,
        schema: KnownFields,
        commit: Callable[[PartEntry, dict[str, Field]], None],
    ) -> None:
        self.attrs: dict[str, Any] = {}
        self.final: dict[str, Any] = {}
        """The observations after the last action."""
        self._part, self._encoder, self._background = part, encoder, background
        self._schema, self._commit = schema, commit
        self._pid = os.getpid()
        self._stream: StepStream | None = None
        self._first: dict[str, Rows] = {}
        self._ended_agents: set[str] = set()
        self._has_waited = False
        self.has_ended = False

    def __len__(self) -> int:
        return self._stream.steps if self._stream else 0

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
            raise EpisodeError(f"step {len(self)}: {error}") from error
        if self._stream is None:
            self._encoder.note_if_unused(valid.fields)
            self._first = rows
            self._stream = StepStream(self._part, self._encoder, self._background, valid.fields)
        self._stream.put(rows | {MASKS: valid.masks}, self._say_waiting)
        for name, flag in rows.items():
            if name.startswith(("terminated/", "truncated/")) and np.all(np.asarray(flag)):
                self._ended_agents.add(name.partition("/")[2])

    def discard(self) -> None:
        """End the episode, and store nothing of it."""
        if not self.has_ended:
            self.has_ended = True
            self._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.has_ended or self._pid != os.getpid():
            return
        self.has_ended = True
        if error_type is not None:
            self.attrs = {**self.attrs, "incomplete": True}
        if self._stream is not None:
            without_interruption(self._store)
        elif error_type is None:
            log_note("an episode ended without any step, so it was not stored")

    def _validated(self, step: Mapping[str, Any]) -> ValidEpisode:
        self._follow_schema()
        known = self._stream.fields if self._stream else self._schema.stored()
        rows: dict[str, Rows] = {}
        for name, value in self._with_ended_agents(flatten(step), known).items():
            if self._schema.is_ragged(name):
                rows[name] = object_rows([as_cell(name, value, known.get(name, FLAG))])
            else:  # any field of the kind "array" will do for one that is not known yet
                rows[name] = as_final(name, value, known.get(name, FLAG))
        valid = validate(rows, names=None if self._stream else self._schema.names)
        if valid.length != 1:
            raise EpisodeError(f"it holds {valid.length} steps. Add them one by one.")
        if self._stream is None:
            check_joinable(valid.fields, known)
        elif valid.fields != known:
            changed = {n for n in {*known, *valid.fields} if valid.fields.get(n) != known.get(n)}
            if known.keys() != valid.fields.keys() or not all(
                self._schema.may_become_ragged(n, known[n], valid.fields[n]) for n in changed
            ):
                raise EpisodeError(difference(valid.fields, known))
            log_note(f"stored as ragged, for changing in length: {', '.join(sorted(changed))}")
            self._schema.ragged.update(changed)
            return self._validated(step)
        return valid

    def _with_ended_agents(self, values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """PettingZoo leaves an agent out of every dict once it has ended. Zeros stand for it."""
        for name in names if self._ended_agents else ():
            member = name.partition("/")[2]
            if name not in values and any(in_group(member, each) for each in self._ended_agents):
                blank = field_of(first := self._first[name]).padding
                values[name] = encode_jpeg(blank) if isinstance(first, Encoded) else blank
        return values

    def _follow_schema(self) -> None:
        """Make ragged what has turned out so, in this episode or in another that is open."""
        for name in self._schema.ragged.intersection(self._first):
            if self._stream and self._stream.fields[name].kind == "array":
                self._first[name] = object_rows(list(to_array(self._first[name])))
                self._stream.fields[name] = field_of(self._first[name])

    def _copied(self, name: str, row: Rows) -> Rows:
        """JPEG files stay as they are if the episode starts with one, and all else is pixels."""
        is_file = isinstance(row, EncodedImages) and self._encoder.keeps(row)
        if isinstance(self._first.get(name, row if is_file else None), Encoded):
            if not is_file:
                raise EpisodeError(
                    f"{name!r} began as JPEG files, and this is no clean one. Pass pixels from "
                    "the start, or choose a codec that encodes them anew."
                )
            return row
        return copied(to_array(row))

    def _say_waiting(self) -> None:
        if not self._has_waited:
            self._has_waited = True
            log_note(
                f"step {len(self)}: the encoder or the disk has fallen behind, so add() waits. "
                "No step is dropped. Smaller frames or another codec would help."
            )

    def _store(self) -> None:
        assert self._stream is not None
        try:
            self._follow_schema()
            self._stream.end()
            if not (steps := self._stream.steps):
                return
            ending, faults = self._ending()
            for name, column in self._encoder.encode(ending).columns.items():
                if name != MASKS:
                    self._part.write(name, [column], 1)
            entry = self._part.finish(np.array([steps]), self._stream.masked)
        except BaseException:
            self._abandon()
            raise
        self._commit(entry, self._stream.fields)
        if self.attrs.get("incomplete"):
            log_note(f"an episode was kept with its {counted(steps, 'step')}, marked incomplete")
        if faults:
            raise EpisodeError(f"the episode was stored, but without {' '.join(faults)}")

    def _abandon(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._part.abandon()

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
        final = flatten(good["final"])
        groups = {name.partition("/")[0] for name in final}
        good["final"] = self._with_ended_agents(
            final, (name for name in self._first if name.partition("/")[0] in groups)
        )
        return replace(validate(self._first, **good), rows={}), faults


def as_cell(name: str, value: Any, field: Field) -> Any:
    """One step of a ragged field as a NumPy array."""
    return to_array(as_final(name, value, Field(field.dtype)))[0]


def copied(array: Array) -> Array:
    return deepcopy(array) if array.dtype == object else array.copy()


def difference(found: Mapping[str, Field], first: Mapping[str, Field]) -> str:
    differences = [
        f"{name!r} is {found.get(name, 'missing')} here and {first.get(name, 'missing')} in step 0"
        for name in {**first, **found}
        if found.get(name) != first.get(name)
    ]
    return (
        f"{'; '.join(differences)}. Give every step the same fields, shapes and dtypes. If a "
        "length varies, start the store with Writer(ragged=[NAME])."
    )
