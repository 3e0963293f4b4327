"""Labels, attrs and ids in a store of many episodes."""

import shutil
import time

import numpy as np

import epistore
from benchmarks.report import Section, Target
from epistore.format import disk

_STEPS = 20
_MARKS = 300


def labels(options):
    count = options.scaled(100_000)
    many, tenth = (made(options.work / f"labels-{n}.zarr", n) for n in (count, count // 10 + 1))
    million = options.work / "labels-merged.zarr"
    shutil.rmtree(million, ignore_errors=True)
    epistore.merge([many] * 10, million)
    naming = [seconds(lambda path=path: epistore.open(path).ids) for path in (many, million)]
    splitting = seconds(lambda: epistore.open(million).split())

    ids, size = epistore.open(many).ids, disk.size(many)
    chosen = [ids[n] for n in np.random.default_rng(0).integers(0, count, options.scaled(_MARKS))]
    marks = [{"labels": {id: marked(n)}} for n, id in enumerate(chosen)]
    marks += [{"attrs": {id: {"rejected": True}}} for id in chosen[::3]]
    times = [seconds(lambda mark=mark: epistore.edit(many, **mark)) for mark in marks]
    growth = (disk.size(many) - size) / len(marks)

    def label_all(path):
        episodes = len(epistore.open(path))
        everyone = {n: marked(n) for n in range(episodes)}
        return seconds(lambda: epistore.edit(path, labels=everyone)) / episodes

    few, every = label_all(tenth), label_all(many)
    targets = [
        Target("the first label, which makes the field: s", times[0], at_most=0.3),
        Target("label one episode, by id, the slowest: s", max(times[: len(chosen)]), at_most=0.3),
        Target("set one attr, by id, the slowest: s", max(times[len(chosen) :]), at_most=0.3),
        Target("growth of the store: bytes a mark", growth),
        Target("label all episodes: s", every * count),
        Target("that, per episode / with a tenth of the episodes", every / few, at_most=1.5),
        Target("open and list the ids: s", naming[0]),
        Target("that for ten copies of the store, merged: s", naming[1]),
        Target("open and split those: s", splitting),
    ]
    about = (
        f"{count:,} episodes of {_STEPS} steps in one part. A label sets a text field and masks. "
        f"{len(marks)} marks are committed one by one."
    )
    return Section("Labels", about, targets)


def made(path, count):
    values = np.random.default_rng(0).random((count, _STEPS, 2), np.float32)
    shutil.rmtree(path, ignore_errors=True)
    episodes = ({"actions": each, "attrs": {"task": "push the block"}} for each in values)
    return epistore.ingest(episodes, path).path


def marked(number):
    return {"subtask": [(5, 15, f"grasp {number % 7}")], "masks": [(0, 3, False)]}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
