"""`Writer.episode`: one step at a time."""

import errno
import os
import signal
import threading
import tracemalloc
from contextlib import nullcontext

import numpy as np
import psutil
import pytest

import epistore
from epistore import EpistoreError, Writer
from epistore.writing.assembly import Assembly
from tests.expected import Expected, assert_holds, contents
from tests.stores import (
    decoded,
    encoded,
    episode,
    python,
    record,
    record_of,
    shard_of,
    steps_of,
    write,
)
from tests.writing.faulty_disk import FaultyDisk


@pytest.mark.parametrize("codec", ["auto", "raw", "zstd"])
def test_recorded_episodes_equal_added_ones(path, codec):
    expected = []
    for number, length in enumerate([1, 300, 20]):
        fields = episode(number, length, size=48) | {
            "frames/wrist": episode(number + 5, length, size=64)["frames/top"],
            "words": [f"step {t}" for t in range(length)],
            "masks": np.arange(length) != 2,
        }
        final = {"frames/top": fields["frames/top"][0], "words": "end"} if number else {}
        expected.append(Expected(fields, final, {"number": number}))
    with Writer(path, codec) as writer:
        for count, each in enumerate(expected, 1):
            record(writer, each)
            assert_holds(epistore.open(path), expected[:count])
    assert [part.get("masked", 0) for part in record_of(path)["parts"]] == [0, 1, 1]
    epistore.verify(path)
    assert_holds(epistore.compact(path), expected)


def test_a_step_is_copied_and_may_be_nested_or_plain_numbers(path):
    state = np.zeros(2, np.float32)
    with Writer(path, fps=30, names={"obs/arm": ["x", "y"]}) as writer, writer.episode() as steps:
        for t in range(3):
            state[:] = t
            steps.add({"obs": {"arm": state}, "rewards": t or 0.5, "done": t == 2})
        steps.attrs["success"] = True
        assert len(steps) == 3
    store = epistore.open(path)
    arm = np.repeat(np.arange(3, dtype="f4"), 2).reshape(3, 2)
    fields = {"obs/arm": arm, "rewards": np.array([0.5, 1, 2]), "done": np.arange(3) == 2}
    assert_holds(store, [Expected(fields)])
    assert store.attrs(0) == {"fps": 30, "success": True}
    assert store.fields["obs/arm"].names == ("x", "y")


def test_fps_and_names_apply_to_added_episodes_too(path):
    with Writer(path, fps=12.5, names={"actions": ["x", "y"]}) as writer:
        writer.add(episode(0, 2))
        writer.add(episode(1, 2), attrs={"fps": 50})
    store = epistore.open(path)
    assert [store.attrs(i)["fps"] for i in (0, 1)] == [12.5, 50]
    assert store.fields["actions"].names == ("x", "y")


@pytest.mark.parametrize("codec", ["auto", "lz4"])
def test_jpeg_files_are_kept_unless_the_codec_says_otherwise(path, codec):
    files = [encoded(frame) for frame in episode(0, 4, size=16)["frames/top"]]
    with Writer(path, codec) as writer, writer.episode() as steps:
        for file in files:
            steps.add({"frames/top": file})
        with pytest.raises(EpistoreError, match="step 4"):
            steps.add({"frames/top": files[0][:-40]})
    assert_holds(epistore.open(path), [Expected({"frames/top": decoded(files)})])
    is_kept = shard_of(path, "frames/top").read_bytes().startswith(b"".join(files))
    assert is_kept == (codec == "auto")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"x": 0.5}, "'x' is float64.* here and int64.* in step 0"),
        ({"x": [1, 2]}, r"int64\[2\]"),
        ({"y": 1}, "'x' is missing here"),
        ({"x": None}, "NoneType"),
        ([1], "dict of fields"),
    ],
)
def test_a_refused_step_leaves_the_episode_as_it_was(path, step, message):
    with Writer(path) as writer, writer.episode() as steps:
        steps.add({"x": 1})
        with pytest.raises(EpistoreError, match=f"step 1: .*{message}"):
            steps.add(step)
        steps.add({"x": 2})
    assert_holds(epistore.open(path), [Expected({"x": np.array([1, 2])})])


def test_other_fields_than_the_stores_are_refused_at_the_first_step(path):
    with Writer(path) as writer:
        writer.add({"x": [1]})
        with writer.episode() as steps, pytest.raises(EpistoreError, match="lacks 'x'"):
            steps.add({"y": 1})
    assert len(epistore.open(path)) == 1


def test_a_bad_attr_or_final_does_not_cost_the_episode(path):
    with Writer(path) as writer:
        steps = writer.episode({"task": "push", "robot": object()})
        steps.add({"x": 1.0, "y": 2.0})
        steps.final = {"x": [1, 2], "y": 3}
        with pytest.raises(EpistoreError, match=r"stored, but .*'robot'.*final\['x'\]"), steps:
            pass
    fields = {"x": np.ones(1), "y": np.full(1, 2.0)}
    assert_holds(epistore.open(path), [Expected(fields, {"y": 3.0}, {"task": "push"})])


