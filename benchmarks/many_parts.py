"""A cluster's ingest, simulated with tiny parts: does any step grow faster than the store?"""

import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np

import epistore
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target
from epistore.ingesting import plan
from epistore.ingesting.settings import Settings
from epistore.writing.transaction import Transaction

_EPISODES_PER_PART = 100
# Linear is 10. The rest allows for noise, and quadratic would be 100.
_LINEAR = 15


def many_parts(options):
    parts = options.scaled(500)
    few, many = (isolated(lifetime, options.work / "parts", count) for count in (parts, 10 * parts))
    targets = []
    for step, seconds in many.items():
        targets += [
            Target(f"{step}: s", seconds),
            Target("that / at a tenth of the size", seconds / few[step], at_most=_LINEAR),
        ]
    episodes = 10 * parts * _EPISODES_PER_PART
    about = f"{10 * parts:,} files become {10 * parts:,} parts of {episodes:,} tiny episodes."
    return Section("Many parts", about, targets)


def lifetime(folder, parts):
    """The seconds of each step from source files to a batch."""
    folder, seconds = Path(folder), {}
    source, root = folder / "source", folder / "store.zarr"
    shutil.rmtree(folder, ignore_errors=True)
    _write_source(source, parts)

    def timed(step, work, runs=3):
        laps = []
        for _ in range(runs):
            start = time.perf_counter()
            result = work()
            laps.append(time.perf_counter() - start)
        seconds[step] = min(laps)
        return result

    with mock.patch.multiple(plan, MIN_TASK_BYTES=1, _MAX_TASK_BYTES=1):
        timed("plan", lambda: plan.make_plan(source, Settings(), folder).receipt())
        timed("the whole ingest, with its commits", lambda: epistore.ingest(source, root), runs=1)
    with Transaction(root, create=False) as transaction:
        if len(transaction.record.parts) != parts:
            raise SystemExit(f"the simulation made {len(transaction.record.parts)} parts")
        timed("one commit", lambda: transaction.commit(transaction.record))
    timed("open", lambda: epistore.open(root))
    timed("open and touch every part", lambda: _batch_of_all_parts(root))
    timed("merge", lambda: epistore.merge([root], folder / "merged.zarr"), runs=1)
    shutil.rmtree(folder)
    return seconds


def _write_source(source, files):
    source.mkdir(parents=True)
    steps = np.arange(2 * _EPISODES_PER_PART, dtype=np.float32)[:, None]
    for number in range(files):
        ends = steps[:, 0] % 2 == 1
        np.savez(source / f"{number}.npz", observations=steps, actions=steps, terminals=ends)


def _batch_of_all_parts(root):
    windows = epistore.open(root).windows(2)
    return windows[np.arange(0, len(windows), 2 * _EPISODES_PER_PART)]
