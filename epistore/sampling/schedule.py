"""Dealing an order out to ranks: which samples each takes, from any position of any epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.hashing import key_of
from epistore.sampling.order import Order, Picks
from epistore.sampling.sampler import Draw


class EpochPosition(NamedTuple):
    """How far a loader has come."""

    epoch: int
    consumed: int
    """The samples that all ranks together have taken, which suits any number of ranks."""


class ScheduledBatch(NamedTuple):
    """One batch of one rank: which samples it has, and where in the epoch it lies."""

    draw: Draw
    picks: Picks
    start: EpochPosition
    """The position of this rank's first sample."""
    after: EpochPosition
    """The position once all ranks have taken their batch."""
    is_filler: bool = False
    """Whether nothing is left for this rank, so that its one sample is to be blanked."""

    @property
    def transform_seed(self) -> int:
        """The seed for the Loader's `transform`. It has 32 bits, which every generator accepts."""
        return key_of(self.draw.seed, *self.start, -1) % 2**32


@dataclass(frozen=True)
class Schedule:
    """Rank 0 takes the next `batch_size` samples of the order, rank 1 those after, and so on."""

    order: Order
    count: int
    batch_size: int
    seed: int
    rank: int
    world_size: int
    drop_last: bool | None
    is_shuffled: bool

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def has_full_batches(self) -> bool:
        return self._drops_last or self.count % self.global_batch_size == 0

    def starts(self, consumed: int = 0) -> range:
        """Where each remaining batch of rank 0 starts within the epoch."""
        stop = self.count - self.global_batch_size + 1 if self._drops_last else self.count
        return range(consumed, stop, self.global_batch_size)

    def epoch(self, position: EpochPosition) -> Iterator[ScheduledBatch]:
        """This rank's batches from a position to the end of its epoch."""
        epoch = position.epoch
        for start in self.starts(position.consumed):
            first = start + self.rank * self.batch_size
            is_filler = first >= self.count
            stop = min(first + self.batch_size, self.count)
            picks = self.order.pick(epoch, *((0, 1) if is_filler else (first, stop)))
            after = EpochPosition(epoch, min(start + self.global_batch_size, self.count))
            draw = Draw(picks.indices, epoch, self.seed)
            yield ScheduledBatch(draw, picks, EpochPosition(epoch, first), after, is_filler)

    def forever(self, position: EpochPosition) -> Iterator[ScheduledBatch]:
        """Full batches only: one may straddle two epochs, unless `drop_last` forbids it."""
        if not self.count or (self.drop_last and not self.starts()):
            size = self.global_batch_size
            raise UsageError(f"{self.count} windows cannot fill a batch of {size}.")
        while self.drop_last:
            yield from self.epoch(position)
            position = EpochPosition(position.epoch + 1, 0)
        done = position.epoch * self.count + position.consumed
        while True:
            first = done + self.rank * self.batch_size
            done += self.global_batch_size
            start, after = (EpochPosition(*divmod(at, self.count)) for at in (first, done))
            yield ScheduledBatch(*self._full_batch(start), start, after)

    def _full_batch(self, start: EpochPosition) -> tuple[Draw, Picks]:
        """A batch from `start` on, filled up from the following epochs if need be."""
        draws, picks, (epoch, first), missing = [], [], start, self.batch_size
        while missing:
            stop = min(first + missing, self.count)
            picks.append(self.order.pick(epoch, first, stop))
            draws.append(Draw(picks[-1].indices, epoch, self.seed))
            epoch, first, missing = epoch + 1, 0, missing - (stop - first)
        if len(picks) == 1:
            return draws[0], picks[0]
        joined: list[Any] = [
            None if any(each is None for each in arrays) else np.concatenate(arrays)
            for arrays in zip(*picks, strict=True)
        ]
        return concatenated(draws), Picks(*joined)

    @property
    def _drops_last(self) -> bool:
        """Whether an epoch's last, smaller batch is dropped.

        By default that takes a shuffle, or the same samples would be dropped in every epoch.
        """
        by_default = self.world_size > 1 and self.is_shuffled
        return by_default if self.drop_last is None else self.drop_last


def concatenated(draws: list[Draw]) -> Draw:
    if len(draws) == 1:
        return draws[0]
    epochs = draws[0].epochs
    if not all(isinstance(draw.epochs, int) for draw in draws) or draws[-1].epochs != epochs:
        epochs = np.concatenate([np.broadcast_to(d.epochs, len(d.indices)) for d in draws])
    return Draw(np.concatenate([draw.indices for draw in draws]), epochs, draws[0].seed)
