"""All steps of many episodes in one `.npz` file: OGBench, and IL-Datasets' teacher files."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from epistore.errors import SourceError
from epistore.rows import Array
from epistore.sources.files.file import File
from epistore.sources.files.listing import Listing
from epistore.sources.parsing.npz import Member, array_sizes, claim, first_key, open_npz
from epistore.sources.parsing.npz_steps import (
    ACTION_KEYS,
    OBSERVATION_KEYS,
    REWARD_KEYS,
    Column,
    as_attr,
    cut_episode,
    first_of,
    name_fields,
    step_columns,
)
from epistore.sources.parsing.step_table import as_flags, bounds_from_ends, bounds_from_starts
from epistore.sources.source import Format, Request, SourceEpisode, Unit

_STARTS, _TERMINALS, _TIMEOUTS = "episode_starts", "terminals", "timeouts"
_VALIDATION = "-val"


@dataclass(frozen=True)
class FlatNpz(Format):
    name = "flat_npz"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        if files := claim(listing, _is_flat):
            return files
        # With no whole file to go by, one that is cut off still shows its first array's name.
        files = cls.assume(listing)
        if any(map(array_sizes, files)):
            return []
        return [file for file in files if first_key(file) in OBSERVATION_KEYS]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix == ".npz"]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        units: list[Unit] = []
        for file in sorted(files, key=_is_validation):
            sizes = array_sizes(file)
            splits: tuple[str, ...] = ()
            if _is_validation(file):
                splits = ("val",)
            elif _is_ogbench(sizes) or _has_validation(file, listing):
                splits = ("train",)
            # A deflated array can only be read from its start, so a file is one unit.
            size = sum(sizes.values()) or file.size
            units.append(_FlatFile(name=str(file), files=(file,), size=size, splits=splits))
        return units


@dataclass(frozen=True, kw_only=True)
class _FlatFile(Unit):
    def count(self, request: Request) -> int:
        with open_npz(self.files[0]) as members:
            return len(_Table(self.name, members, Request()).bounds) - 1

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_npz(self.files[0]) as members:
            table = _Table(self.name, members, request)
            targets = name_fields(table.columns, (), request)
            if request.skip_bad:  # else episodes before a failed checksum would be kept
                for key in targets:
                    members[key].check()
            has_final = _is_ogbench(members)
            with_final = table.columns.keys() - ACTION_KEYS if has_final else ()
            if has_final:
                request.note(
                    "an episode's last row is its final observation, and that row's action is "
                    "left out; terminals only ends the recording, so it is stored as truncated"
                )
            attrs = table.attrs(request)
            for number, (start, stop) in enumerate(pairwise(table.bounds.tolist())):
                place, steps = f"{self.name}, episode {number}", range(start, stop - has_final)
                episode = cut_episode(place, table.columns, targets, steps, with_final=with_final)
                for name, flags in table.endings.items():
                    episode.fields[name] = flags[start + has_final : stop]
                episode.attrs = {key: values[number] for key, values in attrs.items()}
                if not (table.starts[start] and table.ends[stop - 1]):
                    request.note("episodes that the file cuts off are kept, and marked incomplete")
                    episode.attrs["incomplete"] = True
                yield episode


class _Table:
    """A file's columns, and where its episodes start and end."""

    def __init__(self, place: str, members: Mapping[str, Member], request: Request) -> None:
        observations = first_of(OBSERVATION_KEYS, members)
        if observations is None or not _is_flat(members) or not members[observations].shape:
            raise SourceError(
                f"{place}: it needs observations, actions, and {_TERMINALS} or {_STARTS}, but "
                f"holds {', '.join(members)}. For one episode per file use --format episode_npz."
            )
        self._length = length = members[observations].shape[0]
        self.columns: dict[str, Column] = step_columns(members, length, request)
        self._others = {key: value for key, value in members.items() if key not in self.columns}
        self._place = place
        self.starts = self.ends = np.ones(length, bool)
        self.endings: dict[str, Array] = {}
        if _STARTS in members:
            self.starts = self._take_flags(_STARTS)
            self.bounds = bounds_from_starts(self.starts)
            return
        terminals = self._take_flags(_TERMINALS)
        timeouts = self._take_flags(_TIMEOUTS) if _TIMEOUTS in members else np.zeros(length, bool)
        self.ends = terminals | timeouts
        self.bounds = bounds_from_ends(self.ends)
        if _is_ogbench(members):
            self.endings = {"terminated": np.zeros(length, bool), "truncated": self.ends}
        else:
            self.endings = {"terminated": terminals, "truncated": timeouts}

    def attrs(self, request: Request) -> dict[str, list[Any]]:
        """For each array that has no row per step, its value for each episode."""
        episodes = len(self.bounds) - 1
        attrs = {}
        for key, member in self._others.items():
            if member.dtype.hasobject:
                request.note(f"{key} is pickled, so it is left out")
            elif member.shape[:1] == (episodes,) and member.dtype.kind in "biufU":
                attrs[key] = member.whole().tolist()
            elif episodes == 1 or not member.shape:
                attrs[key] = [as_attr(member, self._length)] * episodes
            else:
                request.note(f"{key} has a row neither per step nor per episode, so it is left out")
        return attrs

    def _take_flags(self, key: str) -> Array:
        if key not in self.columns:
            raise SourceError(
                f"{self._place}, {key}: it does not have {self._length} rows like the "
                "observations, so the episodes cannot be told apart. Mend the file."
            )
        flags = self.columns.pop(key)[:]
        # IL-Datasets writes a start flag for each dimension of the action.
        return as_flags(flags[:, 0] if flags.ndim == 2 else flags, f"{self._place}, {key}")


def _is_flat(keys: Collection[str]) -> bool:
    needed = (OBSERVATION_KEYS, ACTION_KEYS, (_STARTS, _TERMINALS))
    return all(first_of(candidates, keys) for candidates in needed)


def _is_ogbench(keys: Collection[str]) -> bool:
    """Whether `terminals` marks a row that is only an observation, and not a last step."""
    others = (*REWARD_KEYS, _STARTS, _TIMEOUTS, "next_observations")
    return _TERMINALS in keys and first_of(others, keys) is None


def _is_validation(file: File) -> bool:
    return file.name.endswith(f"{_VALIDATION}.npz")


def _has_validation(file: File, listing: Listing) -> bool:
    return listing.find(file.path.with_stem(file.path.stem + _VALIDATION)) is not None
