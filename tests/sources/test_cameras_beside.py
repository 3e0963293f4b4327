"""Videos and folders of images beside a table, and a video's path as a field."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import epistore
from epistore.core.errors import EpistoreError, SourceError, StoreError, UsageError
from epistore.ingesting import video_choice
from epistore.inspection.description import describe
from tests.sources.hdf5_files import write
from tests.sources.videos import numbered_frames, write_video

LENGTHS = {1: 12, 2: 11, 10: 13}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def ingest(source, path, caplog):
    caplog.set_level(logging.INFO, "epistore")

    def ingest(options=None, **more):
        return epistore.ingest(source, path, options=options, workers=1, overwrite=True, **more)

    return ingest


def write_table(file, length, **columns):
    file.parent.mkdir(parents=True, exist_ok=True)
    steps = {"obs": np.arange(length) / 2, "action": np.arange(length) / 4}
    pd.DataFrame(steps | columns).to_csv(file, index=False)


def write_camera(folder, pattern, frames, labels=None, **options):
    """A video, or images if the pattern has a place for their number. Returns what they hold."""
    if "#" not in pattern:
        return write_video(folder / pattern, frames, **options)
    for label, frame in zip(labels or range(len(frames)), frames, strict=True):
        file = folder / pattern.replace("#", str(label))
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(file)
    return frames


def assert_frames(store, name, expected):
    assert len(store) == len(expected)
    for index, frames in enumerate(expected):
        np.testing.assert_array_equal(store.read(index)[name], frames)


@pytest.mark.parametrize(
    ("table", "cameras"),
    [
        ("ep_{}.csv", {"image": "ep_{}.mp4"}),
        ("ep_{}.csv", {"top": "ep_{}_top.mp4", "cam1": "cam1_ep_{}.mkv"}),
        ("{}.csv", {"cam_1": "{}_cam_1.mp4", "cam_2": "{}_cam_2.mp4"}),
        ("ep{}/steps.csv", {"top": "ep{}/top.mp4", "camera_1": "ep{}/videos/1.mp4"}),
        ("ep{}/steps.csv", {"rgb": "ep{}/rgb/#.png", "wrist": "ep{}/images/wrist_#.png"}),
        ("ep{}/steps.csv", {"cam0": "ep{}/#_cam0.png", "cam1": "ep{}/#_cam1.png"}),
        ("data/episode_{}.csv", {"top": "videos/top/episode_{}.mp4"}),
        ("data/episode_{}.csv", {"image": "images/episode_{}/frame_#.png"}),
        ("data/run{}/steps.csv", {"top": "videos/run{}/top.mp4"}),
        ("log_{}.csv", {"image": "video_00{}.mp4"}),
        ("ep{}_steps.csv", {"image": "frames/ep{}_#.png"}),
    ],
)
def test_each_episode_gets_the_cameras_named_after_it(source, ingest, caplog, table, cameras):
    expected = {name: [] for name in cameras}
    for number, length in LENGTHS.items():
        write_table(source / table.format(number), length)
        for at, (name, pattern) in enumerate(cameras.items()):
            frames = numbered_frames(length, 20 * number + 7 * at)
            expected[name].append(write_camera(source, pattern.format(number), frames))
    store = ingest()
    assert {name for name in store.fields if "frames" in name} == {f"frames/{n}" for n in cameras}
    for name, frames in expected.items():
        assert_frames(store, f"frames/{name}", frames)
    assert "matched by position" in caplog.text


def test_tasks_with_the_same_episode_numbers_are_told_apart(source, ingest):
    expected = []
    for start, name in enumerate(["lift/ep0", "lift/ep1", "push/ep0", "push/ep1"]):
        write_table(source / f"tables/{name}.csv", 4)
        expected.append(write_video(source / f"videos/{name}.mp4", numbered_frames(4, 5 * start)))
    assert_frames(ingest(), "frames/image", expected)


def test_one_table_with_a_video_for_each_episode(source, ingest):
    write_table(source / "steps.csv", 9, episode=[7] * 4 + [3] * 5)
    videos = [
        write_video(source / f"episode_{n}.mp4", numbered_frames(length, n))
        for n, length in [(7, 4), (3, 5)]
    ]
    assert_frames(ingest(), "frames/image", videos)
    write_table(source / "steps.csv", 9, done=np.isin(range(9), (3, 8)))
    with pytest.raises(SourceError, match="which episode has which number"):
        ingest()


def test_groups_get_the_video_with_their_number(source, ingest):
    videos = [write_video(source / f"demo_{n}.mp4", numbered_frames(4, 9 * n)) for n in (1, 2)]
    steps = {"obs": np.zeros((4, 3)), "actions": np.zeros((4, 2))}
    write(source / "all.h5", {f"demo_{n}/{k}": v for n in (1, 2) for k, v in steps.items()})
    assert_frames(ingest(), "frames/image", videos)


@pytest.mark.parametrize("codec", ["raw", "keep"])
def test_one_video_through_all_episodes_of_a_table(source, ingest, codec):
    write_table(source / "steps.csv", 9, done=np.isin(range(9), (3, 8)))
    frames = write_video(source / "top.mp4", numbered_frames(9))
    assert_frames(ingest(codec=codec), "frames/top", [frames[:4], frames[4:]])


@pytest.mark.parametrize("pattern", ["top.mp4", "top/#.png"])
def test_other_counts_are_refused_until_the_extra_frames_are_placed(source, ingest, pattern):
    write_table(source / "steps.csv", 6)
    frames = write_camera(source, pattern, numbered_frames(8))
    with pytest.raises(SourceError, match=r"8 frames for 6 steps.*extra_frames.*--drop frames/top"):
        ingest()
    assert_frames(ingest({"extra_frames": "first"}), "frames/top", [frames[2:]])
    store = ingest({"extra_frames": "last"})
    assert_frames(store, "frames/top", [frames[:6]])
    np.testing.assert_array_equal(store.final(0)["frames/top"], frames[6])
    assert "frames/top" not in ingest(drop="frames/top").fields
    assert "frames/top" not in ingest({"cameras": "none"}).fields
    write_table(source / "steps.csv", 9, timestamp=np.arange(9) / 10)
    with pytest.raises(SourceError, match="8 frames for 9 steps"):
        ingest({"extra_frames": "last"})


@pytest.mark.parametrize("codec", ["raw", "keep"])
def test_a_frame_beside_the_final_observation_is_final(source, ingest, codec):
    frames = write_video(source / "top.mp4", numbered_frames(6))
    np.save(source / "obs.npy", np.zeros((6, 3)))
    np.save(source / "actions.npy", np.zeros((5, 2)))
    store = ingest(codec=codec)
    assert_frames(store, "frames/top", [frames[:5]])
    np.testing.assert_array_equal(store.final(0)["frames/top"], frames[5])


SECONDS = np.array([0, 0.1, 0.21, 0.29, 0.4, 0.52])
SHOWN = [0, 3, 6, 8, 12, 15]


@pytest.mark.parametrize(
    ("clock", "count", "fps", "shown"),
    [
        ({"timestamp": SECONDS}, 18, 30, SHOWN),
        ({"time": SECONDS + 1.7e9}, 18, 30, SHOWN),
        ({"t_ns": (SECONDS * 1e9).round().astype(int) + 17 * 10**17}, 18, 30, SHOWN),
        ({"time": pd.to_datetime(SECONDS + 1.7e9, unit="s").round("ms")}, 18, 30, SHOWN),
        ({"timestamp": SECONDS + 1}, 48, 30, np.add(SHOWN, 30)),
        ({"timestamp": SECONDS}, 3, 5, [0, 0, 1, 1, 2, 2]),
    ],
)
@pytest.mark.parametrize("codec", ["raw", "keep"])
def test_a_camera_at_its_own_rate_is_matched_by_time(
    source, ingest, caplog, clock, count, fps, shown, codec
):
    write_table(source / "steps.csv", 6, **clock)
    frames = write_video(source / "top.mp4", numbered_frames(count), fps)
    assert_frames(ingest(codec=codec), "frames/top", [frames[shown]])
    assert "matched by time" in caplog.text


@pytest.mark.parametrize(("count", "fps"), [(12, 30), (40, 30), (7, 5)])
def test_times_that_do_not_agree_are_refused(source, ingest, count, fps):
    write_table(source / "steps.csv", 6, timestamp=SECONDS + 1.7e9 * (fps == 30))
    write_video(source / "top.mp4", numbered_frames(count), fps)
    with pytest.raises(SourceError, match=f"{count} frames for 6 steps, and their times"):
        ingest()


def test_images_named_by_their_time(source, ingest):
    write_table(source / "steps.csv", 3, timestamp=[100.31, 100.5, 100.8])
    labels = [100.25, 100.3, 100.45, 100.7, 100.9]
    frames = write_camera(source, "top/#.png", numbered_frames(5), labels)
    assert_frames(ingest(), "frames/top", [frames[[1, 2, 3]]])


def test_images_that_a_column_names(source, ingest):
    write_table(source / "steps.csv", 3, picture=[f"top/{n}.png" for n in (2, 0, 1)])
    frames = write_camera(source, "top/#.png", numbered_frames(3))
    assert_frames(ingest(), "frames/top", [frames[[2, 0, 1]]])


def test_a_missing_or_damaged_video_costs_only_its_episode(source, ingest):
    for number in range(3):
        write_table(source / f"ep{number}.csv", 4)
    frames = write_video(source / "ep2.mp4", numbered_frames(4))
    (source / "ep1.mp4").write_bytes(b"cut")
    with pytest.raises(SourceError, match=r"ep0\.csv.*no video or images for frames/image"):
        ingest()
    assert_frames(ingest(skip_bad=True), "frames/image", [frames])


def test_a_changed_video_makes_another_ingest(source, ingest, path):
    write_table(source / "ep0.csv", 4)
    write_video(source / "ep0.mp4", numbered_frames(4))
    ingest()
    write_video(source / "ep0.mp4", numbered_frames(4, 9))
    with pytest.raises(StoreError, match=r"changed: .*ep0\.mp4"):
        epistore.ingest(source, path)


@pytest.mark.parametrize(("limit", "is_kept"), [(20 * 32 * 48 * 3 - 99, True), (10**5, False)])
def test_auto_keeps_what_is_large_decoded(source, ingest, monkeypatch, limit, is_kept):
    monkeypatch.setattr(video_choice, "MAX_DECODED_BYTES", limit)
    for number in range(2):
        write_table(source / f"ep{number}.csv", 10)
        write_video(source / f"ep{number}.mp4", numbered_frames(10))
    assert (describe(ingest())["format_version"] == 3) == is_kept


def test_a_producers_format_takes_cameras_only_when_asked(source, ingest, caplog):
    frames = write_video(source / "episode_0.mp4", numbered_frames(4))
    steps = {"observations": np.zeros((4, 3)), "actions": np.zeros((4, 2))}
    np.savez(source / "episode_0.npz", **steps)
    assert "frames/image" not in ingest().fields
    assert "cameras=*" in caplog.text
    assert_frames(ingest({"cameras": "*"}), "frames/image", [frames])
    with pytest.raises(UsageError, match="'imge'"):
        ingest({"cameras": "imge"})


@pytest.mark.parametrize("codec", ["auto", "keep"])
def test_a_path_is_a_camera_and_text_stays_text(source, path, codec):
    frames = write_video(video := source / "a.mp4", numbered_frames(4))
    episodes = [{"frames": {"top": v}, "file": [str(video)] * 4} for v in (video, str(video))]
    store = epistore.ingest(episodes, path, codec=codec)
    assert_frames(store, "frames/top", [frames, frames])
    assert list(store.read(0)["file"]) == [str(video)] * 4


@pytest.mark.parametrize(("name", "cause"), [("a.mp4", "has 4.*has 5"), ("b.mp4", "no video at")])
def test_a_path_that_does_not_fit_is_refused(source, path, name, cause):
    write_video(source / "a.mp4", numbered_frames(4))
    with pytest.raises(EpistoreError, match=cause):
        epistore.ingest([{"frames/top": source / name, "actions": np.zeros(5)}], path)


def test_an_append_takes_only_the_new_episode_with_its_video(source, path):
    videos = []
    for number in range(2):
        write_table(source / f"take{number}/steps.csv", 4)
        videos.append(write_video(source / f"take{number}/top.mp4", numbered_frames(4, 9 * number)))
        store = epistore.ingest(source, path, append=True, workers=1)
    assert_frames(store, "frames/top", videos)


def test_cameras_in_an_archive(source, path, tmp_path):
    videos = []
    for number in range(2):
        write_table(source / f"log_{number}.csv", 4)
        videos.append(write_video(source / f"log_{number}.mp4", numbered_frames(4, 9 * number)))
    archive = shutil.make_archive(tmp_path / "all", "zip", source)
    assert_frames(epistore.ingest(archive, path, codec="keep"), "frames/image", videos)


@pytest.mark.parametrize("stem", ["log_0", "0", "episode_0"])
def test_a_lone_table_does_not_take_another_episodes_video(source, ingest, caplog, stem):
    write_table(source / f"{stem}.csv", 4)
    frames = write_video(source / f"{stem}.mp4", numbered_frames(4))
    write_video(source / f"{stem[:-1]}1.mp4", numbered_frames(4, 9))
    store = ingest()
    assert [name for name in store.fields if "frames" in name] == ["frames/image"]
    assert_frames(store, "frames/image", [frames])
    assert "named after no one table" in caplog.text


@pytest.mark.parametrize(
    ("column", "field", "cell", "file"),
    [
        ("wrist_path", "wrist", "images/{t}_color_1.png", "ep{n}/images/{t}_color_1.png"),
        ("center", "center", "C:\\Users\\x\\IMG\\c_20_{t}_7{t}.png", "ep{n}/IMG/c_20_{t}_7{t}.png"),
        ("center", "center", " /home/x/run9/{t}.png", "ep{n}/{t}.png"),
        ("image", "image", "9{t}.png", "ep{n}/pictures/9{t}.png"),
        ("top", "top", "/mnt/old/ep{n}/top/{t}.png", "all/ep{n}/top/{t}.png"),
    ],
)
def test_a_column_decides_camera_and_step(source, ingest, column, field, cell, file):
    expected = []
    for n in (1, 2):
        order, frames = (3, 0, 2), numbered_frames(4, 9 * n)
        write_table(
            source / f"ep{n}/steps.csv", 3, **{column: [cell.format(n=n, t=t) for t in order]}
        )
        write_camera(source, file.format(n=n, t="#"), frames)
        expected.append(frames[list(order)])
    store = ingest()
    assert [name for name in store.fields if "frames" in name] == [f"frames/{field}"]
    assert_frames(store, f"frames/{field}", expected)
    shutil.rmtree((source / file.format(n=2, t=0)).parent, ignore_errors=True)
    write_table(source / "ep2/steps.csv", 1, **{column: [cell.format(n=2, t=0)]})
    with pytest.raises(
        SourceError, match=f"ep2/steps.csv.*not in the source.*--drop frames/{field}"
    ):
        ingest()  # and it does not take the first episode's
    assert len(ingest(drop=f"frames/{field}")) == 2


def test_two_cameras_in_one_folder_whose_last_number_is_the_camera(source, ingest):
    columns = {f"color_{c}": [f"colors/{t}_color_{c}.png" for t in range(3)] for c in (0, 1)}
    write_table(source / "steps.csv", 3, **columns)
    frames = [
        write_camera(source, f"colors/#_color_{c}.png", numbered_frames(3, 9 * c)) for c in (0, 1)
    ]
    store = ingest()
    assert [name for name in store.fields if "frames" in name] == [
        "frames/color_0",
        "frames/color_1",
    ]
    for camera in (0, 1):
        assert_frames(store, f"frames/color_{camera}", [frames[camera]])


def test_named_images_follow_their_rows_when_those_are_reordered(source, ingest):
    write_table(source / "steps.csv", 4, episode=[0, 1, 0, 1], top=[f"{n}.png" for n in range(4)])
    frames = write_camera(source, "#.png", numbered_frames(4))
    assert_frames(ingest(), "frames/top", [frames[::2], frames[1::2]])
    write_table(source / "steps.csv", 4, episode=[0, 1, 0, 1])
    with pytest.raises(SourceError, match="does not say which it shows"):
        ingest()


@pytest.mark.parametrize("named", [False, True])
def test_a_step_without_its_image_is_masked(source, ingest, named):
    cells = {"top": ["top/0.png", "top/1.png", "", "", "top/4.png"]} if named else {}
    write_table(source / "steps.csv", 5, **cells)
    frames = write_camera(source, "top/#.png", numbered_frames(3), [0, 1, 4])
    store = ingest()
    assert_frames(store, "frames/top", [frames[[0, 1, 1, 1, 2]]])
    assert store.read(0)["masks"].tolist() == [True, True, False, False, True]


@pytest.mark.parametrize("per_second", [1, 1000, 10**9])
def test_steps_during_a_dropout_are_masked(source, ingest, per_second):
    write_table(source / "steps.csv", 16, timestamp=100 + np.arange(16) / 8)
    labels = [(100 + t / 8) * per_second for t in (0, 1, 2, 3, 13, 14, 15)]
    write_camera(source, "top/#.png", numbered_frames(7), labels)
    assert ingest().read(0)["masks"].tolist() == [not 7 <= t < 13 for t in range(16)]
    assert ingest({"max_age": 1}).read(0)["masks"].tolist() == [t != 12 for t in range(16)]
