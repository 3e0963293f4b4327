import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import epistore
from epistore.core.errors import SourceError
from tests.expected import assert_holds, assert_same
from tests.sources.builders.lerobot import CAMERA, FPS, LENGTHS, TASKS, png, write_dataset
from tests.sources.videos import decode_video, numbered_frames, write_video

DATA = Path(__file__).parent / "data"
EPISODE_TABLE = "meta/episodes/chunk-000/file-000.parquet"
both_versions = pytest.mark.parametrize("version", [2, 3])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dataset"


def edit_info(root, features=(), **changes):
    info = json.loads((root / "meta/info.json").read_text()) | changes
    info["features"].update(features)
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_tables(root, change, pattern="data/*/*.parquet"):
    for file in root.glob(pattern):
        pq.write_table(change(pq.read_table(file)), file)


def set_columns(root, columns, pattern="data/*/*.parquet"):
    """Each of `columns` is a function of the number of rows."""

    def change(table):
        held = dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(held | {key: make(len(table)) for key, make in columns.items()})

    edit_tables(root, change, pattern)


def videos(root):
    return sorted(root.rglob("*.mp4"))


@pytest.mark.parametrize("name", ["lerobot_0.3.3_video", "lerobot_0.4.4_video"])
def test_lerobots_own_videos_frame_for_frame(name, path):
    store = epistore.ingest(DATA / name, path)
    frames = np.concatenate([decode_video(file) for file in videos(DATA / name)])
    assert_is_the_recording(store, frames)


@pytest.mark.parametrize("name", ["lerobot_0.3.3_image", "lerobot_0.4.4_image"])
def test_lerobots_own_images_frame_for_frame(samples, name, path):

    files = sorted(samples.glob("made/lerobot_0.3.3_image/images/*/*/*.png"))
    store = epistore.ingest(samples / "made" / name, path)
    frames = np.concatenate([store.read(i)["frames/cam"] for i in range(3)])
    if name == "lerobot_0.3.3_image":
        assert_same(frames, np.stack([Image.open(file) for file in files]))
    assert_is_the_recording(store, frames)


def assert_is_the_recording(store, frames):
    """Frame g has the action (g, -g), and its top rows are 8g."""
    assert store.seq_lengths.tolist() == [7, 13, 10]
    assert [store.attrs(i)["task"] for i in range(3)] == ["t0", "t1", "t0"]
    steps = {key: np.concatenate([store.read(i)[key] for i in range(3)]) for key in store.fields}
    assert_same(steps["frames/cam"], frames)
    assert steps["actions"].tolist() == [[g, -g] for g in range(30)]
    assert frames[:, :12].mean(axis=(1, 2, 3)) == pytest.approx(8 * np.arange(30), abs=3.9)
    assert steps["pose"].shape == (30, 2, 3)


def test_the_public_partial_download(samples, path):
    source = samples / "lerobot/v21_internvla_partial"
    with pytest.raises(SourceError, match="episode_000000.parquet.*--skip-bad"):
        epistore.ingest(source, path)
    store = epistore.ingest(source, path, skip_bad=True, drop="frames")
    assert store.seq_lengths.tolist() == [398]
    assert store.fields["annotation.bbox3d"].kind == "bytes"


@both_versions
def test_runs_of_one_episode_give_the_same(root, path, version, monkeypatch, small_tasks):
    monkeypatch.setattr("epistore.sources.formats.lerobot.planning._MIN_RUN_BYTES", 1)
    monkeypatch.setattr("epistore.sources.formats.lerobot.planning._RUN_BYTES_PER_GROUP_BYTE", 0)
    episodes = write_dataset(root, version)
    assert_holds(epistore.ingest(root, path, workers=1), episodes)


def test_pointing_at_the_info_file_or_at_some_data(root, tmp_path):
    episodes = write_dataset(root, 2)
    assert_holds(epistore.ingest(root / "meta/info.json", tmp_path / "a"), episodes)
    assert_holds(epistore.ingest(root / "data", tmp_path / "b"), episodes)
    one = root / "data/chunk-000/episode_000001.parquet"
    assert_holds(epistore.ingest(one, tmp_path / "c"), episodes[1:2])


