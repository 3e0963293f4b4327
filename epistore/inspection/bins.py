"""One field of one episode, reduced to about one value per pixel, for `show` and the viewer."""

import math
from dataclasses import dataclass

import numpy as np

from epistore.core.rows import Array
from epistore.inspection.blocks import read_blocks
from epistore.reading.view import View

MAX_LINES = 16
"""The most curves in one chart: as many as there are colours that can be told apart."""
_MAX_BINS = 1200


@dataclass(frozen=True)
class Bins:
    width: int
    """The steps in a bin. The last bin may have fewer."""
    middles: Array
    """The step in the middle of each bin."""
    low: Array
    """The least value by bin and dimension; `high` has the greatest. NaN where none counts."""
    high: Array
    non_finite: Array
    """Whether each bin has a NaN or an infinity. They do not count towards `low` and `high`."""

    def lines(self) -> tuple[Array, Array]:
        """The steps, and the values by step and dimension, of the points to draw lines through."""
        if self.width == 1:
            return self.middles, self.low
        # Going to each bin's least and then its greatest value keeps a spike of one step in sight.
        values = np.stack([self.low, self.high], axis=1).reshape(-1, self.low.shape[1])
        return self.middles.repeat(2), values


def read_bins(
    view: View,
    episode: int,
    name: str,
    steps: Array,
    dimensions: slice = slice(None),
    stride: int = 1,
    counts: Array | None = None,
) -> Bins:
    """Some dimensions of the flattened field. `low` and `high` have every `stride`-th of them.

    `counts` says for each of the episode's steps whether to look at it. By default all count.
    """
    width = -(-len(steps) // _MAX_BINS)
    firsts = np.arange(0, len(steps), width)
    middles = (steps[firsts] + steps[np.minimum(firsts + width, len(steps)) - 1]) / 2
    columns = range(math.prod(view.fields[name].shape))[dimensions][::stride]
    low, high = np.full((2, len(firsts), len(columns)), np.nan)
    non_finite = np.zeros(len(firsts), bool)
    done = 0
    for block in read_blocks(view, episode, name, steps):
        places = np.arange(done, done := done + len(block))
        values = block.reshape(len(block), -1)[:, dimensions].astype(np.float64)
        if counts is not None:
            places, values = places[kept := counts[steps[places]]], values[kept]
        bins, is_finite = places // width, np.isfinite(values)
        non_finite[bins[~is_finite.all(axis=1)]] = True
        values = np.where(is_finite, values, np.nan)[:, ::stride]
        np.fmin.at(low, bins, values)
        np.fmax.at(high, bins, values)
    return Bins(width, middles, low, high, non_finite)
