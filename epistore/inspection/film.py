"""A video: each episode's cameras side by side, and a cursor that runs along its curves."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw

from epistore.core.progress import Progress
from epistore.inspection.pixels import ShownCamera, captioned, step_captions
from epistore.inspection.sheet import LEFT, TITLE_HEIGHT, Sheet
from epistore.inspection.wording import printable
from epistore.reading.view import View

MAX_FRAMES = {".mp4": 2000, ".gif": 300}
"""The most frames per episode, by suffix. A longer episode is shown at every n-th step."""

_WIDTH, _GAP = 1024, 4
_MAX_COLUMNS, _MAX_CELL_HEIGHT = 3, 384
_DEFAULT_RATE = 10
_MAX_RATE = 50  # browsers slow down a GIF that is faster


def write_film(
    view: View,
    episodes: Sequence[int],
    cameras: Sequence[str],
    curves: Sequence[str],
    path: Path,
    progress: Progress,
) -> None:
    film = _Film(view, cameras, curves)
    is_gif = path.suffix == ".gif"
    with av.open(str(path), "w") as container:
        rate = _rate(view.attrs(episodes[0]).get("fps"))
        stream: Any = container.add_stream("gif" if is_gif else "h264", rate)
        stream.codec_context.width, stream.codec_context.height = film.size
        stream.codec_context.pix_fmt = "pal8" if is_gif else "yuv420p"
        if not is_gif:
            stream.codec_context.options = {"crf": "20", "preset": "veryfast"}
        for number, episode in enumerate(episodes):
            length = int(view.seq_lengths[episode])
            steps = range(0, length, -(-length // MAX_FRAMES[path.suffix]))
            for step, image in zip(steps, film.frames(episode, steps), strict=True):
                container.mux(stream.encode(_with_palette(image) if is_gif else _in_rgb(image)))
                progress((number + step / length) / len(episodes), number)
        container.mux(stream.encode(None))


def _rate(fps: object) -> Fraction:
    if not (isinstance(fps, int | float) and fps > 0):
        return Fraction(_DEFAULT_RATE)
    return Fraction(min(max(fps, 1), _MAX_RATE)).limit_denominator(1001)


def _in_rgb(image: Image.Image) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")


def _with_palette(image: Image.Image) -> av.VideoFrame:
    """A palette for each frame. FFmpeg's own is a fixed one, or needs all frames in memory."""
    indexed = image.quantize(method=Image.Quantize.FASTOCTREE)
    colours = np.reshape(indexed.getpalette() or (), (-1, 3))
    palette = np.full((256, 4), 255, np.uint8)
    palette[: len(colours), 1:] = colours
    planes: Any = np.asarray(indexed), palette
    return av.VideoFrame.from_ndarray(planes, format="pal8")


class _Film:
    def __init__(self, view: View, cameras: Sequence[str], curves: Sequence[str]) -> None:
        self._view = view
        rows = math.ceil(len(cameras) / _MAX_COLUMNS)
        self._boxes: dict[str, tuple[int, int, int, int]] = {}
        top = TITLE_HEIGHT
        for row in np.array_split(np.array(cameras, object), rows) if cameras else ():
            aspects = [view.fields[name].shape[1] / view.fields[name].shape[0] for name in row]
            room = _WIDTH - _GAP * (len(row) + 1)
            height = max(1, min(_MAX_CELL_HEIGHT, int(room / sum(aspects))))
            widths = [max(1, int(height * aspect)) for aspect in aspects]
            left = (_WIDTH - sum(widths) - _GAP * (len(row) - 1)) // 2
            for name, width in zip(row, widths, strict=True):
                self._boxes[name] = left, top, width, height
                left += width + _GAP
            top += height + _GAP
        self._sheet = Sheet(view, curves, _WIDTH, top - TITLE_HEIGHT + _GAP)
        self.size = _WIDTH, self._sheet.height // 2 * 2  # H.264 takes no odd size

    def frames(self, episode: int, steps: range) -> Iterator[Image.Image]:
        sheet, length = self._sheet, steps.stop
        ticks = MaxNLocator(8, integer=True).tick_values(0, max(1, length - 1))
        background = sheet.draw(
            episode, (-0.5, length - 0.5), [int(tick) for tick in ticks if 0 <= tick < length], ()
        )
        pictures = {
            name: ShownCamera(self._view, episode, name).pictures(steps, width, height)
            for name, (_, _, width, height) in self._boxes.items()
        }
        for step, number in zip(steps, step_captions(self._view, episode, steps), strict=True):
            image = background.crop((0, 0, *self.size))
            for name, (left, top, _, _) in self._boxes.items():
                caption = printable(name.removeprefix("frames/"), 40)
                image.paste(captioned(next(pictures[name]), caption), (left, top))
            if sheet.curves_bottom > sheet.curves_top:
                x = LEFT + (step + 0.5) / length * (_WIDTH - LEFT - sheet.right)
                ImageDraw.Draw(image).line(
                    (x, sheet.curves_top, x, sheet.curves_bottom), "black", 2
                )
            yield captioned(image, f"step {number}")
