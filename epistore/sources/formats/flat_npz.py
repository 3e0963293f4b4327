"""All steps of many episodes in one `.npz` file: OGBench, and IL-Datasets' teacher files."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import BadArray
from epistore.sources.containers.npz import Member, array_sizes, claim, first_key, open_npz
from epistore.sources.conventions.npz_steps import (
    ACTION_KEYS,
    OBSERVATION_KEYS,
    REWARD_KEYS,
    count_rows,
    first_of,
    next_key,
    step_arrays,
    transitions,
)
from epistore.sources.conventions.series import wanted
from epistore.sources.conventions.tables.bounds import BoundsFinder
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.table import Agreement, Table, per_episode
from epistore.sources.source import Request, SourceEpisode, Unit

_STARTS, _TERMINALS, _TIMEOUTS = "episode_starts", "terminals", "timeouts"
_MARKS = {"terminated": _TERMINALS, "truncated": _TIMEOUTS, "starts": _STARTS}
_VALIDATION = "-val"


@dataclass(frozen=True)
class FlatNpz(TableFormat):
    name: ClassVar[str] = "flat_npz"
    takes_cameras = False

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
        if self.says_arrays or not self._fits(files[0], request):
            return self.general().plan(files, listing, request)
        self.note_unread_cameras(listing, request)
        agreed = Agreement()
        for file in (file for file in files if next_key(array_sizes(file))):
            with suppress(SourceError), open_npz(file) as members:  # reading it reports its damage
                agreed.add(self.table_of(str(file), members, request), request)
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
                    agreed=agreed,
                )
            )
        return units

    def table_of(self, place: str, members: Mapping[str, Member], request: Request) -> Table:
        length = count_rows(members, request)
        if length is None or not (_is_flat(members) or self.says_bounds):
            raise SourceError(
                f"{place}: it needs observations, actions, and {_TERMINALS} or {_STARTS}, but "
                f"holds {', '.join(members)}. For other names use --format table."
            )
        steps = step_arrays(members, length, request.note, required=_MARKS.values())
        for key in _MARKS.values():
            # IL-Datasets writes a start flag for each dimension of the action.
            if key in steps and len(steps[key].shape) == 2:
                steps[key] = steps[key][:][:, 0]
        marks = {kind: key for kind, key in _MARKS.items() if key in steps}
        flags = tuple(key for key in (_TERMINALS, _TIMEOUTS) if key in steps)
        options = self if _STARTS in steps else replace(self, ends=self.ends or flags)
        bounds = BoundsFinder(place, steps, length, marks, request.note).find(options, False)
        others = {
            key: BadArray("", ()) if member.dtype.hasobject else member.value()
            for key, member in members.items()
            if key not in steps
        }
        attrs = per_episode(others, len(bounds.edges) - 1, request.note)
        fields = {key: array for key, array in steps.items() if key not in marks.values()}
        return Table(place, transitions(fields, (), request.note), bounds, (), attrs)

    def _fits(self, file: File, request: Request) -> bool:
        """Whether every row is a step, under the names above, and the marks are flags."""
        with suppress(SourceError), open_npz(file) as members:
            seen, rows = first_of(OBSERVATION_KEYS, members), count_rows(members, request) or 0
            marks = [members[k] for k in (_STARTS, *self.ends) if k in members and members[k].shape]
            if not seen or members[seen].dtype.hasobject or any(m.shape[0] < rows for m in marks):
                return False
            if not (_is_flat(members) or self.says_bounds):
                return False
        return self.has_rows_of_steps(file, request)


@dataclass(frozen=True, kw_only=True)
class _FlatFile(Unit):
    format: FlatNpz
    agreed: Agreement

    def count(self, request: Request) -> int:
        with open_npz(self.files[0]) as members:
            return len(self.format.table_of(self.name, members, Request(request.wants)))

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_npz(self.files[0]) as members:
            table = self.format.table_of(self.name, members, request)
            if request.skip_bad:  # else episodes before a failed checksum would be kept
                for key in wanted(table.steps.series, request):
                    members[key].check()
            if _is_ogbench(members):
                request.note(
                    "an episode's last row is its final observation, and that row's action is left "
                    "out; terminals only ends the recording, so it is stored as truncated"
                )
                ends = np.logical_or.reduce(list(table.bounds.endings.values()))
                table.bounds.endings = {"terminated": np.zeros_like(ends), "truncated": ends}
                table.last_row_is_final = table.steps.series.keys() - ACTION_KEYS
            for number in range(len(table)):
                yield table.episode(number, self.agreed, request)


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
