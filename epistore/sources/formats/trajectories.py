"""Pickled lists of trajectories, as Decision Transformer and CityLearn save them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.json_lines import plain
from epistore.sources.containers.pickles import unpickle
from epistore.sources.conventions.columns import (
    FLAGS,
    OWN_ATTRS,
    FieldArrays,
    Schema,
    SchemaSurvey,
    checked,
    length_of,
    merged,
    stacked_columns,
)
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.unit import TablesUnit
from epistore.sources.source import Request, SourceEpisode, Unit

_SUFFIXES = (".pkl", ".pickle", ".pck", ".p")
# A list whose first item is a dict, in any protocol.
_OPENING = re.compile(
    rb"(\x80.)?(\x95.{8})?(\](\x94|q.)?\(?|\(lp\d\n)(\}|\(d|(c|\x8c.)collections)", re.DOTALL
)
_SNIFFED_BYTES = 2**24

# The source's keys for a field. Where it has several, the others keep their own names.
_KEYS = {
    "observations": ("observations",),
    "next/observations": ("next_observations",),
    "actions": ("actions",),
    "rewards": ("rewards",),
    "terminated": ("terminated", "terminals", "terminations", "dones"),
    "truncated": ("truncated", "timeouts", "truncations"),
}


@dataclass(frozen=True)
class Trajectories(TableFormat):
    name: ClassVar[str] = "trajectories"
    takes_cameras = False

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        pickles = cls.assume(listing)
        found = set(filter(_is_trajectories, pickles))
        folders = {file.path.parent for file in found}
        return [f for f in pickles if f in found or (f.path.parent in folders and _is_stub(f))]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix in _SUFFIXES]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        if self != Trajectories() or (len(files) > 1 and _starts_with_a_step(files[0])):
            return self.general().plan(files, listing, request)
        self.note_unread_cameras(listing, request)
        if others := set(self.assume(listing)).difference(files):
            names = some_of(sorted(map(str, others)))
            request.note(f"pickles that are not lists of trajectories are left out: {names}")
        # A lone file is surveyed when it is read, which saves loading it twice.
        schema = _survey(_loadable(files, request), request) if len(files) > 1 else None
        return [_Pickle(name=str(f), files=(f,), size=f.size, schema=schema) for f in files]


@dataclass(frozen=True)
class _Trajectory:
    place: str
    columns: FieldArrays
    attrs: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Pickle(Unit):
    schema: Schema | None

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        if _are_steps(items := _items(self.files[0])):
            table = TablesUnit(
                name=self.name, files=self.files, size=self.size, format=TableFormat()
            )
            yield from table.read(request)
            return
        trajectories = _trajectories(self.files[0], items, request)
        schema = self.schema or _survey(trajectories, request)
        for trajectory in trajectories:
            yield _episode(trajectory, schema, request)

    def count(self, request: Request) -> int:
        return super().count(request) if _are_steps(items := _items(self.files[0])) else len(items)


def _is_trajectories(file: File) -> bool:
    return _OPENING.match(file.head(64)) is not None and any(
        re.search(rb"[\x0c\0V']observations", file.head(size)) for size in (2**12, _SNIFFED_BYTES)
    )


def _is_stub(file: File) -> bool:
    """What a failed download leaves: too little to tell from what it was meant to be."""
    head = file.head(1024)
    is_cut = file.size < 1024 and head.startswith(b"\x80") and not head.endswith(b".")
    return is_cut or not head or head.startswith(b"<") or file.is_lfs_pointer


def _survey(trajectories: Iterable[_Trajectory | SourceError], request: Request) -> Schema:
    schema_survey = SchemaSurvey()
    for trajectory in trajectories:
        if isinstance(trajectory, _Trajectory):
            schema_survey.observe(trajectory.columns)
            schema_survey.observe_succession(trajectory.columns)
    return schema_survey.schema(request.note)


def _loadable(files: list[File], request: Request) -> Iterator[_Trajectory | SourceError]:
    for file in files:
        try:
            yield from _trajectories(file, _items(file), request)
        except SourceError:
            if not request.skip_bad:
                raise


def _episode(
    trajectory: _Trajectory | SourceError, schema: Schema, request: Request
) -> SourceEpisode | SourceError:
    if isinstance(trajectory, SourceError):
        return trajectory
    if not trajectory.columns:
        return SourceEpisode(trajectory.place, {"actions": np.empty(0)})
    try:
        episode = schema.episode([(trajectory.place, trajectory.columns)], request)
    except SourceError as error:
        return error
    episode.attrs.update(trajectory.attrs)
    return episode


def _items(file: File) -> list[Any]:
    items = unpickle(file.read(), file)
    if not isinstance(items, list | tuple):
        raise SourceError(
            f"{file}: it holds a {type(items).__name__}, not a list of trajectories. "
            "Save a list with one dict of arrays per trajectory."
        )
    return list(items)


def _are_steps(items: list[Any]) -> bool:
    """Whether the first item has a single reward or action, as a replay buffer's items have."""
    first = items[0] if items and isinstance(items[0], dict) else {}
    values = (first.get(key) for key in ("rewards", "actions"))
    return any(np.isscalar(value) or getattr(value, "shape", None) == () for value in values)


