import json
import pickle
import shutil
import sys
import zipfile
from collections import Counter
from pathlib import Path

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr

import epistore
from epistore.core.errors import SourceError
from epistore.sources.formats.replay_buffer.arrays import ZarrArray
from tests.expected import assert_holds, assert_same
from tests.sources.builders.replay_buffer import ENDS, build, cut, write_buffer
from tests.sources.videos import numbered_frames, write_video

DATA = Path(__file__).parent / "data"
STEPS = ENDS[-1]
ACTIONS = np.arange(1, 2 * STEPS + 1, dtype=np.float32).reshape(STEPS, 2)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set" / "replay_buffer.zarr"


def edit_header(array, **changes):
    header = array / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | changes))


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_umis_image_codecs_frame_for_frame(path, codec):
    source = DATA / f"umi_like_{codec}.zarr.zip"
    store = epistore.ingest(source, path)
    with zipfile.ZipFile(source) as archive:
        files = [archive.read(f"data/camera0_rgb/{row}.0.0.0") for row in range(12)]
    frames = np.stack([getattr(imagecodecs, f"{codec}_decode")(file) for file in files])
    assert list(store.fields) == ["frames/camera0_rgb", "observations/robot0_eef_pos"]
    assert_same(store.read(0)["frames/camera0_rgb"], frames[:5])
    assert_same(store.read(1)["frames/camera0_rgb"], frames[5:])


def test_a_missing_extra_is_named_unless_its_camera_is_dropped(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(SourceError, match=r"epistore\[imagecodecs\]"):
        epistore.ingest(DATA / "umi_like_jpegxl.zarr.zip", path)
    assert len(epistore.ingest(DATA / "umi_like_jpegxl.zarr.zip", path, drop="frames")) == 2


def test_a_zip_with_the_group_at_its_root_and_the_group_file(tmp_path):
    episodes = build(tmp_path)
    shutil.make_archive(tmp_path / "zips/replay.zarr", "zip", tmp_path / "replay.zarr")
    assert_holds(epistore.ingest(tmp_path / "zips", tmp_path / "a"), episodes)
    assert_holds(epistore.ingest(tmp_path / "replay.zarr/.zgroup", tmp_path / "b"), episodes)


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": None},
        {"compressors": numcodecs.Blosc("lz4")},
        {"compressors": numcodecs.Zstd(), "filters": [numcodecs.Delta("<i4")]},
        {"compressors": numcodecs.Zlib(), "order": "F"},
        {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
    ],
)
@pytest.mark.parametrize("chunks", [(1, 5, 3), (4, 2, 2), (50, 5, 3), (7, 8, 1)])
def test_layouts_of_zarr(root, path, options, chunks):
    values = np.arange(STEPS * 15, dtype=np.int32).reshape(STEPS, 5, 3)
    write_buffer(root, {"keypoint": values}, chunks={"keypoint": chunks}, **options)
    assert_holds(epistore.ingest(root, path), cut({"observations/keypoint": values}))


def test_names_attrs_and_surplus_rows(root, path, caplog):
    rows = np.arange(STEPS + 3.0)
    words = np.array([f"é{row}" for row in rows])
    data = {"action": rows.astype(">f8"), "reward": rows[:, None], "obs": rows, "stage": words}
    write_buffer(root, data, meta={"seed": np.array([7, 8, 9]), "scale": np.ones(2)})
    text = zarr.open_group(root).create_array("data/obs_text", shape=words.shape, dtype=str)
    text[:] = words
    store = epistore.ingest(root, path)
    numbers = dict.fromkeys(("actions", "rewards", "observations/value"), rows)
    assert_holds(
        store, cut(numbers | dict.fromkeys(("stage", "observations/obs_text"), words.tolist()))
    )
    assert store.attrs(2)["seed"] == 9
    assert "meta/scale is left out" in caplog.text
    assert "rows after the last episode" in caplog.text


@pytest.mark.parametrize("odd", [0.5, 256, -1, np.nan])
def test_one_odd_value_anywhere_keeps_the_floats(root, path, odd):
    images = np.full((STEPS, 8, 8, 3), 200, np.float32)
    images[-1, -1, -1, -1] = odd
    write_buffer(root, {"img": images}, chunks={"img": (2, 8, 8, 3)})
    assert_holds(epistore.ingest(root, path), cut({"observations/img": images}))


