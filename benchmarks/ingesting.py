"""Ingest against copying, against tf.data and against plain video decoding."""

import importlib
import os
import shutil
import statistics
import time
from collections import deque
from pathlib import Path

import av
import numpy as np

import epistore
from benchmarks import limits, peers
from benchmarks.data import Data, files_in, size_of, warm
from benchmarks.isolated import isolated, peak_memory
from benchmarks.report import Section, Target
from benchmarks.serving import camera_workload, jpeg_workload
from epistore.core.rows import blocks_of
from epistore.ingesting.plan import make_plan
from epistore.ingesting.settings import Settings
from epistore.ingesting.task import EpisodeReader
from epistore.sources.registry import formats


def ingesting(options):
    target = options.work / "ingested"

    def in_turns(source, *calls):
        """The median seconds of each call, and the peak memory of the first."""
        runs = []
        for _ in range(options.rounds):
            runs.append([])
            for function, *arguments in reversed(calls):
                shutil.rmtree(target, ignore_errors=True)
                os.sync()
                warm(source)
                runs[-1].insert(0, isolated(function, source, target, *arguments))
        seconds = [
            statistics.median(each[0] for each in column) for column in zip(*runs, strict=True)
        ]
        return *seconds, max(run[0][1] for run in runs)

    camera, jpeg = camera_workload(options), jpeg_workload(options)
    own, copied, _ = in_turns(camera.prepare(peers.TorchLoad), [ingest], [copy_and_sync])
    targets = [
        Target("raw frames from .pth files: GB/s", size_of(target) / own / 1e9),
        Target("copying and syncing those files: GB/s", size_of(target) / copied / 1e9),
        Target("ingest / copying and syncing the files", copied / own, 0.5),
    ]

    shards = jpeg.prepare(peers.TfData)
    many = _repeated(shards, options.work / "more_shards", 10)
    own, tf_pass, memory = in_turns(many, [ingest], [tf_data_pass])
    vectors = 10 * int(jpeg.data.bounds[-1]) * (4 * 512 + 4 * 7 + 3)
    overhead = size_of(target) / (10 * size_of(jpeg.prepare(limits.SimpleJpeg)) + vectors)
    targets += [
        Target("RLDS with 360x640 JPEG: thousand frames/s", 10 * jpeg.data.bounds[-1] / own / 1e3),
        Target("its time / that of one decoding tf.data pass", own / tf_pass, at_most=1),
        Target("its store / the JPEG bytes and vectors", overhead, at_most=1.05),
        Target(
            "its peak memory / that at a tenth of the episodes",
            memory / in_turns(shards, [ingest])[1],
            at_most=1.5,
        ),
    ]

    videos = _as_videos(camera.data, camera.prepare(peers.TorchLoad), options.work / "videos")
    for name, source in {"H.264 224x224": videos, **options.video_sources}.items():
        calls = [ingest], [read_only], [decode_videos], [decode_and_sync]
        own, unwritten, decoded, synced, _ = in_turns(source, *calls)
        targets += [
            Target(f"{name}: speed / that of plain PyAV decoding", decoded / own, 0.7),
            Target(f"{name}: the same for one process that does not write", decoded / unwritten),
            Target(f"{name}: speed / that of PyAV, writing and syncing the frames", synced / own),
        ]
    if options.pusht is not None:
        memory = in_turns(options.pusht, [ingest, 1])[1]
        targets.append(Target("PushT replay buffer, one worker: peak GB", memory / 1e9, at_most=1))
    shutil.rmtree(target, ignore_errors=True)
    about = "Default options unless said, with checks, worker start-up and the final sync included."
    return Section("Ingest", about, targets)


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, peak_memory()


def ingest(source, target, workers=None):
    _import_formats()
    return timed(lambda: epistore.ingest(source, target, workers=workers))


def read_only(source, scratch):
    """Everything that an ingest does but write."""

    def work():
        plan = make_plan(source, Settings(), Path(scratch))
        reader = EpisodeReader(plan, skip_bad=False)
        for _, episode in (pair for span in plan.spans for pair in reader.read(span)):
            for rows in episode.rows.values():
                deque(blocks_of(rows), maxlen=0)

    _import_formats()
    return timed(work)


def _import_formats():
    """No contender's imports are timed."""
    for name in ("h5py", "epistore.api.ingesting", "epistore.sources.containers.arrow_tables"):
        importlib.import_module(name)
    importlib.import_module("pandas")  # pyarrow does so on first use, where it is installed
    formats()


def copy_and_sync(source, target):
    def work():
        shutil.copytree(source, target)
        for path in files_in(target):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    return timed(work)


def tf_data_pass(source, _):
    import tensorflow as tf

    files = peers.TfData.parsed(Path(source)).flat_map(
        lambda f, _: tf.data.Dataset.from_tensor_slices(f)
    )
    frames = files.map(tf.io.decode_jpeg, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return timed(lambda: frames.reduce(0, lambda count, _: count + 1))


def decode_videos(source, _):
    return timed(lambda: deque(_frames(source), maxlen=0))


def decode_and_sync(source, target):
    def work():
        os.mkdir(target)
        with Path(target, "frames").open("wb") as file:
            file.writelines(np.ascontiguousarray(frame).data for frame in _frames(source))
            file.flush()
            os.fsync(file.fileno())

    return timed(work)


def _frames(source):
    for path in Path(source).rglob("*.mp4"):
        with av.open(str(path)) as video:
            yield from (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))


def _repeated(shards, folder, times):
    if not folder.exists():
        folder.mkdir()
        for number, shard in enumerate(sorted(shards.iterdir()) * times):
            shutil.copy(shard, folder / f"language_table-train.tfrecord-{number:05d}")
    return folder


def _as_videos(data: Data, dynamo, folder):
    """DINO-WM's layout: DynaMo's, with an mp4 for each episode."""
    if not folder.exists():
        shutil.copytree(dynamo, folder, ignore=shutil.ignore_patterns("episode_*"))
        for number, episode in enumerate(data.episodes()):
            with av.open(str(folder / "obses" / f"episode_{number:03d}.mp4"), "w") as video:
                stream = video.add_stream("libx264", 10, options={"preset": "veryfast"})
                stream.height, stream.width = episode["frames/top"].shape[1:3]
                for frame in episode["frames/top"]:
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
                video.mux(stream.encode())
    return folder
