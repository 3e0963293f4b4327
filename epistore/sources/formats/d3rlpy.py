"""d3rlpy's HDF5 files: version 1 is one flat table, version 2 has arrays per episode."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError, UsageError, some_of, suggest
from epistore.core.rows import Array
from epistore.sources.containers.hdf5 import Hdf5Group
from epistore.sources.conventions.hdf5_episodes import (
    CutEpisode,
    ReadEpisode,
    episode_fields,
    episode_units,
    row_units,
)
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.series import Series, as_attrs, cut_episode, wanted
from epistore.sources.conventions.step_table import (
    as_flags,
    edges_from_ends,
    mark_incomplete,
    with_step_limit,
)
from epistore.sources.conventions.tables.steps import Arrays
from epistore.sources.source import Note, Request, SourceEpisode, Unit

_KEYS = ("observations", "actions", "rewards")
_FLAGS = ("terminals", "episode_terminals")

_named = partial(Series.of_path, observations="observations")


@dataclass(frozen=True)
class D3rlpy(Hdf5Format):
    name: ClassVar[str] = "d3rlpy"

    ends: tuple[str, ...] = ()
    """The flags that end an episode, or "none". By default `episode_terminals`, if it is there."""
    max_steps: int | None = None
    """The environment's step limit."""
    late_rewards: bool = False
    """Whether a row holds the reward of the action before it, as it did before version 1.0."""

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        is_flat = "observations" in outline and outline & {"episode_terminals", "discrete_action"}
        return bool(is_flat) or outline >= {"num_episodes", "columns"}

    def plan_file(self, root: Hdf5Group, request: Request) -> list[Unit]:
        if "num_episodes" in root:
            if self != D3rlpy():
                raise UsageError("d3rlpy's options are for version 1 files. Leave them out.")
            return _plan_episodes(root, request)
        length, series = _flat_fields(root, request)
        arrays = {key: each.array for key, each in series.items()}
        ends = self.ends or ("episode_terminals" if "episode_terminals" in arrays else "terminals",)
        edges = self._edges(root.place, arrays, ends, length, request.note)
        if self.late_rewards:
            request.note("rewards move one row earlier; an episode's last row is its final one")
        elif "version" not in root:
            request.note(
                "the file has no version. If d3rlpy before 1.0 wrote it, its rewards are one "
                "row late: use -o late_rewards=true"
            )
        cutter = partial(self._cutter, ends)
        return row_units(root, arrays.values(), edges[:-1], edges[1:], cutter)

    def _edges(
        self, place: str, arrays: Arrays, ends: tuple[str, ...], length: int, note: Note
    ) -> Array:
        is_end, keys = np.zeros(length, bool), [key for key in ends if key != "none"]
        for key in keys:
            if key not in arrays:
                raise UsageError(f"ends: {place} has no array {key!r}. {suggest(key, arrays)}")
            is_end |= as_flags(arrays[key][:], f"{place}, {key}")
        if self.max_steps is not None and self.max_steps < 1:
            raise UsageError(f"max_steps is a number of steps, so it cannot be {self.max_steps}.")
        rules = [f"where {' or '.join(keys)} is set"] * bool(keys)
        rules += [f"after {self.max_steps} steps"] * bool(self.max_steps)
        note(
            f"episodes end {', or '.join(rules) or 'with their file'}. "
            "Choose other flags with -o ends=KEY,KEY and a step limit with -o max_steps=N"
        )
        return with_step_limit(edges_from_ends(is_end), self.max_steps)

    def _cutter(self, ends: tuple[str, ...], root: Hdf5Group, request: Request) -> CutEpisode:
        series = _flat_fields(root, request)[1]
        flags = {key: series[key].array for key in (*_FLAGS, *ends) if key in series}
        kept = wanted({key: each for key, each in series.items() if key not in _FLAGS}, request)
        late = ["rewards"] if self.late_rewards else []
        with_final = [key for key in kept if late and key not in ("actions", "rewards")]

        def flags_of(key: str, rows: range) -> Array:
            return as_flags(flags[key][rows.start : rows.stop], f"{root.place}, {key}")

        def cut(place: str, rows: range) -> SourceEpisode:
            steps = rows[:-1] if late else rows
            episode = cut_episode(place, kept, steps, late, with_final)
            terminals = flags_of("terminals", rows)
            if terminals[:-1].any():
                request.note("terminals before an episode's last row are ignored, as in d3rlpy 1")
            has_ended = len(rows) == self.max_steps or any(flags_of(k, rows[-1:])[0] for k in flags)
            episode.fields["terminated"] = _on_last_step(len(steps), terminals[-1])
            if "episode_terminals" in flags or self.max_steps:
                is_truncated = has_ended and not terminals[-1]
                episode.fields["truncated"] = _on_last_step(len(steps), is_truncated)
            if not has_ended:
                mark_incomplete(episode, request.note)
            return episode

        return cut


