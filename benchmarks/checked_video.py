"""An ingest that keeps video and decodes it once to check it, beside that decoding alone."""

import json
import os
import shutil
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import footage
from benchmarks.ingesting import timed
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.video import ingest_kept
from epistore.core.machine import usable_cores

_EPISODES, _FPS, _ROUNDS = 64, 30, 2
_CAMERA = "observation.images.top"
_ENCODINGS = {
    "AV1, a keyframe every 2": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "H.264, a keyframe every 250": ("libx264", {"preset": "fast"}),
}


def checked_video(options):
    clip, episodes = footage.clip(options.footage, 480, 640), options.scaled(_EPISODES)
    targets, target = [], options.work / "checked.zarr"
    for label, (codec, settings) in _ENCODINGS.items():
        source = options.work / f"checked_{codec}"
        _write_dataset(source, clip, episodes, codec, settings)
        decoding = min(isolated(decode_on_all_cores, source)[0] for _ in range(_ROUNDS))
        checked = min(isolated(ingest_kept, source, target)[0] for _ in range(_ROUNDS))
        trusted, _ = isolated(ingest_kept, source, target, None, None, True)
        targets += [
            Target(f"{label}: frames decoded a second", episodes * len(clip) / decoding),
            Target(f"{label}: ingest speed / that of decoding", decoding / checked, 0.8),
            Target(f"{label}: the same with --trust-video", decoding / trusted),
        ]
        shutil.rmtree(source)
    shutil.rmtree(target)
    about = (
        f"A LeRobot folder of {episodes * len(clip):,} frames of 640x480, with `--codec keep`. The "
        "limit decodes the files in order with plain PyAV, one on each core, and converts nothing."
    )
    return Section("Checking kept video", about, targets)


def decode_on_all_cores(source):
    def decode(path):
        with av.open(str(path)) as video:
            video.streams.video[0].codec_context.thread_count = 1
            deque(video.decode(video=0), maxlen=0)

    with ThreadPoolExecutor(usable_cores()) as pool:
        return timed(lambda: list(pool.map(decode, Path(source).rglob("*.mp4"))))


def _write_dataset(root, clip, episodes, codec, settings):
    """Each episode has a copy of the same video, since encoding takes far longer than the rest."""
    data, videos = root / "data/chunk-000", root / f"videos/chunk-000/{_CAMERA}"
    for folder in (root / "meta", data, videos):
        folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("SVT_LOG", "1")
    with av.open(str(root / "video"), "w", format="mp4") as video:
        stream = video.add_stream(codec, _FPS, settings, height=clip.shape[1], width=clip.shape[2])
        for frame in clip:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        video.mux(stream.encode())
    for number in range(episodes):
        shutil.copy(root / "video", videos / f"episode_{number:06d}.mp4")
        steps = {"action": np.zeros(len(clip), np.float32), "episode_index": [number] * len(clip)}
        pq.write_table(pa.table(steps), data / f"episode_{number:06d}.parquet")
    features = {_CAMERA: {"dtype": "video", "shape": clip.shape[1:]}}
    info = {"codebase_version": "v2.1", "fps": _FPS, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
