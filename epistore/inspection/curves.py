"""One field of one episode, drawn against its steps."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from epistore.core.fields import MASKS, Field
from epistore.core.rows import Array
from epistore.inspection.bins import MAX_LINES, Bins, read_bins
from epistore.inspection.roles import is_floats
from epistore.inspection.wording import printable
from epistore.reading.view import View

_MAX_HEAT_ROWS = 128
_LEGEND_ROWS, _MAX_LABEL_LETTERS = 8, 24
# In pixels: a letter of a legend, and the line and gaps of one of its columns.
_LETTER_WIDTH, _KEY_WIDTH = 6, 24
# Beyond this, matplotlib's arithmetic on an axis overflows.
_MAX_VALUE = 1e300
_COLOURS = [colormaps["tab20"](number) for number in (*range(0, 20, 2), *range(1, 20, 2))]


def draw_curves(axes: Axes, view: View, episode: int, name: str) -> None:
    field = view.fields[name]
    dimensions = math.prod(field.shape)
    valid = view.read(episode, fields=())[MASKS]
    steps, stride = np.arange(len(valid)), -(-dimensions // _MAX_HEAT_ROWS)
    bins = read_bins(view, episode, name, steps, stride=stride, counts=valid)
    for values in (bins.low, bins.high):
        values.clip(-_MAX_VALUE, _MAX_VALUE, out=values)
    if dimensions > MAX_LINES:
        _draw_heat_map(axes, bins, dimensions)
    else:
        _draw_lines(axes, bins, _labels(field), is_discrete=not is_floats(field))
    masked = np.logical_or.reduceat(~valid, steps[:: bins.width])
    _mark(axes, masked, bins.width, "masked", to_rgba("black", 0.15), bottom=0)
    _mark(axes, bins.non_finite, bins.width, "NaN or inf", to_rgba("magenta"), bottom=0.9)


def legend_width(field: Field) -> int:
    """The pixels that a field's legend needs, to the right of its curves."""
    if not (labels := _labels(field)):
        return 0
    return -(-len(labels) // _LEGEND_ROWS) * (_KEY_WIDTH + _LETTER_WIDTH * max(map(len, labels)))


def _labels(field: Field) -> list[str]:
    """What each line is called: by the name of its dimension, or else by its number."""
    if (dimensions := math.prod(field.shape)) > MAX_LINES:
        return []
    names = field.names if field.names and len(field.names) == dimensions else range(dimensions)
    return [printable(str(name), _MAX_LABEL_LETTERS) for name in names]


def _mark(
    axes: Axes, flags: Array, width: int, text: str, colour: ColorType, bottom: float
) -> None:
    """Cover the flagged bins from `bottom` up, and name the first run of them."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) * width - 0.5
    if len(edges):
        spans = [(start, stop - start) for start, stop in edges.reshape(-1, 2).tolist()]
        place = axes.get_xaxis_transform()
        axes.broken_barh(spans, (bottom, 1 - bottom), transform=place, color=colour, zorder=3)
        axes.text(edges[0], max(0.2, bottom), f" {text}", transform=place, va="top", size=7)


def _draw_lines(axes: Axes, bins: Bins, labels: list[str], is_discrete: bool) -> None:
    steps, values = bins.lines()
    for dimension, line in enumerate(values.T):
        axes.plot(
            steps,
            line,
            color=_COLOURS[dimension],
            linewidth=1.2 if bins.width == 1 else 0.6,
            drawstyle="steps-mid" if is_discrete else "default",
            marker="." if len(bins.middles) <= 40 else "",
        )
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=is_discrete, min_n_ticks=1))
    axes.yaxis.set_major_formatter("{x:.6g}")
    axes.margins(y=0.1)
    axes.grid(color="0.88", linewidth=0.6)
    if values.shape[1] > 1:
        axes.legend(
            axes.lines,
            labels,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            ncols=-(-len(labels) // _LEGEND_ROWS),
            frameon=False,
            fontsize=7,
            handlelength=1,
            handletextpad=0.4,
            columnspacing=0.8,
            labelspacing=0.2,
        )


def _draw_heat_map(axes: Axes, bins: Bins, dimensions: int) -> None:
    values = np.where(np.abs(bins.low) > np.abs(bins.high), bins.low, bins.high).T
    # White is zero, and a few outliers do not pale all the rest.
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    reach = float(np.quantile(sizes, 0.99)) if sizes.size else 1
    image = axes.imshow(
        values,
        cmap="RdBu_r",
        vmin=-reach,
        vmax=reach,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, len(bins.middles) * bins.width - 0.5, dimensions - 0.5, -0.5),
    )
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.figure.colorbar(image, cax=axes.inset_axes((1.008, 0.05, 0.008, 0.9)), format="{x:.3g}")
