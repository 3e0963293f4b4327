"""Sensors that are faster than the steps: every sample, in the step that it precedes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.rows import Array, object_rows
from epistore.sources.formats.mcap.grid import MessageStream
from epistore.sources.formats.mcap.options import McapOptions
from epistore.sources.formats.mcap.signals import Signal, TopicContents, joined, rows_of_messages
from epistore.sources.formats.mcap.topics import SECOND


class SensorSamples(NamedTuple):
    stream: MessageStream
    times: Array
    values: Array
    names: tuple[str, ...] = ()

    def by_step(self, step_times: Array, fps: float) -> tuple[Array, Array]:
        """Each step's samples since the step before, and their times in seconds from its own."""
        bounds = np.searchsorted(
            self.times, [step_times[0] - round(SECOND / fps), *step_times], "right"
        )
        spans = list(map(slice, bounds, bounds[1:]))
        seconds = [
            (self.times[s] - tick) / SECOND for s, tick in zip(spans, step_times, strict=True)
        ]
        return object_rows([self.values[span] for span in spans]), object_rows(seconds)


def one_in_each_message(
    contents: TopicContents, paths: Sequence[str], options: McapOptions
) -> SensorSamples:
    """The samples of a topic that has one in each message. Several fields are joined into one
    vector."""
    signals = [Signal(contents, path, options) for path in paths]
    stream, *others = dict.fromkeys(stream for signal in signals for stream in signal.streams)
    if others or any(map(contents.is_text, paths)):
        raise EpisodeError(
            f"-o samples= takes numbers that are in the same messages, and {signals[0].label} and "
            "the other fields or joints that it names are not. Name fewer, as TOPIC.FIELD."
        )
    return SensorSamples(stream, stream.times, *joined("samples", rows_of_messages(signals)))


def many_in_each_message(
    contents: TopicContents, paths: Sequence[str], options: McapOptions
) -> SensorSamples:
    """The entries of an array, whose length may vary. Each has the time of its message."""
    topic, (path, *others) = contents.topic, paths
    stream = contents.stream(tuple(contents.forms[path]), options)
    blocks = [topic.values(number)[path] for number in stream.numbers.tolist()]
    if others or not all(map(np.ndim, blocks)) or len({block.shape[1:] for block in blocks}) > 1:
        raise EpisodeError(
            f"-o sample_blocks= takes one array of {topic.name}, of which only the length may "
            "vary. Name it as TOPIC.FIELD, or take each message as one sample with -o samples=."
        )
    return SensorSamples(
        stream, stream.times.repeat(list(map(len, blocks))), np.concatenate(blocks)
    )
