"""What it costs to check a local store's episodes as they are read."""

import os
import shutil
import statistics
import tempfile
import time
from unittest import mock

import epistore
from benchmarks import footage
from benchmarks.data import evict, size_of, warm
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from epistore.format.column import Column
from epistore.reading.checking import Checker


def epochs(path, frames, shuffle_buffer, count, cache, seconds=None):
    """Seconds a window in each epoch, and the bytes checked so far. No `cache` means no checks."""
    checked, summed, results = [0], Column.summed_pieces, []

    def counted(*arguments):
        for piece in summed(*arguments):
            checked[0] += len(piece)
            yield piece

    Column.summed_pieces = counted
    if cache is None:
        Checker.check = mock.Mock()
    os.environ["XDG_CACHE_HOME"] = cache or ""
    windows = epistore.open(path).windows({"frames/top": frames, "actions": 16})
    loader = epistore.Loader(windows, 32, numpy=True, shuffle_buffer=shuffle_buffer)
    for _ in range(count):
        start, served = time.perf_counter(), 0
        for batch in loader:
            served += len(batch["step"])
            if seconds and time.perf_counter() - start > seconds:
                break
        results.append(((time.perf_counter() - start) / served, checked[0]))
    return results


def checksums(options):
    path = options.work / "checked.zarr"
    clip = footage.clip(options.footage, 224, 224)
    epistore.ingest(
        footage.episodes(clip, options.scaled(128), 300), path, codec="raw", overwrite=True
    )
    size, firsts, laters = size_of(path), [], []
    warm(path)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            [(first, checked)] = isolated(epochs, path, 8, None, 1, cache)
            [(unchecked, _)] = isolated(epochs, path, 8, None, 1, None)
            firsts.append((first / unchecked, checked / size))
    with tempfile.TemporaryDirectory() as cache:
        progress = [done / size for _, done in isolated(epochs, path, 8, None, 12, cache)]
        for _ in range(options.rounds):
            [(later, again)] = isolated(epochs, path, 8, None, 1, cache)
            laters.append(later / isolated(epochs, path, 8, None, 1, None)[0][0])
    shutil.rmtree(path)
    targets = [
        Target(
            "first epoch / one without checks", statistics.median(f[0] for f in firsts), at_most=1.1
        ),
        Target("share of the store checked in it", statistics.median(f[1] for f in firsts)),
        Target("epochs until all is checked", 1 + sum(share < 0.99 for share in progress)),
        Target("a later run's epoch / one without checks", statistics.median(laters)),
        Target("share of the store checked again in it", again / size),
    ]
    about = (
        f"{size / 1e9:.1f} GB of raw 224x224 frames in the page cache, 8 a window, fully shuffled. "
        "The loop only loads, so these epochs are as short as they can be."
    )
    return Section("Checking episodes as they are read", about, targets)


def checking_from_disk(path, shuffle_buffer, seconds):
    """For a store that is larger than memory."""
    with tempfile.TemporaryDirectory() as cache:
        runs = []
        for folder in (cache, None, None, cache):
            evict(path)
            runs += isolated(epochs, path, 8, shuffle_buffer, 1, folder, seconds)
            shutil.rmtree(os.path.join(cache, "epistore"), ignore_errors=True)
    (first, checked), (second, _), (third, _), (fourth, _) = runs
    how = "with a shuffle buffer" if shuffle_buffer else "in a full shuffle"
    return [
        Target(
            f"time with checks / without, {how}", (first + fourth) / (second + third), at_most=1.1
        ),
        Target(f"MB checked a second, {how}", checked / seconds / 1e6),
    ]
