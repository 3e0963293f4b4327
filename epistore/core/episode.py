"""An episode, and the one place where it is validated."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError, UsageError
from epistore.core.fields import Field, Kind, check_names, dtype_named, is_frames, is_storable
from epistore.core.rows import (
    Array,
    Encoded,
    EncodedImages,
    LazyRows,
    Rows,
    field_of,
    field_of_cell,
    object_rows,
    sliced_rows,
    to_array,
)

# What one step of a field may have. A record that claims more is refused as damaged.
MAX_AXES = 30
MAX_STEP_BYTES = 2**31


class Episode(dict[str, Any]):
    """A dict of fields that also has the attributes `attrs`, `final` and `names`.

    `ingest` and `Writer.add` take it wherever they take a plain dict, and a transform is given one.

    Args:
        fields: By name, an array, tensor or list with one row per step.
        attrs: JSON values about the whole episode, such as its "task".
        final: By field, the observation after the last action.
        names: By field, what each entry of its last axis is called.

    Examples:
        >>> fields = {"observations": np.ones((30, 4)), "actions": np.zeros((30, 2))}
        >>> episode = epistore.Episode(fields, {"task": "push"}, names={"actions": ["x", "y"]})
        >>> mine = epistore.ingest([episode], "mine.zarr")
        >>> mine.attrs(0)["task"], mine.fields["actions"].names
        ('push', ('x', 'y'))
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        final: Mapping[str, Any] | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        super().__init__(fields)
        self.attrs = dict(attrs or {})
        self.final = dict(final or {})
        self.names = dict(names or {})


@dataclass(frozen=True)
class ValidEpisode:
    """An episode as it will be stored."""

    length: int
    fields: dict[str, Field]
    rows: dict[str, Rows]
    masks: Array
    final: dict[str, Rows]  # one row each
    attrs_json: str


def validate(
    fields: Mapping[str, Any],
    attrs: Mapping[str, Any] | None = None,
    final: Mapping[str, Any] | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
) -> ValidEpisode:
    """Check everything about an episode that can be known without decoding all of it."""
    rows = {name: as_rows(name, value) for name, value in flatten(fields).items()}
    length = _common_length(rows)
    masks = as_masks(rows.pop("masks")) if "masks" in rows else np.ones(length, bool)
    if not rows:
        raise EpisodeError("the episode has no fields.")
    _check_names_once(tuple(rows))
    types = {name: _checked_field(name, values) for name, values in rows.items()}
    last = {name: checked_final(name, value, types) for name, value in flatten(final or {}).items()}
    for name, given in flatten(names).items() if names else ():
        types[name] = _named(name, given, types)
    return ValidEpisode(length, types, rows, masks, last, attrs_as_json(attrs or {}))


def checked_fps(fps: object) -> int | float:
    """Steps a second as `attrs["fps"]` holds them: a whole number is an int."""
    if isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) < math.inf:
        raise UsageError(f"fps takes the steps a second, a number above 0, not {fps!r}.")
    return int(float(fps)) if float(fps).is_integer() else float(fps)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict, with the keys on the way joined by "/"."""
    if not isinstance(tree, Mapping):
        raise EpisodeError(f"expected a dict of fields, got a {type(tree).__name__}.")
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        is_group = type(value) is not np.ndarray and isinstance(value, Mapping)
        for path, leaf in flatten(value, name + "/").items() if is_group else [(name, value)]:
            if path in flat:
                raise EpisodeError(f"the field {path!r} is given twice.")
            flat[path] = leaf
    return flat


class NamingField:
    """Says which field an error inside the block is about.

    A class, because a generator would take a fifth of the time of writing a short episode.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, EpisodeError):
            raise EpisodeError(f"field {self._name!r}: {error}") from error


def as_rows(name: str, value: Any) -> Rows:
    """A caller's array, tensor or list as rows of a storable type."""
    if isinstance(value, LazyRows | Encoded):
        return value
    if type(value) is np.ndarray and value.ndim and is_storable(value.dtype):
        return value
    with NamingField(name):
        if hasattr(value, "chunks") and value.ndim and value.dtype.kind in "biuf":
            return sliced_rows(value, 0, value.shape[0])  # HDF5 or Zarr: may not fit in memory
        array = _as_array(value)
        if is_frames(name) and isinstance(value, str | PurePath):
            raise EpisodeError("it is a path. Give the frames, or pass the episode to `ingest`.")
        if array.ndim == 0:
            raise EpisodeError("it is one value, not one per step. Put it in attrs.")
        if array.dtype.kind in "OUST" and len(array):
            return _as_cells(name, array)
        return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_final(name: str, value: Any, field: Field) -> Rows:
    """One step's value as rows of length one."""
    if isinstance(value, LazyRows | Encoded):
        return value
    if isinstance(value, str | bytes) or field.kind != "array":
        return as_rows(name, object_rows([value]))
    if type(value) in (bool, int, float, list) and field.dtype.kind == "f":
        value = np.asarray(value, field.dtype)  # Python's numbers have no width to keep
    return as_rows(name, _as_array(value)[None])