def test_depth_and_pictures_from_0_to_1_stay_floats(root, path):
    ones = np.ones((STEPS, 8, 8, 1), np.float32)
    write_buffer(root, {"img": ones, "depth": ones * 3})
    assert_holds(
        epistore.ingest(root, path), cut({"observations/img": ones, "frames/depth": ones * 3})
    )


def test_a_chunk_is_decoded_once_and_one_of_float_images_twice(tmp_path, monkeypatch, caplog):
    build(tmp_path)
    counts, decode = Counter(), ZarrArray.decode

    def counting(array, number):
        counts[array.header.path.parent.name, number] += 1
        return decode(array, number)

    monkeypatch.setattr(ZarrArray, "decode", counting)
    epistore.ingest(tmp_path / "replay.zarr", tmp_path / "a", workers=1)
    assert all(count == 1 + (key == "img") for (key, _), count in counts.items())
    assert "stored as uint8" in caplog.text
    counts.clear()
    epistore.ingest(tmp_path / "replay.zarr", tmp_path / "b", workers=1, drop="frames")
    assert [number for key, number in counts if key == "img"] == [0]


def test_runs_of_one_episode_give_the_same(tmp_path, monkeypatch, small_tasks):
    monkeypatch.setattr("epistore.sources.formats.replay_buffer.format._MIN_RUN_BYTES", 1)
    monkeypatch.setattr("epistore.sources.formats.replay_buffer.format._CHUNKS_PER_RUN", 0)
    episodes = build(tmp_path)
    assert_holds(epistore.ingest(tmp_path / "replay.zarr", tmp_path / "a", workers=2), episodes)


def test_an_absent_chunk_is_not_zeros_unless_asked(root, tmp_path):
    write_buffer(root, {"action": ACTIONS})
    (root / "data/action/1.0").unlink()
    with pytest.raises(SourceError, match="action: the chunk 1.0 is missing.*fill_missing"):
        epistore.ingest(root, tmp_path / "a")
    whole = cut({"actions": ACTIONS})[::2]
    assert_holds(epistore.ingest(root, tmp_path / "b", skip_bad=True), whole)
    filled = cut({"actions": zarr.open_array(root / "data/action")[:]})
    assert_holds(epistore.ingest(root, tmp_path / "c", options={"fill_missing": "true"}), filled)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "data/action/.zarray").unlink(), ".zarray file is missing"),
        (lambda root: (root / "meta/episode_ends/.zarray").unlink(), ".zarray file is missing"),
        (lambda root: (root / "meta/episode_ends/0").unlink(), "chunk 0 is missing"),
        (
            lambda root: np.array([9, 4, 19]).tofile(root / "meta/episode_ends/0"),
            "before it starts",
        ),
        (lambda root: np.array([4, 9, 2**60]).tofile(root / "meta/episode_ends/0"), "has 19 rows"),
        (lambda root: (root / "data/action/2.0").write_bytes(b""), "2.0: the chunk is cut off"),
        (lambda root: edit_header(root / "data/action", chunks=[6, 2]), "cut off or corrupt"),
        (lambda root: edit_header(root / "data/action", chunks=[2**40, 2]), "in memory at once"),
        (lambda root: edit_header(root / "data/action", chunks=[0, 2]), "not the header"),
    ],
)
def test_damage(root, path, damage, message):
    damage(write_buffer(root, {"action": ACTIONS}))
    with pytest.raises(SourceError, match=message):
        epistore.ingest(root, path)


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize(
    "header",
    [
        {"compressor": {"id": "pickle"}},
        {"compressor": None, "filters": [{"id": "pickle"}], "dtype": "|O"},
    ],
)
def test_a_pickle_codec_is_never_run(root, path, header):
    write_buffer(root, {"action": ACTIONS, "info": ACTIONS}, meta={"extra": np.ones(3)})
    for array, chunk in (("data/info", "0.0"), ("meta/extra", "0")):
        edit_header(root / array, **header)
        (root / array / chunk).write_bytes(pickle.dumps(Trap(root / "ran")))
    with pytest.raises(SourceError, match="info: the codec 'pickle'"):
        epistore.ingest(root, path)
    assert_holds(epistore.ingest(root, path, drop="observations/info"), cut({"actions": ACTIONS}))
    assert not (root / "ran").exists()


