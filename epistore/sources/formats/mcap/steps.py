"""Which topics have a say in when an episode runs, and how each kind gets its value at a step."""

from collections.abc import Sequence
from dataclasses import dataclass

from epistore.core.rows import Array
from epistore.sources.formats.mcap.grid import MessageStream, deciding_streams, step_grid
from epistore.sources.formats.mcap.signals import Signal, resample, resample_with_blanks, summed
from epistore.sources.formats.mcap.topics import SECOND
from epistore.sources.source import Note


@dataclass(frozen=True, kw_only=True)
class StoredTopics:
    """What is stored of a recording, by how it gets its value at a step."""

    cameras: Sequence[MessageStream]
    sampled: Sequence[MessageStream]
    """The streams of which every sample is kept."""
    named: Sequence[Signal]
    """What an option asks for, other than `rewards`."""
    rewards: Sequence[Signal]
    """The signals that are summed over each step, and so may come at any time."""
    unnamed: Sequence[Signal]
    """What is stored only because it is there. It must not shorten the episode."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def on_grid(self, fps: float, note: Note) -> tuple[Array, Array, dict[Signal, Array]]:
        """The time of each step, whether it is valid, and the rows of each signal."""
        deciding, rewards = self._deciding(), _streams(self.rewards)
        unnamed_streams = [stream for stream in _streams(self.unnamed) if stream not in deciding]
        for stream in (*deciding, *unnamed_streams, *rewards):
            stream.refuse_jump_back(SECOND / fps)
            if stream.topic.untimed_count:
                clock = stream.topic.clock
                note(f"{stream.name}: its first messages have no {clock} time, only a zero")
        step_times, masks = step_grid(deciding, unnamed_streams, fps, note)
        for stream in unnamed_streams:
            if not stream.is_fresh(step_times).all():
                note(
                    f"{stream.name} starts late or falls silent, and its floats are NaN there. "
                    "Name it in -o topics= to cut or mask those steps, or in -o hold= if it is "
                    "published only on a change"
                )
        for stream in rewards:
            if stream.times[0] + 1 < step_times[0]:
                note(f"{stream.name}: rewards from before the first step are left out")
        blanked = [signal for signal in self.unnamed if set(signal.streams) & set(unnamed_streams)]
        whole = [signal for signal in (*self.named, *self.unnamed) if signal not in blanked]
        rows = resample(whole, step_times) | resample_with_blanks(blanked, step_times)
        return step_times, masks, rows | summed(self.rewards, step_times)

    def _deciding(self) -> list[MessageStream]:
        """The streams that decide when the episode starts and ends."""
        if self.named or self.sampled:
            return [*self.cameras, *self.sampled, *_streams(self.named)]
        if self.cameras or self.unnamed:
            return deciding_streams(self.cameras, _streams(self.unnamed))
        return _streams(self.rewards)


def _streams(signals: Sequence[Signal]) -> list[MessageStream]:
    return list(dict.fromkeys(stream for signal in signals for stream in signal.streams))
