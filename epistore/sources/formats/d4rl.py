"""D4RL's flat HDF5 files, and V-D4RL's."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError, UsageError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import Group
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.hdf5_series import Series, Transitions, cut_episode, wanted
from epistore.sources.conventions.hdf5_table import Cut, TableUnit, flags_of, table_arrays
from epistore.sources.conventions.step_table import (
    Note,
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
        arrays = _arrays(root, request.note)
        ends = end_keys(self.ends, tuple(key for key in _FLAGS if key in arrays))
        bounds = episode_bounds(root.place, arrays, ends, self.max_steps, request.note)
        if self == D4rl():
            _note_doubts(np.diff(bounds), "timeouts" in arrays, request.note)
        try:
            whole = _transitions(arrays, request.note).not_repeating(request, bounds)
        except SourceError:
            if not request.skip_bad:
                raise
            # Keeping them all loses nothing, and reading finds the damaged episodes.
            whole = {each.name for each in _transitions(arrays, request.note).series.values()}
        options = {"ends": ends, "max_steps": self.max_steps, "not_repeating": frozenset(whole)}
        return _Steps.covering(root, arrays.values(), bounds[:-1], bounds[1:], **options)

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        units = super().plan(files, listing, request)
        names = frozenset().union(*(u.not_repeating for u in units if isinstance(u, _Steps)))
        return [replace(u, not_repeating=names) if isinstance(u, _Steps) else u for u in units]


@dataclass(frozen=True, kw_only=True)
class _Steps(TableUnit):
    ends: tuple[str, ...]
    max_steps: int | None
    not_repeating: frozenset[str]

    def cutter(self, root: Group, request: Request) -> Cut:
        arrays = _arrays(root, request.note)
        transitions = _transitions(arrays, request.note)
        flags = {n: arrays[key] for key, n in _FLAGS.items() if key in arrays and request.wants(n)}

        def cut(place: str, steps: range) -> SourceEpisode:
            episode = transitions.cut(place, steps, self.not_repeating, request)
            episode.fields |= {name: flags_of(flag, steps) for name, flag in flags.items()}
            at_limit = len(steps) == self.max_steps
            if self.max_steps is not None:
                truncated = np.array(episode.fields.get("truncated", np.zeros(len(steps), bool)))
                truncated[-1] |= at_limit
                episode.fields["truncated"] = truncated
            is_tail = steps.stop == arrays["terminals"].shape[0] and not at_limit
            if is_tail and not any(flags_of(arrays[key], steps[-1:])[0] for key in self.ends):
                mark_incomplete(episode, request.note)
            return episode

        return cut


def _arrays(root: Group, note: Note) -> dict[str, SourceArray]:
    required = (*_KEYS, "timeouts", "next_observations")
    return table_arrays(root, "terminals", required, ("metadata",), note)


def _transitions(arrays: dict[str, SourceArray], note: Note) -> Transitions:
    return Transitions.of(
        {k: c for k, c in arrays.items() if k not in _FLAGS}, "observations", note
    )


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
