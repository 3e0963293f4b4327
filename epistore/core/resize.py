"""Bringing frames to another size, at ingest or as they are read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from epistore.core.errors import UsageError, suggest
from epistore.core.fields import Field
from epistore.core.rows import Array

FITS = ("stretch", "pad", "crop")


class Box(NamedTuple):
    """A rectangle of a frame. `frame[box]` gives its pixels."""

    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start


@dataclass(frozen=True)
class Resize:
    """A size for frames, and how they are fitted to it.

    "stretch" changes the picture's proportions, "pad" centres the whole picture between black bars,
    and "crop" takes its centre.
    """

    height: int
    width: int
    fit: str = "stretch"

    @classmethod
    def parse(cls, size: str | Iterable[int] | None, fit: str) -> Self | None:
        """From a user's `resize` and `fit`. None if there is no size."""
        if fit not in FITS:
            raise UsageError(f"there is no fit {fit!r}. {suggest(str(fit), FITS)}")
        if size is None:
            if fit != "stretch":
                raise UsageError(f"fit={fit!r} needs a size. Give resize too, such as 224x224.")
            return None
        text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
        found = re.fullmatch(r"([1-9][0-9]{0,3})[xX]([1-9][0-9]{0,3})", text)
        if found is None:
            raise UsageError(f"resize takes a height and a width, such as 224x224, not {size!r}.")
        return cls(int(found[1]), int(found[2]), fit)

    def field(self, field: Field) -> Field:
        """The type of a field's frames after resizing."""
        return Field(field.dtype, (self.height, self.width, *field.shape[2:]))

    def boxes(self, height: int, width: int) -> tuple[Box, Box]:
        """Which part of a frame of this size is taken, and which part of the result it fills."""
        taken, filled = (height, width), (self.height, self.width)
        if self.fit == "pad":
            filled = _largest_like(taken, within=filled)
        elif self.fit == "crop":
            taken = _largest_like(filled, within=taken)
        return centred(taken, (height, width)), centred(filled, (self.height, self.width))

    def apply(self, frame: Array, out: Array) -> Array:
        taken, filled = self.boxes(*frame.shape[:2])
        if filled.size != out.shape[:2]:
            out[...] = 0
        out[filled] = _scaled(frame[taken], filled.size)
        return out


def _scaled(frame: Array, size: tuple[int, int]) -> Array:
    """A frame at (height, width): antialiased if uint8, else (depth) by the nearest pixel."""
    height, width = size
    if frame.dtype != np.uint8:
        # Averaging across an edge would invent depths that nothing in the scene has.
        rows = (np.arange(height) * 2 + 1) * frame.shape[0] // (2 * height)
        columns = (np.arange(width) * 2 + 1) * frame.shape[1] // (2 * width)
        nearest: Array = frame[rows[:, None], columns]
        return nearest
    if frame.shape[2] == 3:
        return _by_pillow("RGB", frame, size)
    return np.dstack([_by_pillow("L", plane, size) for plane in np.moveaxis(frame, 2, 0)])


def _by_pillow(mode: str, pixels: Array, size: tuple[int, int]) -> Array:
    # Not `fromarray`, which paints the image black before it copies the pixels in.
    image = Image.new(mode, pixels.shape[1::-1], None)
    image.frombytes(np.ascontiguousarray(pixels))
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def _largest_like(shape: tuple[int, int], within: tuple[int, int]) -> tuple[int, int]:
    """The largest (height, width) with the proportions of `shape` that fits `within`."""
    scale = min(within[0] / shape[0], within[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def centred(size: tuple[int, int], within: tuple[int, int]) -> Box:
    top, left = (within[0] - size[0]) // 2, (within[1] - size[1]) // 2
    return Box(slice(top, top + size[0]), slice(left, left + size[1]))