def test_byte_order_marks_line_ends_and_upper_case(root, path):
    episodes = write_dataset(root, 2)
    for file in (root / "meta").iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    for file in [*videos(root), *root.rglob("*.parquet")]:
        file.rename(file.with_suffix(file.suffix.upper()))
    pq.write_table(pa.table({"x": [1]}), root / "data/chunk-000/notes.parquet")
    assert_holds(epistore.ingest(root, path), episodes)


def test_names_and_kinds_of_columns(root, path):
    write_dataset(root, 2)
    bomb = pickle.dumps(SystemExit)
    set_columns(
        root,
        {
            "action.grip": lambda n: [[1.5]] * n,
            "actions.left.joints": lambda n: [[1, 2]] * n,
            "next.reward": lambda n: [[2.0]] * n,
            "observation.depth": lambda n: [np.ones((8, 9)).tolist()] * n,
            "observation.text": lambda n: [None] + ["hi"] * (n - 1),
            "annotation.boxes": lambda n: [bomb] * n,
            "language_events": lambda n: [[{"role": "user"}]] * n,
            "wrist_image": lambda n: [png(np.full((8, 8), 700, np.uint16))] * n,
        },
    )
    declared = {"action.grip": {"dtype": "float64", "shape": [1]}}
    edit_info(root, declared | {"wrist_image": {"dtype": "image", "shape": [8, 8, 1]}})
    step = {name: rows[1] for name, rows in epistore.ingest(root, path).read(0).items()}
    assert step["actions/value"].shape == step["actions/left.joints"].shape == (2,)
    assert step["actions/grip"].shape == step["rewards"].shape == ()
    assert step["frames/depth"].shape == (8, 9, 1)
    assert_same(step["frames/wrist_image"], np.full((8, 8, 1), 700, np.uint16))
    assert step["observations/text"] == "hi"
    assert step["annotation.boxes"] == bomb
    assert json.loads(step["language_events"]) == [{"role": "user"}]


def test_images_that_lie_in_files(root, path):
    write_dataset(root, 2)
    (root / "images").mkdir()
    image = numbered_frames(1)[0]
    (root / "images/a.png").write_bytes(png(image))
    cell = pa.struct([("bytes", pa.binary()), ("path", pa.string())])

    def link(target):
        cells = {"observation.images.wrist": lambda n: pa.array([{"path": target}] * n, cell)}
        set_columns(root, cells)

    for target in ("images/a.png", "/home/recorder/set/images/a.png"):
        link(target)
        assert_same(epistore.ingest(root, path, overwrite=True).read(3)["frames/wrist"][2], image)
    (root.parent / "outside.png").write_bytes(png(image))
    link("../outside.png")
    with pytest.raises(SourceError, match="no file '../outside.png'"):
        epistore.ingest(root, path, overwrite=True)


def test_a_task_that_changes_and_subtasks(root, path):
    write_dataset(root, 3)
    pq.write_table(
        pa.table({"subtask_index": [4], "subtask": ["reach"]}), root / "meta/subtasks.parquet"
    )
    set_columns(
        root, {"task_index": lambda n: [1] + [0] * (n - 1), "subtask_index": lambda n: [4] * n}
    )
    store = epistore.ingest(root, path)
    attrs, steps = store.attrs(0), store.read(0)
    assert (attrs["task"], attrs["tasks"], attrs["subtask"]) == (TASKS[1], [*TASKS[::-1]], "reach")
    assert steps["task"].tolist() == [TASKS[1]] + [TASKS[0]] * 4
    assert steps["subtask"].tolist() == ["reach"] * 5
    epistore.verify(path, root)
    without = epistore.ingest(root, path, drop="task", overwrite=True)
    assert without.attrs(0)["task"] is None  # the first would be wrong at the other steps


@both_versions
def test_wrong_metadata_changes_nothing(root, path, version, caplog):
    episodes = write_dataset(root, version)
    wrong = {CAMERA: {"dtype": "video", "shape": [480, 640, 3]}, "gone": {"dtype": "video"}}
    edit_info(root, wrong, chunks_size=1000.0, total_episodes=90, data_path="x/{file_index}.pq")
    if version == 2:
        (root / "meta/episodes.jsonl").write_text('{"episode_index": 1, "length": 3}')
    else:
        set_columns(
            root,
            {"length": lambda n: [3.0] * n, "episode_index": lambda n: np.arange(4.0)},
            EPISODE_TABLE,
        )
        edit_tables(root, lambda table: table.drop_columns("tasks"), EPISODE_TABLE)
    assert_holds(epistore.ingest(root, path), episodes)
    assert "gone is declared but has no video files" in caplog.text
    assert "lengths in the metadata are wrong" in caplog.text


