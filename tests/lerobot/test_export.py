"""`export`, read back by LeRobot's rules and by an ingest. These need no LeRobot."""

import json
import signal
import subprocess
import sys

import av
import numpy as np
import pytest
from typer.testing import CliRunner

import epistore
from epistore.cli.app import app
from epistore.integrations.lerobot.export import episodes as export_episodes
from tests.expected import Expected
from tests.lerobot.folders import V3, Folder, assert_same_item, lines
from tests.sources.builders import lerobot as builder
from tests.sources.videos import (
    beside_a_table,
    decode_video,
    moving_frames,
    numbered_frames,
    write_video,
)
from tests.stores import episode, flip_bit, make_store, shard_of, write

VERSIONS = pytest.mark.parametrize("version", ["3.0", "2.1"])
LOSS = "loses detail"
ENCODINGS = {
    "av1": {"codec": "libsvtav1", "g": "4", "preset": "12"},
    "h264": {"x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0"},
    "h264-open": {"x264-params": "keyint=8:min-keyint=8:scenecut=0:b-adapt=0:open-gop=1"},
    "hevc-open": {"codec": "libx265", "x265-params": "keyint=8:scenecut=0:log-level=error"},
    "vp9": {"codec": "libvpx-vp9", "g": "8", "deadline": "realtime"},
    "mpeg4": {"codec": "mpeg4", "g": "8"},
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def all_of(store, name):
    return np.concatenate([store.read(i, fields=[name])[name] for i in range(len(store))])


def cut_from_one_video(folder, encoding):
    """A store whose episodes start and end within the groups of a video. Returns the frames too."""
    builder.write_dataset(folder / "source", 3)
    for file, (start, stop) in zip(sorted(folder.rglob("*.mp4")), [(0, 14), (14, 25)], strict=True):
        write_video(file, moving_frames(25)[start:stop], **ENCODINGS[encoding])
    store = epistore.ingest(
        folder / "source", folder / "cut.zarr", codec="keep", drop="frames/wrist"
    )
    return store, all_of(store, "frames/top")


@VERSIONS
def test_a_lerobot_set_goes_back_as_it_came(version, path, out, caplog):
    store = epistore.ingest(V3, path, codec="keep")
    assert epistore.export(store, out, version=version, workers=2) == out
    assert LOSS not in caplog.text
    source, folder = Folder(V3), Folder(out)
    for index in range(30):
        assert_same_item(folder.item(index), source.item(index))
    for key in ("features", "fps", "splits", "total_episodes", "total_frames", "total_tasks"):
        assert folder.info[key] == source.info[key]
    again = epistore.ingest(out, out.with_suffix(".zarr"))
    assert again.fields == store.fields
    for name in store.fields:
        np.testing.assert_array_equal(all_of(again, name), all_of(store, name))


def test_episodes_share_files_in_version_3(path, out):
    epistore.export(epistore.ingest(V3, path, codec="keep"), out, workers=1)
    assert len([*out.rglob("*.mp4"), *out.glob("data/*/*")]) == 2
    for ours, theirs in zip(Folder(out).episodes, Folder(V3).episodes, strict=True):
        assert ours.keys() == theirs.keys()
        for key in (key for key in theirs if not key.startswith("stats/")):
            assert ours[key] == pytest.approx(theirs[key])


@VERSIONS
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_kept_video_is_copied_wherever_the_cut_allows(encoding, version, tmp_path, out, caplog):
    store, frames = cut_from_one_video(tmp_path, encoding)
    epistore.export(store, out, version=version, workers=1)
    found = Folder(out).column(builder.CAMERA)
    same = [np.array_equal(a, b) for a, b in zip(found, frames, strict=True)]
    # In AV1 and closed H.264 only the cut groups are encoded again, and else the whole episode.
    copied = {"av1": [*range(5), *range(8, 25)], "h264-open": [*range(5), 14]}
    copied |= {"h264": [*range(5), *range(8, 15), *range(22, 25)]}
    copied |= {"hevc-open": []} | dict.fromkeys(["vp9", "mpeg4"], (*range(5), *range(14, 18)))
    assert np.flatnonzero(same).tolist() == list(copied[encoding])
    assert sum(len(decode_video(file)) for file in out.rglob("*.mp4")) == len(frames)
    errors = abs(found[:, None].astype(int) - frames).mean((2, 3, 4))
    assert errors.argmin(1).tolist() == list(range(len(frames)))
    assert (LOSS in caplog.text) == (not all(same))
    again = epistore.ingest(out, tmp_path / "again.zarr", codec="keep")
    assert "cannot be kept" not in caplog.text
    np.testing.assert_array_equal(all_of(again, "frames/top"), found)


@pytest.mark.parametrize("cut", [slice(1, 12), slice(3, 11), slice(4, 5), slice(0, 8)])
@pytest.mark.parametrize("settings", [None, "bframes=0:cabac=0:8x8dct=0", "bframes=1:b-adapt=0"])
def test_a_trimmed_episode_keeps_its_whole_groups_and_no_other_frames(cut, settings, path, out):
    """Without settings, the video is epistore's own."""
    options = {"x264-params": f"keyint=3:min-keyint=3:scenecut=0:{settings or ''}"}
    beside_a_table(path.with_name("set"), moving_frames(12), **options)
    store = epistore.ingest(path.with_name("set"), path, codec="keep" if settings else "h264")
    frames = all_of(store, "frames/top")
    epistore.edit(path, trim={0: cut})
    [file] = epistore.export(path, out, fps=10).rglob("*.mp4")
    found = decode_video(file)
    errors = abs(found[:, None].astype(int) - frames).mean((2, 3, 4))
    assert errors.argmin(1).tolist() == list(range(12)[cut])
    for group in (slice(at, at + 3) for at in (0, 3, 6, 9) if cut.start <= at <= cut.stop - 3):
        assert not errors[group.start - cut.start : group.stop - cut.start, group].diagonal().any()
    with av.open(str(file)) as container:  # LeRobot seeks to each frame, in any order
        stream = container.streams.video[0]
        for step in np.random.default_rng(0).permutation(len(found)).tolist():
            container.seek(round(step / 10 / stream.time_base), stream=stream)
            frame = next(each for each in container.decode(stream) if each.time > step / 10 - 1e-4)
            np.testing.assert_array_equal(frame.to_ndarray(format="rgb24"), found[step])
    again = epistore.ingest(out, out.with_suffix(".zarr"), codec="keep")
    np.testing.assert_array_equal(all_of(again, "frames/top"), found)


def test_an_episode_of_many_clips_is_copied(path, out, monkeypatch, caplog):
    monkeypatch.setattr("epistore.format.h264.CLIP_BYTES", 1)
    store = write(path, [{"frames/top": moving_frames(n)} for n in (14, 1, 7)], codec="h264")
    epistore.export(store, out, fps=29.97, workers=1)
    assert LOSS not in caplog.text
    assert len(list(out.rglob("*.mp4"))) == 1
    np.testing.assert_array_equal(Folder(out).column(builder.CAMERA), all_of(store, "frames/top"))


@pytest.mark.parametrize(("size", "codec"), [((64, 80), "av1"), ((9, 11), "h264")])
def test_other_frames_are_encoded_and_that_is_said(size, codec, path, out, caplog):
    frames = numbered_frames(12, size=size)
    store = write(path, [{"frames/top": frames[:7]}, {"frames/top": frames[7:]}])
    epistore.export(store, out, fps=10, workers=1)
    assert f"encoded as video in 12 steps of 12, which {LOSS}" in caplog.text
    folder = Folder(out)
    assert folder.info["features"][builder.CAMERA]["info"]["video.codec"] == codec
    errors = abs(folder.column(builder.CAMERA)[:, None].astype(int) - frames).mean((2, 3, 4))
    assert errors.argmin(1).tolist() == list(range(12))
    assert errors.diagonal().max() < 8


@VERSIONS
def test_any_store_keeps_its_values_and_lists_the_rest(version, path, out, caplog):
    def recorded(number, splits):
        fields = episode(number, 3) | {
            "frames/depth": np.full((3, 8, 8, 1), 40_000 + number, np.uint16),
            "frames/range": np.full((3, 8, 8, 1), 0.3, np.float32),
            "frames/stack": np.zeros((3, 8, 8, 9), np.uint8),
            "grid": np.arange(36, dtype=np.int16).reshape(3, 2, 3, 2),
            "said": ["é", "", "c"],
            "blob": [b"x", b"y", b"z"],
            "timestamp": np.array([100.0, 100.3, 100.4]),
        }
        attrs = {"task": f"task {number % 2}", "splits": splits, "success": number > 0}
        attrs |= {"robot_type": "arm", "camera": {"lens": 4}}
        return Expected(fields, {"observations": np.zeros(3)}, attrs)

    splits = [["val"], ["train"], ["train"]]
    store = write(path, map(recorded, range(3), splits)).select([2, 1, 0])
    epistore.export(store, out, version=version, fps=10, videos=False)
    for phrase in ("blob is", "frames/stack is", "last action", "attrs: camera", "extra.timestamp"):
        assert phrase in caplog.text
    assert LOSS not in caplog.text
    folder = Folder(out)
    keys = {"action": "actions", "observation.state": "observations", "next.reward": "rewards"}
    keys |= {f"observation.images.{n}": f"frames/{n}" for n in ("top", "depth", "range")}
    for key, name in (
        keys | {"grid": "grid", "said": "said", "extra.timestamp": "timestamp"}
    ).items():
        np.testing.assert_array_equal(folder.column(key), all_of(store, name))
    np.testing.assert_allclose(folder.column("timestamp"), [0, 0.1, 0.2] * 3)
    assert (folder.tasks, folder.info["robot_type"]) == (["task 0", "task 1"], "arm")
    assert folder.column("task_index").tolist() == [0] * 3 + [1] * 3 + [0] * 3
    assert folder.info["splits"] == {"train": "0:2", "val": "2:3"}
    assert [row["success"] for row in folder.episodes] == [True, True, False]


def test_masked_steps_are_flagged_and_left_out_of_the_statistics(path, out, caplog):
    store = write(path, [episode(0, 3) | {"masks": np.array([True, True, False])}])
    epistore.export(store, out, fps=10)
    assert "LeRobot has no masks" in caplog.text
    assert "their task is an empty text" in caplog.text
    assert Folder(out).column("masks").tolist() == [True, True, False]
    stats = json.loads((out / "meta/stats.json").read_text())["next.reward"]
    assert (stats["max"], stats["count"]) == ([2], [2])
    again = epistore.ingest(out, path.with_name("again.zarr"), keep="actions")
    assert again.read(0)["masks"].tolist() == [True, True, False]


def test_rejected_episodes_in_an_export_are_pointed_out(path, out, caplog):
    store = write(path, [Expected({"actions": np.ones((2, 1))}, attrs={"rejected": "blurry"})])
    epistore.export(store, out, fps=10)
    assert "train on 1 rejected episode" in caplog.text


def test_names_scattered_splits_and_task_numbers_with_gaps(tmp_path, out, caplog):
    builder.write_dataset(tmp_path / "source", 3)
    info = json.loads((file := tmp_path / "source/meta/info.json").read_text())
    info["features"]["action"]["names"] = {"motors": ["x", "y"]}
    file.write_text(json.dumps(info))
    store = epistore.ingest(tmp_path / "source", tmp_path / "store.zarr")
    epistore.export(store.select([1, 3, 1]), out, videos=False)
    folder = Folder(out)
    assert folder.info["features"]["action"]["names"] == ["x", "y"]
    assert (folder.tasks, set(folder.column("task_index"))) == ([builder.TASKS[1]], {0})
    assert "not ranges" in caplog.text
    assert [row["splits"] for row in folder.episodes] == [["train"], ["val"], ["train"]]


@VERSIONS
@pytest.mark.parametrize("length", [9, 300])
def test_statistics_are_true(version, length, path, out):
    rng = np.random.default_rng(0)
    episodes = [
        {
            "actions": rng.normal(n, size=(n * length, 2)),
            "frames/top": rng.integers(80 * n, size=(n * length, 24, 24, 3), dtype=np.uint8),
        }
        for n in (1, 3)
    ]
    epistore.export(write(path, episodes), out, version=version, fps=10, videos=False)
    if version == "2.1":
        each = [line["stats"] for line in lines(out / "meta/episodes_stats.jsonl")]
    else:
        each = [
            {
                key: {n: row[f"stats/{key}/{n}"] for n in ("mean", "std", "q90", "count")}
                for key in ("action", builder.CAMERA)
            }
            for row in Folder(out).episodes
        ]
    whole = {name: np.concatenate([e[name] for e in episodes]) for name in episodes[0]}
    overall = json.loads((out / "meta/stats.json").read_text())
    for stats, fields in zip([*each, overall], [*episodes, whole], strict=True):
        actions, pixels = fields["actions"], fields["frames/top"].reshape(-1, 3, 1, 1) / 255
        for key, values, error in [("action", actions, 1e-9), (builder.CAMERA, pixels, 0.01)]:
            expected = {"mean": values.mean(0), "std": values.std(0), "count": [len(actions)]}
            for name, wanted in (expected | {"q90": np.quantile(values, 0.9, 0)}).items():
                assert np.shape(stats[key][name]) == np.shape(wanted)
                np.testing.assert_allclose(stats[key][name], wanted, atol=error)


def test_the_command_exports_a_store_at_a_url(path, out, web, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path.with_name("cache")))
    store = epistore.ingest(V3, path, codec="keep")
    arguments = ["export", web.upload(path), str(out), "--version", "2.1", "--episodes", "1-2"]
    result = CliRunner().invoke(app, arguments)
    assert result.output == f"Exported 2 episodes and 23 steps to {out} as LeRobot v2.1.\n"
    frames = Folder(out).column("observation.images.cam")
    np.testing.assert_array_equal(frames, all_of(store, "frames/cam")[7:])


