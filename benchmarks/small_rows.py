"""Offline and online RL, where a sample is a few floats and the cost is all in the calls."""

import time

import numpy as np

import epistore
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from benchmarks.serving import vector_workload

BATCH = 256


def rl_store(options):
    path = options.work / "rl.zarr"
    if not path.exists():
        ends = np.arange(1000) == 999
        episodes = (
            episode | {"rewards": episode["actions"][:, 0], "terminated": ends}
            for episode in vector_workload(options).data.episodes()
        )
        epistore.ingest(episodes, path)
    return path


def rates_in_turns(contenders, seconds):
    """The median samples per second of each function that yields batches."""
    batches = {name: make() for name, make in contenders.items()}
    laps = {name: [] for name in contenders}
    for _ in range(7):
        for name, each in batches.items():
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < seconds / 5:
                next(each)
                count += BATCH
            laps[name].append(count / (time.perf_counter() - start))
    return {name: float(np.median(rates[2:])) for name, rates in laps.items()}


def in_memory(store):
    """The transitions as plain arrays, as a replay buffer holds them."""
    every = store.transitions()[:]
    keys = {"obs": "observations", "act": "actions", "rew": "rewards", "done": "discount"}
    return {short: every[key] for short, key in (keys | {"next_obs": "next/observations"}).items()}


def in_cpprb(arrays, kind):
    import cpprb

    spec = {key: {"shape": values.shape[1:] or 1} for key, values in arrays.items()}
    buffer = getattr(cpprb, kind)(len(arrays["obs"]), spec)
    buffer.add(**arrays)
    return buffer


def time_transitions(path, seconds):
    import torch

    store = epistore.open(path)
    arrays, random = in_memory(store), np.random.default_rng(0)

    def indexing():
        while True:
            rows = random.integers(len(arrays["obs"]), size=BATCH)
            yield {key: torch.from_numpy(values[rows]) for key, values in arrays.items()}

    def replay():
        buffer = in_cpprb(arrays, "ReplayBuffer")
        while True:
            yield {key: torch.from_numpy(values) for key, values in buffer.sample(BATCH).items()}

    ours = epistore.Loader(store.transitions(), BATCH).forever
    return rates_in_turns({"epistore": ours, "NumPy": indexing, "cpprb": replay}, seconds)


def time_priorities(path, seconds):
    store = epistore.open(path)
    priorities = np.random.default_rng(0).random(BATCH) + 0.1

    def ours():
        samples = store.transitions()
        loader = epistore.Loader(samples, BATCH, numpy=True, weights=np.ones(len(samples)))
        for batch in loader.forever():
            loader.set_weights(batch["window"], priorities)
            yield batch

    def replay():
        buffer = in_cpprb(in_memory(store), "PrioritizedReplayBuffer")
        while True:
            buffer.update_priorities((batch := buffer.sample(BATCH))["indexes"], priorities)
            yield batch

    return rates_in_turns({"epistore": ours, "cpprb": replay}, seconds)


def time_statistics(path, values, width):
    rows = np.random.default_rng(0).random((values // width, width), np.float32)
    store = epistore.ingest([{"embedding": rows}], path, overwrite=True)
    start = time.process_time()
    store.stats("embedding")
    return time.process_time() - start


def statistics(options):
    path, values = options.work / "embedding.zarr", max(2**17, options.scaled(17_000_000))
    narrow, *wide = (isolated(time_statistics, path, values, w) for w in (128, 4096, 65_536))
    targets = [
        Target("seconds at 128 values a step", narrow),
        Target("4,096 values a step / 128", wide[0] / narrow, at_most=3),
        Target("65,536 values a step / 128", wide[1] / narrow, at_most=3),
    ]
    return Section("Statistics", f"`stats` of the same {values:,} floats at three widths.", targets)
