"""The picture of one episode: its title, then its cameras, then its curves and bands."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from epistore.core.errors import counted
from epistore.core.fields import TEXT
from epistore.inspection.bands import draw_bands
from epistore.inspection.curves import draw_curves, legend_width
from epistore.inspection.roles import has_returns
from epistore.inspection.wording import printable
from epistore.reading.selection import REJECTED
from epistore.reading.view import View

# All sizes are in pixels.
LEFT, _MIN_RIGHT = 170, 90
TITLE_HEIGHT = 56
_CURVE_HEIGHT, _SINGLE_CURVE_HEIGHT, _GAP, _AXIS_HEIGHT = 120, 64, 10, 26
_BAND_HEIGHT = 24
_DPI = 100
_STYLE: dict[str, Any] = {"text.parse_math": False, "font.size": 8, "axes.edgecolor": "0.6"}

Label = tuple[float, float, str]
"""The right end and the middle of a text."""


class Sheet:
    """Everything but the frames. They are pasted in after it, and so are never resampled twice."""

    def __init__(self, view: View, curves: Sequence[str], width: int, frames_height: int) -> None:
        self._view = view
        self.width = width
        self.right = right_margin(view, curves)
        self.curves_top = top = TITLE_HEIGHT + frames_height
        self._rows: dict[str, tuple[int, int]] = {}
        for name in curves:
            field = view.fields.get(name, TEXT)
            height = _SINGLE_CURVE_HEIGHT if np.prod(field.shape) == 1 else _CURVE_HEIGHT
            self._rows[name] = top, _BAND_HEIGHT if field == TEXT else height
            top += self._rows[name][1] + _GAP
        self.curves_bottom = top - _GAP
        self.height = top + _AXIS_HEIGHT

    def draw(
        self,
        episode: int,
        limits: tuple[float, float],
        ticks: Sequence[int],
        labels: Sequence[Label],
    ) -> Image.Image:
        """`limits` are the steps at the left and the right edge of the curves."""
        # The defaults come first: a user's own settings might send a dataset's text through TeX.
        with style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
            # A tenth of a pixel more, or rounding could make the figure a pixel too small.
            figure = Figure(((self.width + 0.1) / _DPI, (self.height + 0.1) / _DPI), _DPI)
            canvas = FigureCanvasAgg(figure)
            task, facts = self._titles(episode)
            self._write(figure, LEFT, 20, task, size=12, weight="bold")
            self._write(figure, LEFT, 42, facts, color="0.35", size=9)
            for x, y, text in labels:
                self._write(figure, x, y, text, ha="right")
            for name, (top, height) in self._rows.items():
                axes = self._axes(figure, top, height)
                axes.set_xlim(limits)  # a band's text is cut to the room that this leaves it
                draw = draw_bands if self._view.fields.get(name, TEXT) == TEXT else draw_curves
                draw(axes, self._view, episode, name)
                axes.set_xticks(ticks, [f"{step:,}" for step in ticks])
                axes.set_xlim(limits)
                axes.tick_params(length=2, labelbottom=top + height == self.curves_bottom)
                self._write(figure, LEFT - 56, top + height / 2, wrapped(name), ha="right")
            if self._rows:
                self._write(figure, LEFT - 56, self.curves_bottom + 12, "step", ha="right")
            pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
        return Image.frombytes("RGBA", size, pixels).convert("RGB")

    def _titles(self, episode: int) -> tuple[str, str]:
        attrs, length = self._view.attrs(episode), int(self._view.seq_lengths[episode])
        title = f"Episode {episode}" + (f": {attrs['task']}" if attrs.get("task") else "")
        facts = [counted(length, "step")]
        if has_returns(self._view.fields):
            facts.append(f"return {self._view.select([episode]).returns[0]:.6g}")
        if isinstance(attrs.get("splits"), list):
            facts += map(str, attrs["splits"])
        facts += [f"id {self._view.ids[episode]}", *["rejected"] * bool(attrs.get(REJECTED))]
        room = self.width - LEFT
        return printable(title, room // 10), printable(", ".join(facts), room // 8)

    def _axes(self, figure: Figure, top: int, height: int) -> Axes:
        x, width = LEFT / self.width, 1 - (LEFT + self.right) / self.width
        return figure.add_axes((x, 1 - (top + height) / self.height, width, height / self.height))

    def _write(self, figure: Figure, x: float, y: float, text: str, **look: Any) -> None:
        figure.text(x / self.width, 1 - y / self.height, text, va="center", **look)


def right_margin(view: View, curves: Sequence[str]) -> int:
    return max([_MIN_RIGHT, *(legend_width(view.fields.get(name, TEXT)) + _GAP for name in curves)])


def wrapped(name: str) -> str:
    """A field's name, to fit the left margin."""
    segments = printable(name, 48).replace("/", "/\n").split("\n")
    return "\n".join(line for segment in segments for line in textwrap.wrap(segment, 16))
