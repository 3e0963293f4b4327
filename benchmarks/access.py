"""Single reads, and reads from a cold cache."""

import os
import resource
import statistics
import time
from functools import partial
from itertools import islice

import numpy as np

import epistore
from benchmarks import footage, ours, peers
from benchmarks.data import evict, warm
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.serving import camera_workload
from benchmarks.trial import make_reader

_COLD_FRAMES = 768


def cold(options):
    if not hasattr(os, "posix_fadvise"):
        return None
    workload, targets, speeds = camera_workload(options), [], {}
    for window in (1, 8):
        for name, reader, workers in (
            ("epistore", ours.Loader, None),
            ("np.memmap", peers.Memmap, 0),
        ):
            path, runs = workload.prepare(reader), []
            spec = reader.__module__, reader.__name__, workload.data.folder, window, 32, workers
            for _ in range(options.rounds):
                evict(path)
                runs.append(isolated(read_cold, spec))
            speeds[name, window], amplification = np.median(runs, axis=0)
            label = f"{name}, {window} a window"
            bound = 1.2 if name == "epistore" else None
            targets.append(
                Target(f"{label}: bytes from disk / bytes served", amplification, at_most=bound)
            )
            targets.append(Target(f"{label}: GB/s", speeds[name, window] / 1e9))
    targets.append(
        Target(
            "single frames: epistore / np.memmap", speeds["epistore", 1] / speeds["np.memmap", 1], 3
        )
    )
    warm(workload.prepare(ours.Loader))
    targets.append(
        Target(
            "warm speed with / without cold handling",
            isolated(warm_cost, workload.prepare(ours.Loader), options.seconds),
            0.97,
        )
    )
    about = f"The first {_COLD_FRAMES} frames of an epoch, after the files left the page cache."
    return Section("Cold cache", about, targets)


def read_cold(spec):
    reader = make_reader(spec)
    reader.epoch = 0
    count = _COLD_FRAMES // (reader.batch * reader.window)
    if isinstance(reader, ours.Loader):  # a short epoch, so that nothing is prefetched in vain
        windows = reader.windows(reader.store())
        total = len(windows) // reader.batch
        batches = epistore.Loader(windows, reader.batch, rank=0, world_size=max(1, total // count))
    else:
        batches = islice(reader.batches(), count)
    blocks, start = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    served = sum(batch["frames/top"].nbytes for batch in batches)
    seconds = time.perf_counter() - start
    return served / seconds, 512 * (
        resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks
    ) / served


def warm_cost(path, seconds):
    store = epistore.open(path)
    column, batches = (
        store._snapshot.reader("frames/top"),
        epistore.Loader(store.windows(1), 32, workers=0).forever(),
    )

    def next_batch(page_cache):
        column.page_cache = page_cache
        next(batches)

    times = _median_times(
        [partial(next_batch, each) for each in (column.page_cache, None)], seconds
    )
    return times[1] / times[0]


def single_reads(options):
    workload = camera_workload(options)
    clip = footage.clip(options.footage, 96, 96)
    lengths = options.work / "lengths.zarr"
    if not lengths.exists():
        sizes = [100, max(100, options.scaled(10_000))]
        episodes = (
            {"frames/top": clip[np.arange(n) % len(clip)], "actions": np.zeros((n, 2))}
            for n in sizes
        )
        epistore.ingest(episodes, lengths, codec="raw")
    paths = workload.prepare(ours.Loader), workload.prepare(peers.TorchLoad), lengths
    for path in paths:
        warm(path)
    own, dynamo, short, long, one_frame, eight_frames = isolated(
        time_reads, *paths, options.seconds
    )
    targets = [
        Target("get_frames of 8 frames of 224x224: ms", own * 1e3),
        Target("its speed / that of torch.load per episode", dynamo / own, 4),
        Target("its time in a 10,000-step episode / in a 100-step one", long / short, at_most=1.2),
        Target(
            "time of 1 frame and 100 actions / of 8 frames", one_frame / eight_frames, at_most=0.25
        ),
    ]
    return Section("Single reads", "Medians. Both readers give the same float32 tensor.", targets)


def time_reads(store_path, dynamo_path, lengths_path, seconds):
    import torch

    torch.set_num_threads(1)  # as in a DataLoader's worker
    store, lengths, random = (
        epistore.open(store_path),
        epistore.open(lengths_path),
        np.random.default_rng(0),
    )

    def frames(length):
        return range(start := random.integers(length - 8), start + 8)

    def dynamo():
        episode = torch.load(f"{dynamo_path}/obses/episode_{random.integers(len(store)):03d}.pth")
        return episode[frames(100)].permute(0, 3, 1, 2)[:, None] / 255.0

    def batch_of(offsets):
        return epistore.Loader(store.windows(offsets), 32, workers=0).forever().__next__

    groups = [
        [lambda: store.get_frames(random.integers(len(store)), frames(100))],
        [dynamo],
        [lambda i=i: lengths.get_frames(i, frames(lengths.seq_lengths[i])) for i in (0, 1)],
        [batch_of({"frames/top": 1, "actions": 100}), batch_of(8)],
    ]
    return [each for calls in groups for each in _median_times(calls, seconds)]


def _median_times(calls, seconds):
    """The calls take turns, and the first half of the time warms up."""
    times, deadline = [[] for _ in calls], time.perf_counter() + seconds
    while time.perf_counter() < deadline or not times[0]:
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[len(own) // 2 :]) for own in times]
