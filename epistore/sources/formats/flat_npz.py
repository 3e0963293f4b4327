"""All steps of many episodes in one `.npz` file: OGBench, and IL-Datasets' teacher files."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.npz import Member, array_sizes, claim, first_key, open_npz
from epistore.sources.conventions.hdf5_series import cut_episode, wanted
from epistore.sources.conventions.npz_steps import (
    ACTION_KEYS,
    MAX_ATTR_BYTES,
    OBSERVATION_KEYS,
    REWARD_KEYS,
    as_attr,
    count_rows,
    first_of,
    next_key,
    step_arrays,
    transitions,
)
from epistore.sources.conventions.step_table import (
    as_flags,
    bounds_from_starts,
    end_keys,
    episode_bounds,
    mark_incomplete,
)
from epistore.sources.source import Format, Request, SourceEpisode, Unit

_STARTS, _TERMINALS, _TIMEOUTS = "episode_starts", "terminals", "timeouts"
_FLAGS = {_TERMINALS: "terminated", _TIMEOUTS: "truncated"}
_VALIDATION = "-val"


@dataclass(frozen=True)
class FlatNpz(Format):
    name = "flat_npz"

    ends: tuple[str, ...] = ()
    """The flags that end an episode, or "none". By default `terminals` and `timeouts`, unless
    there is `episode_starts`."""
    max_steps: int | None = None
    """The environment's step limit."""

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
        not_repeating: set[str] = set()
        for file in (file for file in files if next_key(array_sizes(file))):
            with suppress(SourceError), open_npz(file) as members:  # reading it reports its damage
                table = _FlatArrays(str(file), members, self, request)
                steps = transitions(table.arrays, (), request.note)
                not_repeating |= steps.not_repeating(request, table.bounds, not_repeating)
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
            units.append(
                _FlatFile(
                    name=str(file),
                    files=(file,),
                    size=size,
                    splits=splits,
                    format=self,
                    not_repeating=frozenset(not_repeating),
                )
            )
        return units


@dataclass(frozen=True, kw_only=True)
class _FlatFile(Unit):
    format: FlatNpz
    not_repeating: frozenset[str]

    def count(self, request: Request) -> int:
        with open_npz(self.files[0]) as members:
            return (
                len(_FlatArrays(self.name, members, self.format, Request(request.wants)).bounds) - 1
            )

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_npz(self.files[0]) as members:
            table = _FlatArrays(self.name, members, self.format, request)
            steps = transitions(table.arrays, (), request.note)
            kept = wanted(steps.series, request)
            if request.skip_bad:  # else episodes before a failed checksum would be kept
                for key in kept:
                    members[key].check()
            if has_final := _is_ogbench(members):
                request.note(
                    "an episode's last row is its final observation, and that row's action is left "
                    "out; terminals only ends the recording, so it is stored as truncated"
                )
            attrs = table.attrs(request)
            for number, (start, stop) in enumerate(pairwise(table.bounds.tolist())):
                place, rows = f"{self.name}, episode {number}", range(start, stop)
                if has_final:
                    episode = cut_episode(place, kept, rows[:-1], (), kept.keys() - ACTION_KEYS)
                else:
                    episode = steps.cut(place, rows, self.not_repeating, request)
                for name, flags in table.endings.items():
                    episode.fields[name] = flags[start + has_final : stop]
                episode.attrs = {key: values[number] for key, values in attrs.items()}
                if number == table.cut_off:
                    mark_incomplete(episode, request.note)
                yield episode


