"""Some frames of a source's video, as the rows of a camera's field."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from epistore.core.clips import Clip
from epistore.core.fields import Field
from epistore.core.rows import Array, Encoded
from epistore.core.video import EncodedVideo
from epistore.sources.containers.video_packets import CannotKeepError


@dataclass(eq=False)
class VideoRows(EncodedVideo):
    """Nothing is read until the frames or their clips are asked for."""

    positions: Array
    """Which frame of the video each step shows."""
    frame_field: Field
    decode: Callable[[Array], Iterator[Array]]
    """Gives the pixels of the frames at some positions."""
    pack: Callable[[Array], Iterator[Clip]]
    """Gives the same frames as clips, or raises `CannotKeepError`."""
    origin: str = ""

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def field(self) -> Field:
        return self.frame_field

    def clips(self) -> Iterator[Clip] | None:
        try:
            return self.pack(self.positions)
        except CannotKeepError as error:
            self.obstacle = f"some videos cannot be kept, since {error}"
            return None

    def frames(self) -> Iterator[Array]:
        return self.decode(self.positions)

    def between(self, start: int, stop: int) -> Encoded:
        return replace(self, positions=self.positions[start:stop])
