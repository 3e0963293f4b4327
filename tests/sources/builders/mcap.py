"""Recordings made with the `mcap` packages' own writers. Times are in milliseconds."""

import pytest

from tests.expected import Expected
from tests.sources.hdf5_files import decoded, jpeg, noise

START = 1_700_000_000 * 10**9
_RULE = "\n" + "=" * 80 + "\nMSG: "
_HEADER = f"{_RULE}std_msgs/Header\nbuiltin_interfaces/Time stamp\nstring frame_id"
DEFINITIONS = {
    "sensor_msgs/msg/JointState": "std_msgs/Header header\nstring[] name\nfloat64[] position\n"
    "float64[] velocity  # may be empty\nfloat64[] effort" + _HEADER,
    "sensor_msgs/msg/Image": "std_msgs/Header header\nuint32 height\nuint32 width\n"
    "string encoding\nuint8 is_bigendian\nuint32 step\nuint8[] data" + _HEADER,
    "sensor_msgs/msg/CompressedImage": "std_msgs/Header header\nstring format\nuint8[] data"
    + _HEADER,
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp\nstring frame_id\n"
    "uint8[] data\nstring format",
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": "string encoding\nuint8[] data",
    "geometry_msgs/msg/Twist": f"Vector3 linear\nVector3 angular{_RULE}geometry_msgs/Vector3\n"
    "float64 x\nfloat64 y\nfloat64 z",
    "trajectory_msgs/msg/JointTrajectory": "string[] joint_names\nJointTrajectoryPoint[] points"
    f"{_RULE}trajectory_msgs/JointTrajectoryPoint\nfloat64[] positions",
    "rcl_interfaces/msg/Log": "byte INFO=20\nuint8 level\nstring msg",
    "std_msgs/msg/Float32": "float32 data",
    "std_msgs/msg/String": "string data",
}
_FULL_NAMES = {name.rpartition("/")[2]: name for name in DEFINITIONS}


def nanoseconds(milliseconds):
    return START + round(milliseconds * 10**6)


def write_ros2(path, messages, metadata=None, **options):
    """Each message is (time, topic, type, values). They are written in the order given."""
    from mcap_ros2.writer import Writer

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, Writer(file, **options) as writer:
        schemas = {}
        for time, topic, kind, values in messages:
            if kind not in schemas:
                name = _FULL_NAMES[kind]
                schemas[kind] = writer.register_msgdef(name, DEFINITIONS[name])
            writer.write_message(topic, schemas[kind], values, nanoseconds(time))
        if metadata:
            writer.add_metadata("recording", metadata)
    return path


def write_bytes(path, channels, messages, **options):
    """A channel is (encoding, type, schema encoding, schema), a message (time, topic, data)."""
    from mcap.writer import Writer

    with path.open("wb") as file:
        writer = Writer(file, **options)
        writer.start()
        ids = {
            topic: writer.register_channel(topic, encoding, writer.register_schema(*schema))
            for topic, (encoding, *schema) in channels.items()
        }
        for time, topic, data in messages:
            writer.add_message(ids[topic], nanoseconds(time), data, nanoseconds(time))
        writer.finish()
    return path


def write_bag(folder, parts, metadata=None):
    names = [f"{folder.name}_{number}.mcap" for number in range(len(parts))]
    for name, messages in zip(names, parts, strict=True):
        write_ros2(folder / name, messages, metadata)
    paths = "".join(f"    - {name}\n" for name in names)
    (folder / "metadata.yaml").write_text(
        f"rosbag2_bagfile_information:\n  version: 5\n  relative_file_paths:\n{paths}"
    )
    return folder


def build(folder):
    pytest.importorskip("mcap_ros2")
    episodes = []
    for number, length in ((0, 9), (2, 2), (10, 4)):
        positions = noise(length, 2, dtype="float64", seed=number)
        actions = noise(length, dtype="float32", seed=number)
        files = [jpeg(rgb) for rgb in noise(length, 16, 24, 3, dtype="uint8", seed=number)]
        messages = [
            (100 * step, *message)
            for step in range(length)
            for message in (
                ("/arm", "JointState", {"name": ["b", "a"], "position": positions[step].tolist()}),
                ("/actions", "Float32", {"data": float(actions[step])}),
                ("/top", "CompressedImage", {"format": "jpeg", "data": files[step]}),
            )
        ]
        write_bag(folder / f"run_{number}", [messages[:-2], messages[-2:]], {"fps": "10"})
        fields = {"arm/position": positions, "actions": actions, "frames/top": decoded(files)}
        episodes.append(Expected(fields, attrs={"fps": 10}))
    return episodes
