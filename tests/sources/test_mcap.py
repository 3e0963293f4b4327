"""MCAP recordings, held to plain loops over the messages that were written."""

import base64
import io
import json
import os
import shutil
import struct
import sys
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import epistore
from epistore.core import clips
from epistore.core.errors import EpistoreError, SourceError, UsageError
from epistore.ingesting.plan import make_plan
from epistore.ingesting.settings import Settings
from epistore.ingesting.task import EpisodeReader
from tests.expected import assert_same
from tests.sources.builders.mcap import START, build, write_bag, write_bytes, write_ros2
from tests.sources.hdf5_files import decoded, jpeg, noise
from tests.sources.videos import moving_frames, write_video

pytest.importorskip("mcap_ros2")
CompressionType = pytest.importorskip("mcap.writer").CompressionType


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.mcap"


def ingest(source, fps=10, codec="auto", drop=(), **options):
    target = source.with_name("store.zarr")
    options = {"fps": fps, **options}
    return epistore.ingest(source, target, options=options, codec=codec, drop=drop, overwrite=True)


def notes(source, fps=10, **options):
    plan = make_plan(source, Settings(options={"fps": fps, **options}), source.parent)
    reader = EpisodeReader(plan, False)
    assert [place for span in plan.spans for place, _ in reader.read(span)]
    return "\n".join([*plan.notes, *reader.notes])


def latest(times, tick):
    """Which of the messages at these times is in force."""
    return max((time, number) for number, time in enumerate(times) if time <= tick)[1]


def clock(topic, times):
    """Messages that hold their own time."""
    return [(time, topic, "Float32", {"data": float(time)}) for time in times]


def joints(time, topic="/joint_states", **positions):
    return time, topic, "JointState", {"name": list(positions), "position": [*positions.values()]}


def codecs_of(store, name):
    return {part.column(name).codec.name for part in store._snapshot.parts}


# The grid


@pytest.mark.parametrize("seed", range(4))
def test_each_step_has_the_latest_earlier_message_of_every_topic(file, seed):
    random = np.random.default_rng(seed)
    times = {
        name: (np.arange(0, 2000, period) + random.integers(period, size=2000 // period)).tolist()
        for name, period in (("fast", 4), ("camera", 40), ("slow", 100))
    }
    messages = [message for name in times for message in clock(name, times[name])]
    compression = list(CompressionType)[seed % 3]
    shuffled = [messages[at] for at in random.permutation(len(messages))]
    store = ingest(write_ros2(file, shuffled, compression=compression, chunk_size=2000), fps=25)
    start = max(each[0] for each in times.values())
    ticks = range(start, min(each[-1] for each in times.values()) + 1, 40)
    for name, each in times.items():
        assert_same(store.read(0)[name], np.float32([each[latest(each, t)] for t in ticks]))
    assert store.read(0)["masks"].all()
    assert (store.attrs(0)["fps"], store.attrs(0)["start_time_ns"]) == (25, START + start * 10**6)


def test_a_topic_at_the_grids_rate_loses_no_message_to_rounding(file):
    times = [step * 1000 / 30 for step in range(62)]
    assert_same(ingest(write_ros2(file, clock("a", times)), 30).read(0)["a"], np.float32(times))


def test_a_silent_topic_masks_steps_unless_it_is_held_or_dropped(file):
    gappy = [time for time in range(0, 2501, 50) if not 1000 < time < 2000]
    write_ros2(file, clock("/steady", range(0, 3001, 50)) + clock("/gappy", gappy))
    fresh = [tick - gappy[latest(gappy, tick)] <= 200 for tick in range(0, 3001, 100)]
    assert ingest(file).read(0)["masks"].tolist() == fresh
    assert "/gappy falls silent" in notes(file)
    assert ingest(file, hold="/gappy").read(0)["masks"].tolist() == [True] * 31
    assert ingest(file, drop="gappy").read(0)["masks"].tolist() == [True] * 31
    assert ingest(file, max_age=1).read(0)["masks"].tolist() == [True] * 26


def test_a_slow_topic_does_not_cut_the_episode_short(file):
    write_ros2(file, clock("fast", range(0, 9001, 100)) + clock("slow", [0, 5000]))
    assert ingest(file, fps=1).read(0)["slow"].tolist() == [0] * 5 + [5000] * 5


def test_the_clock_can_be_that_of_the_headers(file):
    messages = [joints(step * 7, a=step) for step in range(4)]
    for step, (*_, values) in enumerate(messages):
        values["header"] = {"stamp": {"sec": 5, "nanosec": step * 10**8}}
    found = ingest(write_ros2(file, messages), clock="header").read(0)
    assert found["joint_states/position"].tolist() == [[0], [1], [2], [3]]
    with pytest.raises(SourceError, match="a has no time in a header"):
        ingest(write_ros2(file, clock("a", [0, 100])), clock="header")


def test_without_a_rate_the_topics_are_listed_with_theirs(file, path):
    write_ros2(file, clock("/a", range(0, 500, 20)) + clock("/b", range(0, 500, 100)))
    with pytest.raises(
        UsageError, match=r"--fps 30.*/a \(std_msgs/msg/Float32, 50 Hz\), /b .*10 Hz"
    ):
        epistore.ingest(file, path, skip_bad=True)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (clock("a", [0, 100, 200, 10**12]), "far more steps"),
        (clock("a", [0, 100]) + clock("b", [5000, 5100]), "a ends 4.9 s before b starts"),
        ([], "no messages"),
    ],
)
def test_times_that_make_no_episode_are_refused(file, messages, cause):
    with pytest.raises(SourceError, match=f"run.mcap: .*{cause}"):
        ingest(write_ros2(file, messages), topics="*")


