"""Whole epochs from a server that answers late, through a cache of a third of the store."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

import epistore
from benchmarks import footage
from benchmarks.data import size_of, warm
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.slow_server import LATENCY, served
from epistore.format.record import read_record, write_record
from epistore.format.video import VideoColumn

_EPISODES, _STEPS, _VIDEOS, _FPS = 600, 32, 4, 30
_HEIGHT, _WIDTH = 480, 640
_BATCH, _BUFFER_BYTES, _RANKS = 16, 2 * 10**9, 4
_CAMERA = "observation.images.top"


def bucket(options):
    work = options.work / "bucket"
    shutil.rmtree(work, ignore_errors=True)
    _write_lerobot(work / "source", options.footage, options.scaled(_EPISODES))
    store = epistore.ingest(work / "source", work / "video.zarr", codec="keep")
    size, parts = size_of(store.path), options.scaled(500)
    _write_many_parts(work, parts)
    warm(store.path)
    local = isolated(epoch, store.path, None, None, 0, 1)
    with served(work) as server, mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
        one, four = (_ranks(server, work / f"cache{n}", size // 3, n) for n in (1, _RANKS))
        targets = [
            Target("from disk: windows/s", local["windows"] / local["seconds"]),
            Target("from the server / from disk", local["seconds"] / one["seconds"], 0.8),
            Target("open and first batch: s", one["first_batch"]),
            Target("that from disk: s", local["first_batch"]),
            Target("bytes fetched an epoch / stored", one["bytes"] / size, at_most=1.3),
            Target("most in the cache / cache_size", max(one["peak"], four["peak"]), at_most=1.1),
            Target("four ranks / one: bytes fetched", four["bytes"] / one["bytes"], at_most=1.5),
            Target("four ranks / one: frames decoded", four["frames"] / one["frames"], at_most=1.5),
        ]
        for name, what in (("new", ""), ("released", ", as the first release wrote them")):
            seconds = isolated(opening, f"{server.url}/{name}.zarr", work / f"cache-{name}")
            targets.append(Target(f"opening {parts} parts{what}: s", seconds))
            targets.append(Target("its requests", server.take_counts()[0]))
    about = (
        f"{len(store)} episodes of {_STEPS} steps, kept AV1 of {_WIDTH}x{_HEIGHT} "
        f"({size / 1e6:,.0f} MB), from a loopback server that waits {LATENCY * 1e3:.0f} ms before "
        f"each answer. Two frames a window, batch {_BATCH} per rank. The ranks share a cache of a "
        "third of the store, which starts empty, and have 2 GB of shuffle buffer between them."
    )
    shutil.rmtree(work)
    return Section("From a bucket", about, targets)


def _ranks(server, cache, cache_size, count):
    """One epoch of that many ranks at once."""
    url, peak = f"{server.url}/video.zarr", 0
    with ThreadPoolExecutor(count) as pool:
        jobs = [
            pool.submit(isolated, epoch, url, cache, cache_size, n, count) for n in range(count)
        ]
        while not all(job.done() for job in jobs):
            time.sleep(0.5)
            with suppress(FileNotFoundError):  # evicted while it was counted
                peak = max(peak, size_of(cache))
    results = [job.result() for job in jobs]
    return results[0] | {
        "frames": sum(result["frames"] for result in results),
        "bytes": server.take_counts()[1],
        "peak": peak / cache_size,
    }


def epoch(address, cache, cache_size, rank, world_size):
    _import_what_fetches()
    frames, read, lock = 0, VideoColumn.read_resized, threading.Lock()

    def counted(runs, resize):
        nonlocal frames
        with lock:
            frames += sum(run.length for run in runs)
        read(runs, resize)

    with mock.patch.object(VideoColumn, "read_resized", staticmethod(counted)):
        start, times = time.perf_counter(), []
        store = epistore.open(address, cache=cache, cache_size=cache_size)
        windows = store.windows({"frames/top": [-1, 0], "actions": 16})
        options = {"rank": rank, "world_size": world_size, "numpy": True}
        buffer = _BUFFER_BYTES // world_size
        for _ in epistore.Loader(windows, _BATCH, shuffle_buffer=buffer, **options):
            times.append(time.perf_counter() - start)
    return {
        "first_batch": times[0],
        "seconds": times[-1],
        "frames": frames,
        "windows": len(windows),
    }


def opening(url, cache):
    _import_what_fetches()
    start = time.perf_counter()
    epistore.open(url, cache=cache)
    return time.perf_counter() - start


def _import_what_fetches():
    import epistore.io.drivers.web  # noqa: F401


def _write_lerobot(folder, source, episodes):
    """A few videos with LeRobot's encoding stand for all episodes, since encoding is slow."""
    (folder / "meta").mkdir(parents=True)
    (videos := folder / "videos" / _CAMERA).mkdir(parents=True)
    clip, random = footage.clip(source, _HEIGHT, _WIDTH), np.random.default_rng(0)
    for number in range(episodes):
        if number < _VIDEOS:
            frames = clip[(number * _STEPS + np.arange(_STEPS)) % len(clip)]
            _write_av1(videos / f"{number}.mp4", frames)
        else:
            shutil.copyfile(videos / f"{number % _VIDEOS}.mp4", videos / f"{number}.mp4")
        columns = {
            "action": list(random.standard_normal((_STEPS, 2), np.float32)),
            "timestamp": np.arange(_STEPS, dtype=np.float32) / _FPS,
            "episode_index": np.full(_STEPS, number),
        }
        pq.write_table(pa.table(columns), folder / f"{number}.parquet")
    lines = ({"episode_index": n, "tasks": ["move"], "length": _STEPS} for n in range(episodes))
    (folder / "meta/episodes.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    (folder / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "move"}\n')
    info = {
        "codebase_version": "v2.1",
        "fps": _FPS,
        "total_episodes": episodes,
        "chunks_size": episodes,
        "data_path": "{episode_index}.parquet",
        "video_path": "videos/{video_key}/{episode_index}.mp4",
        "features": {
            _CAMERA: {"dtype": "video", "shape": [_HEIGHT, _WIDTH, 3]},
            "action": {"dtype": "float32", "shape": [2]},
        },
    }
    (folder / "meta/info.json").write_text(json.dumps(info))


def _write_av1(path, frames):
    with mock.patch.dict(os.environ, SVT_LOG="1"), av.open(str(path), "w") as container:
        options = {"g": "2", "crf": "30", "preset": "12"}
        stream = container.add_stream("libsvtav1", _FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = _HEIGHT, _WIDTH, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def _write_many_parts(folder: Path, parts):
    """One store twice: with the episodes' lengths in its record, and without."""
    with epistore.Writer(folder / "new.zarr") as writer:
        for _ in range(parts):
            writer.add({"actions": np.zeros((2, 1), np.float32)})
            writer.commit()
    (released := folder / "released.zarr").mkdir()
    (released / "parts").symlink_to(folder / "new.zarr/parts")
    record = read_record(folder / "new.zarr")
    entries = tuple(replace(entry, lengths=b"") for entry in record.parts)
    write_record(released, replace(record, parts=entries))