def test_rows_out_of_order_are_sorted(root, path):
    episodes = write_dataset(root, 2)
    edit_tables(root, lambda table: table[::-1])
    assert_holds(epistore.ingest(root, path), episodes)


def test_an_episode_in_two_places_is_refused(root, path):
    write_dataset(root, 3)
    shutil.copy(*(root / f"data/chunk-000/file-00{n}.parquet" for n in (1, 2)))
    with pytest.raises(SourceError, match="episode 3 lie in several places"):
        epistore.ingest(root, path)


def test_an_episode_table_without_times_needs_a_video_that_fits_exactly(root, path):
    write_dataset(root, 3)
    edit_tables(root, lambda table: table.select(["episode_index", "length"]), EPISODE_TABLE)
    with pytest.raises(SourceError, match="14 frames for 25 steps"):
        epistore.ingest(root, path)
    frames = write_video(videos(root)[0], numbered_frames(25))
    assert_same(epistore.ingest(root, path).read(2)["frames/top"], frames[14:18])


def test_episodes_need_not_tile_their_video(root, path):
    write_dataset(root, 3)
    frames = write_video(videos(root)[0], numbered_frames(30))
    starts = {f"videos/{CAMERA}/from_timestamp": lambda n: [2.2999999, 0.3, 0, 0.4]}
    set_columns(root, starts, EPISODE_TABLE)
    store = epistore.ingest(root, path)
    assert_same(store.read(0)["frames/top"], frames[23:28])
    assert_same(store.read(1)["frames/top"], frames[3:12])


def test_an_episode_never_takes_frames_of_the_next(root, path):
    write_dataset(root, 3)
    starts = {f"videos/{CAMERA}/from_timestamp": lambda n: [0, 0.4, 0, 0.4]}
    set_columns(root, starts, EPISODE_TABLE)
    with pytest.raises(SourceError, match="4 frames for an episode of 5 steps"):
        epistore.ingest(root, path)


@pytest.mark.parametrize("surplus", [0, 3])
def test_a_clock_one_frame_ahead_is_matched_by_position(root, path, surplus):
    write_dataset(root, 2)
    set_columns(root, {"timestamp": lambda n: np.arange(1, n + 1) / FPS})
    edit_tables(root, lambda table: table.drop_columns("frame_index"))
    frames = write_video(videos(root)[0], numbered_frames(LENGTHS[0] + surplus))
    assert_same(epistore.ingest(root, path).read(0)["frames/top"], frames[: LENGTHS[0]])


def test_a_faster_video_is_matched_by_timestamp(root, path):
    write_dataset(root, 2)
    frames = write_video(videos(root)[0], numbered_frames(3 * LENGTHS[0]), fps=3 * FPS)
    assert_same(epistore.ingest(root, path).read(0)["frames/top"], frames[::3])


def test_too_few_frames(root, path):
    episodes = write_dataset(root, 2)
    write_video(videos(root)[1], numbered_frames(LENGTHS[1] - 1))
    with pytest.raises(SourceError, match="episode_000001.mp4.*8 frames.*9 steps"):
        epistore.ingest(root, path)
    assert_holds(epistore.ingest(root, path, skip_bad=True), [episodes[0], *episodes[2:]])


def test_a_dropped_camera_is_not_opened(root, path):
    write_dataset(root, 2)
    videos(root)[0].write_bytes(b"junk")
    videos(root)[1].unlink()
    assert len(epistore.ingest(root, path, drop="frames/top")) == 4