def test_nothing_is_overwritten(path, out, monkeypatch):
    store, _ = make_store(path, [2])
    (out / "mine").mkdir(parents=True)
    for target, message in [(out, "overwrites nothing"), (path / "out", "inside the store")]:
        with pytest.raises(epistore.EpistoreError, match=message):
            epistore.export(store, target, fps=10)
    late = out / "late"
    write_steps = export_episodes.write_steps

    def appear_meanwhile(*arguments):
        (late / "theirs").mkdir(parents=True)
        write_steps(*arguments)

    monkeypatch.setattr(export_episodes, "write_steps", appear_meanwhile)
    with pytest.raises(epistore.EpistoreError, match="cannot be written"):
        epistore.export(store, late, fps=10)
    assert sorted(each.name for each in out.rglob("*")) == ["late", "mine", "theirs"]


def test_damage_is_not_exported_and_nothing_is_left(path, out):
    make_store(path, [2, 2, 2])
    flip_bit(shard_of(path, "actions"), 20)
    with pytest.raises(epistore.EpistoreError, match="fails its checksum"):
        epistore.export(path, out, fps=10)
    assert list(out.parent.iterdir()) == [path]


def test_a_killed_export_is_no_dataset(path, out, caplog):
    make_store(path, [2, 2])
    script = """
import os, signal, sys, epistore
from epistore.integrations.lerobot import meta_folder
meta_folder.write_texts = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
epistore.export(*sys.argv[1:], fps=10)
"""
    assert subprocess.run([sys.executable, "-c", script, path, out]).returncode == -signal.SIGKILL
    (draft,) = out.parent.glob("out*")
    assert "unfinished" in draft.name
    assert not (draft / "meta/info.json").exists()
    epistore.export(path, out, fps=10)
    assert f"{draft} belongs to another export" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "rlds"}, "the only format"),
        ({"version": "2.0"}, "version takes"),
        ({"workers": 0}, "workers takes"),
        ({"fps": None}, "steps per second"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message, path, out):
    with pytest.raises(epistore.EpistoreError, match=message):
        epistore.export(write(path, [episode(0, 2)]), out, **{"fps": 10} | arguments)
    assert not out.exists()
