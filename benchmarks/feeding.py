"""What loading video costs a trainer: its interpreter's lock, and its process's time."""

import time
from itertools import islice
from statistics import median

import numpy as np
import psutil

import epistore
from benchmarks import footage
from benchmarks.data import warm
from benchmarks.isolated import in_turns
from benchmarks.report import Section, Table, Target
from benchmarks.trial import timed_turns

_BUSY = 0.7
_BUFFER = "500MB"


def batches_of(kind, path, resize, batch, workers):
    from torch.utils.data import DataLoader

    store = epistore.open(path)
    store = store.select(list(range(len(store))) * (1 if kind == "buffered" else 100))
    windows = store.windows({"frames/top": [-1, 0], "actions": 16}, resize=resize)
    if kind == "stock":
        return iter(DataLoader(windows, batch, shuffle=True, num_workers=workers))
    buffer = _BUFFER if kind == "buffered" else None
    return epistore.Loader(windows, batch, workers=workers, shuffle_buffer=buffer).forever()


def throughput(kind, path, resize, batch, workers, seconds):
    """In each turn, the batches a second, and the processor time so far, here and in workers."""
    import torch

    torch.set_num_threads(1)
    batches = batches_of(kind, path, resize, batch, workers)
    for rate in timed_turns(batches, seconds):
        yield rate, time.process_time(), _workers_time()


def _workers_time():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def time_lost(kind, path, resize, batch, step_seconds, seconds):
    """In each turn, the share of its time in which a trainer's thread is not computing its step.

    Against a run without loading it would be lost in the noise, where a core's speed wavers.
    """
    import torch

    torch.set_num_threads(1)
    tensor, batches = torch.zeros(8), batches_of(kind, path, resize, batch, 1)

    def step():
        start = time.thread_time()
        while (computed := time.thread_time() - start) < step_seconds:
            for _ in range(100):
                tensor.add_(1)
        return computed

    count = 16 * max(1, round(seconds / step_seconds / 16))
    while True:
        start = time.perf_counter()
        computed = sum(step() for _ in islice(batches, count))
        lost = 1 - computed / (time.perf_counter() - start)
        time.sleep(seconds / 2)  # for the worker to finish what it was given
        yield lost


def feeding(options):
    large = footage.kept_store(options, "av1")
    small = options.work / "small_h264.zarr"
    if not small.exists():
        episodes = footage.episodes(footage.clip(options.footage, 96, 96), options.scaled(400), 120)
        epistore.ingest(episodes, small, codec="h264")
    videos = {
        "640x480 AV1 at 224x224": (large, (224, 224), 16),
        "96x96 h264": (small, None, 64),
    }
    rows, targets, seconds = [], [], options.seconds
    for label, video in videos.items():
        warm(video[0])
        settings = ("loader", 1), ("loader", 2), ("stock", 1), ("stock", 2), ("buffered", 2)
        contenders = {
            (kind, workers): (throughput, (kind, *video, workers, seconds / 2), None)
            for kind, workers in settings
        }
        turns = in_turns(contenders, 1 + 2 * options.rounds)
        rates = {key: median(each[key][0] for each in turns) for key in settings}
        gains = {
            kind: median(each[kind, 2][0] / each[kind, 1][0] for each in turns)
            for kind in ("loader", "stock")
        }
        own = {}
        for how, kind in (("", "loader"), (", with a buffer", "buffered")):
            _, here, there = np.subtract(turns[-1][kind, 2], turns[0][kind, 2])
            own[how] = here / (here + there)
        step, is_large = 1 / rates["loader", 1] / _BUSY, video[0] == large
        trainers = {kind: (time_lost, (kind, *video, step, seconds / 4), None) for kind in gains}
        turns = in_turns(trainers, 3 * options.rounds)
        lost = {kind: median(each[kind] for each in turns) for kind in gains}
        rows += [
            (
                label,
                name,
                f"{lost[kind]:.1%}",
                f"{rates[kind, 2] * video[2]:,.0f}",
                f"{gains[kind]:.2f}",
            )
            for kind, name in (("loader", "`Loader`"), ("stock", "DataLoader"))
        ]
        targets += [
            Target(f"{label}: trainer's time lost, Loader", lost["loader"], at_most=0.05),
            Target(f"{label}: 2 workers / 1, Loader", gains["loader"], None if is_large else 1.8),
            *(
                Target(
                    f"{label}: trainer's share of all processor time{how}",
                    share,
                    at_most=0.04 if is_large else None,
                )
                for how, share in own.items()
            ),
        ]
    about = (
        "Two frames a window, fully shuffled, in batches of 16 and of 64. The trainer is a loop of "
        f"tiny torch calls, whose step keeps one worker {_BUSY:.0%} busy. Its lost time is what "
        "it spends fetching a batch, or waiting for a core or for the interpreter's lock."
    )
    head = "video", "loader", "trainer's time lost", "windows/s, 2 workers", "2 workers / 1"
    return Section("What video costs the trainer", about, targets, Table(head, rows, 2))