class _FlatArrays:
    """A file's arrays, and where its episodes start and end."""

    def __init__(
        self, place: str, members: Mapping[str, Member], format: FlatNpz, request: Request
    ) -> None:
        length = count_rows(members, request)
        has_bounds = _is_flat(members) or format != FlatNpz()
        if length is None or not has_bounds or not first_of(OBSERVATION_KEYS, members):
            raise SourceError(
                f"{place}: it needs observations, actions, and {_TERMINALS} or {_STARTS}, but "
                f"holds {', '.join(members)}. Name another end flag with -o ends=KEY, or for one "
                "episode per file use --format episode_npz."
            )
        self._length = length
        self.arrays = step_arrays(members, length, request.note)
        self._others = {key: value for key, value in members.items() if key not in self.arrays}
        self._place = place
        flags = {key: self._take_flags(key) for key in (_STARTS, *_FLAGS) if key in members}
        self.endings = {name: flags[key] for key, name in _FLAGS.items() if key in flags}
        self.cut_off: int | None = None
        """The episode that the file starts or ends within."""
        if _STARTS in flags and format == FlatNpz():
            request.note(
                f"episodes start where {_STARTS} is set. Choose end flags with -o ends=KEY,KEY"
            )
            self.bounds = bounds_from_starts(flags[_STARTS])
            self.cut_off = None if flags[_STARTS][:1].all() else 0
        else:
            self._cut_at_ends(flags, format, request)
        if _is_ogbench(members):
            ends = np.logical_or.reduce(list(self.endings.values()))
            self.endings = {"terminated": np.zeros_like(ends), "truncated": ends}

    def _cut_at_ends(self, flags: dict[str, Array], format: FlatNpz, request: Request) -> None:
        arrays = {**self.arrays, **flags}
        keys = end_keys(format.ends, tuple(key for key in _FLAGS if key in flags))
        self.bounds = episode_bounds(self._place, arrays, keys, format.max_steps, request.note)
        at_limit = np.zeros(self._length, bool)
        if format.max_steps is not None:
            at_limit[self.bounds[1:] - 1] = np.diff(self.bounds) == format.max_steps
            self.endings["truncated"] = at_limit | self.endings.get("truncated", False)
        if not any(array[-1:].any() for array in (at_limit, *map(arrays.__getitem__, keys))):
            self.cut_off = len(self.bounds) - 2

    def attrs(self, request: Request) -> dict[str, list[Any]]:
        """For each array that has no row per step, its value for each episode."""
        episodes = len(self.bounds) - 1
        attrs = {}
        for key, member in self._others.items():
            if member.dtype.hasobject:
                request.note(f"{key} is pickled, so it is left out")
            elif member.shape[:1] == (episodes,) and member.dtype.kind in "biufU":
                attrs[key] = member.whole().tolist()
            elif (episodes == 1 or not member.shape) and member.nbytes <= MAX_ATTR_BYTES:
                attrs[key] = [as_attr(member)] * episodes
            else:
                request.note(f"{key} has a row neither per step nor per episode, so it is left out")
        return attrs

    def _take_flags(self, key: str) -> Array:
        if key not in self.arrays:
            raise SourceError(
                f"{self._place}, {key}: it does not have {self._length} rows like the "
                "observations, so the episodes cannot be told apart. Mend the file."
            )
        flags = self.arrays.pop(key)[:]
        # IL-Datasets writes a start flag for each dimension of the action.
        return as_flags(flags[:, 0] if flags.ndim == 2 else flags, f"{self._place}, {key}")


def _is_flat(keys: Collection[str]) -> bool:
    needed = (OBSERVATION_KEYS, ACTION_KEYS, (_STARTS, _TERMINALS))
    return all(first_of(candidates, keys) for candidates in needed)


def _is_ogbench(keys: Collection[str]) -> bool:
    """Whether `terminals` marks a row that is only an observation, and not a last step."""
    others = (*REWARD_KEYS, _STARTS, _TIMEOUTS)
    return _TERMINALS in keys and not (first_of(others, keys) or next_key(keys))


def _is_validation(file: File) -> bool:
    return file.name.endswith(f"{_VALIDATION}.npz")


def _has_validation(file: File, listing: Listing) -> bool:
    return listing.find(file.path.with_stem(file.path.stem + _VALIDATION)) is not None
