"""Per-step values that come without a schema, as arrays with one type for a whole source.

RLlib's and Maze's files are read twice. A `SchemaSurvey` sees every array first, and its `Schema`
then gives each episode the same fields and dtypes, under the store's names.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import TEXT, Field, in_group
from epistore.core.rows import Array, Rows, field_of, object_rows
from epistore.sources.containers.json_lines import json_text
from epistore.sources.conventions.observations import classify
from epistore.sources.conventions.step_table import (
    add_next_observations,
    as_flags,
    repeats_following_row,
    squeezed,
    unless_dropped,
)
from epistore.sources.source import Note, Request, SourceEpisode, Wants

FieldArrays = dict[str, Array]
"""Arrays by field name. Images are still under "observations", and "next/<name>" holds the next
observations of "<name>"."""

OWN_ATTRS = ("source", "splits", "incomplete")
"""The attrs that an ingest sets itself. A source's value of such a name goes under "extra/"."""

FLAGS = ("terminated", "truncated")

_REMEDY = "Mend it, or go on without it with --skip-bad."
_CORE = frozenset({"observations", "actions", "rewards", *FLAGS})
_TEXT = frozenset({str, bytes, np.str_, np.bytes_, dict})
_CONTAINERS = (list, tuple, dict, np.ndarray)


def is_core(name: str) -> bool:
    """Whether a field is an observation, action, reward or end flag. An odd value in one is an
    error, while other fields fall back to JSON text."""
    return name.removeprefix("next/").partition("/")[0] in _CORE


def columns_from(
    name: str, cells: Sequence[Any] | Array, place: str, is_json: bool, wants: Wants
) -> FieldArrays:
    """A list of one value per step as an array, or as one array for each part of a dict or tuple
    space.

    With `is_json`, floats in core fields become float32, since JSON states no dtype. A field that
    is malformed but dropped is left out.
    """
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biufc":
        return {name: cells}
    cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
    if name != "rewards" and set(map(type, cells)) in ({str}, {np.str_}, {bytes}):
        return {name: object_rows(cells)}
    if (numbers := _numbers(cells)) is not None:
        if not (is_json and is_core(name) and numbers.dtype == np.float64):
            return {name: numbers}
        with unless_field_dropped(name, cells, wants):
            return {name: _narrowed(numbers, f"{place}, {name}")}
        return {}
    if not is_core(name) or all(isinstance(cell, np.ndarray) for cell in cells):
        if (ragged := _ragged(cells)) is not None:
            return {name: ragged}
        if not is_core(name):
            return {name: object_rows([json_text(cell) for cell in cells])}
    if (parts := _parts(cells)) is not None:
        groups = (columns_from(f"{name}/{k}", v, place, is_json, wants) for k, v in parts)
        return merged(groups, place)
    with unless_field_dropped(name, cells, wants):
        raise SourceError(
            f"{place}: {name} is not numbers of one shape at every step (it has {_oddity(cells)}). "
            + _REMEDY
        )
    return {}


def stacked_columns(name: str, value: Any, place: str, is_json: bool, wants: Wants) -> FieldArrays:
    """Like `columns_from`, for a value that may be a dict with the steps inside each entry."""
    if isinstance(value, dict):
        groups = (
            stacked_columns(f"{name}/{k}", v, place, is_json, wants) for k, v in value.items()
        )
        return merged(groups, place)
    if length_of(value):
        return columns_from(name, value, place, is_json, wants)
    with unless_field_dropped(name, (), wants):
        raise SourceError(f"{place}: {name} has no steps. {_REMEDY}")
    return {}


def length_of(value: object) -> int | None:
    """The length of a list or an array, or the one that all entries of a dict have."""
    if isinstance(value, dict):
        lengths = set(map(length_of, value.values()))
        return lengths.pop() if len(lengths) == 1 else None
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value)
    return None


def checked(
    columns: FieldArrays, steps: int, place: str, wants: Wants, counted: str = "steps"
) -> FieldArrays:
    """Checks that every field has `steps` rows, and gives rewards and flags the shape (steps,)."""
    fitting = {}
    for name, rows in columns.items():
        if len(rows) != steps:
            with unless_field_dropped(name, rows, wants):
                raise SourceError(
                    f"{place}: there are {steps} {counted}, but {name} has {len(rows)} rows. "
                    + _REMEDY
                )
        elif name in FLAGS:
            fitting[name] = as_flags(rows, f"{place}, {name}")
        else:
            fitting[name] = squeezed(rows) if name == "rewards" else rows
    return fitting