def _starts_with_a_step(file: File) -> bool:
    with suppress(SourceError):  # reading it reports its damage
        return _are_steps(_items(file))
    return False


def _trajectories(
    file: File, items: list[Any], request: Request
) -> list[_Trajectory | SourceError]:
    per_step = _keys_with_a_value_per_step(items, request)
    trajectories: list[_Trajectory | SourceError] = []
    for number, item in enumerate(items):
        try:
            trajectories.append(
                _trajectory(item, per_step, f"{file}, trajectory {number}", request)
            )
        except SourceError as error:
            trajectories.append(error)
    return trajectories


def _steps(item: object, request: Request) -> int | None:
    """None if it is no trajectory. Dropped actions may have any length, so rewards stand in."""
    if not isinstance(item, dict) or "observations" not in item:
        return None
    if "actions" in item and not request.wants("actions") and length_of(item.get("rewards")):
        return length_of(item["rewards" if request.wants("rewards") else "actions"])
    return length_of(item.get("actions", item["observations"]))


def _keys_with_a_value_per_step(items: list[Any], request: Request) -> set[Any]:
    """Judged over the file: in one trajectory, a goal of three numbers may meet three steps."""
    votes: Counter[Any] = Counter()
    for item in items:
        if (steps := _steps(item, request)) is not None:
            votes.update({key: 1 if length_of(item[key]) == steps else -1 for key in item})
    return {key for key, balance in votes.items() if balance > 0}


def _trajectory(item: Any, per_step: set[Any], place: str, request: Request) -> _Trajectory:
    note, wants = request.note, request.wants
    if (steps := _steps(item, request)) is None:
        found = f"the keys {some_of(item)}" if isinstance(item, dict) else type(item).__name__
        raise SourceError(
            f"{place}: expected a dict with arrays of observations and actions, found {found}. "
            "Mend it, or go on without it with --skip-bad."
        )
    names = {key: str(key) for key in item if key in per_step}
    for name, keys in _KEYS.items():
        if key := next((key for key in keys if item.get(key) is not None), None):
            names[key] = name
            if name in FLAGS and key != name:
                note(f"{key} is stored as {name}")
    attrs = {}
    for key in (key for key in item if key not in names):
        name = f"extra/{key}" if key in OWN_ATTRS else str(key)
        attrs[name] = plain(item[key])
        note(f"{key} does not have one value per step, so it is kept in attrs[{name!r}]")
    if not any(length_of(item[key]) for key in names):
        return _Trajectory(place, {}, attrs)
    needed = [flag for flag in FLAGS if flag in names.values() and wants(flag)]
    if "terminated" in names.values() and "truncated" not in names.values() and wants("truncated"):
        needed.append("terminated")
    names = {key: name for key, name in names.items() if name not in FLAGS or name in needed}
    groups = (stacked_columns(name, item[key], place, False, wants) for key, name in names.items())
    columns = merged(groups, place)
    for name, rows in list(columns.items()):
        has_final = name.startswith("observations") and len(rows) == steps + 1
        if has_final and f"next/{name}" not in columns:
            columns[name], columns[f"next/{name}"] = rows[:-1], rows[1:]
    columns = checked(columns, steps, place, wants, counted="actions")
    if "terminated" in columns and "truncated" not in columns:
        columns["truncated"] = np.zeros(steps, bool)
        columns["truncated"][-1] = not columns["terminated"][-1]
        note("truncated is set on the last step of each trajectory that does not end terminated")
    return _Trajectory(place, columns, attrs)
