"""Frames of any dtype and number of channels as RGB that a person can look at."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from epistore.core.fields import MASKS
from epistore.core.rows import Array
from epistore.inspection.blocks import read_blocks
from epistore.inspection.checks.footage import steps_to_check
from epistore.reading.view import View

_NOT_FINITE = (255, 0, 255)


class ShownCamera:
    """One episode of a camera. A sample of it sets one scale for all of its frames."""

    def __init__(self, view: View, episode: int, name: str) -> None:
        self.name = name
        self._view = view
        self._episode = episode
        field = view.fields[name]
        self.height, self.width, count = field.shape
        steps = steps_to_check(np.ones(view.seq_lengths[episode], bool), everything=False)
        sample = list(self._frames(steps))
        self._channels = _channels_to_show(sample)
        shown = range(count)[self._channels]
        self.remark = ""
        """How the picture differs from the stored values."""
        if len(shown) < count:
            self.remark = (
                f"channel {shown[0]}" if len(shown) == 1 else f"channels {shown[0]}-{shown[-1]}"
            )
        self._range: tuple[float, float] | None = None
        low, high = _finite_range(frame[..., self._channels] for frame in sample)
        is_labels = len(shown) == 1 and high < 32  # as they are, they would all look black
        if field.dtype != np.uint8 or is_labels:
            if len(shown) == 3 and low >= 0 and high <= 255:
                low, high = 0, 1 if high <= 1 else 255
            self._range = low, high
            self.remark = f"{self.remark}\n{low:.3g} to {high:.3g}".strip()

    def pictures(self, steps: Sequence[int], width: int, height: int) -> Iterator[Image.Image]:
        for frame in self._frames(np.asarray(steps)):
            yield self._picture(frame[..., self._channels], width, height)

    def _picture(self, frame: Array, width: int, height: int) -> Image.Image:
        if self._range is not None:
            frame = _coloured(frame, *self._range)
        image = Image.fromarray(np.broadcast_to(frame, (*frame.shape[:2], 3)))
        is_blocky = width >= 3 * self.width  # the cells of a grid world should stay sharp
        return image.resize(
            (width, height), Image.Resampling.NEAREST if is_blocky else Image.Resampling.BICUBIC
        )

    def _frames(self, steps: Array) -> Iterator[Array]:
        for block in read_blocks(self._view, self._episode, self.name, steps):
            yield from block.real


def _channels_to_show(sample: list[Array]) -> slice:
    """The channels to draw. Of stacked frames they are the last, which is the newest."""
    count = sample[0].shape[2]
    if count == 4 and all(frame[..., 3].min() == frame[..., 3].max() for frame in sample):
        return slice(3)  # RGBA, and not four grey frames
    return slice(-3 if count % 3 == 0 else -1, None)


def _finite_range(frames: Iterable[Array]) -> tuple[float, float]:
    finite = (values[np.isfinite(values)] for values in frames)
    ends = [float(end) for values in finite if values.size for end in (values.min(), values.max())]
    return min(ends, default=0), max(ends, default=0)


def _coloured(frame: Array, low: float, high: float) -> Array:
    values = frame.astype(np.float64)
    shares = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)
    if frame.shape[2] == 3:
        rgb: Array = (shares * 255).round().astype(np.uint8)
    else:
        rgb = colormaps["viridis"](shares[..., 0], bytes=True)[..., :3]
    rgb[~np.isfinite(values).all(axis=2)] = _NOT_FINITE
    return rgb


def step_captions(view: View, episode: int, steps: Sequence[int]) -> list[str]:
    masks = view.read(episode, steps, fields=())[MASKS]
    return [f"{step:,}{'' if ok else ' masked'}" for step, ok in zip(steps, masks, strict=True)]


def captioned(image: Image.Image, text: str) -> Image.Image:
    """The image with a text in its upper left corner, white on black to be legible on any frame."""
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(12)
    draw.rectangle((0, 0, draw.textlength(text, font) + 6, 15), "black")
    draw.text((3, 0), text, "white", font)
    return image