# Fields and joints


def test_joints_are_matched_by_name_across_messages_topics_and_recordings(tmp_path):
    for number, order in enumerate((["wrist", "elbow"], ["elbow", "wrist"])):
        messages = []
        for step in range(4):
            state = {"wrist": 10 + step, "elbow": 20 + step}
            messages += [
                joints(100 * step, **{name: state[name] for name in order}),
                joints(100 * step, "/command", **{name: -state[name] for name in order[::-1]}),
                joints(100 * step - 30, finger=30 + step),
            ]
            order = order[::-1]
        write_ros2(tmp_path / "runs" / f"{number}.mcap", [*messages, joints(370, finger=0)])
    options = {"actions": "/command.position", "observations": "joint_states.position"}
    store = ingest(tmp_path / "runs", **options)
    assert store.fields["observations"].names == ("wrist", "elbow", "finger")
    assert store.fields["actions"].names == ("wrist", "elbow")
    expected = np.arange(4.0)[:, None] + [10, 20, 30]
    for index in range(2):
        assert_same(store.read(index)["observations"], expected)
        assert_same(store.read(index)["actions"], -expected[:, :2])
    store = ingest(tmp_path / "runs", joints="finger,elbow", **options)
    assert_same(store.read(1)["observations"], expected[:, ::-1])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"name": ["a", "b"], "position": [1.0]}, r"shape \(1,\) without names, and had 2 named"),
        ({"name": ["a", "a"], "position": [1.0, 2.0]}, "names a joint twice"),
    ],
)
def test_joints_that_cannot_be_matched_are_refused_or_dropped(file, values, cause):
    messages = [joints(0, a=1, b=2), (100, "/joint_states", "JointState", values)]
    write_ros2(file, messages + clock("a", [0, 100]))
    with pytest.raises(SourceError, match=f"message 1 of /joint_states .*{cause}"):
        ingest(file)
    assert ingest(file, drop="joint_states").read(0)["a"].tolist() == [0, 100]


