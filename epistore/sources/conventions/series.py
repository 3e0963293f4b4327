"""From the named arrays of a file to the fields and attrs of an episode."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.fields import BYTES, Field, in_group, is_frames
from epistore.core.rows import (
    BLOCK_BYTES,
    Array,
    EncodedImages,
    LazyRows,
    Rows,
    blocks_of,
    sliced_rows,
)
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.hdf5 import Hdf5Array
from epistore.sources.containers.json_lines import json_compatible
from epistore.sources.conventions.observations import (
    AxisOrder,
    Observation,
    classify,
    names_a_camera,
)
from epistore.sources.conventions.step_table import (
    add_next_observations,
    repeats_following_row,
    squeezed,
    with_drop_hint,
)
from epistore.sources.source import Note, Request, SourceEpisode

# Attrs are parsed whenever episodes are selected by them, so they must stay small.
_MAX_ATTR_VALUES = 1024
_MAX_ATTR_CHARACTERS = 2**13
_RATES = ("fps", "control_freq", "control_frequency", "control_hz", "frame_rate")
_SMALLEST_IMAGE_FILE = 64
# JPEG's signature has only two bytes, which turn up in a vector by chance, so the byte after them
# is included.
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_RESERVED_GROUPS = ("observations", "frames", "next", "terminated", "truncated")


@dataclass(frozen=True)
class Series:
    """An array of the source with one row per step, under its name in the store."""

    name: str
    array: SourceArray
    layout: AxisOrder | None = None
    """The source's order of axes, if it is a camera."""
    is_encoded: bool = False
    """Whether each row is an image file, which may be followed by zeros."""
    is_scalar: bool = False
    """Whether it is one number per step, like the rewards, even if it is saved as (T, 1)."""
    names: tuple[str, ...] | None = None
    """What each of its dimensions is called."""

    @classmethod
    def of_observation(cls, name: str, array: SourceArray, note: Note) -> "Series":
        """An observation, which may turn out to be a camera. `name` is what follows the source's
        prefix, such as "rgb" for `obs/rgb`, and may be empty."""
        if _holds_image_files(name, array):
            return cls(classify(name, EncodedImages([]), note).name, array, is_encoded=True)
        field = BYTES if array.dtype == object else Field(array.dtype, array.shape[1:])
        observation = classify(name, field, note)
        return cls(observation.name, array, observation.layout)

    @classmethod
    def under_own_name(
        cls, name: str, array: SourceArray, note: Note, taken: tuple[str, ...] = ()
    ) -> "Series":
        """An array that keeps its name. It goes under `extra/` if the name is reserved, or is in
        `taken`."""
        if name.split("/")[0] not in _RESERVED_GROUPS + taken:
            return cls(name, array)
        note(f"the file's own {name!r} is stored as extra/{name}")
        return cls(f"extra/{name}", array)

    @classmethod
    def of_path(cls, path: str, array: SourceArray, note: Note, observations: str) -> "Series":
        """An observation if `path` is in the group `observations`, or else under its own name."""
        name = path_in_group(path, observations)
        return (
            cls.under_own_name(path, array, note)
            if name is None
            else cls.of_observation(name, array, note)
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __getitem__(self, rows: slice) -> Array:
        try:
            return self.array[rows]
        except SourceError as error:
            raise with_drop_hint(error, self.name) from error

    def rows(self, start: int, stop: int) -> Rows:
        if self.is_encoded:
            return EncodedImages([_image_file(row) for row in self[start:stop]])
        if self.is_scalar or self.name == "rewards":
            return squeezed(self[start:stop])
        size = (stop - start) * math.prod(self.shape[1:]) * self.dtype.itemsize
        is_lazy = size > BLOCK_BYTES and self.dtype.kind not in "OSU"
        rows = sliced_rows(self, start, stop) if is_lazy else self[start:stop]
        return Observation(self.name, self.layout).rows(rows) if self.layout else rows

    def step(self, at: int) -> Any:
        """One row, as a final observation."""
        rows = self.rows(at, at + 1)
        return rows[0] if isinstance(rows, np.ndarray) else rows


def path_in_group(name: str, group: str) -> str | None:
    """The rest of a path in a group: "" for the group itself, None for a path outside it."""
    return name[len(group) + 1 :] if in_group(name, group) else None


def wanted(series: Mapping[str, Series], request: Request) -> dict[str, Series]:
    """The series whose fields are not dropped."""
    return {key: each for key, each in series.items() if request.wants(each.name)}


def as_attrs(values: Mapping[str, Any], note: Note) -> dict[str, Any]:
    """A file's attributes, and its arrays that are not per step, as an episode's attrs.

    Large ones are left out. A rate such as `control_freq` is also given as `fps`.
    """
    attrs, moved = {}, []
    for name, value in values.items():
        if isinstance(value, Hdf5Array) and math.prod(value.shape) <= _MAX_ATTR_VALUES:
            moved.append(name)
            value = value.value()
        if isinstance(value, Hdf5Array) or len(str(value)) > _MAX_ATTR_CHARACTERS:
            note(f"{name} is left out: it is not per step, and too large for the attrs")
        else:
            attrs[f"extra/{name}" if name in ("source", "splits") else name] = value
    if moved:
        note(f"in the attrs, for not having one row per step: {some_of(moved)}")
    return stated_fps(attrs) | attrs


def json_value(array: SourceArray) -> Any:
    """All of an array as a JSON value. It may have no axis at all."""
    if isinstance(array, Hdf5Array):
        return array.value()
    return json_compatible(array[:] if array.shape else array)


def stated_fps(values: object) -> dict[str, float]:
    """`{"fps": rate}` if this is a dict that states the steps a second, and else nothing."""
    for name in _RATES if isinstance(values, Mapping) else ():
        rate = values.get(name)  # type: ignore[attr-defined]
        if type(rate) in (int, float) and 0 < rate < math.inf:
            return {"fps": rate}
    return {}


def cut_episode(
    place: str,
    series: Mapping[str, Series],
    steps: range,
    late: Collection[str] = (),
    with_final: Collection[str] = (),
) -> SourceEpisode:
    """The episode at the rows `steps`. `late` and `with_final` hold keys of `series`.

    The `late` arrays have a step's value in the row after it. Those `with_final` have the final
    observation in the row after the last step.
    """
    episode = SourceEpisode(place, {})
    for key, each in series.items():
        rows = range(steps.start + (key in late), steps.stop + (key in late))
        add_field(episode, each, rows, key in with_final)
    return episode


def add_field(episode: SourceEpisode, series: Series, rows: range, has_final: bool) -> None:
    """Gives an episode a field from these rows. With `has_final`, the row after them is the field's
    final observation."""
    values = episode.fields[series.name] = series.rows(rows.start, rows.stop)
    if series.names is not None:
        episode.names[series.name] = series.names
    if has_final and isinstance(values, LazyRows):
        # The final row is read after the others, since going back in an npz file unpacks the array
        # from its start again.
        last = partial(series.rows, rows.stop, rows.stop + 1)
        episode.final[series.name] = LazyRows(1, values.field, lambda: blocks_of(last()))
    elif has_final:
        episode.final[series.name] = series.step(rows.stop)


class TransitionArrays:
    """The fields of a table, and the next observations of those that have any. `series` and `nexts`
    are both by the key of the field's array."""

    def __init__(self, series: Mapping[str, Series], nexts: Mapping[str, SourceArray]) -> None:
        self.series = dict(series)
        self.nexts = {
            key: replace(series[key], name=f"next/{series[key].name}", array=array)
            for key, array in nexts.items()
        }

    def map(self, change: Callable[[Series], Series]) -> None:
        self.series = {key: change(each) for key, each in self.series.items()}
        self.nexts = {key: change(each) for key, each in self.nexts.items()}

    def needing_next(
        self, request: Request, edges: Array | None = None, known: Collection[str] = ()
    ) -> set[str]:
        """The names of the fields whose next observations are not just their following rows. Those
        in `known` are not checked again, or returned."""
        pairs = ((self.series[key], after) for key, after in self.nexts.items())
        return {
            now.name
            for now, after in pairs
            if now.name not in known and not _repeats(now, after, edges, request)
        }

    def cut(
        self,
        place: str,
        steps: range,
        needing_next: Collection[str],
        request: Request,
        skip: Collection[str] = (),
    ) -> SourceEpisode:
        """The episode at the rows `steps`, without the keys in `skip`. A field in `needing_next`
        gets a `next/<field>`, and any other only a final observation."""
        series = {key: each for key, each in self.series.items() if key not in skip}
        episode = cut_episode(place, wanted(series, request), steps)
        for key, after in self.nexts.items():
            name = self.series[key].name
            repeats = name not in needing_next
            if steps and request.wants(name if repeats else after.name):
                rows = after.rows(steps[-1 if repeats else 0], steps.stop)
                add_next_observations(episode, {name: rows}, [name] * repeats, request.note)
        return episode


def _repeats(now: Series, after: Series, edges: Array | None, request: Request) -> bool:
    """Whether `after` only repeats the following row of `now`. Dropped fields are not read if that
    can be avoided."""
    if not request.wants(now.name) and (is_frames(now.name) or not request.wants(after.name)):
        return True  # so that the two are dropped together, unread
    try:
        return repeats_following_row(now, after, edges)
    except SourceError:
        if request.wants(now.name) and request.wants(after.name):
            raise
        return False  # the damage may be in the one that is dropped


def _holds_image_files(name: str, array: SourceArray) -> bool:
    """Whether each row is a JPEG or PNG file, going by the first."""
    is_padded = array.dtype == np.uint8 and len(array.shape) == 2
    is_unknown = isinstance(array, BadArray) and len(array.shape) == 1
    if not any(array.shape[:1]) or not (is_padded or is_unknown or array.dtype == object):
        return False
    try:
        first = array[:1][0]
    except SourceError:  # reading it will fail too, so this only decides which name drops it
        return names_a_camera(name)
    if isinstance(first, str):
        return False
    return len(first) >= _SMALLEST_IMAGE_FILE and bytes(first).startswith(_IMAGE_SIGNATURES)


def _image_file(row: Array | bytes | str) -> bytes:
    """An image file's bytes without their padding. A row is `str` if the array's first image was so
    damaged that the array was taken for text."""
    data = row.encode(errors="surrogateescape") if isinstance(row, str) else bytes(row)
    return data.rstrip(b"\0")  # neither a JPEG nor a PNG file ends in a zero
