"""One table of steps, cut into episodes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.fields import is_storable
from epistore.sources.containers.arrays import BadArray, SourceArray, converted, described
from epistore.sources.containers.hdf5 import Hdf5Array
from epistore.sources.conventions.columns import OWN_ATTRS
from epistore.sources.conventions.series import Series, Transitions, cut_episode, wanted, whole
from epistore.sources.conventions.step_table import Note, mark_incomplete
from epistore.sources.conventions.tables.bounds import Bounds, find_marks
from epistore.sources.conventions.tables.layouts import Steps
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.roles import keys_of, leading_role
from epistore.sources.source import Request, SourceEpisode

_MAX_ATTR_BYTES = 2**13


@dataclass
class Agreement:
    """What all tables of a source decide together, so that their episodes have the same fields."""

    not_repeating: set[str] = field(default_factory=set)
    """The fields whose next observations are more than their following row."""
    dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)
    """The widest of each field: text does not tell 1 from 1.0."""
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The dimensions of each joined vector, which must be in one order throughout."""

    def add(self, table: "Table", request: Request) -> None:
        for each in table.steps.series.values():
            if each.names and (usual := self.names.setdefault(each.name, each.names)) != each.names:
                raise SourceError(
                    f"{table.place}: {each.name} is joined from {some_of(each.names, 20)}, but "
                    f"elsewhere from {some_of(usual, 20)}. Name the columns in one order with "
                    f"-o {each.name.partition('/')[0]}=A,B."
                )
            if each.dtype.kind in "iuf" and each.shape[0] and not isinstance(each.array, BadArray):
                known = self.dtypes.get(each.name, each.dtype)
                self.dtypes[each.name] = np.promote_types(known, each.dtype)
        known_names = self.not_repeating
        try:
            known_names |= table.steps.not_repeating(request, table.bounds.edges, known_names)
        except SourceError:
            if not request.skip_bad:
                raise
            # Keeping them all loses nothing, and reading finds the damaged episodes.
            known_names |= {each.name for each in table.steps.series.values()}


