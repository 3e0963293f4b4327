"""The `-o` options of tables, for what the names and shapes of their arrays do not tell."""

import math
from dataclasses import dataclass
from typing import Literal

from epistore.core.errors import SourceError, UsageError
from epistore.sources.source import Format

TableLayout = Literal["steps", "episodes_first", "padded", "steps_first", "numbered"]


class AmbiguousError(SourceError):
    """The arrays are sound, but can be read in several ways. The message gives the options for
    each."""


@dataclass(frozen=True)
class TableOptions(Format):
    actions: tuple[str, ...] = ()
    """Names, globs or columns (`array[2:4]`) of arrays, or "none". Several make one vector."""
    observations: tuple[str, ...] = ()
    rewards: tuple[str, ...] = ()
    reset_row: bool | None = None
    """Whether an episode's row 0 is the reset, so that a row's action and reward led to it."""

    layout: TableLayout | None = None
    """What the first axes of the arrays, or the numbers in their names, stand for."""
    ends: tuple[str, ...] = ()
    """The flags that end an episode, or the array of row numbers that do, or "none"."""
    starts: str | None = None
    """The flag or the rows at which episodes start, a step number that starts anew, or "none"."""
    lengths: str | None = None
    """The array of the episodes' lengths."""
    ids: tuple[str, ...] = ()
    """The arrays that say which episode a row is in, or "none"."""
    max_steps: int | None = None
    """The environment's step limit."""

    cameras: tuple[str, ...] = ()
    """Names or globs of the videos and folders of images beside the tables, or "none"."""
    timestamps: str | None = None
    """The array of times by which cameras' frames are matched to rows, or "none"."""
    extra_frames: Literal["first", "last"] | None = None
    """At which end a camera has frames that belong to no step."""
    max_age: float | None = None
    """The seconds after which a frame is too old for a step. By default the rate decides."""

    jpeg_order: Literal["bgr", "rgb"] | None = None
    """What a standard decoder makes of the image files: "bgr" if OpenCV made them from RGB."""

    def __post_init__(self) -> None:
        if self.max_steps is not None and self.max_steps < 1:
            raise UsageError(f"max_steps is a number of steps, so it cannot be {self.max_steps}.")
        if self.max_age is not None and not 0 < self.max_age < math.inf:
            raise UsageError(f"max_age takes a number of seconds above 0, not {self.max_age}.")

    @property
    def cuts_episodes(self) -> bool:
        """Whether any option says where episodes start or end."""
        return bool(self.ends or self.starts or self.lengths or self.ids or self.max_steps)
