"""Subtasks, messages, scores and depth units: in from a LeRobot folder, and back out."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import epistore
from epistore.cli.app import app
from tests.lerobot.folders import Folder
from tests.sources.builders.lerobot import png, write_table
from tests.sources.videos import write_video

FPS, LENGTH = 10, 6
DEPTH = "observation.images.depth"
CALL = {"type": "function", "function": {"name": "say", "arguments": {"text": "héllo"}}}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def write_source(root, features=None, info=None, episodes=2, **columns):
    """Each episode has these columns, beside those that every dataset has."""
    steps = {"action": np.ones(LENGTH, "f4"), "frame_index": range(LENGTH)}
    steps |= {"timestamp": np.arange(LENGTH, dtype="f4") / FPS, "task_index": [0] * LENGTH}
    tables = [
        pa.table(
            steps
            | {"episode_index": [n] * LENGTH, "index": np.arange(LENGTH) + n * LENGTH}
            | columns
        )
        for n in range(episodes)
    ]
    write_table(root / "data/chunk-000/file-000.parquet", pa.concat_tables(tables))
    write_table(root / "meta/tasks.parquet", pa.table({"task": ["open", "close"]}))
    declared = {"codebase_version": "v3.0", "fps": FPS, "features": features or {}}
    (root / "meta/info.json").write_text(json.dumps(declared | (info or {})))


def said(style, content, seconds):
    return {"role": "assistant", "content": content, "style": style, "timestamp": seconds}


def write_language(root, **columns):
    lasting = [said("subtask", *pair) for pair in [("reach", 0.0), ("lift", 0.2), ("drop", 0.5)]]
    lasting += [said("task_aug", "undo it", 0.0), said("task_aug", "unlock it", 0.0)]
    events = [[{"role": "assistant", "tool_calls": [CALL]}] * (at == 3) for at in range(LENGTH)]
    language = {"language_persistent": [lasting] * LENGTH, "language_events": events}
    features = {key: {"dtype": "language", "shape": [1]} for key in language}
    write_source(root, features, {"tools": [CALL]}, **language, **columns)


def active(row, style):
    """By LeRobot's rule: the messages with the latest time up to the step's."""
    past = [m for m in row["language_persistent"] if m["timestamp"] <= row["timestamp"]]
    past = [message for message in past if message["style"] == style]
    return [m["content"] for m in past if m["timestamp"] == max(m["timestamp"] for m in past)]


@pytest.mark.parametrize("fps", [None, 25])
@pytest.mark.parametrize("cut", [slice(None), slice(1, 4), slice(3, 5)])
def test_messages_stay_with_their_steps(source, path, out, cut, fps):
    write_language(source)
    subtasks = ["reach", "reach", "lift", "lift", "lift", "drop"]
    assert epistore.ingest(source, path).read(0)["subtask"].tolist() == subtasks
    epistore.edit(path, trim={0: cut})
    folder = Folder(epistore.export(path, out, fps=fps))
    rows = [row for row in folder.rows if row["episode_index"] == 0]
    assert [active(row, "subtask") for row in rows] == [[text] for text in subtasks[cut]]
    assert {tuple(active(row, "task_aug")) for row in rows} == {("undo it", "unlock it")}
    assert len(rows[0]["language_persistent"]) == len(set(subtasks[cut])) + 2
    calls = [[json.loads(m["tool_calls"][0]) for m in row["language_events"]] for row in rows]
    assert calls == [[CALL] * (at == 3) for at in range(LENGTH)[cut]]
    declared = {key: each["dtype"] for key, each in folder.info["features"].items()}
    assert declared["language_persistent"] == declared["language_events"] == "language"
    assert not {"subtask", "subtask_index"} & declared.keys()
    assert folder.info["tools"] == [CALL]


@pytest.mark.parametrize("version", ["3.0", "2.1"])
@pytest.mark.parametrize("origin", ["none", "messages", "index"])
def test_labelled_subtasks_and_tasks_go_out_and_come_back(
    source, path, out, origin, version, monkeypatch
):
    monkeypatch.setattr("epistore.integrations.lerobot.tasks._BLOCK_STEPS", 4)
    if origin == "messages":
        write_language(source)
    elif origin == "index":
        write_source(source, subtask_index=[0, 0, 1, 1, 1, 1])
        write_table(source / "meta/subtasks.parquet", pa.table({"subtask": ["reach", "lift"]}))
    else:
        write_source(source)
    before = epistore.ingest(source, path).read(1).get("subtask", [""] * LENGTH)
    subtasks = [before[0], "look", "look", *before[3:]]
    tasks = ["open"] * 4 + ["wipe"] * 2
    epistore.edit(path, labels={1: {"subtask": [(1, 3, "look")], "task": [(4, 6, "wipe")]}})
    dataset = epistore.lerobot_dataset(path)
    items = dataset[LENGTH:]
    assert [(item["task"], item["subtask"]) for item in items] == [
        *zip(tasks, subtasks, strict=True)
    ]
    assert [dataset.meta.subtasks[int(item["subtask_index"])] for item in items] == subtasks

    folder = Folder(epistore.export(path, out, version=version))
    assert [folder.item(LENGTH + at)["task"] for at in range(LENGTH)] == tasks
    assert folder.episodes[1]["tasks"] == ["open", "wipe"]
    is_index = origin == "index" or version == "2.1"
    assert ("subtask_index" in folder.info["features"]) == is_index
    if not is_index:
        assert ["".join(active(row, "subtask")) for row in folder.rows[LENGTH:]] == subtasks
    again = epistore.ingest(out, out.with_suffix(".zarr")).read(1)
    assert (again["task"].tolist(), again["subtask"].tolist()) == (tasks, subtasks)


def test_merged_subtasks_are_numbered_apart(tmp_path, path):
    for name in "ab":
        write_source(tmp_path / name, episodes=1, subtask_index=[0, 0, 0, 1, 1, 1])
        texts = pa.table({"subtask": [f"{name}0", f"{name}1"]})
        write_table(tmp_path / name / "meta/subtasks.parquet", texts)
        epistore.ingest(tmp_path / name, tmp_path / f"{name}.zarr")
    dataset = epistore.lerobot_dataset(epistore.merge([*tmp_path.glob("*.zarr")], path))
    assert [int(item["subtask_index"]) for item in dataset] == np.arange(4).repeat(3).tolist()


def write_score(root, frames=(1, 3, 4), first_index=LENGTH):
    """Of the second episode alone."""
    keys = {"index": np.add(frames, first_index), "episode_index": [1] * 3, "frame_index": frames}
    table = pa.table(keys | {"progress": np.float32([0.1, 0.5, 0.9]), "stage": [7, 8, 9]})
    marks = {"format": "lerobot.scores", "schema_version": "1", "info": '{"model": "m"}'}
    marks["dataset"] = '{"repo_id": "lab/set", "total_episodes": 2, "total_frames": 12}'
    marks = {f"lerobot.scores.{key}": value for key, value in marks.items()}
    write_table(root / "scores/sarm.parquet", table.replace_schema_metadata(marks))


def test_scores_are_fields_and_go_back_as_files(source, path, out, caplog):
    write_source(source)
    write_score(source)
    write_table(source / "scores/other.parquet", pa.table({"x": [1]}))
    store = epistore.ingest(source, path)
    assert "other.parquet is not a score file" in caplog.text
    steps, nan = store.read(1), np.nan
    progress = np.float32([nan, 0.1, nan, 0.5, 0.9, nan])
    np.testing.assert_array_equal(steps["scores/sarm/progress"], progress, strict=True)
    assert steps["scores/sarm/stage"].tolist() == [0, 7, 0, 8, 9, 0]
    assert np.flatnonzero(steps["scores/sarm/is_scored"]).tolist() == [1, 3, 4]
    assert not store.read(0)["scores/sarm/is_scored"].any()
    epistore.verify(path, source)

    epistore.edit(path, trim={1: slice(2, None)}, attrs={0: {"rejected": True}})
    arguments = ["export", str(path), str(out), "--drop-rejected", "--repo-id", "me/cut"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    table = pq.read_table(out / "scores/sarm.parquet")
    keys = {"index": [1, 2], "episode_index": [0, 0], "frame_index": [1, 2]}
    assert table.to_pydict() == keys | {"progress": progress[3:5].tolist(), "stage": [8, 9]}
    marks = table.schema.metadata
    totals = {"total_episodes": 1, "total_frames": 4}
    assert json.loads(marks[b"lerobot.scores.dataset"]) == {"repo_id": "me/cut", **totals}
    assert json.loads(marks[b"lerobot.scores.info"]) == {"model": "m"}
    assert not any("sarm" in key for key in Folder(out).info["features"])


@pytest.mark.parametrize(
    "stale", [{"frames": (1, 3, 6)}, {"frames": (1, 1, 2)}, {"first_index": 0}]
)
def test_a_score_of_other_steps_is_refused(source, path, stale):
    write_source(source)
    write_score(source, **stale)
    with pytest.raises(epistore.EpistoreError, match="sarm.parquet: its rows.*--drop scores/sarm"):
        epistore.ingest(source, path)
    assert not any(
        "sarm" in name
        for name in epistore.ingest(source, path, drop="scores/sarm", overwrite=True).fields
    )


@pytest.mark.parametrize(
    ("kind", "unit", "exported", "millimetres"),
    [
        ("video", "mm", "m", 1500),
        ("image", "mm", "mm", 1500),
        ("image", "m", "m", 1_500_000),
        ("image", None, None, 1500),
    ],
)
def test_depth_keeps_its_unit(source, path, out, kind, unit, exported, millimetres):
    codes = np.full((LENGTH, 32, 32), 1500, np.uint16)
    info = {"is_depth_map": True, "depth_unit": unit}
    info |= {"video.depth_min": 0, "video.depth_max": 4.095, "video.use_log": False}
    images = {DEPTH: [{"bytes": png(each), "path": None} for each in codes]}
    features = {DEPTH: {"dtype": kind, "shape": [32, 32, 1], "info": info}}
    write_source(source, features, episodes=1, **images if kind == "image" else {})
    if kind == "video":
        file = source / f"videos/{DEPTH}/chunk-000/file-000.mp4"
        lossless = {"x265-params": "lossless=1:log-level=none"}
        write_video(file, codes, codec="libx265", pixels="gray12le", **lossless)
    store = epistore.ingest(source, path)
    folder = Folder(epistore.export(store, out))
    assert folder.info["features"][DEPTH]["info"].get("depth_unit") == exported
    assert folder.column(DEPTH) * (1e3 if exported == "m" else 1) == pytest.approx(millimetres)
    for options, expected in [({}, 1), ({"depth_output_unit": "m"}, 1e-3 if unit else 1)]:
        dataset = epistore.lerobot_dataset(store, **options)
        assert dataset[0][DEPTH].numpy() == pytest.approx(millimetres * expected)
        assert dataset.meta.stats[DEPTH]["mean"] == pytest.approx(millimetres * expected)