@dataclass
class Table:
    place: str
    steps: Transitions
    bounds: Bounds
    with_final: Collection[str] = ()
    """The arrays that have one more row after each episode."""
    attrs: Mapping[str, list[Any]] = field(default_factory=dict)
    """For each array that has no row per step, its value for each episode."""
    is_episode: bool = False
    last_row_is_final: Collection[str] | None = None
    """If an episode's last row is no step: the arrays in which it is the final observation."""
    arrays: Mapping[str, SourceArray] = field(default_factory=dict)
    """Those with a row per step, under the source's names."""

    def __len__(self) -> int:
        return len(self.bounds.edges) - 1

    @property
    def step_bytes(self) -> int:
        series = self.steps.series.values()
        return sum(each.dtype.itemsize * math.prod(each.shape[1:]) for each in series)

    def rows(self, number: int) -> range:
        return range(*self.bounds.edges[number : number + 2].tolist())

    def widen(self, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        def widened(each: Series) -> Series:
            dtype = dtypes.get(each.name.removeprefix("next/"), each.dtype)
            is_narrower = (
                each.dtype.kind in "iuf" and np.promote_types(each.dtype, dtype) != each.dtype
            )
            return replace(each, array=converted(each.array, dtype)) if is_narrower else each

        self.steps.map(widened)

    def episode(self, number: int, agreed: Agreement, request: Request) -> SourceEpisode:
        rows = self.rows(number)
        place = (
            self.place if self.is_episode and len(self) == 1 else f"{self.place}, episode {number}"
        )
        if self.last_row_is_final is None:
            episode = self.steps.cut(place, rows, agreed.not_repeating, request, self.with_final)
        else:
            kept = wanted(self.steps.series, request)
            episode = cut_episode(place, kept, rows[:-1], (), self.last_row_is_final)
            rows = rows[1:]  # the flags stay on the last step
        for each in (self.steps.series[key] for key in self.with_final):
            if request.wants(each.name):
                episode.fields[each.name] = each.rows(rows.start + number, rows.stop + number)
                episode.final[each.name] = each.step(rows.stop + number)
                episode.names |= {each.name: each.names} if each.names else {}
        for name, flags in self.bounds.endings.items():
            episode.fields[name] = flags[rows.start : rows.stop]
        episode.attrs = {key: values[number] for key, values in self.attrs.items()}
        if number == self.bounds.cut_off:
            mark_incomplete(episode, request.note)
        return episode


def count_steps(steps: Steps, options: TableOptions, request: Request) -> int:
    """The length that most roles agree on, and else that of the actions."""
    arrays = {k: a for k, a in steps.arrays.items() if a.shape and not isinstance(a, BadArray)}
    role = leading_role(options)
    if not keys_of(role, steps.arrays, options):
        raise without_actions(steps.place, steps.arrays)
    roles = [name for name in (role, "rewards", "observations") if request.wants(name)] or [role]
    keys = [key for name in roles for key in list(keys_of(name, arrays, options))[:1]]
    lengths = [arrays[key].shape[0] for key in keys]
    # A flag may be there once per episode, so it only settles a doubt.
    flags = [key for kind, key in find_marks(arrays).items() if kind in ("terminated", "done")]
    lengths += [arrays[key].shape[0] for key in flags[:1] if arrays[key].shape[0] in lengths]
    if lengths := lengths or [array.shape[0] for array in arrays.values()]:
        return mode(lengths)
    for array in (each for each in steps.arrays.values() if isinstance(each, BadArray)):
        raise SourceError(array.message)
    raise SourceError(
        f"{steps.place}: it holds {described(steps.arrays)}, with no row per step. Save the steps "
        "of an episode together."
    )


def without_actions(place: str, arrays: Mapping[str, SourceArray]) -> SourceError:
    return SourceError(
        f"{place}: not in any known format, and no array is named like actions. It holds "
        f"{described(arrays)}. Say what they are with -o actions=NAME (or none) and "
        "-o observations=NAME, each with names or globs."
    )


def sort_arrays(
    steps: Steps, bounds: Bounds, options: TableOptions, note: Note
) -> tuple[dict[str, SourceArray], list[str], dict[str, list[Any]]]:
    """The arrays that are fields, those of them with a final row, and the attrs."""
    length, episodes = int(bounds.edges[-1]), len(bounds.edges) - 1
    arrays = {key: array for key, array in steps.arrays.items() if key not in bounds.used}
    seen = keys_of("observations", arrays, options)
    choices = keys_of("actions", arrays, options) | keys_of("rewards", arrays, options)
    longer = [
        k for k, a in arrays.items() if a.shape[:1] == (length + episodes,) and k not in choices
    ]
    if not length or (seen and seen.keys().isdisjoint(longer)):
        longer = []
    fields: dict[str, SourceArray] = {}
    for key, array in arrays.items():
        is_main = key in choices or key in seen or key.lower().startswith("next_")
        if isinstance(array, BadArray):
            if is_main or array.shape[:1] in ((0,), (length,)):
                fields[key] = replace(array, shape=(length, *array.shape[1:]))
        elif (array.shape[:1] == (length,) or key in longer) and _holds_steps(array):
            fields[key] = array
        elif is_main and (array.shape or key in choices):
            message = (
                f"{steps.place}, {key}: expected {length} rows of numbers or text, found "
                f"{array.dtype}{list(array.shape)}. Mend it, or go on without it with --skip-bad."
            )
            fields[key] = BadArray(message, (length, *array.shape[1:]), array.dtype)
    if longer:
        note(f"the last row of each episode is kept as final in: {some_of(longer, 8)}")
    others = {key: array for key, array in arrays.items() if key not in fields}
    return fields, longer, per_episode(others, episodes, note)


def per_episode(
    arrays: Mapping[str, SourceArray], episodes: int, note: Note
) -> dict[str, list[Any]]:
    """For each array that has no row per step, its value in the attrs of each episode."""
    attrs = {}
    for key, array in arrays.items():
        size = math.prod(array.shape) * array.dtype.itemsize
        if isinstance(array, BadArray):
            continue
        if array.shape[:1] == (episodes,) and size <= episodes * _MAX_ATTR_BYTES:
            attrs[key] = whole(array)
        elif (episodes == 1 or not array.shape) and size <= _MAX_ATTR_BYTES:
            attrs[key] = [whole(array)] * episodes
    if attrs:
        note(f"in the attrs, for not having one row per step: {some_of(attrs, 8)}")
    if rest := [key for key in arrays if key not in attrs]:
        note(f"left out, for being neither per step nor per episode: {some_of(rest, 20)}")
    return {f"extra/{key}" if key in OWN_ATTRS else key: values for key, values in attrs.items()}


def _holds_steps(array: SourceArray) -> bool:
    if isinstance(array, Hdf5Array):
        return array.holds_steps
    is_text = array.dtype.kind in "OSU" and len(array.shape) == 1
    return is_text or is_storable(array.dtype.newbyteorder("="))
