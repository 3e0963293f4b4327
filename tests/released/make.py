"""How the files here were made: `python -m tests.released.make`, with commit ed0a2ae installed."""

import importlib
import json
import os
import shutil
import tarfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest import mock

import epistore
from tests.format.every_kind import FROZEN
from tests.released import cases

FORMATS = (
    "aloha d3rlpy d4rl episode_npz flat_npz lerobot maze minari pusht replay_buffer rlds rllib "
    "robomimic stable_worldmodel trajectories"
)


def save_states():
    saved = {}
    for name, dataset in cases.datasets().items():
        loader = cases.loader(dataset, seed=7)
        next(iter(loader))
        next(iter(loader))  # one batch into the second epoch
        state = loader.state_dict()
        saved[name] = {"state": state, "batches": list(islice(loader.forever(), 12))}
    cases.STATES.write_text(json.dumps(saved) + "\n")


def save_ingests():
    task = importlib.import_module("epistore.writing.task").Task
    root = Path(cases.INGESTED_AT)
    shutil.rmtree(root, ignore_errors=True)
    for format in FORMATS.split():
        source = root / format / "source"
        source.mkdir(parents=True)
        importlib.import_module(f"tests.sources.builders.{format}").build(source)
        for file in source.rglob("*"):
            os.utime(file, (1_700_000_000, 1_700_000_000))
        with mock.patch("epistore.writing.plan.MIN_TASK_BYTES", 1):
            epistore.ingest(source, root / format / "finished", workers=1)
            epistore.ingest(source, root / format / "first_episode", limit=1, workers=1)
            stop_after_one_task(task, source, root / format / "unfinished", workers=1)
    with tarfile.open(cases.INGESTS, "w:xz") as archive:
        archive.add(root, ".")


def stop_after_one_task(task, source, path, **options):
    run, started = task.run, []

    def once(self, tick):
        started.append(self)
        if len(started) > 1:
            raise KeyboardInterrupt
        return run(self, tick)

    with mock.patch.object(task, "run", once), suppress(KeyboardInterrupt):
        epistore.ingest(source, path, **options)
        shutil.rmtree(path)  # this source is a single task


if __name__ == "__main__":
    save_states()
    save_ingests()
    epistore.Normalizer.fit(epistore.open(FROZEN), cases.METHODS).save(cases.NORMALIZER)
