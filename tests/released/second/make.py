"""How the files here were made: `python -m tests.released.second.make`, at commit 01addc8."""

import importlib
import json
import os
import shutil
import tarfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

import epistore
from tests.released.make import stop_after_one_task
from tests.released.second import cases
from tests.sources.builders.lerobot import write_table
from tests.sources.videos import write_video

FORMATS = "episode_npz lerobot maniskill mcap robomind robotwin table trajectories"
CODECS = {"lerobot": "keep", "lerobot_tasks": "keep"}
DIMENSIONS = ["x", "y", "z", "rx", "ry", "rz", "force", "grip"]
TRANSFORMS = {
    "relative": epistore.Relative,
    "relative_pose": epistore.Relative,
    "normalizer": epistore.Normalizer,
    "per_offset": epistore.Normalizer,
}


def write_lerobot(folder, *, language=False, upside_down=False):
    """Tasks and subtasks change within episodes. With `language` the subtasks are messages."""
    camera = "observation.images.top"
    numbers = zip(cases.TASK_INDICES, cases.SUBTASK_INDICES, strict=True)
    for episode, (tasks, subtasks) in enumerate(numbers):
        steps = np.arange(len(tasks))
        columns = {
            "action": list(np.stack([steps, steps + 100 * episode], axis=1).astype("f4")),
            "timestamp": (steps / 10).astype("f4"),
            "frame_index": steps,
            "episode_index": np.full(len(steps), episode),
            "task_index": tasks,
        }
        if language:
            starts = np.flatnonzero(np.diff(subtasks, prepend=-1)).tolist()
            message = {"role": "assistant", "style": "subtask"}
            messages = [
                message | {"content": cases.SUBTASKS[subtasks[at]], "timestamp": at / 10}
                for at in starts
            ]
            columns["language_persistent"] = [messages] * len(steps)
        else:
            columns["subtask_index"] = subtasks
        write_table(folder / f"data/chunk-000/episode_{episode:06d}.parquet", pa.table(columns))
        video = folder / f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4"
        write_video(video, cases.pictures(episode, len(steps)), g="5", bf="2", qp="10")
        if upside_down:
            data = bytearray(video.read_bytes())
            matrix = data.rindex(b"tkhd") + 44
            data[matrix : matrix + 4] = data[matrix + 16 : matrix + 20] = b"\xff\xff\0\0"
            video.write_bytes(data)
    features = {
        camera: {"dtype": "video", "shape": [32, 48, 3]},
        "action": {"dtype": "float32", "shape": [2], "names": ["x", "y"]},
    }
    if language:
        features["language_persistent"] = {"dtype": "language", "shape": [1]}
    else:
        listed = {"subtask_index": range(len(cases.SUBTASKS)), "subtask": cases.SUBTASKS}
        write_table(folder / "meta/subtasks.parquet", pa.table(listed))
    (folder / "meta").mkdir(exist_ok=True)
    info = {"codebase_version": "v2.1", "fps": 10, "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info))
    lines = [json.dumps({"task_index": i, "task": task}) for i, task in enumerate(cases.TASKS)]
    (folder / "meta/tasks.jsonl").write_text("\n".join(lines) + "\n")


def record(path, codec):
    """The last episode is interrupted, and so is incomplete."""
    lengths, random = (31, 1, 44, 17, 38, 26), np.random.default_rng(0)
    names = {"states": DIMENSIONS, "actions": DIMENSIONS[:2] + DIMENSIONS[-1:]}
    with epistore.Writer(path, codec=codec, fps=10, names=names) as writer:
        for number, length in enumerate(lengths):
            frames = cases.pictures(number, length + 1)
            states = random.integers(1, 64, (length + 1, 8)).astype("f4") / 8
            attrs = {"task": cases.TASKS[number % 3]}
            with suppress(KeyboardInterrupt), writer.episode(attrs) as episode:
                for step in range(length):
                    seen = {"frames/top": frames[step], "states": states[step]}
                    ended = step == length - 1 and number % 2 == 0
                    done = {"actions": states[step + 1, :3], "rewards": step / 4}
                    episode.add(seen | done | {"terminated": ended, "note": f"step {step} ✓"})
                if number == len(lengths) - 1:
                    raise KeyboardInterrupt
                episode.final = {"frames/top": frames[-1], "states": states[-1]}


def make_stores(root):
    for name, options in {
        "tasks": {},
        "tasks_trimmed": {},
        "language": {"language": True},
        "upside_down": {"upside_down": True},
    }.items():
        write_lerobot(root / "sources" / name, **options)
        epistore.ingest(root / "sources" / name, root / name, codec="keep", workers=1)
    shutil.rmtree(root / "sources")
    epistore.edit(root / "tasks_trimmed", trim=cases.TRIMS)
    for name, codec in {"recorded": "h264", "edited": "h264", "jpeg": "jpeg"}.items():
        record(root / name, codec)
    epistore.compact(root / "jpeg")
    epistore.merge([root / "tasks", root / "tasks_trimmed"], root / "merged")
    epistore.compact(root / "merged", drop=[1])
    for name in ("jpeg", "merged"):
        epistore.clean(root / name)
    # This one is not cleaned, so it has retired parts.
    epistore.add_field(root / "edited", "speed", lambda episode: episode["actions"][:, 0] * 2)
    epistore.edit(
        root / "edited",
        attrs={1: {"success": True}},
        trim={0: slice(4, None), 2: slice(5, 31)},
        rename={"states": "observations"},
        drop_fields=["note"],
        fps=20,
        names={"actions": ["a", "b", "c"]},
    )


def save_transforms(root):
    store = epistore.open(root / "recorded")
    relative = epistore.Relative({"actions": "states"}, dims=["x", "y"]).for_fields(store.fields)
    relative.save(root / "relative.json")
    pose = epistore.Relative({"states": "states"}, dims=range(6), pose="rotation_vector")
    pose.save(root / "relative_pose.json")
    chunks = store.windows({"states": [-1, 0], "actions": 4}, pad="edge").map(relative)
    methods = {"actions": "quantile", "states": "zscore"}
    epistore.Normalizer.fit(chunks, methods, clip=True).save(root / "normalizer.json")
    epistore.Normalizer.fit(chunks, methods, per_offset=True).save(root / "per_offset.json")
    batch = store.windows({"states": [-1, 0], "actions": 4}, pad="edge")[[0, 7, 40, 100]]
    np.savez(root / "batch.npz", **batch)
    for name, kind in TRANSFORMS.items():
        np.savez(root / f"{name}.npz", **kind.load(root / f"{name}.json")(batch))


def save_states(root):
    """Each state lies six batches before the end of the second epoch."""
    saved = {}
    for name, case in cases.loaders(root).items():
        loader = cases.loader(*case, seed=7)
        loader.set_epoch(1)
        list(islice(loader, len(loader) - 6))
        state = loader.state_dict()
        resumed = cases.loader(*case)
        resumed.load_state_dict(state)
        saved[name] = {"state": state, "batches": list(islice(resumed.forever(), 12))}
    cases.STATES.write_text(json.dumps(saved) + "\n")


def make_ingests(root):
    task = importlib.import_module("epistore.ingesting.task").Task
    for format in [*FORMATS.split(), "lerobot_tasks"]:
        source = root / format / "source"
        source.mkdir(parents=True)
        if format == "lerobot_tasks":
            write_lerobot(source)
        else:
            importlib.import_module(f"tests.sources.builders.{format}").build(source)
        for file in source.rglob("*"):
            os.utime(file, (1_700_000_000, 1_700_000_000))
        options = {"codec": CODECS.get(format, "auto"), "workers": 1}
        with mock.patch("epistore.ingesting.plan.MIN_TASK_BYTES", 1):
            epistore.ingest(source, root / format / "finished", **options)
            epistore.ingest(source, root / format / "first_episode", limit=1, **options)
            stop_after_one_task(task, source, root / format / "unfinished", **options)


def pack(root, path):
    with tarfile.open(path, "w:xz") as archive:
        archive.add(root, ".")


if __name__ == "__main__":
    root = Path(cases.INGESTED_AT)
    shutil.rmtree(root, ignore_errors=True)
    make_stores(root)
    stores = sorted(path.name for path in root.iterdir())
    pinned = {name: cases.contents(epistore.open(root / name)) for name in stores}
    cases.CONTENTS.write_text(json.dumps(pinned) + "\n")
    save_transforms(root)
    save_states(root)
    pack(root, cases.STORES)
    shutil.rmtree(root)
    make_ingests(root)
    pack(root, cases.INGESTS)
