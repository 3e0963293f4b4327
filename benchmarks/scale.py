"""Many episodes, and many batches."""

import time
from itertools import islice

import numpy as np
import psutil

import epistore
from benchmarks import ours
from benchmarks.data import warm
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.serving import vector_workload
from benchmarks.trial import make_reader

_STEPS = ("open", "windows", "first batch")


def scale(options):
    count = options.scaled(100_000)
    stores = {name: options.work / f"{name}.zarr" for name in ("long", "short", "tenfold")}
    if not stores["tenfold"].exists():
        for name, length in (("long", 1000), ("short", 100)):
            episodes = ({"actions": np.zeros(length, np.int8)} for _ in range(count))
            epistore.ingest(episodes, stores[name], overwrite=True)
        epistore.merge([stores["long"]] * 10, stores["tenfold"])
    warm(stores["long"])
    long, short, tenfold = (
        np.median([isolated(first_batch, path) for _ in range(options.rounds)], axis=0)
        for path in stores.values()
    )
    targets = [
        Target("open and first batch: s", sum(long[:3]), at_most=1),
        Target("private memory for that: bytes per episode", long[3] / count),
        Target(
            "that memory / with a tenth of the windows per episode", long[3] / short[3], at_most=1.2
        ),
        Target("open and first batch at ten times the episodes: s", sum(tenfold[:3])),
        *(
            Target(f"{step}: time at ten times the episodes / time", tenfold[at] / long[at])
            for at, step in enumerate(_STEPS)
        ),
    ]
    workload = vector_workload(options)
    workload.prepare(ours.Stock)
    spec = ours.Stock.__module__, "Stock", workload.data.folder, 20, 256, 2
    growth = isolated(worker_growth, spec, max(200, options.scaled(10_000)))
    targets.append(
        Target("DataLoader workers' memory at batch 10,000 / at batch 100", growth, at_most=1.1)
    )
    return Section("Scale", f"{count:,} episodes of 1,000 steps.", targets)


def private_memory(process):
    info = process.memory_info()
    return info.rss - getattr(info, "shared", 0)


def first_batch(path):
    before, times = private_memory(psutil.Process()), [time.perf_counter()]
    store = epistore.open(path)
    times.append(time.perf_counter())
    windows = store.windows(16)
    times.append(time.perf_counter())
    next(iter(epistore.Loader(windows, 256, numpy=True)))
    times.append(time.perf_counter())
    return [*np.diff(times), private_memory(psutil.Process()) - before]


def worker_growth(spec, count):
    reader = make_reader(spec)
    store = reader.store()
    windows = reader.windows(store.select(np.tile(np.arange(len(store)), 3)))  # one epoch is enough
    batches, sizes = reader.from_dataloader(windows), []
    for more in (100, count - 100):
        for _ in islice(batches, more):
            pass
        sizes.append(sum(map(private_memory, psutil.Process().children())))
    return sizes[1] / sizes[0]