def test_fields_are_joined_named_and_otherwise_kept_under_their_own_names(file):
    messages = [(0, "/task", "String", {"data": "stack"})]
    for step in range(3):
        trajectory = {"joint_names": ["a", "b"], "points": [{"positions": [step, 5]}]}
        messages += [
            (100 * step, "/cmd_vel", "Twist", {"linear": {"x": step}, "angular": {"z": -1}}),
            (100 * step, "/arm.goal", "JointTrajectory", trajectory),
            (100 * step, "/mode", "String", {"data": "é" * step}),
            (900 * step, "/rosout", "Log", {"msg": "hello"}),
        ]
    write_ros2(file, messages + clock("/score", [0, 100, 200]))
    actions = "/arm.goal.points.0.positions,/cmd_vel.linear.x,/cmd_*.*.z"
    store = ingest(file, actions=actions, rewards="/score")
    assert store.fields["actions"].names == ("a", "b", "linear.x", "linear.z", "angular.z")
    assert store.read(0)["actions"].tolist() == [[step, 5, step, 0, -1] for step in range(3)]
    assert_same(store.read(0)["rewards"], np.float32([0, 100, 200]))
    assert store.read(0)["mode"].tolist() == ["", "é", "éé"]
    assert sorted(store.read(0)) == ["actions", "masks", "mode", "rewards"]
    assert store.attrs(0)["task"] == "stack"
    assert "not stored: /arm.goal, /rosout" in notes(file)
    store = ingest(file, observations="/cmd_vel.angular", topics="/score")
    assert sorted(store.read(0)) == ["masks", "observations", "score"]
    assert store.fields["observations"].names == ("angular.x", "angular.y", "angular.z")
    with pytest.raises(SourceError, match=r"names nothing.*/cmd_vel.linear.x"):
        ingest(file, actions="/cmd_vel.position")
    with pytest.raises(SourceError, match=r"names nothing.*/score \(std_msgs"):
        ingest(file, actions="/command")


def protobuf_types():
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    text = """name: "lab.proto" package: "lab" syntax: "proto3"
    message_type { name: "Joint"
      field { name: "name" number: 1 type: TYPE_STRING }
      field { name: "position" number: 2 type: TYPE_FLOAT } }
    message_type { name: "State"
      field { name: "joints" number: 1 label: LABEL_REPEATED type_name: ".lab.Joint" }
      field { name: "count" number: 2 type: TYPE_INT32 }
      field { name: "force" number: 3 label: LABEL_REPEATED type: TYPE_DOUBLE }
      field { name: "parent" number: 4 type_name: ".lab.State" } }
    message_type { name: "CompressedImage"
      field { name: "data" number: 1 type: TYPE_BYTES }
      field { name: "format" number: 2 type: TYPE_STRING } }"""
    described = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([described], descriptor_pool.DescriptorPool())


def test_protobuf(file):
    from mcap_protobuf.writer import Writer

    types, files = protobuf_types(), [jpeg(rgb) for rgb in noise(3, 8, 8, 3, dtype="uint8")]
    with file.open("wb") as stream, Writer(stream) as writer:
        for step in range(3):
            entries = [{"name": "b", "position": step}, {"name": "a", "position": 7}]
            state = types["lab.State"](joints=entries[:: (-1) ** step], count=step, force=[1, 2, 3])
            image = types["lab.CompressedImage"](data=files[step], format="jpeg")
            writer.write_message("/state", state, step * 10**8)
            writer.write_message("/top", image, step * 10**8)
    store = ingest(file)
    found = store.read(0)
    assert_same(found["state/joints/position"], np.float32([[0, 7], [1, 7], [2, 7]]))
    assert store.fields["state/joints/position"].names == ("b", "a")
    assert_same(found["state/count"], np.int32([0, 1, 2]))
    assert_same(found["state/force"], np.float64([[1, 2, 3]] * 3))
    assert_same(found["frames/top"], decoded(files))
    assert codecs_of(store, "frames/top") == {"jpeg"}


