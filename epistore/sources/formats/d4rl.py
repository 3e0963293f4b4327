"""D4RL's flat HDF5 files, and V-D4RL's."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError, UsageError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import Column, Group
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.hdf5_series import Series, repeats, wanted, with_next
from epistore.sources.conventions.hdf5_table import (
    Cut,
    TableUnit,
    flags_of,
    table_columns,
)
from epistore.sources.conventions.step_table import (
    Note,
    add_next_observations,
    bounds_from_starts,
    end_keys,
    episode_bounds,
    mark_incomplete,
    squeezed,
)
from epistore.sources.source import Request, SourceEpisode, Unit

_KEYS = ("observations", "actions", "rewards", "terminals")
_FLAGS = {"terminals": "terminated", "timeouts": "truncated"}
_VISUAL_KEYS = ("observation", "action", "reward", "discount", "step_type")
_FIRST, _MIDDLE, _LAST = range(3)


@dataclass(frozen=True)
class D4rl(Hdf5Format):
    name: ClassVar[str] = "d4rl"

    ends: tuple[str, ...] = ()
    """The flags that end an episode, or "none". By default `terminals` and `timeouts`."""
    max_steps: int | None = None
    """The environment's step limit, which the file does not record."""

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        return outline.issuperset(_KEYS) or outline.issuperset(_VISUAL_KEYS)

    def plan_file(self, root: Group, request: Request) -> list[Unit]:
        if "terminals" not in root:
            if self != D4rl():
                raise UsageError("V-D4RL's episodes are given by step_type. Leave the options out.")
            return _plan_visual(root, request)
        if "metadata" in root:
            request.note("metadata is left out: it describes the file, not its steps")
        columns = _columns(root, request.note)
        ends = end_keys(self.ends, tuple(key for key in _FLAGS if key in columns))
        bounds = episode_bounds(root.place, columns, ends, self.max_steps, request.note)
        if self == D4rl():
            _note_doubts(np.diff(bounds), "timeouts" in columns, request.note)
        return _Transitions.covering(
            root,
            columns.values(),
            bounds[:-1],
            bounds[1:],
            ends=ends,
            max_steps=self.max_steps,
            whole=_not_repeating(columns, bounds, request),
        )

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        units = super().plan(files, listing, request)
        whole = frozenset().union(*(u.whole for u in units if isinstance(u, _Transitions)))
        return [replace(u, whole=whole) if isinstance(u, _Transitions) else u for u in units]


@dataclass(frozen=True, kw_only=True)
class _Transitions(TableUnit):
    ends: tuple[str, ...]
    max_steps: int | None
    whole: frozenset[str]
    """The fields whose next observations do not just repeat the following row."""

    def cutter(self, root: Group, request: Request) -> Cut:
        columns = _columns(root, request.note)
        steps = {key: column for key, column in columns.items() if key not in _FLAGS}
        series, nexts = with_next(steps, "observations", request.note)
        repeating = nexts.keys() - self.whole
        kept = wanted(series.values(), request)
        nexts = {
            name: each
            for name, each in nexts.items()
            if request.wants(name if name in repeating else f"next/{name}")
        }
        flags = {name: columns[key] for key, name in _FLAGS.items() if key in columns}

        def cut(episode: SourceEpisode, start: int, stop: int) -> None:
            episode.fields = {each.name: each.rows(start, stop) for each in kept}
            episode.fields |= {name: flags_of(flag, start, stop) for name, flag in flags.items()}
            at_limit = stop - start == self.max_steps
            if self.max_steps is not None:
                truncated = np.array(episode.fields.get("truncated", np.zeros(stop - start, bool)))
                truncated[-1] |= at_limit
                episode.fields["truncated"] = truncated
            for name, each in nexts.items():
                rows = each.rows(stop - 1 if name in repeating else start, stop)
                add_next_observations(episode, {name: rows}, repeating, request.note)
            is_tail = stop == columns["terminals"].shape[0] and not at_limit
            if is_tail and not any(flags_of(columns[key], stop - 1, stop)[0] for key in self.ends):
                mark_incomplete(episode, request.note)

        return cut


def _columns(root: Group, note: Note) -> dict[str, Column]:
    required = (*_KEYS, "timeouts", "next_observations")
    return table_columns(root, "terminals", required, ("metadata",), note)


def _not_repeating(columns: dict[str, Column], bounds: Array, request: Request) -> frozenset[str]:
    series, nexts = with_next(columns, "observations", request.note)
    try:
        return frozenset(n for n in nexts if not repeats(series[n], nexts[n], request, bounds))
    except SourceError:
        if not request.skip_bad:
            raise
        return frozenset(nexts)  # nothing is lost, and reading finds the damaged episodes


def _note_doubts(lengths: Array, has_timeouts: bool, note: Note) -> None:
    if np.count_nonzero(lengths[:-1] == 1) > 1:
        remedy = "-o ends=timeouts" if has_timeouts else "-o ends=none -o max_steps=N"
        note(
            "some episodes have one step. In maze data terminals can mean 'goal reached' "
            f"without a reset: if so, use {remedy}"
        )
    if not has_timeouts:
        note("there are no timeouts, so a time limit is either unmarked or counted as terminated")


def _plan_visual(root: Group, request: Request) -> list[Unit]:
    columns = table_columns(root, "step_type", _VISUAL_KEYS, (), request.note)
    kinds = squeezed(columns["step_type"][:])
    if kinds.ndim != 1 or not np.isin(kinds, (_FIRST, _MIDDLE, _LAST)).all():
        raise SourceError(f"{columns['step_type'].place}: a step's type is 0, 1 or 2. Correct it.")
    bounds = bounds_from_starts((kinds == _FIRST) | np.roll(kinds == _LAST, 1))
    request.note(
        "episodes are given by step_type. Action, reward and discount move one row earlier, to "
        "the observation that was acted on; the last observation is the final one"
    )
    return _TimeSteps.covering(root, columns.values(), bounds[:-1], bounds[1:])


@dataclass(frozen=True, kw_only=True)
class _TimeSteps(TableUnit):
    """V-D4RL: a row holds an observation with the action and the reward that led to it."""

    def cutter(self, root: Group, request: Request) -> Cut:
        columns = table_columns(root, "step_type", _VISUAL_KEYS, (), request.note)
        kinds, discounts = columns.pop("step_type"), columns["discount"]
        names = {"action": "actions", "reward": "rewards", "discount": "discount"}
        late = wanted([Series(name, columns.pop(key)) for key, name in names.items()], request)
        observation = Series.observed("", columns.pop("observation"), request.note)
        others = (
            Series.own(*item, request.note, ("actions", "rewards")) for item in columns.items()
        )
        seen = wanted([observation, *others], request)

        def cut(episode: SourceEpisode, start: int, stop: int) -> None:
            episode.fields = {each.name: each.rows(start, stop - 1) for each in seen}
            episode.fields |= {each.name: each.rows(start + 1, stop) for each in late}
            episode.final = {each.name: each.step(stop - 1) for each in seen}
            kind = squeezed(kinds[start:stop])
            is_absorbing = squeezed(discounts[start + 1 : stop]) == 0
            episode.fields["terminated"] = (kind[1:] == _LAST) & is_absorbing
            episode.fields["truncated"] = (kind[1:] == _LAST) & ~is_absorbing
            if (kind[0], kind[-1]) != (_FIRST, _LAST):
                mark_incomplete(episode, request.note)

        return cut