def test_a_discarded_or_empty_episode_leaves_nothing(path):
    with Writer(path) as writer:
        with writer.episode() as steps:
            steps.add({"wrong": 1})
            steps.discard()
            with pytest.raises(EpistoreError, match="has ended"):
                steps.add({"wrong": 1})
        with writer.episode():
            pass
        assert not list(path.glob("parts/*-*"))
        record(writer, Expected(episode(0, 2)))
    assert_holds(epistore.open(path), [Expected(episode(0, 2))])


def test_an_exception_keeps_the_steps_so_far(path):
    def interrupted():
        with Writer(path) as writer:
            writer.add(episode(0, 2))
            with writer.episode({"task": "push"}) as steps:
                for step in steps_of(episode(1, 3)):
                    steps.add(step)
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    store = epistore.open(path)
    assert_holds(store, [Expected(episode(0, 2)), Expected(episode(1, 3))])
    assert [store.attrs(0), store.attrs(1)] == [{}, {"task": "push", "incomplete": True}]


def test_ctrl_c_during_the_commit_waits_for_it(path, monkeypatch):
    finish = Assembly.finish

    def interrupting(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return finish(*arguments)

    monkeypatch.setattr(Assembly, "finish", interrupting)
    with pytest.raises(KeyboardInterrupt), Writer(path) as writer:
        record(writer, Expected(episode(0, 3)))
    assert_holds(epistore.open(path), [Expected(episode(0, 3))])


def test_episodes_may_overlap_and_closing_keeps_an_open_one(path):
    with Writer(path) as writer:
        slow = writer.episode()
        slow.add({"x": 1})
        record(writer, Expected({"x": np.array([5, 6])}))
        slow.add({"x": 2})
    expected = [{"x": np.array([5, 6])}, {"x": np.array([1, 2])}]
    assert_holds(
        epistore.open(path),
        [Expected(expected[0]), Expected(expected[1], {}, {"incomplete": True})],
    )


def test_a_writer_says_how_many_episodes_an_exception_cost(path, caplog):
    writer = Writer(path)
    for number in range(3):
        writer.add(episode(number, 1))
        if number == 0:
            writer.commit()
    writer.__exit__(KeyboardInterrupt)
    assert "lost 2 uncommitted episodes" in caplog.text


def test_a_slow_disk_makes_add_wait_in_flat_memory(path, monkeypatch, caplog):
    def stall(disk):
        while threading.current_thread().daemon and "fallen behind" not in caplog.text:
            threading.Event().wait(0.01)

    monkeypatch.setattr("epistore.format.disk.os", FaultyDisk(stall))
    monkeypatch.setattr("epistore.writing.step_stream._BACKLOG_BYTES", 2**20)
    frame = np.zeros((160, 160, 3), np.uint8)
    tracemalloc.start()
    with Writer(path, "raw") as writer, writer.episode() as steps:
        for t in range(250):
            frame[:] = t
            steps.add({"frames/a": frame, "frames/b": frame})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250 * 2 * frame.nbytes / 5
    assert caplog.text.count("fallen behind") == 1
    assert epistore.open(path).read(0)["frames/b"][:, 9, 9, 0].tolist() == list(range(250))


def test_a_failed_write_is_raised_and_costs_that_episode_only(path, monkeypatch):
    def full(disk):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Writer(path) as writer:
        record(writer, Expected(episode(0, 2)))
        with monkeypatch.context() as patch:
            patch.setattr("epistore.format.disk.os", FaultyDisk(full))
            with pytest.raises(EpistoreError, match="No space left"):
                record(writer, Expected(episode(1, 3000)))
        record(writer, Expected(episode(2, 2)))
    assert_holds(epistore.open(path), [Expected(episode(0, 2)), Expected(episode(2, 2))])


def test_two_cameras_are_encoded_as_video_and_joined_as_they_are(path, monkeypatch):
    monkeypatch.setattr("epistore.writing.joining._PARTS_PER_JOIN", 3)
    monkeypatch.setattr("epistore.writing.joining._GRACE_SECONDS", 0)
    episodes = []
    for number in range(3):
        top, side = (
            episode(n, 13, size=size)["frames/top"] for n, size in ((number, 32), (9, 160))
        )
        final = {"frames/top": top[0]} if number == 1 else {}
        episodes.append(Expected({"frames/top": top, "frames/side": side}, final))
    with Writer(path, "h264") as writer:
        for each in episodes:
            record(writer, each)
    assert_holds(epistore.open(path), contents(write(path.with_name("added"), episodes, "h264")))
    assert (record_of(path)["format"], len(record_of(path)["parts"])) == (3, 1)
    epistore.verify(path)


def test_a_kill_loses_the_running_episode_only(path):
    script = """if True:
        import os, sys, epistore
        writer = epistore.Writer(sys.argv[1])
        with writer.episode() as episode:
            episode.add({"x": 1})
        with writer.episode() as episode:
            for _ in range(5000):
                episode.add({"x": 2})
            os._exit(0)
    """
    python(script, path)
    assert_holds(epistore.open(path), [Expected({"x": np.array([1])})])
    epistore.clean(path)
    assert len(list(path.glob("parts/*-*"))) == 1


@pytest.mark.parametrize("codec", ["raw", "h264"])
def test_threads_and_open_files_do_not_grow_with_the_open_episodes(path, codec, monkeypatch):
    # So that these few bytes reach their files, in several writes, while the episodes are open.
    monkeypatch.setattr("epistore.writing.step_stream._BLOCK_BYTES", 256)
    monkeypatch.setattr("epistore.writing.step_stream._BACKLOG_BYTES", 0)
    monkeypatch.setattr("epistore.writing.encoding.BLOCK_BYTES", 0)
    monkeypatch.setattr("epistore.format.disk._BUFFER_BYTES", 1024)
    threads, files = threading.active_count(), psutil.Process().num_fds()
    frames = episode(0, 30, size=32)["frames/top"]
    with Writer(path, codec) as writer:
        episodes = [writer.episode() for _ in range(12)]
        for t in range(30):
            for number, steps in enumerate(episodes):
                wide = {name: np.full(64, number + t, "f4") for name in "abcdef"}
                steps.add(wide | {"frames/top": frames[t]})
        assert threading.active_count() <= threads + 8
        assert psutil.Process().num_fds() <= files + 50
    store = epistore.open(path)
    for number in (0, 11):
        assert store.read(number)["f"][:, -1].tolist() == list(range(number, number + 30))
    found = store.read(11)["frames/top"].astype(int)
    nearest = [abs(found - frame).mean(axis=(1, 2, 3)).argmin() for frame in frames[22:26]]
    assert nearest == [22, 23, 24, 25]  # the first clip ends among these
    epistore.verify(path)


@pytest.mark.parametrize("counts", [(4, 6, 5), (3,) * 600 + (0, 7), (0,) * 300 + (2,)])
def test_a_field_whose_first_axis_varies_becomes_ragged(path, counts):
    clouds = [np.full((count, 3), t, "f4") for t, count in enumerate(counts)]
    with Writer(path) as writer, writer.episode() as steady:
        steady.add({"points": clouds[0]})
        with writer.episode() as steps:
            for cloud in clouds:
                steps.add({"points": cloud})
            steps.final = {"points": clouds[1]}
            with pytest.raises(EpistoreError, match="float64"):
                steps.add({"points": np.ones((2, 3))})
    expected = [
        Expected({"points": clouds}, {"points": clouds[1]}),
        Expected({"points": clouds[:1]}),
    ]
    assert_holds(epistore.open(path), expected)
    epistore.verify(path)


@pytest.mark.parametrize("ragged", [(), ["force"]])
def test_once_an_episode_is_stored_only_a_declared_field_may_vary(path, ragged):
    with Writer(path, ragged=ragged) as writer:
        record(writer, Expected({"force": np.ones((2, 33))}))
        with writer.episode() as steps:
            steps.add({"force": np.ones(33)})
            with nullcontext() if ragged else pytest.raises(EpistoreError, match="ragged="):
                steps.add({"force": [1.0] * 34})
    assert list(map(len, epistore.open(path).read(1)["force"])) == [33, 34][: 1 + len(ragged)]


def test_an_agent_that_has_ended_may_be_left_out(path):
    file = encoded(episode(0, 1, size=16)["frames/top"][0])

    def step(*agents, ending=None):
        values = {"frames": file, "observations": {"x": np.ones(2, "f4")}, "words": "go"}
        flags = {"terminated": {agent: agent == ending for agent in agents}}
        return {group: dict.fromkeys(agents, value) for group, value in values.items()} | flags

    with Writer(path) as writer, writer.episode() as steps:
        steps.add(step("red", "blue", ending="red"))
        with pytest.raises(EpistoreError, match="blue.* is missing"):
            steps.add(step("red"))
        steps.add(step("blue"))
        steps.final = {"observations": step("blue")["observations"]}
    store = epistore.open(path)
    found, final = store.read(0), store.final(0)
    assert found["observations/red/x"].tolist() == [[1, 1], [0, 0]]
    assert found["frames/red"].any(axis=(1, 2, 3)).tolist() == [True, False]
    assert list(found["words/red"]) == ["go", ""]
    assert {name: value.sum() for name, value in final.items()} == {
        "observations/blue/x": 2,
        "observations/red/x": 0,
    }
