"""The times of an episode's steps, and the message of each stream that is in force at each."""

import math
from collections.abc import Sequence

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.rows import Array
from epistore.sources.formats.mcap.options import McapOptions, is_named
from epistore.sources.formats.mcap.topics import SECOND, Topic
from epistore.sources.source import Note

# A topic is silent once its last message is older than both of these.
_SILENT_INTERVALS = 3
_SILENT_SECONDS = 0.2
# A clock that is set during a recording would otherwise ask for decades of steps.
_MAX_STEPS_PER_MESSAGE = 1000
# Topics start and stop this close together when a recorder is switched on and off.
_EDGE_SECONDS = 1
_SLOW_SECONDS = 0.4
_FEWEST_FALLS_OF_DISORDER, _SHARE_OF_DISORDER = 4, 0.2


class MessageStream:
    """Some messages of a topic, by time. Of two with one time, the later in the file counts."""

    def __init__(
        self, topic: Topic, numbers: Array, options: McapOptions, reordered: int = 0
    ) -> None:
        """`numbers` says which messages. `reordered` is how many of them may come before one with
        an earlier time, as B-frames do."""
        self.name, self.topic = topic.name, topic
        timed = numbers[numbers >= topic.untimed_count]
        # What was logged before the clock ran is of unknown age, but never from the future.
        is_still_in_force = is_named(topic.name, options.hold) or not len(timed)
        if not (topic.clock == "log" and is_still_in_force):
            numbers = timed
        if not len(numbers):
            raise EpisodeError(
                f"some fields of {topic.name} come only in messages whose {topic.clock} time is "
                "zero. Choose another -o clock=, or leave them out with --drop."
            )
        self.numbers = numbers[np.argsort(topic.times[numbers], kind="stable")]
        self.times = topic.times[self.numbers]
        self.interval = _usual_interval(self.times)
        self.max_age = max_age(topic, self.times, options)
        self._in_file = numbers[:0] if options.sort else numbers
        self._reordered = reordered

    def positions(self, step_times: Array) -> Array:
        """For each time, which of `numbers` is the latest at or before it."""
        return np.searchsorted(self.times, step_times, side="right") - 1

    def numbers_at(self, step_times: Array) -> Array:
        numbers: Array = self.numbers[self.positions(step_times)]
        return numbers

    def is_fresh(self, step_times: Array) -> Array:
        """For each time, whether it has a message by then that is not too old."""
        positions = self.positions(step_times)
        is_fresh: Array = (positions >= 0) & (step_times - self.times[positions] <= self.max_age)
        return is_fresh

    def refuse_jump_back(self, step: float) -> None:
        """Raises if the clock jumps back, since sorting would shuffle the stretches before and
        after the jump together.

        A fall of less than a `step` is only jitter. Falls all over mean that the file is out of
        order, which sorting mends.
        """
        falls = -np.diff(self.topic.times[self._in_file])
        jumps = np.flatnonzero(falls > max(step, self._reordered * self.interval))
        if 0 < len(jumps) < max(_FEWEST_FALLS_OF_DISORDER, _SHARE_OF_DISORDER * len(falls)):
            raise EpisodeError(
                f"its {self.topic.clock} time jumps back {falls[jumps[0]] / SECOND:,.3f} s at "
                f"message {self._in_file[jumps[0] + 1]} of {self.name}, as when a clock is set or "
                "a simulation is reset. Choose another -o clock=, or leave the recording out with "
                "--skip-bad. If the times are right and the file is out of order, use -o sort=true."
            )


def max_age(topic: Topic, times: Array, options: McapOptions) -> float:
    """The nanoseconds after its latest message at which a topic counts as silent."""
    if is_named(topic.name, options.hold):
        return math.inf
    if options.max_age is not None:
        return options.max_age * SECOND
    return max(_SILENT_INTERVALS * _usual_interval(times), _SILENT_SECONDS * SECOND)


def _usual_interval(times: Array) -> float:
    intervals = np.diff(np.unique(times))
    # The lower median, so that of three messages a long gap is not taken for the usual interval.
    return float(np.quantile(intervals, 0.5, method="lower")) if len(intervals) else 0


def deciding_streams(
    cameras: Sequence[MessageStream], others: Sequence[MessageStream]
) -> list[MessageStream]:
    """The streams that decide when an episode runs, if no option names a topic: the cameras or the
    busiest stream, and all others that are neither slow nor late."""
    leading = cameras or [max(others, key=lambda stream: len(stream.times))]
    latest_start = max(int(stream.times[0]) for stream in leading) + _EDGE_SECONDS * SECOND
    slowest = max(_SLOW_SECONDS * SECOND, *(2 * stream.interval for stream in leading))
    fast = (stream for stream in others if stream.interval <= slowest)
    return list(dict.fromkeys([*leading, *(s for s in fast if s.times[0] <= latest_start)]))


def step_grid(
    streams: Sequence[MessageStream],
    unnamed_streams: Sequence[MessageStream],
    fps: float,
    note: Note,
) -> tuple[Array, Array]:
    """The time of each step, and whether it is valid.

    It starts once every stream has a message, and ends with the first stream to end. One that
    ends long before the others does not cut them short: once it is silent, it masks the steps.
    `unnamed_streams` have no say, except that the start waits a moment for their first messages.
    """
    latest = max(streams, key=lambda stream: int(stream.times[0]))
    start = int(latest.times[0])
    firsts = (int(stream.times[0]) for stream in unnamed_streams)
    start = max([start, *(first for first in firsts if first - start <= _SILENT_SECONDS * SECOND)])
    steady = [stream for stream in streams if stream.max_age < math.inf]
    end = max(start, *(int(stream.times[-1]) for stream in steady or streams))
    early = ((end - int(stream.times[-1]), stream.max_age) for stream in steady)
    end -= max((by for by, age in early if by <= min(age, _EDGE_SECONDS * SECOND)), default=0)
    end = max(start, end)
    for stream in steady:
        if start - int(stream.times[-1]) > stream.max_age:
            raise EpisodeError(
                f"{stream.name} ends {(start - int(stream.times[-1])) / SECOND:,.1f} s before "
                f"{latest.name} starts. Leave one out with --drop, name one that is published "
                "only on a change in -o hold=, or choose another -o clock=."
            )
    if start - min(int(s.times[0]) for s in steady or [latest]) > _EDGE_SECONDS * SECOND:
        note(f"{latest.name} starts late, and what was recorded before its start is left out")
    steps = (end - start + 1) / SECOND * fps  # a recorder rounds its times to nanoseconds
    if steps > _MAX_STEPS_PER_MESSAGE * max(len(stream.times) for stream in streams):
        raise EpisodeError(
            f"it lasts {(end - start) / SECOND:,.1f} s, which at {fps:g} fps is far more steps "
            "than it has messages. Lower --fps, or if its clock jumps, choose another -o clock=."
        )
    step_times = start + np.rint(np.arange(int(steps) + 1) * (SECOND / fps)).astype(np.int64)
    masks = np.ones(len(step_times), bool)
    for stream in steady:
        is_fresh = stream.is_fresh(step_times)
        if not is_fresh.all():
            note(
                f"{stream.name} falls silent, and those steps are masked. If it is published only "
                f"on a change, use -o hold={stream.name}; -o max_age=SECONDS allows longer gaps"
            )
        masks &= is_fresh
    return step_times, masks
