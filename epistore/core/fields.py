"""What a field is: its name, and the type of one of its steps."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, cast

import numpy as np

from epistore.core.errors import EpisodeError

_NUMPY_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQefdFD"))
_NUMPY_NAMES = frozenset(dtype.name for dtype in _NUMPY_DTYPES)
MASKS = "masks"
FINAL = "final"
RESERVED = frozenset({MASKS, FINAL, "episode", "step", "source", "seq_lengths"})
TASKS = ("task", "subtask")
"""Attrs that become text fields where they change within an episode."""

# What Zarr or some file system refuses within one folder name.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\\*?"<>|\ud800-\udfff]|^_(?=_)|^\.|^z(?=arr\.json$)', re.I)
_MAX_NAME_BYTES = 200

Kind = Literal["array", "ragged", "text", "bytes"]
Origin = Literal["recorded", "computed", "label"]


@dataclass(frozen=True)
class Field:
    """The type of one step of a field.

    An "array" has one shape throughout. The other kinds vary in size from step to step and are
    read as NumPy object arrays: of arrays ("ragged", whose shape is all -1), `str` or `bytes`.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    kind: Kind = "array"
    names: tuple[str, ...] | None = dataclasses.field(default=None, compare=False)
    """What each entry of the last axis is called, such as an arm's joints, if that is known."""
    offsets: tuple[int, ...] | None = dataclasses.field(default=None, compare=False)
    """In a window, how far each of its steps is from the anchor, if that is known and fixed."""
    origin: Origin = dataclasses.field(default="recorded", compare=False, repr=False)
    """Whether it came with the episodes, from `add_field` or from the labels of an edit."""

    @property
    def step_bytes(self) -> int:
        """The size of one step of an "array"."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The axes that one step adds to the NumPy array that holds it."""
        return self.shape if self.kind == "array" else ()

    @property
    def array_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.kind == "array" else np.dtype(object)

    @property
    def padding(self) -> Any:
        """What stands for a step that is not there: zeros, or an empty text, bytes or array."""
        if self.kind in ("text", "bytes"):
            return "" if self.kind == "text" else b""
        return np.zeros([max(edge, 0) for edge in self.shape], self.dtype)[()]

    def takes_names(self, count: int) -> bool:
        """Whether that many names are one for each entry of the last axis. A scalar has one."""
        return self.kind == "array" and 0 < count == (self.shape or (1,))[-1]

    def __str__(self) -> str:
        if self.kind in ("text", "bytes"):
            return self.kind
        return f"{self.dtype.name}{list(self.shape)}"


TEXT = Field(np.dtype(object), kind="text")
BYTES = Field(np.dtype(object), kind="bytes")
FLAG = Field(np.dtype(bool))
COUNT = Field(np.dtype(np.int64))


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype in _NUMPY_DTYPES or is_bfloat16(dtype)


def dtype_named(name: str) -> np.dtype[Any]:
    """The storable dtype of that name. Raises ValueError if there is none."""
    if name == "bfloat16":
        import ml_dtypes  # slower to import than all the rest, and rarely needed

        return cast("np.dtype[Any]", np.dtype(ml_dtypes.bfloat16))
    if name in _NUMPY_NAMES:
        return np.dtype(name)
    raise ValueError(f"the dtype {name!r} is unknown")


def in_group(name: str, group: str) -> bool:
    """Whether a field is `group` itself or lies below it, as `actions/x` does below `actions`."""
    return name == group or name.startswith(group + "/")


def is_frames(name: str) -> bool:
    return in_group(name, "frames")


def without_next(name: str) -> str:
    """`frames/top` for `next/frames/top`. Any other name is left as it is."""
    return name.removeprefix("next/")


def matches(name: str, pattern: str) -> bool:
    """Whether a name, a group or a glob selects this field."""
    return in_group(name, pattern) or fnmatchcase(name, pattern)


def groups_of(name: str) -> list[str]:
    """The groups above a field, outermost first."""
    return [name[:at] for at, letter in enumerate(name) if letter == "/"]


def names_that_are_groups(names: Collection[str]) -> set[str]:
    return {group for name in names for group in groups_of(name)}.intersection(names)


def escape_name(name: str) -> str:
    """The name with whatever Zarr or a file system would refuse written as %XX."""
    segments = (_UNSAFE.sub(lambda m: f"%{ord(m[0]):02X}", part) for part in name.split("/"))
    return "/".join(segment or "%00" for segment in segments)


def check_names(names: Collection[str]) -> None:
    """Refuse names that cannot all be folders of one part, on any file system."""
    folders: dict[str, str] = {}
    for name in names:
        if name.split("/")[0].lower() in RESERVED:
            raise EpisodeError(f"the field name {name!r} is reserved. Call it 'extra/{name}'.")
        if escape_name(name) != name:
            raise EpisodeError(f"{name!r} cannot be a Zarr path. Call it {escape_name(name)!r}.")
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise EpisodeError(f"the field name {name!r} is over {_MAX_NAME_BYTES} bytes long.")
        for folder in (*groups_of(name), name):
            twin = folders.setdefault(folder.casefold(), folder)
            if twin != folder:
                raise EpisodeError(f"{twin!r} and {folder!r} differ only by case. Rename one.")
    for both in names_that_are_groups(names):
        raise EpisodeError(f"{both!r} is both a field and a group. Call it '{both}/value'.")


def check_same_fields(found: Mapping[str, Field], expected: Mapping[str, Field]) -> None:
    """Refuse fields that differ from the ones before them in anything but order.

    Either side may lack the names of dimensions or spell them its own way, but a name that both
    have must be at one position.
    """
    if found == expected:
        for name, field in found.items():
            if field.names and field.names != expected[name].names:
                _check_same_order(name, field.names, expected[name].names or ())
        return
    differences = [f"it lacks {name!r}" for name in expected if name not in found]
    for name, field in found.items():
        if name not in expected:
            differences.append(f"it adds {name!r}")
        elif field != expected[name]:
            differences.append(f"{name!r} is {field}, not {expected[name]}")
    raise EpisodeError(
        f"the fields differ from those of the earlier episodes: {'; '.join(differences)}. "
        "A store has one shape and dtype per field: drop, resize or convert what differs, "
        "or use a store of its own."
    )


def _check_same_order(name: str, found: tuple[str, ...], expected: tuple[str, ...]) -> None:
    for at, dimension in enumerate(found):
        if dimension in expected and expected[at] != dimension:
            raise EpisodeError(
                f"the dimensions of {name!r} are in another order than in the earlier episodes: "
                f"{dimension!r} is number {at}, not {expected.index(dimension)}. Reorder them "
                "with a transform, or use a store of its own."
            )


def named_like(fields: Mapping[str, Field], others: Mapping[str, Field]) -> dict[str, Field]:
    """A copy of `fields` in which a field without names of dimensions gets them from `others`.

    A store keeps the first names that it is given, so that every later order can be checked.
    """
    return {
        name: dataclasses.replace(field, names=others[name].names)
        if field.names is None and others.get(name, field).names
        else field
        for name, field in fields.items()
    }


def notes_on_names(found: Mapping[str, Field], expected: Mapping[str, Field]) -> list[str]:
    """What to say of fields that fit, but do not have the same names of dimensions."""
    notes = []
    for name, field in found.items():
        if field.names != (kept := expected.get(name, field).names):
            how = "use other names" if field.names and kept else "do not name its dimensions"
            notes.append(f"{name}: some episodes {how}; the first names given stand for all")
    return notes
