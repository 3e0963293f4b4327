"""d3rlpy's HDF5 files: version 1 is one flat table, version 2 has arrays per episode."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError, UsageError, some_of
from epistore.core.fields import in_group
from epistore.core.rows import Array
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import Group, open_hdf5
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.hdf5_table import Cut, TableUnit, flags_of, table_arrays
from epistore.sources.conventions.series import (
    Series,
    as_attrs,
    count_steps,
    cut_episode,
    split_by_length,
    wanted,
)
from epistore.sources.conventions.step_table import Note, end_flags, episode_bounds, mark_incomplete
from epistore.sources.conventions.units import each_episode, in_runs
from epistore.sources.source import Request, SourceEpisode, Unit

_KEYS = ("observations", "actions", "rewards")
_FLAGS = ("terminals", "episode_terminals")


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

    def plan_file(self, root: Group, request: Request) -> list[Unit]:
        if "num_episodes" in root:
            if self != D3rlpy():
                raise UsageError("d3rlpy's options are for version 1 files. Leave them out.")
            return _plan_episodes(root, request)
        columns = _flat_arrays(root, request.note)
        default = ("episode_terminals" if "episode_terminals" in columns else "terminals",)
        ends = end_flags(root.place, columns, self.ends or default)
        bounds = episode_bounds(
            next(iter(columns.values())).shape[0], ends, self.max_steps, request.note
        )
        if self.late_rewards:
            request.note("rewards move one row earlier; an episode's last row is its final one")
        elif "version" not in root:
            request.note(
                "the file has no version. If d3rlpy before 1.0 wrote it, its rewards are one "
                "row late: use -o late_rewards=true"
            )
        return _Flat.covering(
            root, columns.values(), bounds[:-1], bounds[1:], format=self, ends=ends
        )


@dataclass(frozen=True, kw_only=True)
class _Flat(TableUnit):
    format: D3rlpy
    ends: tuple[str, ...]

    def cutter(self, root: Group, request: Request) -> Cut:
        columns = _flat_arrays(root, request.note)
        endings = [columns[key] for key in (*_FLAGS, *self.ends) if key in columns]
        knows_limits = "episode_terminals" in columns or self.format.max_steps is not None
        values = {key: array for key, array in columns.items() if key not in _FLAGS}
        kept = wanted(_named(values, request.note), request)
        is_late = self.format.late_rewards
        late = ["rewards"] if is_late else []
        with_final = [key for key in kept if is_late and key not in ("actions", "rewards")]

        def cut(place: str, rows: range) -> SourceEpisode:
            steps = rows[:-1] if is_late else rows
            episode = cut_episode(place, kept, steps, late, with_final)
            terminals = flags_of(columns["terminals"], rows)
            if terminals[:-1].any():
                request.note("terminals before an episode's last row are ignored, as in d3rlpy 1")
            has_ended = len(rows) == self.format.max_steps or any(
                flags_of(flag, rows[-1:])[0] for flag in endings
            )
            episode.fields["terminated"] = _on_last_step(len(steps), terminals[-1])
            if knows_limits:
                is_truncated = has_ended and not terminals[-1]
                episode.fields["truncated"] = _on_last_step(len(steps), is_truncated)
            if not has_ended:
                mark_incomplete(episode, request.note)
            return episode

        return cut


def _flat_arrays(root: Group, note: Note) -> dict[str, SourceArray]:
    return table_arrays(root, "terminals", _KEYS + _FLAGS, ("version", "discrete_action"), note)


def _plan_episodes(root: Group, request: Request) -> list[Unit]:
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
    episode_bytes = root.file.size // max(1, len(members))
    return [
        _Episodes(
            name=f"{root.file}, from episode {run[0][0]}",
            files=(root.file,),
            size=episode_bytes * len(run),
            episodes=len(run),
            members=run,
        )
        for run in in_runs(sorted(members.items()), episode_bytes)
    ]


@dataclass(frozen=True, kw_only=True)
class _Episodes(Unit):
    members: tuple[tuple[int, dict[str, str]], ...]
    """Each episode's number, and for each of its columns the array's name in the file."""

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_hdf5(self.files[0]) as root:
            yield from each_episode(partial(_episode, root, request), self.members)


def _episode(root: Group, request: Request, members: tuple[int, dict[str, str]]) -> SourceEpisode:
    number, names = members
    place = f"{root.file}, episode {number}"
    columns = {key: root.array(name) for key, name in names.items() if key != "terminated"}
    present = {key.split("/")[0] for key in names}
    if missing := [key for key in (*_KEYS, "terminated") if key not in present]:
        raise SourceError(f"{place}: {missing[0]} is missing. Go on without it with --skip-bad.")
    terminated = bool(np.any(root.dataset(names["terminated"]).value()))
    usual = {path: columns[path] for key in _KEYS[::-1] for path in columns if in_group(path, key)}
    length = count_steps(_named(usual, request.note).values(), request)
    steps, others = split_by_length(columns, length, _KEYS)
    episode = cut_episode(place, wanted(_named(steps, request.note), request), range(length))
    episode.fields["terminated"] = _on_last_step(length, terminated)
    episode.fields["truncated"] = _on_last_step(length, not terminated)
    episode.attrs = as_attrs(others, request.note)
    return episode


def _named(arrays: Mapping[str, SourceArray], note: Note) -> dict[str, Series]:
    return {key: Series.at(key, array, "observations", note) for key, array in arrays.items()}


def _on_last_step(length: int, value: bool) -> Array:
    flags = np.zeros(length, bool)
    flags[-1:] = value
    return flags
