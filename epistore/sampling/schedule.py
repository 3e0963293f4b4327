"""Which windows each rank takes at each step, from any position of any epoch."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.hashing import key_of
from epistore.core.rows import Array
from epistore.sampling.order import epoch_order


class Position(NamedTuple):
    epoch: int
    consumed: int
    """By all ranks together, so that it means the same for any number of them."""


class Step(NamedTuple):
    indices: Array
    """This rank's windows."""
    epochs: Array
    """The epoch of each."""
    start: Position
    after: Position
    is_filler: bool = False
    """Whether nothing is left for this rank, so that its one window is to be blanked."""


@dataclass(frozen=True)
class Schedule:
    count: int
    batch_size: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    drop_last: bool | None

    @property
    def _step_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def _drops_last(self) -> bool:
        return self.world_size > 1 if self.drop_last is None else self.drop_last

    @property
    def has_full_batches(self) -> bool:
        return self._drops_last or self.count % self._step_size == 0

    def starts(self, consumed: int = 0) -> range:
        """Where each remaining step of an epoch starts."""
        stop = self.count - self._step_size + 1 if self._drops_last else self.count
        return range(consumed, stop, self._step_size)

    def epoch(self, position: Position) -> Iterator[Step]:
        epoch = position.epoch
        for start in self.starts(position.consumed):
            first = start + self.rank * self.batch_size
            is_filler = first >= self.count
            stop = min(first + self.batch_size, self.count)
            indices = self._indices(epoch, *((0, 1) if is_filler else (first, stop)))
            after = Position(epoch, min(start + self._step_size, self.count))
            epochs = np.full(len(indices), epoch)
            yield Step(indices, epochs, Position(epoch, first), after, is_filler)

    def forever(self, position: Position) -> Iterator[Step]:
        """Full batches only: one may straddle two epochs, unless `drop_last` forbids it."""
        if not self.count or (self.drop_last and not self.starts()):
            raise UsageError(f"{self.count} windows cannot fill a batch of {self._step_size}.")
        while self.drop_last:
            yield from self.epoch(position)
            position = Position(position.epoch + 1, 0)
        done = position.epoch * self.count + position.consumed
        while True:
            first = done + self.rank * self.batch_size
            last = first + self.batch_size
            pieces = [
                self._indices(
                    e, max(0, first - e * self.count), min(self.count, last - e * self.count)
                )
                for e in range(first // self.count, (last - 1) // self.count + 1)
            ]
            done += self._step_size
            start, after = (Position(*divmod(at, self.count)) for at in (first, done))
            yield Step(np.concatenate(pieces), np.arange(first, last) // self.count, start, after)

    def seed_of(self, step: Step) -> int:
        """32 bits, which every generator accepts."""
        return key_of(self.seed, *step.start, -1) % 2**32

    def _indices(self, epoch: int, start: int, stop: int) -> Array:
        if not self.shuffle:
            return np.arange(start, stop)
        return epoch_order(self.count, self.seed, epoch, start, stop)


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """As given, or else from torch.distributed if that is running."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        world_size = distributed.get_world_size() if world_size is None else world_size
        rank = distributed.get_rank() if rank is None and world_size != 1 else rank
    world_size = 1 if world_size is None else world_size
    rank = 0 if rank is None and world_size == 1 else rank
    if rank is None or not 0 <= rank < world_size:
        raise UsageError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
    return rank, world_size
