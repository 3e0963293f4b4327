"""The Loader: batches gathered on threads into reused buffers, in a resumable order."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import is_frames
from epistore.core.machine import usable_cores
from epistore.loading.delivery import Delivery
from epistore.loading.items import Batch, blank
from epistore.sampling.mix import Mix
from epistore.sampling.samples import Samples
from epistore.sampling.schedule import Position, Schedule, Step, rank_and_world_size

BatchTransform = Callable[[dict[str, Any], int], Any]

# Below these sizes, threads spend more on the interpreter's lock than they gain. Frames may have
# to be decoded, so they gain sooner.
_THREADED_BATCH_BYTES = 2**22
_THREADED_FRAME_BYTES = 2**18
# Small batches cost more in calls than in copying, so several are gathered as one.
_GROUP_BYTES = 2**22
_MAX_GROUP_SIZE = 16
_MAX_THREADS = 16
_MAX_PREFETCHED_BYTES = 2**31


class Loader:
    """Batches of windows as torch tensors. A batch belongs to the caller for as long as it is held.

    Each `for` is the next epoch, whose order depends on `seed` and its number alone. `rank` and
    `world_size` default to those of torch.distributed. `workers` is a number of threads, by default
    chosen from the size of a batch. `transform(batch, seed)` may change each batch. With
    `numpy=True` batches are NumPy arrays and torch is not imported. With `resident=True` the whole
    store is kept on the device.
    """

    def __init__(
        self,
        windows: Samples,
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
        if not isinstance(windows, Samples):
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
        ranks = rank_and_world_size(rank, world_size)
        self._schedule = Schedule(len(windows), int(batch_size), shuffle, seed, *ranks, drop_last)
        self._windows = self._gathered = windows
        self._transform = transform
        self._look_up: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        if resident:
            from epistore.loading.resident import Resident

            on_device = Resident(windows, device)
            self._gathered, self._look_up = on_device.numbers, on_device.look_up
        least = int(device is not None and str(device) != "cpu")  # a copy should run ahead
        sizes = {key: f.step_bytes * batch_size for key, f in self._gathered._layout.items()}
        self._workers = max(least, _default_threads(sizes)) if workers is None else workers
        self._group_size = _group_size(windows, sum(sizes.values()))
        if numpy:
            self._delivery = Delivery(spares=self._workers + 3)
        else:
            from epistore.loading.devices import delivery_to

            self._delivery = delivery_to(device, spares=self._workers + 3)
        self._position = Position(0, 0)
        self._is_mid_epoch = False
        self._current_loop = object()

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return len(self._schedule.starts())

    def __iter__(self) -> Iterator[Any]:
        if self._is_mid_epoch:
            self._position = Position(self._position.epoch + 1, 0)
        return self._start(self._schedule.epoch(self._position))

    def forever(self) -> Iterator[Any]:
        """Full batches without end, going on from the last batch, in a new order each epoch."""
        return self._start(self._schedule.forever(self._position))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as JSON values. Equal on every rank."""
        order = {"seed": int(self._schedule.seed), "shuffle": bool(self._schedule.shuffle)}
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
        if not is_whole or position.consumed > self._schedule.count:
            raise UsageError(f"this state is damaged: there is no {position}.")
        self._schedule = replace(self._schedule, seed=state["seed"], shuffle=state["shuffle"])
        self._position, self._is_mid_epoch, self._current_loop = position, False, object()

    @cached_property
    def _data_digest(self) -> str:
        return hashlib.sha256(self._windows._identity()).hexdigest()[:32]

    def _start(self, steps: Iterator[Step]) -> Iterator[Any]:
        self._is_mid_epoch, self._current_loop = True, object()
        return self._loop(steps, self._current_loop, self._position.epoch)

    def _loop(self, steps: Iterator[Step], loop: object, epoch: int) -> Iterator[Any]:
        for step, batch in self._prefetched(steps):
            if self._delivery.is_remote:
                batch = self._finished(step, self._delivery.receive(batch))
            if loop is self._current_loop:  # a loop that a later one replaced no longer counts
                self._position = step.after
            yield batch
            del batch  # or it would stay out of the pool while the next one is gathered
        if loop is self._current_loop:
            self._position, self._is_mid_epoch = Position(epoch + 1, 0), False

    def _prefetched(self, steps: Iterator[Step]) -> Iterator[tuple[Step, Any]]:
        groups = iter(lambda: list(islice(steps, self._group_size)), [])
        if not self._workers:
            yield from chain.from_iterable(map(self._prepare, groups))
            return
        # The threads last for one loop only, so a fork between loops finds none.
        pool = ThreadPoolExecutor(self._workers, thread_name_prefix="epistore")
        ahead: deque[Future[list[tuple[Step, Any]]]] = deque()
        try:
            for group in groups:
                ahead.append(pool.submit(list, self._prepare(group)))
                if len(ahead) > self._workers:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, steps: list[Step]) -> Iterator[tuple[Step, Any]]:
        joined, stop = self._gather(steps), 0
        for step in steps:
            rows = slice(stop, stop := stop + len(step.indices))
            arrays = {key: values[rows] for key, values in joined.items()}
            batch = self._delivery.send(blank(arrays) if step.is_filler else arrays)
            yield step, batch if self._delivery.is_remote else self._finished(step, batch)

    def _gather(self, steps: list[Step]) -> Batch:
        samples, indices = self._gathered, np.concatenate([step.indices for step in steps])
        if samples._is_customised:
            items = [samples[index] for index in indices.tolist()]
            return {key: np.stack([item[key] for item in items]) for key in items[0]}
        if isinstance(samples, Mix):
            indices = samples._in_epochs(indices, np.concatenate([step.epochs for step in steps]))
        return samples._gather(indices, self._delivery.buffers.empty)

    def _finished(self, step: Step, batch: dict[str, Any]) -> Any:
        if self._look_up is not None:
            batch = self._look_up(batch)
        if self._transform is not None:
            return self._transform(batch, self._schedule.seed_of(step))
        return batch


def _default_threads(sizes: Mapping[str, int]) -> int:
    total, frames = sum(sizes.values()), sum(sizes[key] for key in sizes if is_frames(key))
    if total < _THREADED_BATCH_BYTES and frames < _THREADED_FRAME_BYTES:
        return 0
    return max(1, min(usable_cores(), _MAX_THREADS, _MAX_PREFETCHED_BYTES // total))


def _group_size(samples: Samples, batch_bytes: int) -> int:
    if samples._is_customised:
        return 1
    return max(1, min(_MAX_GROUP_SIZE, _GROUP_BYTES // batch_bytes))
