"""A recording's messages by topic, kept in a scratch file.

Topics are interleaved, and an episode is written a field at a time. This way the recording is
read and unpacked once, and memory holds only each message's time and place.
"""

import os
from array import array
from collections.abc import Callable, Iterable
from typing import IO

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import EpisodeError, counted, some_of
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.io.stream import write_scratch
from epistore.sources.formats.mcap.decoding import MessageValues, decode
from epistore.sources.formats.mcap.records import Message

SECOND = 10**9

_FIRST_GAP = SECOND // 5
_STAMPS = (
    ("header.stamp.sec", "header.stamp.nanosec"),
    ("timestamp.seconds", "timestamp.nanos"),
    ("timestamp.sec", "timestamp.nanosec"),
    ("timestamp.sec", "timestamp.nsec"),
)


class MessageSpool:
    """The bytes of messages, end to end in a scratch file."""

    def __init__(self, place: str, file: IO[bytes]) -> None:
        self._place, self._file = place, file
        self._waiting: list[bytes] = []
        self._size = self._written = 0

    def add(self, data: bytes) -> int:
        self._waiting.append(data)
        self._size += len(data)
        if self._size - self._written >= BLOCK_BYTES:
            self._flush()
        return self._size - len(data)

    def get(self, offset: int, size: int) -> bytes:
        if self._waiting:
            self._flush()
        return os.pread(self._file.fileno(), size, offset)

    def _flush(self) -> None:
        write_scratch(self._place, [b"".join(self._waiting)], self._file)
        self._waiting, self._written = [], self._size


class Topic:
    """One topic's messages, numbered in the order of the file. Of a topic that is not kept, only
    the first message is held."""

    def __init__(self, first: Message, spool: MessageSpool, clock: str, is_kept: bool) -> None:
        self.channel, self.name = first.channel, first.channel.topic
        self.is_kept = is_kept
        self.count = 0
        self.clock_start = 0
        """The recording's first real log time, after any zeros from before its clock ran. `collect`
        sets it."""
        self._spool, self.clock = spool, clock
        self._log_times, self._publish_times = array("q"), array("q")
        self._offsets, self._sizes = array("q"), array("I")
        self._earliest = self._latest = first.log_time
        self._other_type: str | None = None

    def add(self, message: Message) -> None:
        if self.is_kept or not self.count:
            if message.channel != self.channel:
                self._other_type = message.channel.type
            self._log_times.append(message.log_time)
            self._publish_times.append(message.publish_time)
            self._offsets.append(self._spool.add(message.data))
            self._sizes.append(len(message.data))
        self.count += 1
        self._earliest = min(self._earliest, message.log_time)
        self._latest = max(self._latest, message.log_time)

    def __str__(self) -> str:
        seconds = (self._latest - max(self._earliest, self.clock_start)) / SECOND
        rate = (
            f"{(self.count - 1) / seconds:.3g} Hz"
            if seconds > 0
            else counted(self.count, "message")
        )
        return f"{self.name} ({self.channel.type or self.channel.encoding}, {rate})"

    def values(self, number: int) -> MessageValues:
        if self._other_type is not None:
            raise EpisodeError(
                f"{self.name} has messages of two definitions, {self.channel.type} and "
                f"{self._other_type}. Leave its fields out with --drop."
            )
        try:
            return decode(self.channel, self._spool.get(self._offsets[number], self._sizes[number]))
        except ValueError as error:
            raise self.fault(number, str(error)) from error

    @cached_property
    def times(self) -> Array:
        """Each message's time in nanoseconds. One that was logged before the clock ran is put at
        the clock's start."""
        if self.clock == "log":
            return np.maximum(self._log_times, self.clock_start)
        if self.clock == "publish":
            return np.frombuffer(self._publish_times, np.int64)
        return np.fromiter(map(self._stamp, range(self.count)), np.int64, self.count)

    @cached_property
    def untimed_count(self) -> int:
        """How many of the first messages have a zero that stands for no time at all."""
        log_times = np.frombuffer(self._log_times, np.int64)
        if self.clock == "log":
            is_unset = log_times < self.clock_start
        else:  # a zero is a time only in a recording whose own clock was at zero then
            is_unset = (self.times == 0) & ((log_times > 0) | (self.clock_start > 0))
        count = int(is_unset.sum())
        if not is_unset[:count].all() or (count == self.count and self.clock != "log"):
            raise EpisodeError(
                f"{self.name} has messages whose {self.clock} time is zero, which stands for no "
                'time or for "now". Choose another -o clock=, or leave its fields out with --drop.'
            )
        return count

    def fault(self, number: int, cause: str) -> EpisodeError:
        return EpisodeError(
            f"message {number} of {self.name} cannot be read: {cause}. Leave its fields out with "
            "--drop, or the recording with --skip-bad."
        )

    def _stamp(self, number: int) -> int:
        values = self.values(number)
        for seconds, nanoseconds in _STAMPS:
            if seconds in values and nanoseconds in values:
                return int(values[seconds]) * SECOND + int(values[nanoseconds])
        raise EpisodeError(f"{self.name} has no time in a header. Use -o clock=log or publish.")


def collect(
    messages: Iterable[Message], spool: MessageSpool, clock: str, is_kept: Callable[[Message], bool]
) -> list[Topic]:
    """The topics of these messages, sorted. `is_kept` is asked about each one's first message."""
    topics: dict[str, Topic] = {}
    log_times = array("q")
    for message in messages:
        log_times.append(message.log_time)
        if (topic := topics.get(message.channel.topic)) is None:
            topic = topics[message.channel.topic] = Topic(message, spool, clock, is_kept(message))
        topic.add(message)
    is_never_set = len(log_times) > len(topics) and not any(log_times)
    if is_never_set and clock == "log":
        raise EpisodeError(
            "all of its log times are zero, as when a recorder on simulated time hears no clock. "
            "Use -o clock=publish or header."
        )
    clock_start = 1 if is_never_set else _clock_start(np.unique(log_times))
    for topic in topics.values():
        topic.clock_start = clock_start
    return [topics[name] for name in sorted(topics)]


def _clock_start(times: Array) -> int:
    """The first real time among a recording's distinct log times, or 0 if all are real.

    A recorder on simulated time logs zero until it first hears that clock. So zero is real only if
    the next time follows as closely as the later ones follow each other.
    """
    if len(times) < 2 or times[0] != 0:
        return 0
    return int(times[1]) if times[1] > np.diff(times[1:]).max(initial=_FIRST_GAP) else 0


def topic_list(topics: Iterable[Topic]) -> str:
    return some_of(topics, 40)