def write_recording(root):
    """Steps at 10 Hz. One camera records at 30 Hz and runs on, and the other once per step."""
    data = {"action": ACTIONS, "timestamp": 1.7e9 + np.arange(STEPS) / 10}
    write_buffer(root, data)
    episodes = cut({"actions": ACTIONS, "timestamp": data["timestamp"]})
    for number, episode in enumerate(episodes):
        length, folder = len(episode.fields["actions"]), root.parent / f"videos/{number}"
        fast = write_video(folder / "0.mp4", numbered_frames(3 * length + 5, number), fps=30)
        episode.fields["frames/camera_0"] = fast[: 3 * length : 3]
        episode.fields["frames/camera_1"] = write_video(folder / "1.mp4", numbered_frames(length))
    return episodes


def test_a_real_robots_videos(root, tmp_path):
    episodes = write_recording(root)
    archive = shutil.make_archive(tmp_path / "packed", "zip", root.parent)
    for number, source in enumerate((root, root.parent, archive)):
        assert_holds(epistore.ingest(source, tmp_path / str(number)), episodes)


@pytest.mark.parametrize("frames", [0, 20])
def test_a_video_that_is_missing_or_ends_early(root, path, frames):
    episodes = write_recording(root)
    victim = root.parent / "videos/1/0.mp4"
    victim.unlink()
    if frames:
        write_video(victim, numbered_frames(frames), fps=30)
    with pytest.raises(SourceError, match="videos/1/0.mp4.*--skip-bad"):
        epistore.ingest(root, path)
    assert_holds(epistore.ingest(root, path, skip_bad=True), episodes[::2])


def test_a_zarr_v3_buffer_is_refused_as_such(root, path):
    group = zarr.open_group(root, mode="w", zarr_format=3)
    group["meta/episode_ends"], group["data/action"] = np.array(ENDS), ACTIONS
    with pytest.raises(SourceError, match="Zarr v3.*zarr_format=2"):
        epistore.ingest(root, path)


def test_a_meta_array_without_its_chunk_can_be_skipped(root, path, caplog):
    group = zarr.open_group(root, mode="w", zarr_format=2)
    group["meta/episode_ends"], group["data/action"] = np.array(ENDS), ACTIONS
    group["meta/success"] = np.zeros(len(ENDS), bool)
    with pytest.raises(SourceError, match="meta/success: the chunk 0 is missing"):
        epistore.ingest(root, path)
    assert len(epistore.ingest(root, path, skip_bad=True)) == len(ENDS)
    assert "meta/success is left out" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda array: (array / ".zarray").unlink(),
        lambda array: (array / ".zarray").write_text("{"),
        lambda array: edit_header(array, dtype=[["x", "<f4"]]),
        lambda array: edit_header(array, compressor={"id": "zstd", "strength": 9}),
        lambda array: [chunk.write_bytes(b"junk") for chunk in array.glob("1*")],
        lambda array: [chunk.unlink() for chunk in array.glob("1*")],
    ],
)
def test_dropped_arrays_may_be_in_any_state(root, path, damage):
    images = np.full((STEPS, 8, 8, 3), 7, np.float32)
    data = {"img": images, "state": ACTIONS[:3], "timestamp": np.arange(STEPS) / 10}
    write_buffer(root, {"action": ACTIONS, **data})
    episodes = cut({"actions": ACTIONS})
    for number, episode in enumerate(episodes):
        frames = numbered_frames(len(episode.fields["actions"]))
        episode.fields["frames/top"] = write_video(root.parent / f"videos/{number}/top.mp4", frames)
    for key in data:
        damage(root / "data" / key)
    drop = ["frames/img", "observations/state", "timestamp"]
    assert_holds(epistore.ingest(root, path, drop=drop), episodes)


def test_skipping_is_not_advised_where_the_episodes_cannot_be_found(root, path):
    write_buffer(root, {"action": ACTIONS})
    (root / "meta/episode_ends/0").write_bytes(b"x")
    with pytest.raises(SourceError, match=r"cut off or corrupt.*Fetch it again\.$"):
        epistore.ingest(root, path, skip_bad=True)
