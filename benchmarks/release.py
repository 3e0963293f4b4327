"""This code beside the latest release, on the same stores in the same run."""

import statistics
import subprocess
import tarfile
from io import BytesIO

import numpy as np

import epistore
from benchmarks import footage
from benchmarks.data import warm
from benchmarks.isolated import ROOT, in_turns
from benchmarks.report import Section, Target
from benchmarks.trial import timed_turns

RELEASE = "01addc8"


def samples_per_second(path, kind, batch, stock_workers, seconds):
    import torch

    torch.set_num_threads(1)
    store = epistore.open(path)
    store = store.select(np.tile(np.arange(len(store)), -(-(10**6) // store.seq_lengths.sum())))
    samples = store.transitions() if kind == "transitions" else store.windows(kind)
    if stock_workers is None:
        batches = epistore.Loader(samples, batch).forever()
    else:
        stock = torch.utils.data.DataLoader(samples, batch, True, num_workers=stock_workers)
        batches = (each for _ in range(10**6) for each in stock)
    next(timed_turns(batches, 5 * seconds))  # long enough to fault a small store in
    yield from (rate * batch for rate in timed_turns(batches, seconds))


def _stores(options):
    paths = {name: options.work / f"release_{name}.zarr" for name in ("raw", "jpeg", "lz4", "rl")}
    if not paths["rl"].exists():
        for codec, side in (("raw", 224), ("jpeg", 224), ("lz4", 96)):
            clip = footage.clip(options.footage, side, side)
            if codec == "lz4":  # flat colours, as a simulator draws them
                clip = clip // 128 * 128
            epistore.ingest(
                footage.episodes(clip, options.scaled(64), 120), paths[codec], codec=codec
            )
        random = np.random.default_rng(0)
        episodes = (
            epistore.Episode(
                {
                    "observations": random.random((1000, 17), np.float32),
                    "actions": random.random((1000, 6), np.float32),
                    "rewards": random.random(1000, np.float32),
                    "terminated": np.arange(1000) == 999,
                },
                final={"observations": random.random(17, np.float32)},
            )
            for _ in range(options.scaled(1000))
        )
        epistore.ingest(episodes, paths["rl"])
    return paths


def against_release(options):
    archive = subprocess.run(["git", "archive", RELEASE, "epistore"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(options.work / RELEASE, filter="data")
    paths, targets = _stores(options), []
    for label, (store, *settings) in {
        "8 raw frames of 224x224, Loader": ("raw", 8, 32, None),
        "the same, DataLoader with 2 workers": ("raw", 8, 32, 2),
        "4 JPEG frames of 224x224, Loader": ("jpeg", 4, 32, None),
        "8 lz4 frames of 96x96, Loader": ("lz4", 8, 32, None),
        "32 steps of vectors, Loader": ("rl", 32, 256, None),
        "the same, DataLoader without workers": ("rl", 32, 256, 0),
        "transitions, Loader": ("rl", "transitions", 256, None),
    }.items():
        warm(paths[store])
        arguments = paths[store], *settings, options.seconds / 6
        code = {"now": None, "then": options.work / RELEASE}
        contenders = {name: (samples_per_second, arguments, path) for name, path in code.items()}
        ratios = [each["now"] / each["then"] for each in in_turns(contenders, 5 * options.rounds)]
        targets.append(Target(label, statistics.median(ratios), 0.95))
    about = f"Speed now / speed at {RELEASE}. The two take short turns, and the median counts."
    return Section("Against the latest release", about, targets)
