"""HDF5 files of `data/demo_N` groups: robomimic, LIBERO, raw robosuite and Isaac Lab."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.fields import is_frames
from epistore.core.rows import LazyRows, Rows, blocks_of, field_of, object_rows, to_array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import Column, Group, open_hdf5
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.hdf5_series import (
    Series,
    as_attrs,
    below,
    repeats,
    split_by_length,
    wanted,
    with_next,
)
from epistore.sources.conventions.step_table import Note, add_next_observations
from epistore.sources.conventions.units import each_episode, in_runs
from epistore.sources.source import Request, SourceEpisode, Unit

_PER_STEP = ("actions", "states", "obs", "next_obs", "rewards", "dones")
_COUNTS = ("total", "num_demos", "num_samples")
_JSON_ATTRS = ("env_args", "env_info", "problem_info", "ep_meta", "camera_info")
_INSTRUCTIONS = {"problem_info": "language_instruction", "ep_meta": "lang"}


@dataclass(frozen=True)
class Robomimic(Hdf5Format):
    name: ClassVar[str] = "robomimic"

    flip: bool = False
    """Turn the frames upside down. LIBERO stores them as OpenGL renders them, bottom row first."""

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        return "data/demo_#" in outline

    def plan_file(self, root: Group, request: Request) -> list[Unit]:
        data = root.group("data")
        names = data.names()
        demos = [name for name in names if re.fullmatch(r"demo_[0-9]+", name)]
        strays = {*root.names(), *names} - {"data", "mask", *demos}
        if strays:
            request.note(f"left out, for not being demos: {some_of(sorted(strays))}")
        if "problem_info" in (attrs := data.attrs()):
            request.note("LIBERO stores the observation seen after each action; it is not shifted")
        if attrs.get("macros_image_convention") == "opengl" and not self.flip:
            request.note("the frames are upside down, as rendered. Turn them with -o flip=true")
        splits = _splits_by_demo(root, demos, request.note)
        demo_bytes = root.file.size // len(demos)
        with suppress(SourceError):  # reading the demo will report it
            columns = data.group(demos[0]).columns(skip=("next_obs",)).values()
            demo_bytes = max(demo_bytes, sum(column.nbytes for column in columns))
        return [
            _Demos(
                name=f"{data.place}/{run[0]}",
                files=(root.file,),
                size=demo_bytes * len(run),
                episodes=len(run),
                splits=shared,
                demos=run,
                flip=self.flip,
            )
            for shared, neighbours in groupby(demos, splits.__getitem__)
            for run in in_runs(list(neighbours), demo_bytes)
        ]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        units = super().plan(files, listing, request)
        survey = _Survey()
        for file, group in groupby((u for u in units if isinstance(u, _Demos)), lambda u: u.files):
            survey.add(file[0], [demo for unit in group for demo in unit.demos], request)
        if is_ragged := len(survey.state_shapes) > 1:
            request.note("states has another size in each scene, so it is stored ragged")
        return [
            replace(unit, whole=frozenset(survey.whole), has_ragged_states=is_ragged)
            if isinstance(unit, _Demos)
            else unit
            for unit in units
        ]


@dataclass(frozen=True, kw_only=True)
class _Demos(Unit):
    demos: tuple[str, ...]
    flip: bool
    whole: frozenset[str] = frozenset()
    """The fields whose next observations do not just repeat the following row."""
    has_ragged_states: bool = False

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_hdf5(self.files[0]) as root:
            data = root.group("data")
            shared = root.attrs() | data.attrs()
            yield from each_episode(partial(self._episode, data, shared, request), self.demos)

    def _episode(
        self, data: Group, shared: dict[str, Any], request: Request, name: str
    ) -> SourceEpisode:
        group = data.group(name)
        length, series, nexts, others = _open_demo(group, request.note)
        attrs = _attrs(shared | group.attrs(), others, request.note)
        episode = SourceEpisode(group.place, {}, attrs)
        for each in wanted(series.values(), request):
            episode.fields[each.name] = self._rows(each, 0, length)
        repeating = nexts.keys() - self.whole
        for field, each in nexts.items():
            if length and request.wants(field if field in repeating else f"next/{field}"):
                rows = self._rows(each, length - 1 if field in repeating else 0, length)
                add_next_observations(episode, {field: rows}, repeating, request.note)
        return episode

    def _rows(self, series: Series, start: int, stop: int) -> Rows:
        rows = series.rows(start, stop)
        if self.has_ragged_states and series.name == "states":
            return object_rows(list(to_array(rows)))
        if not (self.flip and is_frames(series.name) and len(rows)):
            return rows
        return LazyRows(len(rows), field_of(rows), lambda: (b[:, ::-1] for b in blocks_of(rows)))


class _Demo(NamedTuple):
    length: int
    series: dict[str, Series]
    nexts: dict[str, Series]
    """By the field that they follow."""
    others: dict[str, Column]


def _open_demo(group: Group, note: Note) -> _Demo:
    columns = group.columns(skip=("initial_state",))
    measures = [c for key in _PER_STEP for k, c in columns.items() if below(k, key) is not None]
    length = next((column.shape[0] for column in (*measures, *columns.values()) if column.shape), 0)
    steps, others = split_by_length(columns, length, _PER_STEP)
    if "initial_state" in group:  # one row, which must not pass for a step in a one-step demo
        initial = group.member("initial_state")
        found = initial.columns() if isinstance(initial, Group) else {"": initial}
        others |= {f"initial_state/{key}".rstrip("/"): column for key, column in found.items()}
    series, nexts = with_next(steps, "obs", note)
    if "dones" in steps:
        note("dones can mark success on any row, so it keeps its name and is not terminated")
    if not columns:  # Isaac Lab writes an empty group for a demo that ended at once
        series["actions"] = Series("actions", np.empty(0))
    return _Demo(length, series, nexts, others)


class _Survey:
    """What has to be decided for all demos at once, so that they come out with the same fields."""

    def __init__(self) -> None:
        self.whole: set[str] = set()
        self.state_shapes: set[tuple[int, ...]] = set()

    def add(self, file: File, demos: list[str], request: Request) -> None:
        with open_hdf5(file) as root:
            data = root.group("data")
            for name in demos:
                with suppress(SourceError) if request.skip_bad else nullcontext():
                    self._add_demo(data.group(name), request)

    def _add_demo(self, group: Group, request: Request) -> None:
        states = group.member("states") if "states" in group else None
        if isinstance(states, Column) and any(states.shape[:1]) and request.wants("states"):
            self.state_shapes.add(states.shape[1:])
        if "next_obs" in group:
            _, series, nexts, _ = _open_demo(group, request.note)
            for field in nexts.keys() - self.whole:
                if not repeats(series[field], nexts[field], request):
                    self.whole.add(field)


def _splits_by_demo(root: Group, demos: list[str], note: Note) -> dict[str, tuple[str, ...]]:
    splits: dict[str, tuple[str, ...]] = dict.fromkeys(demos, ())
    masks = root.group("mask").columns() if "mask" in root else {}
    for split, column in masks.items():
        named = column.value()
        members = set(map(str, named if isinstance(named, list) else [named]))
        if not members <= splits.keys():
            note(f"{column.place} names demos that the file does not have")
        for demo in members & splits.keys():
            splits[demo] += (split,)
    return splits


def _attrs(found: dict[str, Any], others: Mapping[str, Column], note: Note) -> dict[str, Any]:
    values = {name: value for name, value in found.items() if name not in _COUNTS}
    for name in values.keys() & _JSON_ATTRS:
        with suppress(TypeError, ValueError, RecursionError):  # then it stays as it is
            values[name] = json.loads(values[name])
    for name, key in _INSTRUCTIONS.items():
        if isinstance(values.get(name), dict) and (words := values[name].get(key)):
            # As LIBERO's own scripts read it: it may be in pieces, and in quotes.
            values["task"] = "".join(words).strip('"')
    attrs = as_attrs({**values, **others}, note)
    for name in others.keys() & attrs.keys():
        if below(name, "initial_state") is not None and others[name].shape[:1] == (1,):
            attrs[name] = attrs[name][0]
    return attrs
