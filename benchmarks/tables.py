"""Ingest of a table of steps in each container, against its library's plain read."""

import base64
import json
import os
import pickle
import shutil
import statistics
from pathlib import Path

import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.ingesting import ingest, timed
from benchmarks.isolated import isolated
from benchmarks.report import Section, Target

EPISODE_STEPS = 1000


def tables(options):
    folder, targets = options.work / "tables", []
    for name, (suffix, write, _, episodes) in CONTAINERS.items():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        whole, tenth = (folder / f"{size}{suffix}" for size in ("whole", "tenth"))
        count = options.scaled(episodes)
        write(whole, steps := _steps(count))
        write(tenth, _steps(max(1, count // 10)))
        runs = [(*_run(whole), isolated(read, name, whole)[0]) for _ in range(options.rounds)]
        writing = statistics.median(write_and_sync(folder / "raw", steps) for _ in runs)
        own, memory, plain = map(statistics.median, zip(*runs, strict=True))
        goal = 0.7 if name in ("HDF5", "pickle", "Parquet") else None
        targets += [
            Target(f"{name}: thousand steps/s", count * EPISODE_STEPS / own / 1e3),
            Target(f"{name}: speed / that of the plain read", plain / own),
            Target(f"{name}: speed / that of read, write and sync", (plain + writing) / own, goal),
        ]
        if name != "pickle":  # which can only be loaded whole
            growth = memory / _run(tenth)[1]
            targets.append(Target(f"{name}: peak memory / that at a tenth", growth, at_most=1.5))
        if name == "Parquet":
            for file, size in ((whole, count), (tenth, max(1, count // 10))):
                write(file, _interleaved(_steps(size)))
            seconds, memory = _run(whole)
            name += ", interleaved ids"
            targets += [
                Target(f"{name}: thousand steps/s", count * EPISODE_STEPS / seconds / 1e3),
                Target(
                    f"{name}: peak memory / that at a tenth", memory / _run(tenth)[1], at_most=1.5
                ),
            ]
    shutil.rmtree(folder)
    about = (
        "Steps of 17 observed numbers and 6 actions, from the page cache. Both sides have one "
        "process and one decoding thread. Ingest includes its checks, its writing and the sync. "
        "The plain read of HDF5 or a pickle is a bare copy, so a second ratio adds to the read a "
        "plain write and sync of the same arrays. With interleaved ids, the rows of 64 episodes "
        "take turns."
    )
    return Section("Ingest of tables", about, targets)


def _run(file):
    shutil.rmtree(file.with_name("store"), ignore_errors=True)
    return isolated(ingest, file, file.with_name("store"), 1)


def _interleaved(steps):
    """As 64 environments log them side by side."""
    episode, step = np.divmod(np.arange(len(steps["dones"])), EPISODE_STEPS)
    order = np.lexsort((episode, step, episode // 64))
    return {key: rows[order] for key, rows in (steps | {"episode_id": episode, "t": step}).items()}


def read(name, file):
    return timed(lambda: CONTAINERS[name][2](file))


def write_and_sync(file, steps):
    def write():
        with file.open("wb") as stream:
            for rows in steps.values():
                rows.tofile(stream)
            os.fsync(stream.fileno())

    file.unlink(missing_ok=True)
    return timed(write)[0]


def _steps(episodes):
    rng, rows = np.random.default_rng(0), episodes * EPISODE_STEPS
    return {
        "states": rng.random((rows, 17), np.float32),
        "actions": rng.random((rows, 6), np.float32),
        "rewards": rng.random(rows, np.float32),
        "dones": np.arange(1, rows + 1) % EPISODE_STEPS == 0,
    }


def _columns(steps):
    columns = {}
    for key, rows in steps.items():
        columns |= {f"{key}_{n}": c for n, c in enumerate(rows.T)} if rows.ndim > 1 else {key: rows}
    return pa.table(columns)


def _write_hdf5(file, steps):
    with h5py.File(file, "w") as root:
        root.update(steps)


def _read_hdf5(file):
    with h5py.File(file) as root:
        return [array[:] for array in root.values()]


def _write_lines(file, rows):
    with file.open("w") as stream:
        stream.writelines(f"{json.dumps(row)}\n" for row in rows)


def _write_json_lines(file, steps):
    rows = zip(*(values.tolist() for values in steps.values()), strict=True)
    _write_lines(file, (dict(zip(steps, row, strict=True)) for row in rows))


def _write_rllib(file, steps):
    def row(t):
        packed = lz4.frame.compress(pickle.dumps(steps["states"][t : t + 1], 5))
        lists = {key: steps[key][t : t + 1].tolist() for key in ("actions", "rewards", "dones")}
        known = {"type": "SampleBatch", "eps_id": [t // EPISODE_STEPS]}
        return known | {"obs": base64.b64encode(packed).decode()} | lists

    _write_lines(file, map(row, range(len(steps["dones"]))))


def _read_rllib(file):
    """What RLlib's `JsonReader` does for each line, before it builds a batch."""
    with open(file) as stream:
        for row in map(json.loads, stream):
            pickle.loads(lz4.frame.decompress(base64.b64decode(row.pop("obs"))))
            for values in row.values():
                np.array(values)


# The suffix, the writer, the library's plain read, and the number of episodes.
CONTAINERS = {
    "npz, compressed": (
        ".npz",
        lambda file, steps: np.savez_compressed(file, **steps),
        lambda file: dict(np.load(file)),
        500,
    ),
    "HDF5": (".h5", _write_hdf5, _read_hdf5, 2000),
    "pickle": (
        ".pkl",
        lambda file, steps: file.write_bytes(pickle.dumps(steps)),
        lambda file: pickle.loads(Path(file).read_bytes()),
        2000,
    ),
    "Parquet": (
        ".parquet",
        lambda file, steps: pq.write_table(_columns(steps), file),
        lambda file: pq.read_table(file, use_threads=False),
        2000,
    ),
    "CSV": (
        ".csv",
        lambda file, steps: pyarrow.csv.write_csv(_columns(steps), file),
        lambda file: pyarrow.csv.read_csv(file, pyarrow.csv.ReadOptions(use_threads=False)),
        300,
    ),
    "JSON Lines": (
        ".jsonl",
        _write_json_lines,
        lambda file: pyarrow.json.read_json(file, pyarrow.json.ReadOptions(use_threads=False)),
        100,
    ),
    "RLlib, one step a line": (".json", _write_rllib, _read_rllib, 50),
}
