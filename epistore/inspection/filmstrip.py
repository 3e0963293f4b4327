"""A still picture: for each episode, a strip of frames per camera above its curves."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from epistore.core.errors import UsageError
from epistore.core.progress import Progress
from epistore.inspection.pixels import ShownCamera, captioned, step_captions
from epistore.inspection.sheet import LEFT, TITLE_HEIGHT, Sheet, right_margin, wrapped
from epistore.reading.view import View

_TILES, _TILE, _GAP = 10, 140, 4
_MAX_TILE_HEIGHT = 200
_MAX_HEIGHT = 2**15


def draw_filmstrips(
    view: View,
    episodes: Sequence[int],
    cameras: Sequence[str],
    curves: Sequence[str],
    progress: Progress,
) -> Image.Image:
    sizes = {name: _tile_size(*view.fields[name].shape[:2]) for name in cameras}
    width = LEFT + _TILES * _TILE + right_margin(view, curves)
    sheet = Sheet(view, curves, width, sum(height + _GAP for _, height in sizes.values()))
    if sheet.height * len(episodes) > _MAX_HEIGHT:
        raise UsageError(
            f"the picture would be {sheet.height * len(episodes):,} pixels high, and the limit is "
            f"{_MAX_HEIGHT:,}. Choose fewer --episodes or --field, or write an .mp4."
        )
    picture = Image.new("RGB", (width, sheet.height * len(episodes)))
    for number, episode in enumerate(episodes):
        picture.paste(_draw_episode(view, episode, sheet, sizes), (0, number * sheet.height))
        progress((number + 1) / len(episodes), number + 1)
    return picture


def _tile_size(height: int, width: int) -> tuple[int, int]:
    scale = min((_TILE - _GAP) / width, _MAX_TILE_HEIGHT / height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def _draw_episode(
    view: View, episode: int, sheet: Sheet, sizes: dict[str, tuple[int, int]]
) -> Image.Image:
    length = int(view.seq_lengths[episode])
    count = min(length, _TILES)
    steps = np.linspace(0, length - 1, count).round().astype(int).tolist()
    # Half a tile beyond both ends, so that each tile's middle is above its step.
    overhang = (length - 1) / (count - 1) / 2 if count > 1 else 0.5
    cameras = [ShownCamera(view, episode, name) for name in sizes]
    tops = np.cumsum([TITLE_HEIGHT, *(height + _GAP for _, height in sizes.values())]).tolist()
    labels = [
        (LEFT - 8, top + sizes[camera.name][1] / 2, f"{wrapped(camera.name)}\n{camera.remark}")
        for camera, top in zip(cameras, tops, strict=False)
    ]
    picture = sheet.draw(episode, (-overhang, length - 1 + overhang), steps, labels)
    captions = step_captions(view, episode, steps)
    for camera, top in zip(cameras, tops, strict=False):
        width, height = sizes[camera.name]
        for number, tile in enumerate(camera.pictures(steps, width, height)):
            middle = LEFT + (number + 0.5) * _TILES * _TILE / count
            picture.paste(captioned(tile, captions[number]), (round(middle - width / 2), top))
    return picture
