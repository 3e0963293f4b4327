"""A recording's messages by topic, kept in a scratch file.

Topics are interleaved, and an episode is written a field at a time. This way the recording is
read and unpacked once, and memory holds only each message's time and place.
"""

import os
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import IO

import numpy as np

from epistore.core.errors import EpisodeError, counted, some_of
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.io.stream import write_scratch
from epistore.sources.formats.mcap.decoding import Values, decode
from epistore.sources.formats.mcap.records import Message

SECOND = 10**9

_STAMPS = (
    ("header.stamp.sec", "header.stamp.nanosec"),
    ("timestamp.seconds", "timestamp.nanos"),
    ("timestamp.sec", "timestamp.nanosec"),
    ("timestamp.sec", "timestamp.nsec"),
)


class Spool:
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
    """Messages are numbered in the order of the file. Of a topic not kept, only the first is."""

    def __init__(self, first: Message, spool: Spool, clock: str, is_kept: bool) -> None:
        self.channel, self.name = first.channel, first.channel.topic
        self.is_kept = is_kept
        self.count = 0
        self._spool, self._clock = spool, clock
        self._times, self._offsets, self._sizes = array("q"), array("q"), array("I")
        self._earliest = self._latest = first.log_time
        self._other_type: str | None = None

    def add(self, message: Message) -> None:
        if self.is_kept or not self.count:
            if message.channel != self.channel:
                self._other_type = message.channel.type
            self._times.append(message.log_time if self._clock == "log" else message.publish_time)
            self._offsets.append(self._spool.add(message.data))
            self._sizes.append(len(message.data))
        self.count += 1
        self._earliest = min(self._earliest, message.log_time)
        self._latest = max(self._latest, message.log_time)

    def __str__(self) -> str:
        seconds = (self._latest - self._earliest) / SECOND
        rate = f"{(self.count - 1) / seconds:.3g} Hz" if seconds else counted(self.count, "message")
        return f"{self.name} ({self.channel.type or self.channel.encoding}, {rate})"

    def values(self, number: int) -> Values:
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
        """Of each message, in nanoseconds."""
        if self._clock != "header":
            return np.frombuffer(self._times, np.int64)
        return np.fromiter(map(self._stamp, range(self.count)), np.int64, self.count)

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
    messages: Iterable[Message], spool: Spool, clock: str, is_kept: Callable[[Message], bool]
) -> list[Topic]:
    """In the order of their names. `is_kept` is asked about each topic's first message."""
    topics: dict[str, Topic] = {}
    for message in messages:
        if (topic := topics.get(message.channel.topic)) is None:
            topic = topics[message.channel.topic] = Topic(message, spool, clock, is_kept(message))
        topic.add(message)
    return [topics[name] for name in sorted(topics)]


def listed(topics: Iterable[Topic]) -> str:
    return some_of(topics, 40)
