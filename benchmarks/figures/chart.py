"""The README's chart of speed against size on disk."""

import math

_LINE_SPACING = 1.19  # a factor, since the axis is logarithmic


def draw(points, path):
    """`points` has each reader's bytes on disk and windows a second."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    # Points of about the same size share a column, and its labels are stacked from the top down.
    lowest_label = {}
    for name, (disk, rate) in sorted(points.items(), key=lambda item: -item[1][1]):
        colour = "#1f6feb" if "epistore" in name else "#6e7781"
        size, is_right = disk / 1e6, disk > 1e9
        column = round(2 * math.log10(size) - 0.25)  # two columns for each power of ten
        lowest_label[column] = min(rate, lowest_label.get(column, math.inf) / _LINE_SPACING)
        axes.scatter(size, rate, 60, colour)
        axes.text(
            size / 1.1 if is_right else size * 1.1,
            lowest_label[column],
            f"{name}: {rate:,.0f}",
            ha="right" if is_right else "left",
            va="center",
            color=colour,
        )
    axes.set(xscale="log", yscale="log", xlabel="MB on disk", ylabel="shuffled windows per second")
    axes.set_ylim(bottom=min(lowest_label.values()) / _LINE_SPACING)
    axes.set_title("The same 640x480 footage, two frames a window", loc="left")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axis.set_minor_formatter(FuncFormatter(lambda value, _: ""))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
