"""The numbers and text of a topic's messages as fields, with joints matched by name."""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.rows import Array, object_rows
from epistore.sources.formats.mcap.decoding import MessageValues
from epistore.sources.formats.mcap.grid import MessageStream
from epistore.sources.formats.mcap.joints import joints_of
from epistore.sources.formats.mcap.options import McapOptions
from epistore.sources.formats.mcap.topics import Topic

Form = tuple[str, ...] | tuple[int, ...] | None
"""What a message has at a path: the names of its joints, an array's shape, or None for text."""

_STAMP_OR_LAYOUT = re.compile(r"(^|\.)(header|layout)\.|^(timestamp|frame_id)($|\.)")
_LIST_ENTRY = re.compile(r"(^|\.)\d+(\.|$)")


def pattern_selects(pattern: str, path: str) -> bool:
    """Whether a pattern takes the field at a path. A whole topic or nested message stands for its
    fields, other than stamps and lists of messages."""
    if path == pattern:
        return True
    if pattern and not path.startswith(f"{pattern}."):
        return fnmatchcase(path, pattern)
    rest = path[len(pattern) :].lstrip(".")
    return not (_STAMP_OR_LAYOUT.search(rest) or is_in_list(rest))


def is_in_list(path: str) -> bool:
    return _LIST_ENTRY.search(path) is not None


class TopicContents:
    """Which fields each message of a topic has. Messages that are alike share one entry."""

    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        kinds: dict[tuple[tuple[str, Form], ...], int] = {}
        kind_of = array("I")
        for number in range(topic.count):
            kind_of.append(kinds.setdefault(_forms(topic.values(number)), len(kinds)))
        self._kind_of = np.frombuffer(kind_of, np.uint32)
        self.forms: dict[str, dict[int, Form]] = {}
        """By path, its form in each kind of message that has it."""
        for kind, forms in enumerate(kinds):
            for path, form in forms:
                self.forms.setdefault(path, {})[kind] = form
        self._streams: dict[tuple[int, ...], MessageStream] = {}

    def is_text(self, path: str) -> bool:
        return None in self.forms[path].values()

    def stream(self, kinds: tuple[int, ...], options: McapOptions) -> MessageStream:
        if kinds not in self._streams:
            numbers = np.flatnonzero(np.isin(self._kind_of, kinds))
            self._streams[kinds] = MessageStream(self.topic, numbers, options)
        return self._streams[kinds]

    def first_of(self, kind: int) -> int:
        return int(np.argmax(self._kind_of == kind))


def _forms(values: MessageValues) -> tuple[tuple[str, Form], ...]:
    forms: list[tuple[str, Form]] = []
    for path, value in values.items():
        if isinstance(value, str):
            forms.append((path, None))
        elif not isinstance(value, list) and value.size:
            joints = joints_of(values, path) if value.ndim == 1 else ()
            forms.append((path, joints if joints and len(joints) == len(value) else value.shape))
    return tuple(forms)


class Signal:
    """One field of a topic. Joints that are published apart, as an arm's and its gripper's often
    are, each follow their own messages."""

    def __init__(self, contents: TopicContents, path: str, options: McapOptions) -> None:
        self.topic, self.path = contents.topic, path
        forms = contents.forms[path]
        first = next(iter(forms.values()))
        kinds_of: dict[str, list[int]] = {}
        for kind, form in forms.items():
            joints = _names(form)
            if form != first and not (joints and _names(first)):
                cause = f"its {path} has {_describe(form)}, and had {_describe(first)} at first"
                raise self.topic.fault(contents.first_of(kind), cause)
            if len(set(joints)) < len(joints):
                raise self.topic.fault(contents.first_of(kind), "it names a joint twice")
            for joint in joints:
                kinds_of.setdefault(joint, []).append(kind)
        rank = {joint: at for at, joint in enumerate(options.joints)}
        self.joints = tuple(sorted(kinds_of, key=lambda joint: rank.get(joint, len(rank))))
        self._joints_by_stream: dict[MessageStream, list[str]] = {}
        for joint in self.joints:
            stream = contents.stream(tuple(kinds_of[joint]), options)
            self._joints_by_stream.setdefault(stream, []).append(joint)
        self.streams = list(self._joints_by_stream) or [contents.stream(tuple(forms), options)]

    @property
    def label(self) -> str:
        return f"{self.topic.name}.{self.path}"

    def in_order(self, cells: Mapping[MessageStream, Array]) -> Array:
        """The rows, from each stream's `cell` at every step."""
        if not self.joints:
            return cells[self.streams[0]]
        joints = [joint for stream in self.streams for joint in self._joints_by_stream[stream]]
        rows = np.concatenate([cells[stream] for stream in self.streams], axis=1)
        return rows.take([joints.index(joint) for joint in self.joints], axis=1)

    def cell(self, stream: MessageStream, values: MessageValues) -> Array:
        """The value in one message of a stream, with only that stream's joints."""
        value: Array = values[self.path]
        if not self.joints:
            return value.copy() if isinstance(value, np.ndarray) else value  # a view holds it all
        names = joints_of(values, self.path)
        return value[[names.index(joint) for joint in self._joints_by_stream[stream]]]


