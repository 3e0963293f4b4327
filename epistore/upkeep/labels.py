"""The `labels` of an edit: checked, and turned into the bytes that their steps get."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError, UsageError
from epistore.core.fields import (
    FLAG,
    MASKS,
    TEXT,
    Field,
    check_names,
    is_bfloat16,
    is_frames,
    is_storable,
    without_next,
)
from epistore.core.rows import Array
from epistore.format.cells import encode_cell
from epistore.reading.timeline import Span
from epistore.upkeep.amending import Changes

Labels = defaultdict[str, dict[int, list[Span]]]
"""Labelled spans, by field and then by the episode's number. Later ones overwrite earlier ones."""


def checked_labels(given: Mapping[int, Any], lengths: Array) -> Labels:
    labels: Labels = defaultdict(dict)
    for episode, by_field in given.items():
        if not isinstance(by_field, Mapping):
            raise UsageError(
                f'the labels of episode {episode} take a dict, as in {{"subtask": [(10, 40, '
                f'"grasp")]}}, not {by_field!r}.'
            )
        for name, spans in by_field.items():
            if not isinstance(name, str) or not isinstance(spans, Iterable):
                raise UsageError(
                    f"the labels of episode {episode} take a field's name and a list of "
                    f"(start, stop, value), not {name!r} and {spans!r}."
                )
            if checked := [_span(span, name, episode, int(lengths[episode])) for span in spans]:
                labels[name][episode] = checked
    return labels


def new_fields(labels: Labels, fields: Mapping[str, Field]) -> dict[str, Field]:
    """The fields that these labels make. Each gets the type that holds all of its values."""
    new = {
        name: _field_for(name, (span.value for spans in by_episode.values() for span in spans))
        for name, by_episode in labels.items()
        if name != MASKS and name not in fields
    }
    try:
        check_names([*fields, *new])
    except EpisodeError as error:
        raise UsageError(str(error)) from error
    return new


def label_changes(labels: Labels, fields: Mapping[str, Field]) -> Changes:
    changes = {}
    for name, by_episode in labels.items():
        field = FLAG if name == MASKS else fields[name]
        is_image = is_frames(without_next(name)) or len(field.shape) > 2
        if is_image or field.kind not in ("array", "text") or not field.step_bytes:
            raise UsageError(
                f"labels are text, flags or numbers, and {name!r} is no field for those. Choose "
                "another name, or use add_field."
            )
        changes[name] = {
            episode: tuple((s.start, s.stop, _stored(s.value, field, name, episode)) for s in spans)
            for episode, spans in by_episode.items()
        }
    return changes


def _span(given: Any, name: str, episode: int, length: int) -> Span:
    """A checked span.

    As in a slice, an edge may be None or count from the end, but none may lie outside.
    """

    def edge(step: Any, default: int) -> int:
        step = default if step is None else operator.index(step)
        return int(step + length if step < 0 else step)

    place = f"the label {given!r} of {name!r} in episode {episode}"
    try:
        start, stop, value = given
        span = Span(edge(start, 0), edge(stop, length), value)
    except (TypeError, ValueError):
        raise UsageError(
            f"{place} is not (start, stop, value) in whole steps. Give a list of those, as in "
            '[(10, 40, "grasp")].'
        ) from None
    if not 0 <= span.start < span.stop <= length:
        raise UsageError(
            f"{place} is no run of its {length} steps. The start is the first step to label, and "
            "the stop the one after the last."
        )
    return span


def _field_for(name: str, values: Iterable[Any]) -> Field:
    first, *others = values
    if isinstance(first, str):
        return dataclasses.replace(TEXT, origin="label")
    if (array := _numbers(first)) is None:
        raise UsageError(f"a label of {name!r} is text, a flag or numbers, not {first!r}.")
    dtypes = {numbers.dtype for numbers in map(_numbers, others) if numbers is not None}
    return Field(np.result_type(array.dtype, *dtypes), array.shape, origin="label")


def _numbers(value: Any) -> Array | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if is_storable(array.dtype) and array.dtype.kind != "c" else None


def _stored(value: Any, field: Field, name: str, episode: int) -> bytes:
    """A label as the bytes of one step.

    A float may be rounded to the field's width, but no value is changed otherwise.
    """
    if field.kind == "text":
        if isinstance(value, str):
            return encode_cell(value)
    elif (given := _numbers(value)) is not None and given.shape in ((), field.shape):
        with np.errstate(all="ignore"):
            row = given.astype(field.dtype)
        is_float = field.dtype.kind in "fc" or is_bfloat16(field.dtype)
        if (np.isfinite(row) == np.isfinite(given) if is_float else row == given).all():
            return np.full(field.shape, row).tobytes()
    raise UsageError(
        f"{name!r} is {field}, which cannot hold the label {value!r} of episode {episode}. Give a "
        "value of that type, or label a field of another name."
    )
