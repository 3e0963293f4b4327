"""The Loader: batches in a resumable order."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from epistore.core.errors import UsageError
from epistore.loading.datasets import Dataset, has_own_getitem, sampler_of
from epistore.loading.pipeline import Pipeline
from epistore.loading.ranks import Ranks
from epistore.sampling.identity import digest_of
from epistore.sampling.order import Shuffled, Unshuffled
from epistore.sampling.schedule import Position, Schedule

BatchTransform = Callable[[dict[str, Any], int], Any]


class Loader:
    """Batches of windows as torch tensors. A batch belongs to the caller for as long as it is held.

    Each `for` is the next epoch, whose order depends on `seed` and its number alone. `rank` and
    `world_size` default to those of torch.distributed when the loop starts. `workers` is a number
    of threads, by default chosen from the size of a batch. `transform(batch, seed)` may change each
    batch. With `numpy=True` batches are NumPy arrays and torch is not imported. With
    `resident=True` all the data is kept on the device.
    """

    def __init__(
        self,
        windows: Dataset,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        workers: int | None = None,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool | None = None,
        *,
        transform: BatchTransform | None = None,
        numpy: bool = False,
        resident: bool = False,
    ) -> None:
        if not isinstance(windows, Dataset):
            raise UsageError(
                f"a Loader takes windows, transitions or a mix, not a {type(windows).__name__}. "
                "Call store.windows(...) first; other datasets work in torch's DataLoader."
            )
        if not isinstance(batch_size, int | np.integer) or batch_size < 1 or (workers or 0) < 0:
            raise UsageError(f"batch_size={batch_size!r} with workers={workers!r} is not possible.")
        if not isinstance(seed, int | np.integer):
            raise UsageError(f"seed must be an integer, the same on every rank, not {seed!r}.")
        if numpy and (device is not None or resident):
            raise UsageError("NumPy batches stay on the host. Leave `device` and `resident` out.")
        if not numpy:
            from epistore.loading.devices import check_device  # imports torch

            device = check_device(device)
        if resident:
            from epistore.loading.resident import check_resident

            check_resident(None if has_own_getitem(windows) else sampler_of(windows))
        self._dataset, self._batch_size, self._drop_last = windows, int(batch_size), drop_last
        self._shuffle, self._seed = bool(shuffle), int(seed)
        self._workers, self._device, self._resident = workers, device, resident
        self._transform = transform
        self._ranks = Ranks(rank, world_size)
        self._pipeline: Pipeline | None = None
        self._go_to(Position(0, 0))

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return len(self._schedule().starts())

    def __iter__(self) -> Iterator[Any]:
        return self._loop(is_endless=False)

    def forever(self) -> Iterator[Any]:
        """Full batches without end, going on from the last batch, in a new order each epoch."""
        return self._loop(is_endless=True)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. A state of this epoch that was just loaded is kept."""
        if not isinstance(epoch, int | np.integer) or epoch < 0:
            raise UsageError(f"an epoch is a whole number from 0, not {epoch!r}.")
        if self._is_mid_epoch or epoch != self._position.epoch:
            self._go_to(Position(int(epoch), 0))

    @property
    def sampler(self) -> Self:
        """The loader itself. Lightning calls `loader.sampler.set_epoch`."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as JSON values. Equal on every rank."""
        order = {"seed": self._seed, "shuffle": self._shuffle}
        return {**self._position._asdict(), **order, "data": self._data_digest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with any number of ranks, batch size and workers."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or not own.keys() <= state.keys():
            raise UsageError("this is not a Loader's state. Pass what state_dict() returned.")
        if state["data"] != own["data"]:
            raise UsageError(
                "this state was saved from other data: the episodes, fields, windows or weights "
                "differ. Build the same windows as before, or start without the state."
            )
        position = Position(state["epoch"], state["consumed"])
        is_whole = all(type(number) is int and number >= 0 for number in position)
        if not is_whole or position.consumed > len(self._dataset):
            raise UsageError(f"this state is damaged: there is no {position}.")
        self._seed, self._shuffle = int(state["seed"]), bool(state["shuffle"])
        self._go_to(position)

    def __getstate__(self) -> dict[str, Any]:
        """A trainer may send a loader to its ranks, where each needs a pipeline of its own."""
        return vars(self) | {"_pipeline": None}

    @cached_property
    def _data_digest(self) -> str:
        return digest_of(sampler_of(self._dataset).identity())

    def _go_to(self, position: Position) -> None:
        self._position, self._is_mid_epoch = position, False
        self._current_loop = object()  # a loop that is still open no longer moves the position

    def _schedule(self) -> Schedule:
        count = len(self._dataset)
        order = Shuffled(count, self._seed) if self._shuffle else Unshuffled()
        ranks = self._ranks.get()
        return Schedule(order, count, self._batch_size, self._seed, *ranks, self._drop_last)

    def _ready_pipeline(self) -> Pipeline:
        device = self._device
        if device is not None:
            from epistore.loading.devices import current_device

            device = current_device(device)
        if self._pipeline is None or self._pipeline.device != device:
            self._pipeline = Pipeline(
                self._dataset, self._batch_size, self._workers, device, self._resident
            )
        return self._pipeline

    def _loop(self, is_endless: bool) -> Iterator[Any]:
        """A generator, so nothing is settled before the first batch is asked for.

        Lightning makes an iterator first and sets the epoch afterwards.
        """
        if self._is_mid_epoch and not is_endless:
            self._position = Position(self._position.epoch + 1, 0)
        schedule, start = self._schedule(), self._position
        plans = schedule.forever(start) if is_endless else schedule.epoch(start)
        self._is_mid_epoch, self._current_loop = True, (loop := object())
        for plan, batch in self._ready_pipeline().run(plans):
            # On the caller's thread, since a transform may seed and use a global generator.
            if self._transform is not None:
                batch = self._transform(batch, plan.transform_seed)
            if loop is self._current_loop:
                self._position = plan.after
            yield batch
            del batch  # or it would stay out of the pool while the next one is gathered
        if loop is self._current_loop:
            self._go_to(Position(start.epoch + 1, 0))


def has_full_batches(loader: Loader) -> bool:
    return loader._schedule().has_full_batches
