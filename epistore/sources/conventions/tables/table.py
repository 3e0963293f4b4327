"""One table of steps, cut into episodes."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.fields import is_storable
from epistore.sources.containers.arrays import BadArray, SourceArray, described
from epistore.sources.containers.hdf5 import Hdf5Array
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.columns import OWN_ATTRS
from epistore.sources.conventions.series import (
    TransitionArrays,
    add_field,
    cut_episode,
    json_value,
    wanted,
)
from epistore.sources.conventions.step_table import mark_incomplete
from epistore.sources.conventions.tables.bounds import Bounds, BoundsFinder
from epistore.sources.conventions.tables.marks import find_marks
from epistore.sources.conventions.tables.order import with_rows_in_order
from epistore.sources.conventions.tables.recorders import POLICY_FIELDS
from epistore.sources.conventions.tables.roles import (
    keys_of,
    leading_role,
    name_fields,
    no_actions_message,
)
from epistore.sources.conventions.tables.steps import Arrays, StepArrays
from epistore.sources.source import Note, Request, SourceEpisode

_MAX_ATTR_BYTES = 2**13


@dataclass
class Table:
    """A table whose episodes and fields are known. Its length is its number of episodes."""

    steps: StepArrays
    """The source's arrays, with their rows in order."""
    fields: TransitionArrays
    bounds: Bounds
    with_final_row: Collection[str]
    """The keys of the arrays that are longer than the others, by one final observation after each
    episode."""
    attrs: Mapping[str, list[Any]]
    """For each array that has no row per step, its value for each episode."""

    @classmethod
    def of(
        cls, steps: StepArrays, not_per_step: Collection[str], scratch: Scratch, request: Request
    ) -> "Table":
        """Works out the episodes and fields. The keys in `not_per_step` become attrs, even if their
        arrays have as many rows as there are steps."""
        length = _count_steps(steps, request)
        steps = with_rows_in_order(steps, length, scratch, request)
        bounds = BoundsFinder(steps, length, request).find()
        arrays = {
            key: array for key, array in steps.arrays.items() if key not in bounds.consumed_keys
        }
        kept = {key: array for key, array in arrays.items() if key not in not_per_step}
        fields, with_final_row = _per_step_arrays(kept, steps, bounds, request.note)
        others = {key: array for key, array in arrays.items() if key not in fields}
        named = name_fields(steps, fields, request.note)
        attrs = _episode_attrs(others, len(bounds.edges) - 1, request.note)
        return cls(
            steps, named, bounds, [key for key in with_final_row if key in named.series], attrs
        )

    def __len__(self) -> int:
        return len(self.bounds.edges) - 1

    @property
    def length(self) -> int:
        """The number of rows in all episodes together."""
        return int(self.bounds.edges[-1])

    @property
    def nbytes(self) -> int:
        series = self.fields.series.values()
        return self.length * sum(each.dtype.itemsize * math.prod(each.shape[1:]) for each in series)

    def rows(self, number: int) -> range:
        return range(*self.bounds.edges[number : number + 2].tolist())

    def episode(
        self, number: int, place: str, needing_next: Collection[str], request: Request
    ) -> SourceEpisode:
        """The episode of this number. The fields in `needing_next` also get a `next/<field>`."""
        rows, late = self.rows(number), self.steps.late_fields
        if not self.steps.has_final_row:
            episode = self.fields.cut(place, rows, needing_next, request, self.with_final_row)
        else:
            kept = wanted(self.fields.series, request)
            moved = [key for key, each in kept.items() if re.fullmatch(late, each.name)]
            unobserved = re.compile(f"{POLICY_FIELDS}|rewards(?:/.*)?|{late}")
            observed = [key for key, each in kept.items() if not unobserved.fullmatch(each.name)]
            episode = cut_episode(place, kept, rows[:-1], moved, observed)
        longer = {key: self.fields.series[key] for key in self.with_final_row}
        # Each episode before this one has an extra row in these arrays.
        for each in wanted(longer, request).values():
            add_field(episode, each, range(rows.start + number, rows.stop + number), has_final=True)
        episode.fields |= self._endings(rows)
        episode.attrs = {key: values[number] for key, values in self.attrs.items()}
        if self.bounds.is_incomplete[number]:
            mark_incomplete(episode, request.note)
        return episode

    def _endings(self, rows: range) -> Iterator[tuple[str, Any]]:
        """The fields `terminated` and `truncated` of the episode at these rows."""
        for name, column in self.bounds.endings.items():
            flags = column[rows.start : rows.stop]
            if self.steps.has_final_row:
                # An ending in the last row counts, although that row is no step.
                is_late = re.fullmatch(self.steps.late_fields, name)
                last, flags = flags[-1], (flags[1:] if is_late else flags[:-1]).copy()
                flags[-1:] |= last
            yield name, flags