def _names(form: Form) -> list[str]:
    return [entry for entry in form or () if isinstance(entry, str)]


def _describe(form: Form) -> str:
    if form is None:
        return "text"
    return f"{len(form)} named joints" if _names(form) else f"the shape {form} without names"


def resample(signals: Sequence[Signal], step_times: Array) -> dict[Signal, Array]:
    """The latest earlier message at each step."""
    return _rows(_cells(signals, lambda stream: stream.numbers_at(step_times)))


def resample_with_blanks(signals: Sequence[Signal], step_times: Array) -> dict[Signal, Array]:
    """Like `resample`, for topics that mask no steps. Floats are NaN while the topic is silent, and
    other values are 0 or "" before it starts."""
    cells = _cells(signals, lambda stream: stream.numbers_at(step_times))
    for each in cells.values():
        for stream, rows in each.items():
            if rows.dtype.kind == "f":
                rows[~stream.is_fresh(step_times)] = np.nan
            else:
                rows[step_times < stream.times[0]] = "" if rows.dtype == object else 0
    return _rows(cells)


def summed(signals: Sequence[Signal], step_times: Array) -> dict[Signal, Array]:
    """The sum of the messages from each step until the next. The last takes all that follow."""
    cells = _cells(signals, lambda stream: stream.numbers)
    for signal, each in cells.items():
        for stream, values in each.items():
            if values.dtype == object:
                raise EpisodeError(f"{signal.label} is text, and cannot be summed as rewards.")
            dtype = values.dtype if values.dtype.kind == "f" else np.result_type(values, np.int32)
            each[stream] = np.zeros((len(step_times), *values.shape[1:]), dtype)
            # A recorder rounds its times, so one nanosecond early is on time.
            steps = np.searchsorted(step_times, stream.times + 1, side="right") - 1
            np.add.at(each[stream], steps[steps >= 0], values[steps >= 0])
    return _rows(cells)


def rows_of_messages(signals: Sequence[Signal]) -> dict[Signal, Array]:
    """A row for every message, for signals of one stream."""
    return _rows(_cells(signals, lambda stream: stream.numbers))


def _rows(cells: dict[Signal, dict[MessageStream, Array]]) -> dict[Signal, Array]:
    return {signal: signal.in_order(each) for signal, each in cells.items()}


def _cells(
    signals: Sequence[Signal], numbers_of: Callable[[MessageStream], Array]
) -> dict[Signal, dict[MessageStream, Array]]:
    """The values in some messages of each stream. A message is decoded once for all signals."""
    cells: dict[Signal, dict[MessageStream, Array]] = {signal: {} for signal in signals}
    for stream in dict.fromkeys(stream for signal in signals for stream in signal.streams):
        columns: dict[Signal, list[Array]] = {s: [] for s in signals if stream in s.streams}
        decoded, values = -1, {}
        for number in numbers_of(stream).tolist():
            if number != decoded:
                decoded, values = number, stream.topic.values(number)
            for signal, column in columns.items():
                column.append(signal.cell(stream, values))
        for signal, column in columns.items():
            cells[signal][stream] = (object_rows if isinstance(column[0], str) else np.array)(
                column
            )
    return cells


def joined(role: str, parts: dict[Signal, Array]) -> tuple[Array, tuple[str, ...]]:
    """One field for a role, and the names of its dimensions."""
    arrays = [
        rows.astype(np.float32)
        if signal.topic.channel.encoding == "json" and rows.dtype.kind == "f"
        else rows
        for signal, rows in parts.items()
    ]
    if len(parts) == 1:
        return arrays[0], next(iter(parts)).joints
    short, full = [], []
    for signal, rows in parts.items():
        if rows.dtype == object:
            raise EpisodeError(f"{signal.label} is text, and cannot be joined into {role}.")
        entries = signal.joints or ([""] if rows.ndim == 1 else map(str, range(rows[0].size)))
        for entry in entries:
            short.append(entry if signal.joints else f"{signal.path}.{entry}".rstrip("."))
            full.append(f"{signal.label}.{entry}".rstrip("."))
    vector = np.concatenate([rows.reshape(len(rows), -1) for rows in arrays], axis=1)
    return vector, tuple(short if len(set(short)) == len(short) else full)
