"""Frames with the statistics of real images. Zeros and noise both flatter some reader."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw, ImageFilter

import epistore

CLIP_FRAMES = 240

_FPS, _DISTINCT_VIDEOS = 30, 4
# LeRobot's default, and x264's, which has B-frames and a keyframe every 250 or once an episode.
_ENCODINGS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "h264": ("libx264", {"sc_threshold": "0"}),
}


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


def lerobot_source(options, encoding, episodes=48, steps=133, cameras=("top",)):
    """A LeRobot folder of 640x480 video. A few files stand for all, since encoding is slow."""
    folder = options.work / f"{encoding}_{episodes}x{steps}x{len(cameras)}"
    if (folder / "meta/info.json").exists():
        return folder
    (folder / "meta").mkdir(parents=True, exist_ok=True)
    frames, random = clip(options.footage, 480, 640), np.random.default_rng(0)
    keys, episodes = [f"observation.images.{name}" for name in cameras], options.scaled(episodes)
    videos = [folder / f"{number}.video" for number in range(min(_DISTINCT_VIDEOS, episodes))]
    for number, video in enumerate(videos):
        _write_video(video, frames[(number * 37 + np.arange(steps)) % len(frames)], encoding)
    for number in range(episodes):
        for key in keys:
            (folder / key).mkdir(exist_ok=True)
            shutil.copyfile(videos[number % len(videos)], folder / key / f"{number}.mp4")
        columns = {
            "action": list(random.standard_normal((steps, 2), np.float32)),
            "timestamp": np.arange(steps, dtype=np.float32) / _FPS,
            "episode_index": np.full(steps, number),
        }
        pq.write_table(pa.table(columns), folder / f"{number}.parquet")
    for video in videos:
        video.unlink()
    lines = ({"episode_index": n, "tasks": ["move"], "length": steps} for n in range(episodes))
    (folder / "meta/episodes.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    (folder / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "move"}\n')
    info = {
        "codebase_version": "v2.1",
        "fps": _FPS,
        "total_episodes": episodes,
        "chunks_size": episodes,
        "data_path": "{episode_index}.parquet",
        "video_path": "{video_key}/{episode_index}.mp4",
        "features": {key: {"dtype": "video", "shape": [480, 640, 3]} for key in keys}
        | {"action": {"dtype": "float32", "shape": [2]}},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def kept_store(options, encoding, **shape):
    source = lerobot_source(options, encoding, **shape)
    if not (path := source.with_suffix(".zarr")).exists():
        epistore.ingest(source, path, codec="keep", trust_video=True)
    return path


def _write_video(path, frames, encoding):
    encoder, settings = _ENCODINGS[encoding]
    with mock.patch.dict(os.environ, SVT_LOG="1"), av.open(str(path), "w", "mp4") as container:
        stream = container.add_stream(encoder, _FPS, options=settings)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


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
