"""Which topics of a recording become which fields, and the episode that they make."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from epistore.core.episode import checked_fps
from epistore.core.errors import EpisodeError, UsageError, some_of
from epistore.core.rows import Rows
from epistore.sources.formats.mcap.decoding import decode
from epistore.sources.formats.mcap.grid import MessageStream
from epistore.sources.formats.mcap.images import image_rows, is_camera
from epistore.sources.formats.mcap.options import McapOptions, field_pattern, is_named
from epistore.sources.formats.mcap.records import McapFile, Message
from epistore.sources.formats.mcap.samples import (
    SensorSamples,
    many_in_each_message,
    one_in_each_message,
)
from epistore.sources.formats.mcap.signals import (
    Signal,
    TopicContents,
    is_in_list,
    joined,
    pattern_selects,
)
from epistore.sources.formats.mcap.steps import StoredTopics
from epistore.sources.formats.mcap.topics import MessageSpool, Topic, collect, topic_list
from epistore.sources.formats.mcap.video import TopicVideo, codec_of
from epistore.sources.source import Request, SourceEpisode

# Logs and the like: they come at no steady rate, and say nothing of a step.
_HOUSEKEEPING = (
    "rcl_interfaces/", "rosbag2_interfaces/", "rosgraph_msgs/", "diagnostic_msgs/", "tf2_msgs/",
    "lifecycle_msgs/", "statistics_msgs/", "visualization_msgs/", "foxglove.Log",
    "foxglove.FrameTransform", "foxglove.SceneUpdate",
)  # fmt: skip
# Point clouds and maps are larger. Unlike frames, they would all be in memory at once.
_MAX_UNNAMED_BYTES = 2**15
_OWN_ATTRS = ("source", "splits", "fps", "incomplete", "start_time_ns")


class EpisodeBuilder:
    def __init__(self, place: str, options: McapOptions, request: Request) -> None:
        self._place, self._options, self._request = place, options, request
        self._sample_patterns = [*options.samples, *options.sample_blocks]
        self._role_patterns = [*chain(*options.roles.values()), *self._sample_patterns]
        self._contents = cache(TopicContents)
        self._attrs: dict[str, Any] = {}

    def build(self, files: Sequence[McapFile], spool: MessageSpool) -> SourceEpisode:
        options, note = self._options, self._request.note
        topics = collect(self._messages(files), spool, options.clock, self._is_kept)
        if not topics:
            raise EpisodeError("it has no messages. Leave it out with --skip-bad.")
        fps = self._fps(files, topics)
        for pattern in (*options.hold, *options.topics):
            if not any(is_named(topic.name, [pattern]) for topic in topics):
                note(f"{pattern} names no topic in some recordings")
        roles = {
            role: self._role(role, patterns, topics)
            for role, patterns in options.roles.items()
            if self._request.wants(role)
        }
        others = dict(self._others(topics))
        cameras = {t: self._camera(t) for t in topics if is_camera(t.channel) and t.is_kept}
        sampled = dict(self._sampled(topics))
        rewards = [s for s in roles.get("rewards", []) if not is_named(s.topic.name, options.hold)]
        in_roles = [signal for each in roles.values() for signal in each if signal not in rewards]
        stored = StoredTopics(
            cameras=[c.stream if isinstance(c, TopicVideo) else c for c in cameras.values()],
            sampled=[samples.stream for samples in sampled.values()],
            named=[*in_roles, *others.values()] if options.topics else in_roles,
            rewards=rewards,
            unnamed=[] if options.topics else [*others.values()],
        )
        if not stored:
            raise EpisodeError(
                f"nothing in it is stored. Name fields with -o observations=TOPIC.FIELD, and check "
                f"--keep and --drop. Its topics are {topic_list(topics)}."
            )
        step_times, masks, rows = stored.on_grid(fps, note)

        fields: dict[str, Rows] = {}
        names = {name: signal.joints for name, signal in others.items()}
        for role, parts in roles.items():
            fields[role], names[role] = joined(role, {signal: rows[signal] for signal in parts})
            note(f"{role}: {some_of((signal.label for signal in parts), 8)}")
        for topic, camera in cameras.items():
            fields[_camera_name(topic.name)] = (
                camera.rows(step_times)
                if isinstance(camera, TopicVideo)
                else image_rows(topic, camera.numbers_at(step_times), note)
            )
        fields |= {name: rows[signal] for name, signal in others.items()}
        for name, samples in sampled.items():
            fields[name], fields[f"{name}_times"] = samples.by_step(step_times, fps)
            if samples.names:
                note(f"{name}: {some_of(samples.names, 12)}")
        note(
            f"steps are {fps:g} a second by {options.clock} time, from the latest earlier messages"
        )
        if not options.actions and "actions" not in fields:
            note("no topic is taken for actions. Name one with -o actions=TOPIC.FIELD")
        attrs = {f"extra/{k}" if k in _OWN_ATTRS else k: v for k, v in self._attrs.items()}
        attrs |= {"fps": fps, "start_time_ns": int(step_times[0])}
        if files[-1].is_cut:
            note("some recordings are cut off, and give what they hold; attrs has 'incomplete'")
            attrs["incomplete"] = True
        names = {name: each for name, each in names.items() if each}
        return SourceEpisode(self._place, fields, attrs, masks=masks, names=names)

    def _messages(self, files: Sequence[McapFile]) -> Iterator[Message]:
        for file in files:
            yield from file.messages()
            if file.is_cut and file is not files[-1]:
                raise EpisodeError(
                    f"{file.file} is cut off, though the recorder went on to the next file, so it "
                    "is a bad copy. Fetch it again, or mend it with `mcap recover`."
                )
            self._attrs |= {k: v for k, v in file.metadata.items() if k != "rosbag2"}

    def _fps(self, files: Sequence[McapFile], topics: list[Topic]) -> float:
        if self._options.fps is not None:
            return checked_fps(self._options.fps)
        stated = {e["fps"] for file in files for e in file.metadata.values() if "fps" in e}
        try:
            [fps] = {checked_fps(float(each)) for each in stated}
        except ValueError:
            raise UsageError(
                f"{self._place}: its topics each have their own rate, so say how many steps a "
                f"second to take, as with --fps 30. They are {topic_list(topics)}."
            ) from None
        return fps

    def _is_kept(self, first: Message) -> bool:
        """Whether a topic's messages are needed, going by its first."""
        channel, wants = first.channel, self._request.wants
        if is_camera(channel):
            return wants(_camera_name(channel.topic))
        roles = self._options.roles.items()
        if any(is_named(channel.topic, patterns) and wants(role) for role, patterns in roles):
            return True
        if is_named(channel.topic, self._sample_patterns):
            return True
        if not (patterns := self._own_patterns(channel.topic)):
            return False
        is_asked_for = bool(self._options.topics)
        if not is_asked_for and (
            channel.type.startswith(_HOUSEKEEPING) or len(first.data) > _MAX_UNNAMED_BYTES
        ):
            wants(_field_name(channel.topic))  # so that --drop may name it
            return False
        try:
            values = decode(channel, first.data)
        except ValueError as error:
            if wants(_field_name(channel.topic)) and not is_asked_for:
                self._request.note(f"{channel.topic} cannot be read: {error}")
                return False
            return wants(_field_name(channel.topic))
        paths = [
            path
            for path, value in values.items()
            if not isinstance(value, list) and any(pattern_selects(each, path) for each in patterns)
        ]
        wanted = [wants(self._own_name(channel.topic, path)) for path in paths]
        return any(wanted) if wanted else wants(_field_name(channel.topic))

    def _own_patterns(self, topic: str) -> list[str]:
        """The fields of a topic to store under their own names."""
        if self._options.topics:
            found = (field_pattern(pattern, topic) for pattern in self._options.topics)
            return [pattern for pattern in found if pattern is not None]
        return [] if self._options.observations or is_named(topic, self._role_patterns) else [""]

    def _own_name(self, topic: str, path: str) -> str:
        name = _field_name(topic, path)
        return f"extra/{name}" if name.split("/")[0] in (*self._options.roles, "frames") else name

    def _role(self, role: str, patterns: Sequence[str], topics: list[Topic]) -> list[Signal]:
        found = self._named_fields(role, patterns, topics)
        return [Signal(self._contents(topic), path, self._options) for topic, path in found]

    def _sampled(self, topics: list[Topic]) -> Iterator[tuple[str, SensorSamples]]:
        readers = {"samples": one_in_each_message, "sample_blocks": many_in_each_message}
        for option, read in readers.items():
            paths: dict[Topic, list[str]] = {}
            for topic, path in self._named_fields(option, getattr(self._options, option), topics):
                paths.setdefault(topic, []).append(path)
            for topic, own in paths.items():
                name = self._own_name(topic.name, option)
                if self._request.wants(name) | self._request.wants(f"{name}_times"):
                    yield name, read(self._contents(topic), own, self._options)

    def _named_fields(
        self, option: str, patterns: Sequence[str], topics: list[Topic]
    ) -> list[tuple[Topic, str]]:
        found: dict[tuple[Topic, str], None] = {}
        for pattern in patterns:
            paths, available = [], []
            for topic in topics:
                part = field_pattern(pattern, topic.name)
                if part is not None and not is_camera(topic.channel):
                    contents = self._contents(topic)
                    available += [f"{topic.name}.{path}" for path in contents.forms]
                    chosen = [path for path in contents.forms if pattern_selects(part, path)]
                    numbers = [path for path in chosen if not contents.is_text(path)]
                    paths += [(topic, path) for path in numbers or chosen]
            if not paths:
                choices = f"fields with values are {some_of(available, 40)}" if available else ""
                raise EpisodeError(
                    f"-o {option}={pattern} names nothing in it, or only a camera. The "
                    f"{choices or 'topics are ' + topic_list(topics)}."
                )
            found |= dict.fromkeys(paths)
        return list(found)

    def _others(self, topics: list[Topic]) -> Iterator[tuple[str, Signal]]:
        """The fields that keep their own names. A topic with one message goes to attrs."""
        unused = []
        for topic in topics:
            has_role = is_named(topic.name, self._role_patterns)
            if is_camera(topic.channel):
                continue
            is_constant = topic.count == 1 and not (has_role or self._options.topics)
            if is_constant and self._as_attrs(topic):
                continue
            paths = []
            if topic.is_kept and (patterns := self._own_patterns(topic.name)):
                contents = self._contents(topic)
                paths = [
                    p for p in contents.forms if any(pattern_selects(each, p) for each in patterns)
                ]
                if patterns == [""] and any(map(is_in_list, contents.forms)):
                    self._request.note(f"{topic.name}: its lists of messages are left out")
                for path in paths:
                    if self._request.wants(name := self._own_name(topic.name, path)):
                        yield name, Signal(contents, path, self._options)
            if not (paths or has_role):
                unused.append(topic.name)
        if unused:
            self._request.note(f"topics that are not stored: {some_of(unused, 20)}")

    def _as_attrs(self, topic: Topic) -> bool:
        """Puts a topic's single message into the attrs if it is small. Returns whether it did."""
        try:
            values = topic.values(0)
        except EpisodeError:
            return False
        found = {
            _field_name(topic.name, path): value
            for path, value in values.items()
            if pattern_selects("", path)
        }
        size = sum(len(v) if isinstance(v, str | list) else v.nbytes for v in found.values())
        if not found or size > _MAX_UNNAMED_BYTES or topic.channel.type.startswith(_HOUSEKEEPING):
            return False
        self._attrs |= found
        self._request.note(f"{topic.name} has a single message, which goes to attrs")
        return True

    def _camera(self, topic: Topic) -> TopicVideo | MessageStream:
        if (codec := codec_of(topic.values(0))) is not None:
            return TopicVideo(topic, codec, self._options, self._request.note)
        return MessageStream(topic, np.arange(topic.count), self._options)


def _camera_name(topic: str) -> str:
    return f"frames/{topic.strip('/')}"


def _field_name(topic: str, path: str = "data") -> str:
    """A field's name in the store. `data` is all that ROS's plain messages hold, so the topic's
    name alone stands for it."""
    return topic.strip("/") + ("" if path == "data" else "/" + path.replace(".", "/"))