def unless_field_dropped(
    name: str, cells: Sequence[Any] | Array, wants: Wants
) -> AbstractContextManager[None]:
    """A block whose errors count only if the field is kept, like `unless_dropped`.

    The first cell shows whether an observation would be stored under `frames/`. Errors in end flags
    always count, since those say where episodes end.
    """
    base = name.removeprefix("next/")
    if in_group(base, "observations") and len(cells) and isinstance(cells[0], np.ndarray):
        field = Field(cells[0].dtype, cells[0].shape)
        name = name.removesuffix(base) + _destination(base, field, lambda line: None)[0]
    return nullcontext() if name in FLAGS else unless_dropped(name, wants)


def merged(groups: Iterable[FieldArrays], place: str) -> FieldArrays:
    """Several dicts of arrays as one. A name that is in two of them is an error."""
    columns: FieldArrays = {}
    for group in groups:
        for twin in columns.keys() & group.keys():
            raise SourceError(f"{place}: two columns would both be {twin!r}. Rename one.")
        columns.update(group)
    return columns


@dataclass(frozen=True)
class Schema:
    """The fields that every episode of a source gets."""

    fields: dict[str, Field]
    repeating: frozenset[str]
    """The fields whose "next/" field only repeats their following row."""

    def episode(self, pieces: Sequence[tuple[str, FieldArrays]], request: Request) -> SourceEpisode:
        """One episode from its consecutive pieces, each given as its place and its arrays."""
        episode = SourceEpisode(pieces[0][0], {})
        nexts: dict[str, Rows] = {}
        repeating = set()
        for name, field in self.fields.items():
            base = name.removeprefix("next/")
            stored, convert = _destination(base, field, request.note)
            is_folded = base != name and base in self.repeating
            if not request.wants(stored if base == name or is_folded else f"next/{stored}"):
                continue
            runs = []
            with unless_dropped(stored if base == name else f"next/{stored}", request.wants):
                runs = [_conformed(name, columns, field, place) for place, columns in pieces]
            if not runs:
                continue
            rows = runs[-1][-1:] if is_folded else np.concatenate(runs)
            (episode.fields if base == name else nexts)[stored] = convert(rows)
            if is_folded:
                repeating.add(stored)
        add_next_observations(episode, nexts, repeating, request.note)
        return episode


class SchemaSurvey:
    """Counts the dtypes and shapes that fields have, to decide on a `Schema`."""

    def __init__(self) -> None:
        self._steps = 0
        self._forms: dict[str, Counter[Field]] = defaultdict(Counter)
        self._needing_next: set[str] = set()

    def observe(self, columns: FieldArrays) -> None:
        """Counts the dtypes and shapes of some steps, of any episodes."""
        if steps := len(next(iter(columns.values()), ())):
            self._steps += steps
            for name, rows in columns.items():
                self._forms[name][field_of(rows)] += steps

    def observe_succession(self, columns: FieldArrays) -> None:
        """Checks whether the next observations repeat the following rows, in consecutive steps of
        one episode."""
        for name in fields_with_next(columns) - self._needing_next:
            rows, nexts = columns[name], columns[f"next/{name}"]
            dtype = np.promote_types(rows.dtype, nexts.dtype)
            if not repeats_following_row(np.asarray(rows, dtype), np.asarray(nexts, dtype)):
                self.observe_break(name)

    def observe_break(self, name: str) -> None:
        """Records that a field once differed from the next observation of the step before."""
        self._needing_next.add(name)

    def schema(self, note: Note) -> Schema:
        fields = {}
        for name, forms in self._forms.items():
            if 2 * forms.total() >= self._steps or name in _CORE:
                fields[name] = _common_form(name, forms, note)
            else:
                note(f"{name} is left out, because most steps do not have it")
        repeating = set()
        for name in fields_with_next(fields) - self._needing_next:
            pair = fields[name], fields[f"next/{name}"]
            if (pair[0].kind, pair[0].shape) == (pair[1].kind, pair[1].shape):
                fields[name] = fields[f"next/{name}"] = replace(pair[0], dtype=_widest(pair))
                repeating.add(name)
        return Schema(fields, frozenset(repeating))


def fields_with_next(names: Collection[str]) -> set[str]:
    """The fields that have a "next/" field."""
    return {name[5:] for name in names if name.startswith("next/") and name[5:] in names}


def _numbers(cells: Any) -> Array | None:
    """The cells as one array of numbers, or None if no such array holds them exactly."""
    # NumPy would make text of every number beside a string, each as wide as the longest.
    if _holds_text(cells):
        return None
    try:
        numbers = np.array(cells)
        # NumPy makes floats of whole numbers that lie on both sides of 2**63.
        is_huge = numbers.dtype == np.float64 and numbers.size and numbers.max() >= 2**63
        if is_huge and all(type(number) is int for number in np.array(cells, object).flat):
            return np.array(cells, np.uint64) if numbers.min() >= 0 else None
    except (ValueError, OverflowError):
        return None
    return numbers if numbers.dtype.kind in "biufc" else None