def test_json(file):
    schema = json.dumps({"properties": {"grip": {"type": "number"}}}).encode()
    channels = {
        "state": ("json", "State", "jsonschema", schema),
        "command": ("json", "Command", "", b""),
        "top": ("json", "foxglove.RawImage", "jsonschema", b"{}"),
    }
    pixels, messages = noise(3, 2, 5, 3, dtype="uint8"), []
    for step in range(3):
        image = {"width": 5, "height": 2, "step": 15, "encoding": "rgb8"}
        for topic, values in {
            "state": {"grip": step, "pose": {"cell": [[step, 1]]}, "on": True, "none": None},
            "command": {"position": [step, step / 2 or 0]},
            "top": image | {"data": base64.b64encode(pixels[step].tobytes()).decode()},
        }.items():
            messages.append((100 * step, topic, json.dumps(values).encode()))
    found = ingest(write_bytes(file, channels, messages), actions="command.position").read(0)
    assert_same(found["actions"], np.float32([[0, 0], [1, 0.5], [2, 1]]))
    assert_same(found["state/grip"], np.float64([0, 1, 2]))
    assert_same(found["state/pose/cell"], np.int64([[[step, 1]] for step in range(3)]))
    assert_same(found["state/on"], np.ones(3, bool))
    assert_same(found["frames/top"], pixels)


def test_big_endian_cdr_with_padding_between_members(file):
    definition = b"int8 A=1 # one\nstring<=5 s 'x=1'\nint16[2] pair\nfloat64[<=3] none\nuint8 last"
    data = b"\0\0\0\0" + struct.pack(">I3sx2hIB", 3, b"hi", -2, 3, 0, 9)
    channels = {"t": ("cdr", "lab/msg/T", "ros2msg", definition)}
    found = ingest(write_bytes(file, channels, [(0, "t", data), (100, "t", data)])).read(0)
    assert found["t/s"].tolist() == ["hi", "hi"]
    assert_same(found["t/pair"], np.int16([[-2, 3]] * 2))
    assert_same(found["t/last"], np.uint8([9, 9]))


# Cameras

RGB = noise(4, 6, 3, dtype="uint8")
DEPTH = (np.arange(24).reshape(4, 6, 1) * 2000).astype(np.uint16)


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels.squeeze()).save(buffer, "PNG")
    return buffer.getvalue()


def frame_of(file, kind, values):
    write_ros2(file, [(time, "/cam/image", kind, values) for time in (0, 100)])
    return ingest(file).read(0)["frames/cam/image"][1]


def raw(encoding, stored, padding=0):
    rows = [row.tobytes() + b"\xff" * padding for row in stored]
    values = {"height": 4, "width": 6, "encoding": encoding, "step": len(rows[0])}
    return values | {"is_bigendian": stored.dtype.byteorder == ">", "data": b"".join(rows)}


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("rgb8", RGB, RGB),
        ("bgr8", RGB[..., ::-1], RGB),
        ("bgra8", RGB[..., [2, 1, 0, 1]], RGB[..., [0, 1, 2, 1]]),
        ("mono8", RGB[..., :1], RGB[..., :1]),
        ("bayer_rggb8", RGB[..., :1], RGB[..., :1]),
        ("16UC1", DEPTH, DEPTH),
        ("mono16", DEPTH.astype(">u2"), DEPTH),
        ("32FC1", np.float32(DEPTH / 7), np.float32(DEPTH / 7)),
    ],
)
def test_raw_images(file, encoding, stored, expected, padding):
    assert_same(frame_of(file, "Image", raw(encoding, stored, padding)), expected)


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [
        ("yuv422_yuy2", np.tile([81, 90, 81, 240], (4, 3))),
        ("yuv422", np.tile([90, 81, 240, 81], (4, 3))),
        ("nv12", np.array([[81] * 6] * 4 + [[90, 240] * 3] * 2)),
    ],
)
def test_red_in_yuv_is_red(file, encoding, stored):
    frame = frame_of(file, "Image", raw(encoding, np.uint8(stored)))
    np.testing.assert_allclose(frame, np.tile([255, 0, 0], (4, 6, 1)), atol=3)


