"""Timing one reader at one setting."""

import importlib
import os
import shutil
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from benchmarks.data import Data, size_of, warm
from benchmarks.isolated import PEERS_PYTHON, isolated

_LAPS = 5
# Batches arrive in groups, so a turn counts a multiple of the largest.
_LARGEST_GROUP = 16


@dataclass
class Result:
    name: str
    workers: int | None
    rate: float
    """Windows per second."""
    cpu: float
    """Seconds per window, over all processes."""
    pss: int
    first_batch: float
    disk: int


@dataclass
class Workload:
    data: Data
    window: int
    batch: int
    seconds: float

    def prepare(self, reader):
        """Have the reader write its form of the data, once. Returns where that lies."""
        path = self.data.folder / reader.stores_in
        finished = path.with_name(f"{path.name}.written")
        if reader.stores_in != "flat" and not finished.exists():
            shutil.rmtree(path, ignore_errors=True)
            self._call(write, reader, 0)
            os.sync()  # or the writing would go on during a trial
            finished.touch()
        return path

    def size_of(self, reader):
        return size_of(self.prepare(reader))

    def run(self, name, reader, *workers):
        """The reader's best result over these numbers of workers."""
        path = self.prepare(reader)
        results = []
        for count in workers or [None]:
            warm(path)
            found = self._call(measure, reader, count, self.seconds)
            results.append(Result(name, count, disk=size_of(path), **found))
            print(f"  {name}, workers={count}: {found['rate']:,.0f} windows/s", file=sys.stderr)
        return max(results, key=lambda result: result.rate)

    def in_turns(self, *entries, rounds=3):
        """Each entry's median over some rounds, so that a slow minute hits them all alike."""
        runs = [[self.run(*entry) for entry in entries] for _ in range(rounds)]
        return [sorted(each, key=lambda r: r.rate)[rounds // 2] for each in zip(*runs, strict=True)]

    def _call(self, function, reader, workers, *more):
        python = PEERS_PYTHON if reader.__module__.endswith("lossy_peers") else sys.executable
        spec = (
            reader.__module__,
            reader.__name__,
            self.data.folder,
            self.window,
            self.batch,
            workers,
        )
        return isolated(function, spec, *more, python=python)


@dataclass
class Trial:
    """One reader on one workload. Its first run also finds its best number of workers."""

    workload: Workload
    reader: type
    workers: Sequence[int | None] = (None,)

    def __call__(self):
        best = self.workload.run(self.reader.__name__, self.reader, *self.workers)
        self.workers = [best.workers]
        return best.rate


def median_rates(trials, rounds):
    """Each trial's median over some rounds, so that a slow minute hits them all alike."""
    runs = [{key: trial() for key, trial in trials.items()} for _ in range(rounds)]
    return {key: statistics.median(run[key] for run in runs) for key in trials}


def timed_turns(batches, seconds):
    """Batches a second in each turn. What was prepared between two turns is taken off the clock."""
    while True:
        for duration in (seconds / 4, seconds):
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < duration or count % _LARGEST_GROUP:
                next(batches)
                count += 1
        rate = count / (time.perf_counter() - start)
        time.sleep(seconds / 2)  # for the workers to finish what they were given
        yield rate


def make_reader(spec):
    module, name, folder, *settings = spec
    reader = getattr(importlib.import_module(module), name)(Data(folder), *settings)
    for needed in reader.modules:
        importlib.import_module(needed)
    return reader


def write(spec):
    make_reader(spec).write()


def measure(spec, seconds):
    reader = make_reader(spec)
    start = time.perf_counter()
    batches = reader.batches()
    batch = next(batches)
    first_batch = time.perf_counter() - start

    def lap(duration):
        nonlocal batch  # held while the next is fetched, as in a training loop
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < duration:
            batch = next(batches)
            count += reader.batch
        return count, elapsed

    lap(seconds * 0.75)
    before = _cpu_seconds()
    # Prefetched batches arrive in bursts, so a slow reader gets one long lap.
    count, _ = lap(seconds / _LAPS)
    is_slow = count < 20 * reader.batch
    laps = [lap(2 * seconds)] if is_slow else [lap(seconds / _LAPS) for _ in range(_LAPS)]
    cpu = (_cpu_seconds() - before) / (count + sum(count for count, _ in laps))
    return {
        "rate": statistics.median(count / elapsed for count, elapsed in laps),
        "cpu": cpu,
        "pss": sum(
            getattr(info, "pss", info.uss) for info in _each(psutil.Process.memory_full_info)
        ),
        "first_batch": first_batch,
    }


def _each(ask):
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        try:
            yield ask(process)
        except psutil.NoSuchProcess:
            continue


def _cpu_seconds():
    return sum(sum(times[:4]) for times in _each(psutil.Process.cpu_times))
