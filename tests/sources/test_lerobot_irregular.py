"""LeRobot datasets as recorders and annotators really leave them."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epistore
from epistore.core.errors import SourceError
from epistore.core.rows import to_array
from epistore.io.listing import Listing
from epistore.sources.formats.lerobot import LeRobot
from epistore.sources.source import Request
from tests.expected import assert_holds, assert_same
from tests.sources.builders.lerobot import CAMERA, FPS, LENGTHS, png, write_dataset, write_table
from tests.sources.test_lerobot import EPISODE_TABLE, edit_info, edit_tables, set_columns, videos
from tests.sources.videos import numbered_frames, write_video

FIRST_FILE = "data/chunk-000/episode_000000.parquet"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dataset"


@pytest.mark.parametrize("dtype", ["depth", "image", "uint16"])
def test_image_files_are_frames_whatever_dtype_is_declared(root, path, dtype):
    write_dataset(root, 3)
    depth = np.arange(256, dtype=np.uint16).reshape(16, 16) * 200
    set_columns(root, {"observation.range": lambda n: [{"bytes": png(depth), "path": "a"}] * n})
    edit_info(root, {"observation.range": {"dtype": dtype, "shape": [16, 16]}})
    assert_same(epistore.ingest(root, path).read(1)["frames/range"][2], depth[..., None])


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="this pyarrow cannot write such a file")
@pytest.mark.parametrize("drop", [(), "language_persistent"])
def test_subtasks_come_from_the_language_column(root, path, drop):
    def messages(call):
        texts = [(key, pa.string()) for key in ("content", "style")]
        return pa.list_(pa.struct([*texts, ("timestamp", pa.float32()), ("tool_calls", call)]))

    said = [
        {"content": "lift", "style": "subtask", "timestamp": 0.25},
        {"content": "first reach, then lift", "style": "plan", "timestamp": 0},
        {"content": "reach", "style": "subtask", "timestamp": 0, "tool_calls": ["{}"]},
    ]
    plain, typed = messages(pa.list_(pa.string())), messages(pa.list_(pa.json_()))
    write_dataset(root, 3)
    set_columns(root, {"language_persistent": lambda n: pa.array([said] * n, plain).cast(typed)})
    store = epistore.ingest(root, path, drop=drop)
    attrs = store.attrs(1)
    assert (attrs["subtask"], attrs["subtasks"]) == ("reach", ["reach", "lift"])
    assert store.read(1)["subtask"].tolist() == ["reach"] * 3 + ["lift"] * 6


def test_text_that_is_not_utf8_survives(root, path):
    write_dataset(root, 3)
    latin = pa.array([b"caf\xe9"]).view(pa.string())
    set_columns(root, {"note": lambda n: latin.take([0] * n)})
    pq.write_table(pa.table({"task_index": [0], "task": latin}), root / "meta/tasks.parquet")
    store = epistore.ingest(root, path)
    assert store.read(0)["note"][0] == store.attrs(0)["task"] == "caf\udce9"


@pytest.mark.parametrize("pattern", [FIRST_FILE, f"videos/chunk-000/{CAMERA}/episode_000000.mp4"])
def test_an_episode_in_two_chunk_folders_is_refused(root, path, pattern):
    episodes = write_dataset(root, 2)
    shutil.copy(root / pattern, root / pattern.replace("chunk-000", "chunk-001"))
    with pytest.raises(SourceError, match="chunk-000.*chunk-001.*episode 0 lie in several places"):
        epistore.ingest(root, path)
    assert_holds(epistore.ingest(root, path, skip_bad=True), episodes[1:])


@pytest.mark.parametrize("table", ["episodes", "tasks"])
def test_a_torn_line_of_metadata_can_be_skipped(root, path, table, caplog):
    episodes = write_dataset(root, 2)
    with open(root / f"meta/{table}.jsonl", "a") as file:
        file.write('{"episode_index": 4, "len')
    with pytest.raises(SourceError, match=f"{table}.jsonl, line .*--skip-bad"):
        epistore.ingest(root, path)
    assert_holds(epistore.ingest(root, path, skip_bad=True), episodes)
    assert "is damaged, and is left out" in caplog.text


@pytest.mark.parametrize("drop", [(), "frame_index"])
def test_two_recordings_under_one_index_are_not_joined(root, path, drop):
    write_dataset(root, 2)
    edit_tables(root, lambda table: pa.concat_tables([table[:2], table[:3]]), FIRST_FILE)
    with pytest.raises(SourceError, match="episode 0: its frame_index starts again"):
        epistore.ingest(root, path, drop=drop)


def test_a_data_file_without_rows_is_left_out(root, path):
    episodes = write_dataset(root, 2)
    edit_tables(root, lambda table: table[:0], FIRST_FILE)
    assert_holds(epistore.ingest(root, path), episodes[1:])


@pytest.mark.parametrize("rate", [1.5, 3])
def test_a_faster_camera_is_matched_to_a_clock_that_jitters(root, path, rate):
    write_dataset(root, 2)
    clock = np.arange(LENGTHS[0]) / FPS + [0, 0.002, -0.002, 0.003, 0.001]
    set_columns(root, {"timestamp": lambda n: np.float32(clock)}, FIRST_FILE)
    frames = write_video(videos(root)[0], numbered_frames(int(5 * rate)), fps=int(rate * FPS))
    expected = frames[np.rint(clock * rate * FPS).astype(int)]
    assert_same(epistore.ingest(root, path).read(0)["frames/top"], expected)
    set_columns(root, {"timestamp": lambda n: np.float32(clock + 100)}, FIRST_FILE)
    with pytest.raises(SourceError, match="faster than the steps.*timestamps"):
        epistore.ingest(root, path, overwrite=True)


def test_a_recorder_that_fell_behind_still_has_one_frame_a_step(root, path):
    write_dataset(root, 2)
    set_columns(root, {"timestamp": lambda n: np.arange(n, dtype="f4") * 0.17}, FIRST_FILE)
    frames = write_video(videos(root)[0], numbered_frames(LENGTHS[0] + 1))
    assert_same(epistore.ingest(root, path).read(0)["frames/top"], frames[:-1])


COLUMNS = {
    "timestamp": "timestamp",
    "frame_index": "frame_index",
    "task_index": "task_index",
    "action": "actions",
    "observation.state": "observations/state",
    "observation.pose": "observations/pose",
    "observation.images.wrist": "frames/wrist",
    "language_persistent": "language_persistent",
}


@pytest.mark.parametrize("damage", ["nulls", "uneven", "pages"])
def test_dropped_columns_may_be_in_any_state(root, path, damage):
    episodes = write_dataset(root, 2)
    cell = [[1.0], [1.0, 2.0]] if damage == "uneven" else [[None]]
    columns = {
        key: lambda n, key=key: [str(cell) if "wrist" in key else cell] * n for key in COLUMNS
    }
    set_columns(root, columns, FIRST_FILE)
    if damage == "pages":
        data = bytearray((root / FIRST_FILE).read_bytes())
        for chunk in pq.read_metadata(root / FIRST_FILE).row_group(0).to_dict()["columns"]:
            if chunk["path_in_schema"].partition(".list")[0] in COLUMNS:
                data[chunk["data_page_offset"] : chunk["data_page_offset"] + 8] = b"\xff" * 8
        (root / FIRST_FILE).write_bytes(data)
    store = epistore.ingest(root, path, drop=list(COLUMNS.values()))
    for name in ("rewards", "frames/top"):
        assert_same(store.read(0)[name], episodes[0].fields[name])


def test_dropped_columns_may_be_missing_from_a_file(root, path):
    write_dataset(root, 2)
    keys = ["timestamp", "action", "observation.images.wrist"]
    edit_tables(root, lambda table: table.drop_columns(keys), "data/*/episode_000001.parquet")
    assert len(epistore.ingest(root, path, drop=[COLUMNS[key] for key in keys])) == len(LENGTHS)


@pytest.mark.parametrize("version", [2, 3])
def test_each_run_lists_the_metadata_that_it_depends_on(root, version):
    write_dataset(root, version)
    listing = Listing.of([str(root)], root.parent)
    expected = {str(path) for path in (root / "meta").rglob("*.*")}
    for run in LeRobot().plan(LeRobot.detect(listing), listing, Request()):
        assert set(map(str, run.metadata_files)) == expected


def test_a_run_fetches_only_its_part_of_a_shared_video(root, web, monkeypatch):
    monkeypatch.setattr("epistore.sources.formats.lerobot.planning._MIN_RUN_BYTES", 1)
    monkeypatch.setattr("epistore.sources.formats.lerobot.planning._RUN_BYTES_PER_GROUP_BYTE", 0)
    noise = np.random.default_rng(0).integers(256, size=(1200, 64, 64, 3), dtype=np.uint8)
    video = root / f"videos/{CAMERA}/chunk-000/file-000.mp4"
    frames = write_video(video, noise, FPS, g="4", qp="1", preset="ultrafast", bf="2")
    steps = pa.table({"episode_index": np.arange(1200) // 20})
    write_table(root / "data/chunk-000/file-000.parquet", steps)
    starts = {"episode_index": range(60), f"videos/{CAMERA}/from_timestamp": range(0, 120, 2)}
    write_table(root / EPISODE_TABLE, pa.table(starts))
    info = {"codebase_version": "v3.0", "features": {CAMERA: {"dtype": "video"}}}
    (root / "meta/info.json").write_text(json.dumps(info))
    listing = Listing.of([web.upload(root)], root.parent)
    run = LeRobot().plan(LeRobot.detect(listing), listing, Request())[30]
    [read] = [to_array(each.fields["frames/top"]) for each in run.read(Request())]
    assert_same(read, frames[600:620])
    sent = sum(request.sent for request in web.requests if request.path.endswith(".mp4"))
    assert sent < video.stat().st_size / 4