_check_names_once = lru_cache(maxsize=16)(check_names)


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # a torch tensor, without importing torch
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            value = value.float().numpy().astype(dtype_named("bfloat16"))
    if isinstance(value, np.ma.MaskedArray):
        raise EpisodeError("a masked array would lose its mask. Fill it and pass 'masks'.")
    if isinstance(value, list | tuple) and any(isinstance(cell, str | bytes) for cell in value):
        return object_rows(value)  # NumPy's own strings lose their trailing zero bytes
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise EpisodeError(
            f"its steps do not stack into one array ({error}). Give every step one shape, "
            "or pass a NumPy object array of arrays to store it ragged."
        ) from error


def _as_cells(name: str, array: Array) -> Rows:
    if array.ndim != 1:
        raise EpisodeError(f"text takes one string per step, not the shape {array.shape}.")
    cells = array.astype(object, copy=False)
    kinds = {field_of_cell(cell) for cell in cells}
    if len(kinds) > 1:
        raise EpisodeError(f"its steps mix {' and '.join(sorted(map(str, kinds)))}.")
    if is_frames(name) and isinstance(cells[0], bytes):
        return EncodedImages(list(cells))
    return cells


def _common_length(rows: Mapping[str, Rows]) -> int:
    lengths = {name: len(values) for name, values in rows.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise EpisodeError(
            f"the fields differ in length: {listed}. Give each one row per step; "
            "an observation after the last action goes in `final`."
        )
    if 0 in lengths.values():
        raise EpisodeError("the episode has no steps. Leave it out.")
    return next(iter(lengths.values()), 0)


def as_masks(rows: Rows) -> Array:
    masks = to_array(rows)
    if masks.ndim != 1 or not (masks.dtype == bool or np.isin(masks, (0, 1)).all()):
        raise EpisodeError(
            f"'masks' takes one bool per step, true where the step is valid, not {field_of(rows)}. "
            "Store other masks under another name."
        )
    return masks.astype(bool)


def _checked_field(name: str, rows: Rows) -> Field:
    with NamingField(name):
        field = field_of(rows)
        _check_form(name, field.dtype, field.shape, field.kind)
        return field


@lru_cache(maxsize=1024)  # every episode of a source has the same fields
def _check_form(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], kind: Kind) -> None:
    field = Field(dtype, shape, kind)
    if kind in ("array", "ragged") and not is_storable(dtype):
        raise EpisodeError(f"the dtype {dtype} cannot be stored. Convert it to numbers.")
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) * dtype.itemsize > MAX_STEP_BYTES:
        raise EpisodeError(
            f"a step is {field}, and may have {MAX_AXES} axes and 2 GiB at most. "
            "Reshape or drop it."
        )
    if is_frames(name):
        if kind != "array" or len(shape) != 3 or 0 in shape:
            raise EpisodeError(f"a frame is (height, width, channels), not {field}.")
        if shape[0] in (1, 3, 4) and min(shape[1:]) >= 32:
            raise EpisodeError(f"{field} is channels first. Move the channels last.")


def _named(name: str, names: Sequence[str], fields: Mapping[str, Field]) -> Field:
    if name not in fields:
        raise EpisodeError(f"names has {name!r}, which is not a field of the episode.")
    field = fields[name]
    is_list = isinstance(names, list | tuple | np.ndarray)
    if not (is_list and all(issubclass(kind, str) for kind in set(map(type, names)))):
        raise EpisodeError(f"the names of {name!r} must be a list of strings, not {names!r}.")
    if not field.takes_names(len(names)):
        raise EpisodeError(
            f"{name!r} is {field} and has {len(names)} names. Give one for each entry of its "
            "last axis."
        )
    return replace(field, names=tuple(map(str, names)))


def checked_final(name: str, value: Any, fields: Mapping[str, Field]) -> Rows:
    if name not in fields:
        raise EpisodeError(f"final has {name!r}, which is not a field of the episode.")
    rows = as_final(name, value, fields[name])
    with NamingField(f"final/{name}"):
        if len(rows) != 1 or field_of(rows) != fields[name]:
            raise EpisodeError(f"it is {field_of(rows)}, but the steps are {fields[name]}.")
    return rows


def attrs_as_json(attrs: Mapping[str, Any]) -> str:
    try:
        return _ENCODER.encode(dict(attrs))
    except (TypeError, ValueError, RecursionError) as error:
        raise EpisodeError(f"attrs must be a dict of JSON values: {error}.") from error


def _plain(value: object) -> object:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no JSON form")


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"))
