"""D4RL's flat HDF5 files, and V-D4RL's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError, UsageError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import Group
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.hdf5_table import Cut, TableUnit, table_arrays
from epistore.sources.conventions.series import Series, Transitions, cut_episode, wanted
from epistore.sources.conventions.step_table import (
    Note,
    bounds_from_starts,
    mark_incomplete,
    squeezed,
)
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.layouts import Steps
from epistore.sources.conventions.tables.table import Agreement, Table
from epistore.sources.source import Request, SourceEpisode, Unit

_KEYS = ("observations", "actions", "rewards", "terminals")
_VISUAL_KEYS = ("observation", "action", "reward", "discount", "step_type")
_FIRST, _MIDDLE, _LAST = range(3)


@dataclass(frozen=True)
class D4rl(Hdf5Format, TableFormat):
    name: ClassVar[str] = "d4rl"
    takes_cameras = False
    marks: ClassVar[Mapping[str, str]] = {"terminated": "terminals", "truncated": "timeouts"}

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        return outline.issuperset(_KEYS) or outline.issuperset(_VISUAL_KEYS)

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        if self.says_arrays or not self.has_rows_of_steps(files[0], request):
            return self.general().plan(files, listing, request)
        self.note_unread_cameras(listing, request)
        units = super().plan(files, listing, request)
        names = set[str]().union(*(u.agreed.not_repeating for u in units if isinstance(u, _Steps)))
        return [replace(u, agreed=Agreement(names)) if isinstance(u, _Steps) else u for u in units]

    def plan_file(self, root: Group, request: Request) -> list[Unit]:
        if "terminals" not in root:
            if self != D4rl():
                raise UsageError("V-D4RL's episodes are given by step_type. Leave the options out.")
            return _plan_visual(root, request)
        if "metadata" in root:
            request.note("metadata is left out: it describes the file, not its steps")
        if "timeouts" not in root and not self.says_bounds:
            request.note(
                "there are no timeouts, so a time limit is either unmarked or counted as terminated"
            )
        arrays, agreed = _arrays(root, request.note), Agreement()
        agreed.add(table := self.table_of(root.place, arrays, request), request)
        starts, stops = table.bounds.edges[:-1], table.bounds.edges[1:]
        return _Steps.covering(root, arrays.values(), starts, stops, format=self, agreed=agreed)

    def table_of(self, place: str, arrays: dict[str, SourceArray], request: Request) -> Table:
        ends = self.ends or tuple(key for key in self.marks.values() if key in arrays)
        unused = [k for name, k in self.marks.items() if k not in ends and not request.wants(name)]
        arrays = {key: array for key, array in arrays.items() if key not in unused}
        return replace(self, ends=ends).table(Steps(place, arrays, False), request)

    def name_fields(self, place: str, arrays: Mapping[str, SourceArray], note: Note) -> Transitions:
        return Transitions.of(arrays, "observations", note)


@dataclass(frozen=True, kw_only=True)
class _Steps(TableUnit):
    format: D4rl
    agreed: Agreement

    def cutter(self, root: Group, request: Request) -> Cut:
        table = self.format.table_of(root.place, _arrays(root, request.note), request)

        def cut(place: str, steps: range) -> SourceEpisode:
            number = int(table.bounds.edges.searchsorted(steps.start))
            return replace(table.episode(number, self.agreed, request), place=place)

        return cut


def _arrays(root: Group, note: Note) -> dict[str, SourceArray]:
    required = (*_KEYS, "timeouts", "next_observations")
    return table_arrays(root, "terminals", required, ("metadata",), note)


def _plan_visual(root: Group, request: Request) -> list[Unit]:
    arrays = table_arrays(root, "step_type", _VISUAL_KEYS, (), request.note)
    kinds = squeezed(arrays["step_type"][:])
    if kinds.ndim != 1 or not np.isin(kinds, (_FIRST, _MIDDLE, _LAST)).all():
        raise SourceError(f"{root.file}, step_type: a step's type is 0, 1 or 2. Correct it.")
    bounds = bounds_from_starts((kinds == _FIRST) | np.roll(kinds == _LAST, 1))
    request.note(
        "episodes are given by step_type. Action, reward and discount move one row earlier, to "
        "the observation that was acted on; the last observation is the final one"
    )
    return _TimeSteps.covering(root, arrays.values(), bounds[:-1], bounds[1:])


@dataclass(frozen=True, kw_only=True)
class _TimeSteps(TableUnit):
    """V-D4RL: a row holds an observation with the action and the reward that led to it."""

    def cutter(self, root: Group, request: Request) -> Cut:
        arrays = table_arrays(root, "step_type", _VISUAL_KEYS, (), request.note)
        kinds, discounts = arrays.pop("step_type"), arrays["discount"]
        names = {"action": "actions", "reward": "rewards", "discount": "discount"}
        late = {key: Series(name, arrays.pop(key)) for key, name in names.items()}
        seen = {"observation": Series.observed("", arrays.pop("observation"), request.note)}
        for key, array in arrays.items():
            seen[key] = Series.own(key, array, request.note, ("actions", "rewards"))
        kept = wanted(seen | late, request)

        def cut(place: str, rows: range) -> SourceEpisode:
            episode = cut_episode(place, kept, rows[:-1], late, with_final=seen)
            kind = squeezed(kinds[rows.start : rows.stop])
            is_absorbing = squeezed(discounts[rows.start + 1 : rows.stop]) == 0
            episode.fields["terminated"] = (kind[1:] == _LAST) & is_absorbing
            episode.fields["truncated"] = (kind[1:] == _LAST) & ~is_absorbing
            if (kind[0], kind[-1]) != (_FIRST, _LAST):
                mark_incomplete(episode, request.note)
            return episode

        return cut
