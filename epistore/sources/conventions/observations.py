"""Telling images from other observations, and giving them the store's name and axis order."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array, EncodedImages, LazyRows, Rows, field_of
from epistore.sources.source import Note

_PICTURE = re.compile(r"image|img|rgb|pixel|cam|frame", re.I)
_DEPTH = re.compile(r"depth", re.I)
_USUAL_CHANNELS = (1, 3, 4)
_USUAL_STACK = 9  # three RGB frames
_MAX_STACKED_CHANNELS = 32
# Below these sizes an array is more likely a matrix or a board than a picture.
_MIN_SIDE = 4
_MIN_UNNAMED_PLANE_SIDE = 32

AxisOrder = Literal["HWC", "CHW", "HW"]


@dataclass(frozen=True)
class Observation:
    """The field that one observation of a source becomes. `classify` makes it."""

    name: str
    """The store's name for it."""
    layout: AxisOrder | None = None
    """The source's axis order, if it is an image."""

    def rows(self, rows: Rows) -> Rows:
        """The rows with an image's channels last. Lazy rows stay lazy."""
        if self.layout in (None, "HWC") or isinstance(rows, EncodedImages):
            return rows
        if isinstance(rows, np.ndarray):
            return self._channels_last(rows)
        shape = self._channels_last(np.empty((0, *rows.field.shape), bool)).shape[1:]
        field = Field(rows.field.dtype, shape)
        return LazyRows(len(rows), field, lambda: map(self._channels_last, rows.blocks()))

    def _channels_last(self, steps: Array) -> Array:
        if self.layout == "HW":
            return steps[..., None]
        return np.ascontiguousarray(np.moveaxis(steps, 1, -1))


def classify(name: str, steps: Rows | Field, note: Note) -> Observation:
    """Decide between `frames/<name>` and `observations/<name>`, without reading any step.

    `name` comes without the source's prefix, and is empty for a source's only observation, which
    becomes `frames/image` or `observations`. Encoded images, uint8 arrays shaped like pictures and
    planes with "depth" in their name are frames.
    """
    camera = f"frames/{name or 'image'}"
    if isinstance(steps, EncodedImages):
        return Observation(camera, "HWC")
    field = steps if isinstance(steps, Field) else field_of(steps)
    layout = image_layout(name, field.shape) if field.kind == "array" else None
    if layout is not None and (field.dtype == np.uint8 or _DEPTH.search(name)):
        if layout == "CHW":
            note(f"{camera} is channels first in the source; its channels are moved last")
        return Observation(camera, layout)
    other = f"observations/{name}" if name else "observations"
    if layout is not None and _PICTURE.search(name):
        note(f"{other} is not stored as frames, because it is {field.dtype} and not uint8")
    return Observation(other)


def names_a_camera(name: str) -> bool:
    return bool(_PICTURE.search(name) or _DEPTH.search(name))


def image_layout(name: str, shape: tuple[int, ...]) -> AxisOrder | None:
    """The axis order that a step of this shape would have as an image, whatever its dtype."""
    is_named = names_a_camera(name)
    if len(shape) == 2:
        # A 4x4 array with a camera's name is its pose, and no picture.
        smallest = _MIN_SIDE + 1 if is_named else _MIN_UNNAMED_PLANE_SIDE
        return "HW" if min(shape) >= smallest else None
    if len(shape) != 3 or 0 in shape:
        return None
    first, middle, last = shape
    if middle == last == _MIN_SIDE and first in (1, 3, _USUAL_STACK):
        return "CHW"  # a 4x4 picture, and not RGBA with very few rows
    if last in _USUAL_CHANNELS and (is_named or min(first, middle) >= _MIN_SIDE):
        return "HWC"
    if first in _USUAL_CHANNELS and min(middle, last) >= _MIN_SIDE:
        return "CHW"
    if min(first, last) > _MAX_STACKED_CHANNELS or middle < _MIN_SIDE:
        return None
    # Stacked frames. Pictures are mostly square, and channels mostly nine or the shortest axis.
    if (first == middle) != (middle == last):
        return "HWC" if first == middle else "CHW"
    if _USUAL_STACK in (first, last):
        return "HWC" if last == _USUAL_STACK else "CHW"
    return "CHW" if first < last else "HWC"
