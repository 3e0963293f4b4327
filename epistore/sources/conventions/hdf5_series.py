"""From the arrays of an HDF5 file to the fields and attrs of an episode."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.fields import BYTES, Field, in_group
from epistore.core.rows import BLOCK_BYTES, Array, EncodedImages, Rows, sliced_rows
from epistore.sources.containers.hdf5 import Column
from epistore.sources.conventions.observations import Layout, Observation, classify
from epistore.sources.conventions.step_table import Note, repeats_following_row, squeezed
from epistore.sources.source import Request

# Attrs are parsed whenever episodes are selected by them, so they must stay small.
_MAX_ATTR_VALUES = 1024
_MAX_ATTR_CHARACTERS = 2**13
_SMALLEST_IMAGE_FILE = 64
# JPEG's with the start of its first marker, because two bytes turn up in a vector by chance.
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_MADE_BY_FORMATS = ("observations", "frames", "next", "terminated", "truncated")


@dataclass(frozen=True)
class Series:
    """An array of the source with one row per step, under its name in the store."""

    name: str
    column: Column | Array
    layout: Layout | None = None
    is_encoded: bool = False
    """Whether each row is an image file, which may be followed by zeros."""

    @classmethod
    def observed(cls, name: str, column: Column | Array, note: Note) -> "Series":
        """An observation or a camera. `name` is without the source's prefix, so may be empty."""
        if _holds_image_files(column):
            return cls(classify(name, EncodedImages([]), note).name, column, is_encoded=True)
        field = BYTES if column.dtype == object else Field(column.dtype, column.shape[1:])
        observation = classify(name, field, note)
        return cls(observation.name, column, observation.layout)

    @classmethod
    def own(
        cls, name: str, column: Column | Array, note: Note, taken: tuple[str, ...] = ()
    ) -> "Series":
        """An array under the source's own name, unless the format gives that to another."""
        if name.split("/")[0] not in _MADE_BY_FORMATS + taken:
            return cls(name, column)
        note(f"the file's own {name!r} is stored as extra/{name}")
        return cls(f"extra/{name}", column)

    def rows(self, start: int, stop: int) -> Rows:
        column = self.column
        if self.is_encoded:
            return EncodedImages([_without_padding(row) for row in column[start:stop]])
        if self.name == "rewards":
            return squeezed(column[start:stop])
        size = (stop - start) * math.prod(column.shape[1:]) * column.dtype.itemsize
        is_small = size <= BLOCK_BYTES or column.dtype == object
        rows = column[start:stop] if is_small else sliced_rows(column, start, stop)
        return Observation(self.name, self.layout).rows(rows) if self.layout else rows

    def step(self, at: int) -> Any:
        """One row, as a final observation."""
        rows = self.rows(at, at + 1)
        return rows[0] if isinstance(rows, np.ndarray) else rows


def below(name: str, group: str) -> str | None:
    """The rest of a path in a group: "" for the group itself, None for a path outside it."""
    return name[len(group) + 1 :] if in_group(name, group) else None


def split_by_length(
    columns: Mapping[str, Column], length: int, required: Collection[str]
) -> tuple[dict[str, Column], dict[str, Column]]:
    """The arrays with one row per step, and the others. Those in `required` groups must have."""
    steps, others = {}, {}
    for name, column in columns.items():
        if column.holds_steps and column.shape[0] == length:
            steps[name] = column
        elif name in required or (column.shape and any(in_group(name, g) for g in required)):
            raise SourceError(
                f"{column.place}: expected {length} rows of numbers or text, found "
                f"{column.dtype}{list(column.shape)}. Record it again, or go on without it "
                "with --skip-bad."
            )
        else:
            others[name] = column
    return steps, others


def as_attrs(values: Mapping[str, Any], note: Note) -> dict[str, Any]:
    """Attributes, and arrays that are not per step, as far as they are small enough for attrs."""
    attrs, moved = {}, []
    for name, value in values.items():
        if isinstance(value, Column) and math.prod(value.shape) <= _MAX_ATTR_VALUES:
            moved.append(name)
            value = value.value()
        if isinstance(value, Column) or len(str(value)) > _MAX_ATTR_CHARACTERS:
            note(f"{name} is left out: it is not per step, and too large for the attrs")
        else:
            attrs[f"extra/{name}" if name in ("source", "splits") else name] = value
    if moved:
        note(f"in the attrs, for not having one row per step: {some_of(moved)}")
    return attrs


def with_next(
    steps: Mapping[str, Column], prefix: str, note: Note
) -> tuple[dict[str, Series], dict[str, Series]]:
    """All arrays by field, and apart from them the next observations, by the field they follow.

    The observations are at or below `prefix`, and the next ones at the same path after "next_".
    """
    observed = {key: name for key in steps if (name := below(key, prefix)) is not None}
    series, nexts = {}, {}
    for key, column in steps.items():
        if key in observed:
            each = Series.observed(observed[key], column, note)
            series[each.name] = each
            if (after := steps.get(f"next_{key}")) is not None:
                nexts[each.name] = Series.observed(observed[key], after, note)
        elif key.removeprefix("next_") not in observed:
            each = Series.own(key, column, note)
            series[each.name] = each
    return series, nexts


def wanted(series: Iterable[Series], request: Request) -> list[Series]:
    return [each for each in series if request.wants(each.name)]


def repeats(now: Series, after: Series, request: Request, bounds: Array | None = None) -> bool:
    """Whether a next observation only repeats the following row of its observation."""
    if now.name.startswith("frames/") and not request.wants(now.name):
        return True  # so that it is dropped along with its camera, unread
    return repeats_following_row(now.column, after.column, bounds)


def _holds_image_files(column: Column | Array) -> bool:
    is_padded = column.dtype == np.uint8 and len(column.shape) == 2
    if not column.shape[0] or not (is_padded or column.dtype == object):
        return False
    first = column[:1][0]
    if isinstance(first, str):
        return False
    return len(first) >= _SMALLEST_IMAGE_FILE and bytes(first).startswith(_IMAGE_SIGNATURES)


def _without_padding(row: Array | bytes) -> bytes:
    return bytes(row).rstrip(b"\0")  # neither a JPEG nor a PNG file ends in a zero