def _holds_text(cells: Any) -> bool:
    return any(not _TEXT.isdisjoint(map(type, level)) for level in _levels(cells))


def _oddity(cells: Any) -> str:
    """What keeps the cells from being an array of numbers, for a message."""
    for level in _levels(cells):
        for item in level:
            if item is None or type(item) in _TEXT:
                return "a null" if item is None else f"{item!r:.40}"
    return "lists of unequal length, or a number out of range"


def _levels(cells: Any) -> Iterator[list[Any]]:
    """The items of nested lists, one depth at a time."""
    level = [cells]
    while not {list, tuple}.isdisjoint(map(type, level)):
        level = [item for items in level if isinstance(items, list | tuple) for item in items]
        yield level


def _narrowed(numbers: Array, place: str) -> Array:
    try:
        with np.errstate(over="raise"):
            return numbers.astype(np.float32)
    except FloatingPointError:
        raise SourceError(f"{place}: a number is too large for float32. Scale it down.") from None


def _ragged(cells: Sequence[Any]) -> Array | None:
    """Cells of numbers with the same number of axes as an array of arrays, or else None."""
    arrays: list[Array] = []
    for cell in cells:
        array = _numbers(cell) if isinstance(cell, list | tuple | np.ndarray) else None
        if array is None or (arrays and array.ndim != arrays[0].ndim):
            return None
        arrays.append(array)
    dtype = _widest(
        [Field(array.dtype) for array in arrays if array.size] or [Field(arrays[0].dtype)]
    )
    return object_rows([array.astype(dtype, copy=False) for array in arrays])


def _parts(cells: Sequence[Any]) -> list[tuple[object, list[Any]]] | None:
    """The values of each key or position, if all steps have the same ones."""
    first = cells[0]
    if isinstance(first, dict):
        if all(isinstance(cell, dict) and cell.keys() == first.keys() for cell in cells):
            return [(key, [cell[key] for cell in cells]) for key in first]
    elif isinstance(first, list | tuple) and any(isinstance(part, _CONTAINERS) for part in first):
        is_alike = all(isinstance(cell, list | tuple) and len(cell) == len(first) for cell in cells)
        return list(enumerate(map(list, zip(*cells, strict=True)))) if is_alike else None
    return None


def _widest(forms: Iterable[Field]) -> np.dtype[Any]:
    """The dtype that holds all of these. Integers among floats are taken for floats that were
    written without a point."""
    dtypes = {form.dtype for form in forms}
    floats = {dtype for dtype in dtypes if dtype.kind in "fc"}
    # Integers may be too large for float16, which ends at 65,504.
    return np.result_type(*(floats | {np.dtype("f4")} if floats and floats != dtypes else dtypes))


def _common_form(name: str, forms: Counter[Field], note: Note) -> Field:
    """The dtype and shape to store a field with, given how many steps have each form."""
    shapes: Counter[Field] = Counter()
    for form, steps in forms.items():
        shapes[replace(form, dtype=TEXT.dtype)] += steps
    common = shapes.most_common(1)[0][0]
    if len(shapes) > 1 and (not is_core(name) or any(form.kind == "ragged" for form in forms)):
        if all(form.shape and len(form.shape) == len(common.shape) for form in forms):
            common = Field(common.dtype, (-1,) * len(common.shape), "ragged")
        elif not is_core(name):
            note(f"{name} holds values of several types, so it is stored as JSON text")
            return TEXT
    return replace(common, dtype=_widest(form for form in forms if _fits(form, common)))


def _fits(form: Field, wanted: Field) -> bool:
    if wanted.kind == "ragged":
        return len(form.shape) == len(wanted.shape)
    return (form.kind, form.shape) == (wanted.kind, wanted.shape)


def _conformed(name: str, columns: FieldArrays, field: Field, place: str) -> Array:
    """One field's rows, converted to the dtype and shape that the schema has for it."""
    if name not in columns:
        raise SourceError(f"{place}: {name} is missing, though other steps have it. {_REMEDY}")
    rows = columns[name]
    found = field_of(rows)
    if not _fits(found, field):
        if field == TEXT and not is_core(name):
            return object_rows([json_text(cell) for cell in rows])
        raise SourceError(f"{place}: {name} is {found}, but {field} at other steps. {_REMEDY}")
    if field.kind == "ragged":
        return object_rows([cell.astype(field.dtype, copy=False) for cell in rows])
    return rows.astype(field.dtype, copy=False)


def _destination(name: str, field: Field, note: Note) -> tuple[str, Callable[[Array], Rows]]:
    """A field's name in the store, and the function that puts its axes in the store's order."""
    if not in_group(name, "observations"):
        return name, lambda rows: rows
    observation = classify(name.partition("/")[2], field, note)
    return observation.name, observation.rows
