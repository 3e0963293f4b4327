"""Frames with the statistics of real images. Zeros and noise both flatter some reader."""

from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

import epistore

CLIP_FRAMES = 240


def clip(source: Path | None, height: int, width: int) -> np.ndarray:
    """From a video or a store, or else made up."""
    if source is None:
        images = _dead_leaves(height, width)
    elif source.is_dir():
        images = map(Image.fromarray, _frames_of_store(source))
    else:
        with av.open(str(source)) as video:
            images = [frame.to_image() for frame in islice(video.decode(video=0), CLIP_FRAMES)]
    resized = (image.resize((width, height), Image.Resampling.BICUBIC) for image in images)
    return np.stack(list(islice(resized, CLIP_FRAMES)))


def episodes(frames: np.ndarray, count: int, length: int):
    """Each episode starts somewhere else in the clip, and has a length of its own."""
    random = np.random.default_rng(0)
    for number in range(count):
        steps = length + (number * 7) % 21 - 10
        yield {
            "frames/top": frames[(number * 37 + np.arange(steps)) % len(frames)],
            "actions": random.standard_normal((steps, 2), np.float32),
        }


def _frames_of_store(path):
    store = epistore.open(path)
    camera = next(name for name, field in store.fields.items() if field.shape[2:] == (3,))
    for index in range(len(store)):
        yield from store.read(index, slice(CLIP_FRAMES), [camera])[camera]


def _dead_leaves(height, width):
    """A pan over discs whose sizes follow a power law, which has the spectrum of natural scenes."""
    random = np.random.default_rng(0)
    scene = Image.new("RGB", (width + CLIP_FRAMES, height + CLIP_FRAMES), "gray")
    draw = ImageDraw.Draw(scene)
    for _ in range(scene.width * scene.height // 150):
        radius = min(5 / np.sqrt(random.random()), 200)
        centre = random.random(2) * scene.size
        colour = np.clip(random.normal(120, 45) + random.normal(0, 14, 3), 0, 255)
        draw.ellipse([*centre - radius, *centre + radius], tuple(colour.astype(int).tolist()))
    pixels = np.asarray(scene.filter(ImageFilter.GaussianBlur(1.2)))
    for at in range(CLIP_FRAMES):
        view = pixels[at : at + height, at : at + width]
        yield Image.fromarray(np.clip(view + random.normal(0, 2, view.shape), 0, 255).astype("u1"))
