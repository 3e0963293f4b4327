"""What a user can say of a table, where its names and shapes do not."""

from dataclasses import dataclass
from typing import Literal

from epistore.core.errors import SourceError
from epistore.sources.source import Format

Layout = Literal["steps", "episodes_first", "padded", "steps_first", "numbered"]


class AmbiguousError(SourceError):
    """Sound arrays that can be read in several ways. The message has the options for each."""


@dataclass(frozen=True)
class TableOptions(Format):
    actions: tuple[str, ...] = ()
    """Names or globs of arrays, or "none". Several are joined into one vector."""
    observations: tuple[str, ...] = ()
    rewards: tuple[str, ...] = ()

    layout: Layout | None = None
    """What the first axes of the arrays, or the numbers in their names, stand for."""
    ends: tuple[str, ...] = ()
    """The flags that end an episode, or the array of row numbers that do, or "none"."""
    starts: str | None = None
    """The flag or the row numbers at which episodes start, or a step number that starts anew."""
    lengths: str | None = None
    """The array of the episodes' lengths."""
    ids: tuple[str, ...] = ()
    """The arrays that say which episode a row is in."""
    max_steps: int | None = None
    """The environment's step limit."""

    cameras: tuple[str, ...] = ()
    """Names or globs of the videos and folders of images beside the tables, or "none"."""
    timestamps: str | None = None
    """The array of times that their frames are matched by, or "none"."""
    extra_frames: Literal["first", "last"] | None = None
    """At which end a camera has frames that belong to no step."""

    jpeg_order: Literal["bgr", "rgb"] | None = None
    """What a standard decoder makes of the image files: "bgr" if OpenCV made them from RGB."""

    @property
    def says_bounds(self) -> bool:
        return bool(self.ends or self.starts or self.lengths or self.ids) or (
            self.max_steps is not None
        )

    @property
    def says_arrays(self) -> bool:
        """Whether more is said than which flags end an episode, and when."""
        roles = self.actions or self.observations or self.rewards
        cameras = set(self.cameras) - {"none"}
        return bool(roles or self.layout or self.starts or self.lengths or self.ids or cameras)
