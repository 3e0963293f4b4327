"""What MCAP's times mean: zeros, jumps, topics that come late, rewards and fast sensors."""

import base64
import json
import re

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import assert_same
from tests.sources.builders.mcap import START, write_bytes, write_ros2
from tests.sources.test_mcap import clock, encoded, ingest, joints, notes, video

ZERO = -START // 10**6
"""The builders' time that is written as 0."""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.mcap"


def write_json(file, messages, type="Value"):
    """Each message is (time, topic, values)."""
    channels = {topic: ("json", type, "", b"") for _, topic, _ in messages}
    return write_bytes(file, channels, [(t, c, json.dumps(v).encode()) for t, c, v in messages])


def stamped(milliseconds, value):
    stamp = {"sec": milliseconds // 1000, "nanosec": milliseconds % 1000 * 10**6}
    return {"header": {"stamp": stamp}, "data": value}


@pytest.mark.parametrize("stamps", [[0, 0, 0, 0], [5000, 5100, 0, 5300]])
@pytest.mark.parametrize("hold", [(), "/command"])
def test_a_header_stamp_of_zero_is_no_time(file, stamps, hold):
    messages = [(100 * n, "/state", stamped(5000 + 100 * n, n)) for n in range(4)]
    messages += [(100 * n, "/command", stamped(stamp, n)) for n, stamp in enumerate(stamps)]
    write_json(file, messages)
    with pytest.raises(SourceError, match="/command has messages whose header time is zero"):
        ingest(file, actions="/command", clock="header", hold=hold)
    assert ingest(file, actions="/command").read(0)["actions"].tolist() == [0, 1, 2, 3]


def test_messages_before_the_first_stamp_are_left_out(file):
    stamps = [0, 0, 5200, 5300]
    write_json(file, [(100 * n, "/a", stamped(stamp, n)) for n, stamp in enumerate(stamps)])
    assert ingest(file, clock="header", hold="/a").read(0)["a"].tolist() == [2, 3]
    assert "no header time" in notes(file, clock="header")


def test_a_log_time_of_zero_before_the_clock_started_is_no_time(file):
    early = [(ZERO, topic, value) for value in (-2, -1) for topic in ("/a", "/b", "/mode")]
    later = [(ZERO + 50_000 + 100 * n, topic, n) for n in range(4) for topic in ("/a", "/b")]
    write_json(file, [*early, *later[2:], (ZERO + 50_300, "/mode", 7)])
    store = ingest(file, actions="/a", topics="/b,/mode", hold="/mode")
    assert {name: rows.tolist() for name, rows in store.read(0).items()} == {
        "actions": [1, 2, 3],
        "b": [1, 2, 3],
        "mode": [-1, -1, 7],
        "masks": [True] * 3,
    }
    assert store.attrs(0)["start_time_ns"] == 50_100 * 10**6
    with pytest.raises(SourceError, match="all of its log times are zero"):
        ingest(write_json(file, early))


@pytest.mark.parametrize("which", ["log", "publish", "header"])
def test_a_clock_that_starts_at_zero_loses_no_step(file, which):
    write_json(file, [(ZERO + 1000 * n, "/a", stamped(1000 * n, n)) for n in range(4)])
    assert ingest(file, 1, clock=which).read(0)["a"].tolist() == [0, 1, 2, 3]


def test_video_from_before_the_clock_started_is_left_out(file):
    packets, frames = encoded("h264")
    messages = [(ZERO if time < 120 else time, *rest) for time, *rest in video(packets)]
    assert_same(ingest(write_ros2(file, messages), 25, "keep").read(0)["frames/top"], frames[8:])


@pytest.mark.parametrize("jump", [150, 2005, 3_600_000])
def test_a_clock_that_jumps_back_stops_the_ingest(file, jump):
    times = [10 * n - jump * (n >= 400) for n in range(800)]
    write_ros2(file, clock("/a", times))
    with pytest.raises(SourceError, match=f"jumps back {(jump - 10) / 1000:,.3f} s at message 400"):
        ingest(file)


def test_jitter_and_a_file_that_is_said_to_be_out_of_order_are_sorted(file):
    write_ros2(file, clock("/a", [0, 100, 210, 200, 300]))
    assert ingest(file).read(0)["a"].tolist() == [0, 100, 200, 300]
    write_ros2(file, clock("/a", [300, 400, 500, 0, 100, 200]))
    assert ingest(file, sort="true").read(0)["a"].tolist() == [0, 100, 200, 300, 400, 500]


def test_joints_keep_their_published_order_however_late_they_come(tmp_path):
    arm = {"shoulder": 0, "elbow": 1, "wrist": 2}
    for number in range(2):
        messages = [(0, "/joint_states", "JointState", {}), *clock("/imu", range(2500))]
        for time in (2500, 2600):
            messages += [joints(time, **arm), joints(time, thumb=3, finger=4)]
        write_ros2(tmp_path / "runs" / f"{number}.mcap", messages)
        arm = dict(reversed(arm.items()))
    store = ingest(tmp_path / "runs", observations="/joint_states.position")
    assert store.fields["observations"].names == ("shoulder", "elbow", "wrist", "thumb", "finger")
    assert store.read(1)["observations"].tolist() == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize("count", [1, 7, 300])
def test_rewards_are_summed_into_the_step_that_they_follow(file, count):
    times = sorted(np.random.default_rng(count).integers(-100, 2500, count).tolist())
    write_json(
        file, [*((t, "/a", 0) for t in range(0, 2001, 50)), *((t, "/r", True) for t in times)]
    )
    expected = [0] * 21
    for time in times:
        if time >= 0:
            expected[min(time // 100, 20)] += 1
    found = ingest(file, actions="/a", rewards="/r").read(0)
    assert_same(found["rewards"], np.int32(expected))
    assert found["masks"].all()


def test_a_reward_that_is_held_is_a_level(file):
    write_ros2(file, clock("/a", range(0, 401, 100)) + clock("/r", [0, 150]))
    found = ingest(file, actions="/a", rewards="/r", hold="/r").read(0)
    assert found["rewards"].tolist() == [0, 0, 150, 150, 150]


@pytest.mark.parametrize("options", [{}, {"actions": "/command"}])
def test_a_topic_that_nobody_named_does_not_shorten_the_episode(file, options):
    messages = [(time, "/command", 0.5) for time in range(0, 9001, 50)]
    messages += [
        (t, "/battery", {"volts": t / 1000, "cells": 4, "state": "ok"}) for t in (4000, 5000)
    ]
    messages += [(time, "/status", 1.0) for time in range(700, 8701, 1000)]
    found = ingest(write_json(file, messages), 1, **options).read(0)
    assert found["masks"].tolist() == [True] * 10
    np.testing.assert_equal(found["battery/volts"], [np.nan] * 4 + [4, 5, 5, 5, 5, np.nan])
    np.testing.assert_equal(found["status"], [np.nan] + [1] * 9)
    assert found["battery/cells"].tolist() == [0] * 4 + [4] * 6
    assert found["battery/state"].tolist() == [""] * 4 + ["ok"] * 6
    assert "/battery starts late" in notes(file, **options)
    assert ingest(file, 1, topics="/battery,/command").seq_lengths.tolist() == [6]


def test_the_start_waits_a_moment_for_a_topic_that_nobody_named(file):
    write_ros2(file, clock("/command", range(0, 401, 10)) + clock("/state", range(30, 401, 100)))
    assert ingest(file, actions="/command").read(0)["state"].tolist() == [30, 130, 230, 330]


@pytest.mark.parametrize(
    ("type", "stored"), [("foxglove.RawImage", [3, 2, 1]), ("sensor_msgs/Image", [1, 2, 3])]
)
def test_8uc3_is_bgr_only_where_its_schema_says_so(file, type, stored):
    data = base64.b64encode(bytes([1, 2, 3])).decode()
    image = {"width": 1, "height": 1, "step": 3, "encoding": "8UC3", "data": data}
    write_json(file, [(0, "top", image), (100, "top", image)], type)
    assert ingest(file).read(0)["frames/top"][0, 0, 0].tolist() == stored


@pytest.mark.parametrize(
    ("encoding", "options", "refusal"),
    [
        ("rgb8", {}, None),
        ("rgb8", {"rewards": "/reward", "hold": "/reward"}, None),
        ("rgb8", {"rewards": "/reward"}, "not for their sum"),
        ("8UC3", {}, "red and blue swapped"),
    ],
)
@pytest.mark.parametrize("is_released", [False, True])
def test_appending_mixes_no_meanings(tmp_path, path, encoding, options, refusal, is_released):
    def append(name):
        image = {"width": 1, "height": 1, "step": 3, "encoding": encoding, "data": "AQID"}
        channels = {"top": ("json", "foxglove.RawImage", "", b""), "/reward": ("json", "", "", b"")}
        pairs = [("top", image), ("/reward", {"data": 1.0})]
        messages = [(t, c, json.dumps(v).encode()) for t in (0, 100) for c, v in pairs]
        write_bytes(tmp_path / name, channels, messages)
        return epistore.ingest(tmp_path / name, path, fps=10, options=options, append=True)

    append("a.mcap")
    for receipt in path.glob("ingests/*/zarr.json") if is_released else ():
        receipt.write_text(re.sub(r'"sort": ?false,', "", receipt.read_text()))
    if is_released and refusal:
        with pytest.raises(SourceError, match=refusal):
            append("b.mcap")
        assert len(epistore.open(path)) == 1
    else:
        assert len(append("b.mcap")) == 2


def test_every_sample_of_a_fast_sensor_is_in_the_step_that_it_precedes(file):
    times = [*range(-130, 150, 7), *range(310, 520, 7)]
    messages = [(time, "/a", 0) for time in range(0, 501, 100)]
    messages += [(time, "/wrench", {"force": {"x": time, "y": -time}}) for time in times]
    messages += [(time, "/mic", {"data": [time] * (1 + time % 3)}) for time in times]
    options = {"actions": "/a", "samples": "/wrench.force", "sample_blocks": "/mic"}
    found = ingest(write_json(file, messages), **options).read(0)
    assert len(found["actions"]) == 6
    for step in range(6):
        own = [time for time in times if 100 * (step - 1) < time <= 100 * step]
        heard = [time for time in own for _ in range(1 + time % 3)]
        assert found["wrench/samples"][step].tolist() == [[time, -time] for time in own]
        assert found["mic/sample_blocks"][step].tolist() == heard
        for name, each in (("wrench/samples", own), ("mic/sample_blocks", heard)):
            assert found[f"{name}_times"][step].tolist() == [(t - 100 * step) / 1000 for t in each]
    assert "wrench/samples: force.x, force.y" in notes(file, **options)
    assert sorted(ingest(file, drop=["wrench", "mic"], **options).read(0)) == ["actions", "masks"]
    with pytest.raises(SourceError, match="sample_blocks= takes one array of /wrench"):
        ingest(file, sample_blocks="/wrench", drop="mic")