def _flat_fields(root: Hdf5Group, request: Request) -> tuple[int, dict[str, Series]]:
    model, arrays = root.dataset("terminals"), root.arrays(skip=("version", "discrete_action"))
    if not model.shape:
        raise SourceError(f"{model.place}: it is one value, not one per step. Check --format.")
    length, series, others = episode_fields(arrays, _KEYS + _FLAGS, _named, request, model.shape[0])
    if others:
        request.note(f"left out, for not holding numbers or text per step: {some_of(others, 20)}")
    return length, series


def _plan_episodes(root: Hdf5Group, request: Request) -> list[Unit]:
    if "version" in root and root.dataset("version").value() == "2.0":
        raise SourceError(
            f"{root.file}: version 2.0 is a layout that d3rlpy itself no longer reads. "
            "Save the dataset again with a current d3rlpy."
        )
    keys = "|".join(map(re.escape, root.dataset("columns").value()))
    pattern = re.compile(rf"({keys})_([0-9]{{1,18}})(?:_([0-9]+))?")
    members: defaultdict[int, dict[str, str]] = defaultdict(dict)
    strays = []
    for name in root.names():
        if match := pattern.fullmatch(name):
            members[int(match[2])]["/".join(filter(None, (match[1], match[3])))] = name
        elif name not in ("version", "num_episodes", "columns"):
            strays.append(name)
    if strays:
        request.note(f"left out, for not being in the file's columns: {some_of(strays)}")
    count = root.dataset("num_episodes").value()
    if count != len(members):
        message = f"{root.file}: num_episodes is {count}, but it holds {len(members)}"
        if not request.skip_bad:
            raise SourceError(f"{message}. Save it again, or take what is there with --skip-bad.")
        request.note(message)
    runs = {f"from episode {each[0]}": each for each in sorted(members.items())}
    return episode_units(root, runs, root.file.size // max(1, len(members)), _reader)


def _reader(root: Hdf5Group, request: Request) -> ReadEpisode:
    return lambda member: _episode(root, request, *member)


def _episode(
    root: Hdf5Group, request: Request, number: int, names: dict[str, str]
) -> SourceEpisode:
    """One episode of a version 2 file. `names` maps each column to its array's name in the file."""
    place = f"{root.file}, episode {number}"
    columns = {key: root.array(name) for key, name in names.items() if key != "terminated"}
    present = {key.split("/")[0] for key in names}
    if missing := [key for key in (*_KEYS, "terminated") if key not in present]:
        raise SourceError(f"{place}: {missing[0]} is missing. Go on without it with --skip-bad.")
    terminated = bool(np.any(root.dataset(names["terminated"]).value()))
    length, series, others = episode_fields(columns, _KEYS[::-1], _named, request)
    episode = cut_episode(place, wanted(series, request), range(length))
    episode.fields["terminated"] = _on_last_step(length, terminated)
    episode.fields["truncated"] = _on_last_step(length, not terminated)
    episode.attrs = as_attrs(others, request.note)
    return episode


def _on_last_step(length: int, value: bool) -> Array:
    flags = np.zeros(length, bool)
    flags[-1:] = value
    return flags
