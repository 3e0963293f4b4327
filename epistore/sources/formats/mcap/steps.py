"""Which topics have a say in when an episode runs, and how each kind gets its value at a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epistore.core.rows import Array
from epistore.sources.formats.mcap.grid import Stream, lay_grid, spanning
from epistore.sources.formats.mcap.signals import Signal, resample, resample_with_blanks, summed
from epistore.sources.formats.mcap.topics import SECOND


@dataclass(frozen=True, kw_only=True)
class Stored:
    cameras: Sequence[Stream]
    sampled: Sequence[Stream]
    """Of which every sample is kept."""
    named: Sequence[Signal]
    """What an option asks for, other than `rewards`."""
    rewards: Sequence[Signal]
    """They are summed, so they may come at any time."""
    unnamed: Sequence[Signal]
    """What is stored only because it is there. It must not shorten the episode."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def on_grid(
        self, fps: float, note: Callable[[str], None]
    ) -> tuple[Array, Array, dict[Signal, Array]]:
        """The time of each step, whether it is valid, and the rows of each signal."""
        deciding, rewards = self._deciding(), _streams(self.rewards)
        bystanders = [stream for stream in _streams(self.unnamed) if stream not in deciding]
        for stream in (*deciding, *bystanders, *rewards):
            stream.refuse_jump_back(SECOND / fps)
            if stream.topic.untimed:
                clock = stream.topic.clock
                note(f"{stream.name}: its first messages have no {clock} time, only a zero")
        ticks, masks = lay_grid(deciding, bystanders, fps, note)
        for stream in bystanders:
            if not stream.is_fresh(ticks).all():
                note(
                    f"{stream.name} starts late or falls silent, and its floats are NaN there. "
                    "Name it in -o topics= to cut or mask those steps, or in -o hold= if it is "
                    "published only on a change"
                )
        for stream in rewards:
            if stream.times[0] + 1 < ticks[0]:
                note(f"{stream.name}: rewards from before the first step are left out")
        blanked = [signal for signal in self.unnamed if set(signal.streams) & set(bystanders)]
        whole = [signal for signal in (*self.named, *self.unnamed) if signal not in blanked]
        rows = resample(whole, ticks) | resample_with_blanks(blanked, ticks)
        return ticks, masks, rows | summed(self.rewards, ticks)

    def _deciding(self) -> list[Stream]:
        if self.named or self.sampled:
            return [*self.cameras, *self.sampled, *_streams(self.named)]
        if self.cameras or self.unnamed:
            return spanning(self.cameras, _streams(self.unnamed))
        return _streams(self.rewards)


def _streams(signals: Sequence[Signal]) -> list[Stream]:
    return list(dict.fromkeys(stream for signal in signals for stream in signal.streams))