def _count_steps(steps: StepArrays, request: Request) -> int:
    """The table's number of rows: the length that most roles agree on, or else the actions'."""
    arrays = {k: a for k, a in steps.arrays.items() if a.shape and not isinstance(a, BadArray)}
    options, role = steps.options, leading_role(steps.options)
    if not keys_of(role, steps.arrays, options):
        raise SourceError(no_actions_message(steps.place, steps.arrays))
    roles = {
        name: list(keys_of(name, arrays, options)) for name in (role, "rewards", "observations")
    }
    kept = [keys for name, keys in roles.items() if keys and request.wants(name)] or [roles[role]]
    lengths = [arrays[key].shape[0] for keys in kept for key in keys[:1]]
    # An array of flags may have one row per episode, so its length only breaks a tie.
    marks = find_marks(arrays)
    flags = [marks[kind] for kind in ("terminated", "done", "starts") if kind in marks]
    lengths += [arrays[key].shape[0] for key in flags[:1] if arrays[key].shape[0] in lengths]
    if lengths := lengths or [array.shape[0] for array in arrays.values()]:
        return mode(lengths)
    for array in (each for each in steps.arrays.values() if isinstance(each, BadArray)):
        raise SourceError(array.message)
    raise SourceError(
        f"{steps.place}: it holds {described(steps.arrays)}, with no row per step. Save the steps "
        "of an episode together."
    )


def _per_step_arrays(
    arrays: Arrays, steps: StepArrays, bounds: Bounds, note: Note
) -> tuple[dict[str, SourceArray], list[str]]:
    """The arrays that become fields, and the keys of those that have a final row after each
    episode.

    An array that must be a field but does not fit, such as actions that are too short, is given as
    a `BadArray`.
    """
    length, episodes, options = int(bounds.edges[-1]), len(bounds.edges) - 1, steps.options
    observed = keys_of("observations", arrays, options)
    actions_and_rewards = keys_of("actions", arrays, options) | keys_of("rewards", arrays, options)
    with_final_row = [k for k, a in arrays.items() if a.shape[:1] == (length + episodes,)]
    with_final_row = [key for key in with_final_row if key not in actions_and_rewards]
    allows_final_rows = length and not steps.has_final_row and not steps.is_reordered
    if not allows_final_rows or (observed and observed.keys().isdisjoint(with_final_row)):
        with_final_row = []
    fields: dict[str, SourceArray] = {}
    for key, array in arrays.items():
        is_camera = len(array.shape) == 4 and array.dtype == np.uint8 and array.shape[0] > episodes
        is_required = (
            key in actions_and_rewards
            or key in observed
            or key.lower().startswith("next_")
            or is_camera
        )
        if isinstance(array, BadArray):
            if is_required or array.shape[:1] in ((0,), (length,)):
                fields[key] = replace(array, shape=(length, *array.shape[1:]))
        elif key == "episode_returns" and array.shape == (episodes,):
            continue  # it is per episode, even if every episode has just one step
        elif (array.shape[:1] == (length,) or key in with_final_row) and _holds_steps(array):
            fields[key] = array
        elif is_required and (array.shape or key in actions_and_rewards):
            message = (
                f"{steps.place}, {key}: expected {length} rows of numbers or text, found "
                f"{array.dtype}{list(array.shape)}. Mend it, or go on without it with --skip-bad."
            )
            fields[key] = BadArray(message, (length, *array.shape[1:]), array.dtype)
    if with_final_row:
        note(f"the last row of each episode is kept as final in: {some_of(with_final_row, 8)}")
    return fields, with_final_row


def _episode_attrs(arrays: Arrays, episodes: int, note: Note) -> dict[str, list[Any]]:
    """For each array that is small enough for the attrs, its value in each episode."""
    attrs = {}
    for key, array in arrays.items():
        size = math.prod(array.shape) * array.dtype.itemsize
        if isinstance(array, BadArray) or array.dtype.kind == "V":
            continue
        if array.shape[:1] == (episodes,) and size <= episodes * _MAX_ATTR_BYTES:
            attrs[key] = json_value(array)
        elif (episodes == 1 or not array.shape) and size <= _MAX_ATTR_BYTES:
            attrs[key] = [json_value(array)] * episodes
    if attrs:
        note(f"in the attrs, for not having one row per step: {some_of(attrs, 8)}")
    if rest := [key for key in arrays if key not in attrs]:
        note(f"left out, for being no numbers or text per episode or per step: {some_of(rest, 20)}")
    return {f"extra/{key}" if key in OWN_ATTRS else key: values for key, values in attrs.items()}


def _holds_steps(array: SourceArray) -> bool:
    if isinstance(array, Hdf5Array):
        return array.holds_steps
    is_text = array.dtype.kind in "OSU" and len(array.shape) == 1
    return is_text or is_storable(array.dtype.newbyteorder("="))