@pytest.mark.parametrize(
    ("version", "victim", "kept"),
    [
        (2, "data/chunk-000/episode_000001.parquet", [0, 2, 3]),
        (2, f"videos/chunk-000/{CAMERA}/episode_000000.mp4", [1, 2, 3]),
        (3, "data/chunk-000/file-001.parquet", [0, 1, 2]),
        (3, f"videos/{CAMERA}/chunk-000/file-000.mp4", [2, 3]),
    ],
)
def test_a_partial_download_can_be_taken_and_completed(root, path, caplog, version, victim, kept):
    episodes = write_dataset(root, version)
    away = (root / victim).rename(root.parent / "away")
    with pytest.raises(SourceError, match=f"partial download.*{victim}.*--skip-bad"):
        epistore.ingest(root, path)
    first = epistore.ingest(root, root.parent / "first", skip_bad=True, limit=2)
    assert_holds(first, [episodes[n] for n in kept[:2]])
    assert_holds(epistore.ingest(root, path, skip_bad=True), [episodes[n] for n in kept])
    assert victim in caplog.text
    away.rename(root / victim)
    order = kept + [n for n in range(4) if n not in kept]
    assert_holds(epistore.ingest(root, path, append=True), [episodes[n] for n in order])


def test_files_missing_from_another_split_do_not_matter(root, path):
    episodes = write_dataset(root, 2)
    videos(root)[0].unlink()
    assert_holds(epistore.ingest(root, path, split="val"), episodes[3:])


def test_a_recording_that_was_not_finalised(root, path):
    episodes = write_dataset(root, 3)
    last = root / "data/chunk-000/file-001.parquet"
    last.write_bytes(last.read_bytes()[:2000])
    with pytest.raises(SourceError, match="file-001.parquet.*finalize"):
        epistore.ingest(root, path)
    assert_holds(epistore.ingest(root, path, skip_bad=True), episodes[:3])


@pytest.mark.parametrize(
    ("flag", "metres"),
    [
        ({"info": {"is_depth_map": True}}, lambda u: 3.51 ** (1 - u) * 13.5**u - 3.5),
        (
            {
                "video_info": {
                    "video.is_depth_map": True,
                    "video.use_log": False,
                    "video.depth_max": 2,
                }
            },
            lambda u: 0.01 + 1.99 * u,
        ),
    ],
)
def test_depth_video_becomes_metres(root, path, flag, metres):
    write_dataset(root, 2)
    codes = np.random.default_rng(0).integers(4096, size=(9, 32, 44), dtype=np.uint16)
    lossless = {"codec": "libx265", "x265-params": "lossless=1:log-level=none"}
    write_video(videos(root)[0], codes[: LENGTHS[0]], pixels="gray12le", **lossless)
    edit_info(root, {CAMERA: {"dtype": "video", **flag}})
    depth = epistore.ingest(root, path, limit=1).read(0)["frames/top"]
    assert depth.dtype == np.float32
    np.testing.assert_allclose(depth, metres(codes[: LENGTHS[0], ..., None] / 4095), rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v1.6"}, "only v2.0 to v3.0"),
        ({"storage_format": "lance"}, "only Parquet"),
        ({"data_path": "../{episode_index}.parquet"}, "outside the dataset"),
        ({"video_path": "/videos/{episode_index}.mp4"}, "outside the dataset"),
        ({"data_path": "{episode_index.__class__}"}, "placeholder"),
        ({"data_path": "{episode_index:9999999999d}"}, "placeholder"),
    ],
)
def test_refusals(root, path, change, message):
    write_dataset(root, 2)
    edit_info(root, **change)
    with pytest.raises(SourceError, match=f"info.json.*{message}"):
        epistore.ingest(root, path)


@pytest.mark.parametrize("victim", ["meta/info.json", EPISODE_TABLE, "videos/*/*/file-001.mp4"])
def test_a_pointer_is_named(root, path, victim):
    write_dataset(root, 3)
    file = next(root.glob(victim))
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SourceError, match=f"{file.name}.*LFS"):
        epistore.ingest(root, path)


def test_numbers_that_the_episode_table_lacks_may_be_nan(root, path):
    episodes = write_dataset(root, 3)
    set_columns(root, {"length": lambda n: [np.nan] * n}, EPISODE_TABLE)
    assert_holds(epistore.ingest(root, path), episodes)


def test_an_episode_of_one_frame(root, path):
    write_dataset(root, 2)
    edit_tables(root, lambda table: table[:1])
    frames = [write_video(video, numbered_frames(1)) for video in videos(root)]
    store = epistore.ingest(root, path)
    assert store.seq_lengths.tolist() == [1] * len(LENGTHS)
    assert_same(store.read(0)["frames/top"], frames[0])
