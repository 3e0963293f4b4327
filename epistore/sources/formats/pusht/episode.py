"""One episode: its rows of the padded tensors, and its frames."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.rows import Array, Rows, sliced_rows
from epistore.io.file import File
from epistore.sources.containers.pth import load_tensor
from epistore.sources.containers.video import Video
from epistore.sources.conventions.observations import AxisOrder, Observation, image_layout
from epistore.sources.conventions.pixels import uint8_rows
from epistore.sources.source import Request, SourceEpisode, Unit

CAMERA = "frames/obses"
_SKIP = "Fetch it again, or leave the episode out with --skip-bad."

# Every episode of a folder takes its rows from the same few files.
load_padded = lru_cache(maxsize=8)(load_tensor)


@dataclass(frozen=True, kw_only=True)
class EpisodeUnit(Unit):
    index: int
    length: int
    tensors: dict[str, File | None]
    """By field: a tensor of (episodes, longest, ...), or None if the field is dropped."""
    frames: File | str
    """The file of its frames, or that file's path as text if it is missing."""
    to_uint8: bool
    attrs: dict[str, Any]

    def read(self, request: Request) -> Iterator[SourceEpisode]:
        fields: dict[str, Rows] = {
            name: np.array(load_padded(file)[self.index, : self.length])
            for name, file in self.tensors.items()
            if request.wants(name) and file is not None
        }
        with ExitStack() as stack:
            if self.length and request.wants(CAMERA):
                fields = {CAMERA: self._frames(self.frames, stack, request), **fields}
            yield SourceEpisode(self.name, fields, self.attrs)

    def _frames(self, file: File | str, stack: ExitStack, request: Request) -> Rows:
        if isinstance(file, str):
            raise SourceError(f"{file}: the frames of episode {self.index} are missing. {_SKIP}")
        frames = Video(file) if file.suffix == ".mp4" else load_frames(file)
        if len(frames) < self.length:
            raise SourceError(
                f"{file}: it has {len(frames)} frames, and episode {self.index} has "
                f"{self.length} steps. {_SKIP}"
            )
        if len(frames) > self.length:
            request.note(f"{CAMERA}: frames past an episode's length are cut off")
        if isinstance(frames, Video):
            return stack.enter_context(closing(frames)).rows(range(self.length))
        layout = _layout(frames)
        if layout == "CHW":
            request.note(f"{CAMERA} is channels first in the source; its channels are moved last")
        rows = sliced_rows(frames, 0, self.length)
        if self.to_uint8 and frames.dtype != np.uint8:
            request.note(f"{CAMERA} is {frames.dtype} that holds 0..255; it is stored as uint8")
            rows = uint8_rows(
                rows,
                f"{file}: its frames are not whole numbers in 0..255, as the first episode's "
                "are. Keep every episode's frames as they are with -o uint8=false.",
            )
        elif layout == "HWC":
            return frames[: self.length]
        return Observation(CAMERA, layout).rows(rows)


def load_frames(file: File) -> Array:
    frames = load_tensor(file)
    if _layout(frames) is None:
        raise SourceError(
            f"{file}: it holds {Field(frames.dtype, frames.shape)}, not one image per step. {_SKIP}"
        )
    return frames


def _layout(frames: Array) -> AxisOrder | None:
    """The order of the frames' axes. They are known to be pictures, so an axis of three is their
    colours, however small they are."""
    shape = frames.shape[1:]
    if len(shape) == 3 and shape[0] == 3 != shape[2]:
        return "CHW"
    return image_layout(CAMERA, shape)
