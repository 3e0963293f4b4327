"""A video's rotation tag: how its coded pictures are turned and mirrored to be shown."""

import math
import struct
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, cast

import numpy as np

from epistore.core.rows import Array

if TYPE_CHECKING:
    from av import VideoFrame

Turns = Literal[0, 1, 2, 3]


class Orientation(NamedTuple):
    turns: Turns = 0
    """Quarter turns, anticlockwise."""
    is_mirrored: bool = False
    """Whether left and right are swapped, after the turns."""

    @classmethod
    def of(cls, frame: "VideoFrame") -> Self:
        """The orientation in a frame's display matrix, to the nearest quarter turn."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        # The pixel at (x, y) is shown at (ax + cy, bx + dy), with y pointing down.
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        is_mirrored = a * d < b * c
        turns = round(math.atan2(-b, -a if is_mirrored else a) / (math.pi / 2)) % 4
        return cls(cast(Turns, turns), is_mirrored)

    def sides(self, height: int, width: int) -> tuple[int, int]:
        """A coded picture's height and width as they are shown, or the other way round."""
        return (width, height) if self.turns % 2 else (height, width)

    def apply(self, pixels: Array) -> Array:
        turned = np.rot90(pixels, self.turns) if self.turns else pixels
        return turned[:, ::-1] if self.is_mirrored else turned


UPRIGHT = Orientation()
