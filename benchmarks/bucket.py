"""Whole epochs from a server that answers late, through a cache of a third of the store."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
from msgspec.structs import replace

import epistore
from benchmarks import footage
from benchmarks.data import size_of, warm
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.slow_server import LATENCY, served
from epistore.format.record import read_record, write_record
from epistore.loading.decoders import Decoders

_EPISODES, _STEPS = 600, 32
_BATCH, _BUFFER_BYTES, _RANKS = 16, 2 * 10**9, 4


def bucket(options):
    work = options.work / "bucket"
    shutil.rmtree(work, ignore_errors=True)
    source = footage.lerobot_source(options, "av1", _EPISODES, _STEPS)
    store = epistore.ingest(source, work / "video.zarr", codec="keep", trust_video=True)
    small = size_of(_small_episodes(work, options).path)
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
        isolated(small_epoch, f"{server.url}/small.zarr", work / "cache-small", options.size)
        fetched = server.take_counts()[1] / small
        targets.append(Target("short raw episodes: bytes fetched / stored", fetched, at_most=1.2))
        for name, what in (("new", ""), ("released", ", as 0.1 wrote them")):
            seconds = isolated(opening, f"{server.url}/{name}.zarr", work / f"cache-{name}")
            targets.append(Target(f"opening {parts} parts{what}: s", seconds))
            targets.append(Target("its requests", server.take_counts()[0]))
    about = (
        f"{len(store)} episodes of {_STEPS} steps, kept AV1 of 640x480 "
        f"({size / 1e6:,.0f} MB), from a loopback server that waits {LATENCY * 1e3:.0f} ms before "
        f"each answer. Two frames a window, batch {_BATCH} per rank. The ranks share a cache of a "
        "third of the store, which starts empty, and have 2 GB of shuffle buffer between them. "
        "The short raw episodes are 2,000 of 50 frames of 32x32, 4 a window in batches of 64, with "
        "100 MB of cache and 20 MB of buffer."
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
    frames, submit = 0, Decoders.submit

    def counted(decoders, values, reads):
        nonlocal frames
        frames += sum(read.slots.rows.size for read in reads)
        return submit(decoders, values, reads)

    with mock.patch.object(Decoders, "submit", counted):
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


def _small_episodes(work, options):
    """Raw episodes so short that a lane's runs keep crossing from one into the next."""
    random = np.random.default_rng(0)
    frames = (
        random.integers(256, size=(50, 32, 32, 3), dtype=np.uint8)
        for _ in range(options.scaled(2000))
    )
    return epistore.ingest(
        ({"frames/top": each} for each in frames), work / "small.zarr", codec="raw"
    )


def small_epoch(url, cache, size):
    store = epistore.open(url, cache=cache, cache_size=round(size * 10**8))
    for _ in epistore.Loader(store.windows(4), 64, shuffle_buffer=round(size * 2e7), numpy=True):
        pass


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