def test_compressed_images(file):
    def read(format, data):
        return frame_of(file, "CompressedImage", {"format": format, "data": data})

    assert_same(read("rgb8; png compressed bgr8", png(RGB)), RGB)
    assert_same(read("rgb8; png compressed rgb8", png(RGB[..., ::-1])), RGB)
    assert_same(read("16UC1; compressedDepth png", bytes(12) + png(DEPTH)), DEPTH)
    metres = read("32FC1; compressedDepth", struct.pack("<iff", 0, 10100, -1009) + png(DEPTH))
    expected = [10100 / (int(code) + 1009) if code else np.nan for code in DEPTH.flat]
    assert metres.dtype == np.float32
    np.testing.assert_allclose(metres.ravel(), expected, rtol=1e-6)


def encoded(codec, count=30, options="bframes=0", size=(64, 80)):
    """The packets with their places in time, and what the whole stream decodes to."""
    encoder = av.CodecContext.create({"h264": "libx264", "h265": "libx265"}[codec], "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.framerate = *size, "yuv420p", 25
    quiet = ":log-level=none:pools=none:frame-threads=1" if codec == "h265" else ""
    encoder.options = {f"x{codec[1:]}-params": f"keyint=8:scenecut=0:b-adapt=0:{options}{quiet}"}
    packets = []
    for number, pixels in enumerate(moving_frames(count, size)):
        frame = av.VideoFrame.from_ndarray(pixels)
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode()
    stream = io.BytesIO(b"".join(map(bytes, packets)))
    with av.open(stream, format={"h265": "hevc"}.get(codec, codec)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return [(packet.pts, bytes(packet)) for packet in packets], frames


def video(packets, codec="h264"):
    return [(40 * n, "/top", "CompressedVideo", {"format": codec, "data": d}) for n, d in packets]


@pytest.mark.parametrize("options", ["bframes=0", "bframes=2"])
@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_video_is_resampled_whether_kept_or_decoded(file, monkeypatch, codec, options):
    monkeypatch.setattr(clips, "CLIP_BYTES", 1000)
    packets, frames = encoded(codec, options=options)
    write_ros2(file, video(packets, codec) + clock("a", range(130, 1200, 10)))
    for fps, choice in ((10, "keep"), (100, "keep"), (10, "raw")):
        store = ingest(file, fps, choice)
        expected = frames[[tick // 40 for tick in range(130, 29 * 40 + 1, 1000 // fps)]]
        assert codecs_of(store, "frames/top") == {"video" if choice == "keep" else "raw"}
        assert_same(store.read(0)["frames/top"], expected)
        assert_same(store.read(0, [9, 2])["frames/top"], expected[[9, 2]])


@pytest.mark.parametrize(
    ("encoder", "options"), [("libvpx-vp9", {"speed": "5"}), ("libsvtav1", {"preset": "12"})]
)
def test_other_codecs_in_ffmpeg_packets(file, encoder, options):
    path = file.with_suffix(".mkv")
    frames = write_video(path, moving_frames(20), codec=encoder, g="8", **options)
    with av.open(str(path)) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
    messages = [
        (100 * n, "/top", "FFMPEGPacket", {"encoding": encoder, "data": data})
        for n, data in enumerate(packets)
    ]
    assert_same(ingest(write_ros2(file, messages), 5, "keep").read(0)["frames/top"], frames[::2])


def test_video_waits_for_a_keyframe_at_its_start_and_after_a_gap(file):
    packets, frames = encoded("h264", 40)
    write_ros2(file, video(packets[3:12] + packets[19:]))
    found = ingest(file, 25, "keep").read(0)
    shown = [n if not 11 < n < 24 else 11 for n in range(8, 40)]
    assert_same(found["frames/top"], frames[shown])
    assert found["masks"].tolist() == [not 16 < n < 24 for n in range(8, 40)]
    assert "left out until a keyframe" in notes(file)


@pytest.mark.parametrize(
    ("codec", "options"),
    [("h264", "bframes=0"), ("h264", "bframes=0:cqm=jvt:slices=2"), ("h265", "bframes=0")],
)
def test_frames_that_depend_on_a_lost_message_are_never_shown(file, codec, options):
    packets, frames = encoded(codec, 36, options)
    write_ros2(file, video([each for each in packets if each[0] not in (3, 24)], codec))
    found = ingest(file, 25, "keep").read(0)
    shown = [2 if 3 <= n < 8 else 23 if 24 <= n < 32 else n for n in range(36)]
    assert_same(found["frames/top"], frames[shown])
    assert found["masks"].tolist() == [n - shown[n] <= 5 for n in range(36)]


def test_video_whose_settings_come_once_in_a_message_of_their_own(file):
    packets, frames = encoded("h264")
    settings = packets[0][1][: packets[0][1].index(b"\0\0\1\6")]
    bare = [(n, data[max(0, data.find(b"\0\0\1\x65")) :]) for n, data in packets]
    store = ingest(write_ros2(file, video([(-1, settings), *bare])), 25, "keep")
    assert_same(store.read(0, [20])["frames/top"], frames[[20]])
    assert_same(store.read(0)["frames/top"], frames)


def test_a_bad_camera_is_named_and_can_be_dropped(file):
    plain, larger = encoded("h264", 8)[0], encoded("h264", 8, size=(80, 80))[0]
    reordered = enumerate(data for _, data in encoded("h264", 8, "bframes=2")[0])
    image = raw("rgb8", RGB)
    for cause, messages in {
        "with B-frames": video(reordered),
        "no keyframe": video(plain[1:]),
        "Annex B": video([(0, b"\0\0\0\5abcde")]),
        "changes from": video(plain + [(n + 8, data) for n, data in larger]),
        "are not 4x6 pixels": [(0, "/top", "Image", image | {"data": bytes(9)})],
        "claims 99999x99999": [(0, "/top", "Image", image | {"height": 99999, "width": 99999})],
        "encoding 'p010'": [(0, "/top", "Image", image | {"encoding": "p010"})],
    }.items():
        write_ros2(file, messages + clock("a", [0, 100]))
        with pytest.raises(EpistoreError, match=f"of /top .*{cause}.*--drop"):
            ingest(file, codec="keep")
        assert ingest(file, drop="frames/top").read(0)["a"].tolist() == [0, 100]


def test_memory_does_not_grow_with_the_frames(file):
    image = {"height": 512, "width": 512, "encoding": "mono8", "step": 512, "data": bytes(2**18)}
    write_ros2(file, ((100 * step, "/top", "Image", image) for step in range(240)))
    ingest(write_ros2(file.with_name("warm.mcap"), clock("a", [0, 100])))
    tracemalloc.start()
    try:
        assert ingest(file).seq_lengths.tolist() == [240]
        assert tracemalloc.get_traced_memory()[1] < 240 * 2**18 / 2
    finally:
        tracemalloc.stop()


# Files


@pytest.mark.parametrize("compression", list(CompressionType))
def test_a_recording_cut_anywhere_gives_what_it_holds(file, compression):
    write_ros2(file, clock("a", range(0, 6000, 100)), compression=compression, chunk_size=400)
    whole, lengths = file.read_bytes(), []
    for size in [*range(len(whole) // 5, len(whole), 397), len(whole) - 1]:
        file.write_bytes(whole[:size])
        store = ingest(file)
        lengths.append(store.seq_lengths[0])
        assert_same(store.read(0)["a"], np.arange(lengths[-1], dtype=np.float32) * 100)
        assert store.attrs(0)["incomplete"]
    assert lengths == sorted(lengths)
    assert lengths[0] < 30 < lengths[-1] == 60
    assert "cut off" in notes(file)


@pytest.mark.parametrize("compression", list(CompressionType))
@pytest.mark.parametrize("tail", [b"", bytes(2**20)], ids=["cut", "zeros"])
def test_half_of_the_only_chunk_gives_its_messages(file, compression, tail):
    images = noise(20, 128, 128, 3, dtype="uint8")
    values = {"height": 128, "width": 128, "encoding": "rgb8", "step": 384}
    messages = [
        (100 * n, "a", "Image", values | {"data": rgb.tobytes()}) for n, rgb in enumerate(images)
    ]
    write_ros2(file, messages, compression=compression)
    file.write_bytes(file.read_bytes()[: images.nbytes // 2] + tail)
    found = ingest(file).read(0)["frames/a"]
    assert 7 <= len(found) < 10
    assert_same(found, images[: len(found)])


@pytest.mark.parametrize(
    ("place", "patch", "cause"),
    [
        (1, struct.pack("<Q", 2**60), "claims"),
        (1, struct.pack("<Q", 2**29), "runs past the end of the file"),
        (25, struct.pack("<Q", 2**29), "checksum"),
        (200, b"\xaa", "checksum"),
    ],
)
def test_damage_is_not_taken_for_a_cut(file, place, patch, cause):
    write_ros2(file, clock("a", range(0, 900, 100)), compression=CompressionType.NONE)
    content = bytearray(file.read_bytes())
    place += 17 + struct.unpack_from("<Q", content, 9)[0]  # in the chunk after the header
    content[place : place + len(patch)] = patch
    file.write_bytes(content)
    with pytest.raises(SourceError, match=f"run.mcap: it is damaged .*{cause}"):
        ingest(file)


@pytest.mark.parametrize(
    ("channel", "data", "cause"),
    [
        (("cdr", "a/T", "ros2msg", b"float64[] x"), b"\0\1\0\0\xff\xff\xff\xff", "shorter than"),
        (("cdr", "a/T", "ros2msg", b"string[999999999] x"), b"\0\1\0\0", "claims 999,999,999"),
        (("cdr", "a/T", "ros2msg", b"T x\nT y"), b"\0\1\0\0", "too many nested"),
        (("cdr", "a/T", "ros2msg", b"int8 x"), b"\0\1" + bytes(30), "longer than"),
        (("cdr", "a/T", "ros2msg", b"Other x"), b"\0\1\0\0", "a/Other has no definition"),
        (("cdr", "a/T", "ros2msg", b"print('x')"), b"\0\1\0\0", "has the line"),
        (("protobuf", "a.T", "protobuf", b"\xff\xff"), b"", "schema is damaged"),
        (("json", "T", "", b""), b"[" * 10**4, "too many nested"),
        (("ros1", "a/T", "ros1msg", b"int8 x"), b"\0", "rosbags-convert"),
        (("flatbuffer", "T", "flatbuffer", b"x"), b"", "not ROS 2, protobuf or JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_topic_that_cannot_be_read_fails_only_if_it_is_named(file, channel, data, cause):
    messages = [(time, *each) for time in (0, 100) for each in (("bad", data), ("good", b"1"))]
    write_bytes(file, {"bad": channel, "good": ("json", "N", "", b"")}, messages)
    with pytest.raises(SourceError, match=f"message 0 of bad .*{cause}"):
        ingest(file, actions="bad")
    assert "bad cannot be read" in notes(file)
    assert sorted(ingest(file, actions="bad", drop="actions").read(0)) == ["good", "masks"]


def test_which_files_are_one_episode(tmp_path):
    import zstandard

    bag = write_bag(tmp_path / "bag", [clock("a", range(n, n + 300, 100)) for n in (0, 300, 600)])
    first, middle, last = sorted(bag.glob("*.mcap"))
    assert ingest(bag).read(0)["a"].tolist() == list(range(0, 900, 100))
    assert ingest(bag, episodes="file").seq_lengths.tolist() == [3, 3, 3]
    content = middle.read_bytes()
    middle.write_bytes(content[:150])
    with pytest.raises(SourceError, match="bag_1.mcap is cut off, though"):
        ingest(bag)
    middle.unlink()
    with pytest.raises(SourceError, match="lists bag_1.mcap, which is missing"):
        ingest(bag)
    packed = middle.with_suffix(".mcap.zstd")
    packed.write_bytes(zstandard.compress(content))
    assert ingest(bag).seq_lengths.tolist() == [9]
    packed.rename(middle).write_bytes(content)
    (bag / "metadata.yaml").unlink()
    assert ingest(bag).seq_lengths.tolist() == [3, 3, 3]
    assert ingest(bag, episodes="folder").seq_lengths.tolist() == [9]
    last.write_bytes(last.read_bytes()[:-50])  # as a recorder that is killed leaves them
    assert ingest(bag).seq_lengths.tolist() == [9]
    assert ingest(first).seq_lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("name", "content"), [("a.bag", b"#ROSBAG V2.0\n"), ("a_0.db3", b"SQLite format 3\0")]
)
def test_other_bags_are_told_how_to_convert(tmp_path, path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SourceError, match=f"{name}: it is a ROS .*rosbags-convert"):
        epistore.ingest(tmp_path, path)


def test_without_the_packages_the_extra_is_named(file, monkeypatch):
    write_ros2(file, clock("a", [0, 100]))
    for name in [name for name in sys.modules if name.startswith(("mcap", "zstandard"))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError, match=r"run.mcap: .*epistore\[mcap\]"):
        ingest(file)


# Recordings that other programs made


def sample(name, tmp_path):
    source = Path(os.environ.get("EPISTORE_SAMPLES", "")) / "mcap" / name
    if not source.exists():
        pytest.skip("no sample data")
    if source.is_dir():
        return shutil.copytree(source, tmp_path / name, copy_function=shutil.copyfile)
    return Path(shutil.copyfile(source, tmp_path / name))


def by_topic(*files):
    """Each topic's times and messages, as the `mcap` packages read them."""
    import zstandard
    from mcap.reader import make_reader
    from mcap_ros2.decoder import DecoderFactory

    topics = {}
    for file in files:
        factory, reader = DecoderFactory(), make_reader(io.BytesIO(file.read_bytes()))
        for schema, channel, message in reader.iter_messages(log_time_order=False):
            data = zstandard.decompress(message.data) if message.data[0] else message.data
            times, messages = topics.setdefault(channel.topic.strip("/"), ([], []))
            times.append(message.log_time)
            messages.append(factory.decoder_for("cdr", schema)(data))
    return topics


@pytest.mark.parametrize(("name", "fps"), [("rosbag2_all_types.mcap", 100), ("rosbag2_split", 1e8)])
def test_recordings_of_rosbag2(tmp_path, name, fps):
    source = sample(name, tmp_path)
    topics = by_topic(*sorted(source.glob("*.mcap")) or [source])
    start = max(min(times) for times, _ in topics.values())
    ticks = range(start, min(max(times) for times, _ in topics.values()) + 1, int(1e9 / fps))
    found = ingest(source, fps).read(0)
    assert found.pop("masks").all()
    assert {field.partition("/")[0] for field in found} == set(topics)
    for field, rows in found.items():
        topic, _, member = field.partition("/")
        times, messages = topics[topic]
        values = [getattr(messages[latest(times, tick)], member or "data") for tick in ticks]
        assert rows.tolist() == [list(each) if type(each) is bytes else each for each in values]
        if member.startswith(("int", "uint", "float", "bool")):
            assert rows.dtype == member.partition("_")[0]


def test_images_that_were_compressed_one_by_one(tmp_path):
    source = sample("amber_raw_images.mcap", tmp_path)
    [(_, images)] = by_topic(source).values()
    frames = ingest(source, 1e9 / 33311111).read(0)["frames/camera/image_raw"]
    for frame, image in zip(frames, images, strict=True):
        pixels = np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, -1)
        assert_same(frame, pixels[..., ::-1] if image.encoding == "bgr8" else pixels)


def test_the_ingests_own_fps_sets_the_grid(tmp_path):
    folder = tmp_path / "recordings"
    folder.mkdir()
    build(folder)
    stores = [epistore.ingest(folder, tmp_path / f"{fps}.zarr", fps=fps) for fps in (20, 200)]
    assert [store.attrs(0)["fps"] for store in stores] == [20, 200]
    assert stores[1].seq_lengths[0] > 5 * stores[0].seq_lengths[0]
