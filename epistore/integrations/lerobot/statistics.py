"""Statistics in LeRobot's shapes. Those of numbers are exact, and those of cameras a sample's."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from epistore.core.rows import Array
from epistore.core.stats import statistics
from epistore.integrations.lerobot.features import ServedFeature
from epistore.integrations.lerobot.steps import ServedSteps

Stats = dict[str, Array]

_SAMPLED_FRAMES = 200
_SAMPLED_SIDE = 100


def feature_stats(steps: ServedSteps, key: str, indices: range) -> Stats:
    """A feature's statistics over the valid ones of these steps.

    As in LeRobot, a matrix has one for each column.
    """
    feature = steps.features[key]
    if feature.is_camera:
        count = min(len(indices), _SAMPLED_FRAMES)
        chosen = np.linspace(indices.start, indices.stop - 1, count).round().astype(np.int64)
        return pixel_stats(feature, sampled_pixels(steps, key, chosen), len(indices))
    dimensions = feature.shape[-1]

    def blocks(chosen: slice) -> Iterator[Array]:
        for place in steps.blocks(indices, feature.field.step_bytes):
            yield steps.read(key, *place)[steps.is_valid(*place)].reshape(-1, dimensions)[:, chosen]

    rows = len(indices) * math.prod(feature.shape[:-1])
    stats = statistics(blocks, rows, dimensions, feature.field.dtype, is_costly=True)
    count = sum(int(steps.is_valid(*place).sum()) for place in steps.blocks(indices, 1))
    return stats | {"count": np.array([count])}


def sampled_pixels(steps: ServedSteps, key: str, indices: Array) -> Array:
    """An even grid of the pixels of some frames, as (pixels, channels)."""
    field = steps.features[key].field
    stride = max(1, max(field.shape[:2]) // _SAMPLED_SIDE)

    def grids() -> Iterable[Array]:
        for some in np.array_split(indices, math.ceil(len(indices) / 16)):
            place = steps.locate(some)
            grid = steps.read(key, *place)[:, :, ::stride, ::stride]
            yield grid[steps.is_valid(*place)].reshape(-1, field.shape[2])

    return np.concatenate(list(grids()))


def pixel_stats(feature: ServedFeature, pixels: Array, count: int) -> Stats:
    """A camera's statistics per channel, in the unit that its frames are served in.

    `count` is how many steps the sample stands for.
    """
    rows, channels = pixels.shape
    stats = statistics(lambda chosen: iter([pixels[:, chosen]]), rows, channels, pixels.dtype)
    scale = 1 if feature.is_depth else 255
    shaped = {name: values.reshape(-1, 1, 1) / scale for name, values in stats.items()}
    return shaped | {"count": np.array([count])}
