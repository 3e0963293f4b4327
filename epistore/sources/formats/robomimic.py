"""HDF5 files of `data/demo_N` groups: robomimic, LIBERO, raw robosuite and Isaac Lab."""

import json
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import SourceError, some_of
from epistore.core.fields import in_group, is_frames, without_next
from epistore.core.rows import LazyRows, Rows, blocks_of, field_of, object_rows, to_array
from epistore.sources.containers.hdf5 import Hdf5Array, Hdf5Group
from epistore.sources.conventions.hdf5_episodes import ReadEpisode, episode_fields, episode_units
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.series import (
    Series,
    TransitionArrays,
    as_attrs,
    path_in_group,
    stated_fps,
)
from epistore.sources.source import Note, Request, SourceEpisode, Unit

_PER_STEP = ("actions", "states", "obs", "next_obs", "rewards", "dones")
_COUNTS = ("total", "num_demos", "num_samples")
_JSON_ATTRS = ("env_args", "env_info", "problem_info", "ep_meta", "camera_info")
_INSTRUCTIONS = {"problem_info": "language_instruction", "ep_meta": "lang"}

_named = partial(Series.of_path, observations="obs")


@dataclass
class _DemoAgreement:
    """What is decided for all demos at once, so that they have the same fields."""

    needing_next: set[str] = field(default_factory=set)
    """The fields whose `next_obs` does not just repeat the following row."""
    state_shapes: set[tuple[int, ...]] = field(default_factory=set)

    def add(self, demo: Hdf5Group, request: Request) -> None:
        states = demo.array("states")
        if any(states.shape[:1]) and request.wants("states"):
            self.state_shapes.add(states.shape[1:])
        if len(self.state_shapes) > 1:
            request.note("states has another size in each scene, so it is stored ragged")
        if "next_obs" in demo:
            transitions = _open_demo(demo, request)[1]
            self.needing_next |= transitions.needing_next(request, known=self.needing_next)


@dataclass(frozen=True)
class Robomimic(Hdf5Format):
    name: ClassVar[str] = "robomimic"

    flip: bool = False
    """Turn the frames upside down. LIBERO stores them as OpenGL renders them, bottom row first."""

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        return "data/demo_#" in outline

    @cached_property
    def _agreement(self) -> _DemoAgreement:
        """What all demos share. It is filled as the files are planned, and complete before any unit
        is pickled or read."""
        return _DemoAgreement()

    def plan_file(self, root: Hdf5Group, request: Request) -> list[Unit]:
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
            arrays = data.group(demos[0]).arrays(skip=("next_obs",)).values()
            demo_bytes = max(demo_bytes, sum(a.nbytes for a in arrays if isinstance(a, Hdf5Array)))
        for name in demos:
            with suppress(SourceError) if request.skip_bad else nullcontext():
                self._agreement.add(data.group(name), request)
        units: list[Unit] = []
        for shared, neighbours in groupby(demos, splits.__getitem__):
            keys = {f"data/{name}": name for name in neighbours}
            units += episode_units(root, keys, demo_bytes, self._reader, splits=shared)
        return units

    def _reader(self, root: Hdf5Group, request: Request) -> ReadEpisode:
        data = root.group("data")
        shared = root.attrs() | data.attrs()
        return lambda name: self._episode(data.group(name), shared, request)

    def _episode(self, group: Hdf5Group, shared: dict[str, Any], request: Request) -> SourceEpisode:
        length, transitions, others = _open_demo(group, request)
        episode = transitions.cut(group.place, range(length), self._agreement.needing_next, request)
        episode.attrs = _attrs(shared | group.attrs(), others, request.note)
        if len(self._agreement.state_shapes) > 1 and "states" in episode.fields:
            episode.fields["states"] = object_rows(list(to_array(episode.fields["states"])))
        for name, rows in episode.fields.items():
            if self.flip and length and is_frames(without_next(name)):
                episode.fields[name] = _flipped(rows)
                if name in episode.final:
                    episode.final[name] = episode.final[name][::-1]
        return episode


def _flipped(rows: Rows) -> LazyRows:
    return LazyRows(len(rows), field_of(rows), lambda: (b[:, ::-1] for b in blocks_of(rows)))


def _open_demo(
    group: Hdf5Group, request: Request
) -> tuple[int, TransitionArrays, dict[str, Hdf5Array]]:
    """The number of steps, the arrays that are fields, and the other arrays."""
    # Isaac Lab writes an empty group for a demo that ended at once.
    if not (arrays := group.arrays(skip=("initial_state",))):
        return 0, TransitionArrays({"actions": Series("actions", np.empty(0))}, {}), {}
    length, series, others = episode_fields(arrays, _PER_STEP, _named, request)
    if "initial_state" in group:  # one row, which must not pass for a step in a one-step demo
        initial = group.member("initial_state")
        found = initial.datasets() if isinstance(initial, Hdf5Group) else {"": initial}
        others |= {f"initial_state/{key}".rstrip("/"): column for key, column in found.items()}
    if "dones" in series:
        request.note(
            "dones can mark success on any row, so it keeps its name and is not terminated"
        )
    seen = [key for key in series if in_group(key, "obs") and f"next_{key}" in series]
    nexts = {key: series.pop(f"next_{key}").array for key in seen}
    return length, TransitionArrays(series, nexts), others


def _splits_by_demo(root: Hdf5Group, demos: list[str], note: Note) -> dict[str, tuple[str, ...]]:
    splits: dict[str, tuple[str, ...]] = dict.fromkeys(demos, ())
    masks = root.group("mask").datasets() if "mask" in root else {}
    for split, column in masks.items():
        named = column.value()
        members = set(map(str, named if isinstance(named, list) else [named]))
        if not members <= splits.keys():
            note(f"{column.place} names demos that the file does not have")
        for demo in members & splits.keys():
            splits[demo] += (split,)
    return splits


def _attrs(found: dict[str, Any], others: Mapping[str, Hdf5Array], note: Note) -> dict[str, Any]:
    values = {name: value for name, value in found.items() if name not in _COUNTS}
    for name in values.keys() & _JSON_ATTRS:
        with suppress(TypeError, ValueError, RecursionError):  # then it stays as it is
            values[name] = json.loads(values[name])
    for name, key in _INSTRUCTIONS.items():
        if isinstance(values.get(name), dict) and (words := values[name].get(key)):
            # As LIBERO's own scripts read it: it may be in pieces, and in quotes.
            values["task"] = "".join(words).strip('"')
    environment = values.get("env_args")
    settings = environment.get("env_kwargs") if isinstance(environment, dict) else None
    values |= stated_fps(values.get("env_info")) | stated_fps(settings)
    attrs = as_attrs({**values, **others}, note)
    for name in others.keys() & attrs.keys():
        if path_in_group(name, "initial_state") is not None and others[name].shape[:1] == (1,):
            attrs[name] = attrs[name][0]
    return attrs
