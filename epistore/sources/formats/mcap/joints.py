"""The names of joints in a message, and the order in which a recording publishes them."""

from collections.abc import Iterable
from contextlib import suppress

from epistore.sources.formats.mcap.decoding import MessageValues, decode
from epistore.sources.formats.mcap.options import McapOptions, is_named
from epistore.sources.formats.mcap.records import Message

_NAME_KEYS = ("name", "names", "joint_names")


def joints_of(values: MessageValues, path: str) -> tuple[str, ...]:
    """The names that a message lists beside an array, or else at its top."""
    for prefix in (path[: path.rfind(".") + 1], ""):
        for key in _NAME_KEYS:
            if isinstance(names := values.get(prefix + key), list) and any(names):
                return tuple(names)
    return ()


def published_order(messages: Iterable[Message], options: McapOptions) -> list[str]:
    """The joints in the order in which they are published. Those of observed topics come first, so
    that an action lines up with its state."""
    joints: dict[str, dict[str, None]] = {}
    without_names: set[str] = set()
    for message in messages:
        if (topic := message.channel.topic) in without_names:
            continue
        names, values = joints.setdefault(topic, {}), {}
        with suppress(ValueError):  # reading the recording will report that
            values = decode(message.channel, message.data)
        names |= dict.fromkeys(joint for path in values for joint in joints_of(values, path))
        # A driver that is starting up may send an empty list of names.
        if not (names or any(key in values for key in _NAME_KEYS)):
            without_names.add(topic)

    def rank(topic: str) -> tuple[bool, bool, str]:
        return not is_named(topic, options.observations), is_named(topic, options.actions), topic

    return [joint for topic in sorted(joints, key=rank) for joint in joints[topic]]
