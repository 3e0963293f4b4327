"""The Loader: batches in a resumable order."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.indices import as_epoch
from epistore.core.progress import log_note
from epistore.core.sizes import parse_size
from epistore.loading.cursor import Cursor
from epistore.loading.datasets import Dataset, has_own_getitem, sampler_of
from epistore.loading.lookahead import lookahead_settings
from epistore.loading.ordering import Ordering
from epistore.loading.pipeline import Pipeline, ReadyBatch
from epistore.loading.ranks import Ranks
from epistore.loading.waiting import WaitingShare
from epistore.loading.workers import Parallelism
from epistore.sampling.weights import Weights

BatchTransform = Callable[[dict[str, Any], int], Any]


@dataclass(eq=False)
class _Loop:
    """One `for` or `forever()`. Only the latest moves the position that is saved."""

    is_endless: bool


class Loader:
    """Shuffled batches of a dataset, in an order that can be saved and resumed exactly.

    Each `for` is the next epoch. A batch is a dict of torch tensors, with text as lists of strings.
    It belongs to the caller: its memory is used again only when nothing refers to it.

    Args:
        windows: Windows, sequences, transitions or a mix.
        batch_size: The samples in a batch, on each rank.
        shuffle: Whether to shuffle. An epoch's order depends only on the seed and its number.
        seed: Decides the orders, the goals and the seeds of `transform`. Give every rank the same.
        workers: The number of processes that decode frames or, where nothing is decoded, of threads
            that copy. By default it follows from the batch and from this rank's share of the cores.
            With 0, the calling thread does everything.
        device: The torch device where batches arrive. For `"cuda"` they are copied ahead of time,
            and `"mps"` gets float64 as float32.
        rank: This process's number among those that share each epoch. By default that of
            `torch.distributed`, JAX or torchrun, looked up when a loop starts.
        world_size: The number of ranks, with the same default. Each gets other samples, and all get
            equally many batches.
        drop_last: Whether to drop an epoch's last, smaller batch. By default only several ranks
            that shuffle do. Otherwise a rank that is left with nothing gets one blank sample, with
            `"episode"` -1 and false masks.
        transform: `transform(batch, seed)` returns the batch to hand out, as an `Augment` does. It
            is called on your thread, with the batch on its device and a seed that is the same in
            every run.
        numpy: Serve NumPy arrays, as for JAX, and do not import torch.
        resident: Keep all the data on the device, so that only indices and masks travel.
        shuffle_buffer: A size per rank, such as `"2GB"` or a number of bytes. Windows that share
            frames are then served while those are in a buffer of that size, so that each frame is
            read and decoded about once an epoch. Use it for video, and for data larger than memory.
        weights: One number for each sample. An epoch is then `len(windows)` draws with replacement.
            A batch also has `"window"`, each sample's index, and `"probability"`, its chance in one
            draw.

    Examples:
        >>> loader = epistore.Loader(store.windows({"actions": 16}), batch_size=64)
        >>> len(loader)
        38
        >>> tuple(next(iter(loader))["actions"].shape)
        (64, 16, 2)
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
        shuffle_buffer: str | int | None = None,
        weights: Any = None,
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
        if resident and has_own_getitem(windows):
            raise UsageError("resident=True cannot go with a subclass's own __getitem__.")
        if shuffle_buffer is not None and (resident or has_own_getitem(windows)):
            other = "resident=True" if resident else "a subclass's own __getitem__"
            raise UsageError(f"shuffle_buffer cannot go with {other}. Leave one of them out.")
        if weights is not None and not shuffle:
            raise UsageError(
                "weights draw windows at random, so shuffle=False cannot go with them."
            )
        size = None if shuffle_buffer is None else parse_size(shuffle_buffer, "shuffle_buffer")
        ordering = Ordering(sampler_of(windows), len(windows), int(batch_size), size)
        if weights is not None:
            ordering.check_weights_can_apply()
            weights = Weights(weights, len(windows))
        self._ranks = Ranks(rank, world_size)
        self._cursor = Cursor(ordering, self._ranks, bool(shuffle), int(seed), drop_last, weights)
        self._dataset, self._transform = windows, transform
        self._workers, self._device, self._resident = workers, device, resident
        self._pipeline: Pipeline | None = None
        self._waiting = WaitingShare()
        self._loop: _Loop | None = None
        """The latest loop. A `break` leaves it here, and only the end of its epoch clears it."""
        if ordering.lane_choice is not None:
            for line in ordering.lane_choice.warnings(self._ranks.known_world_size):
                log_note(line)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return len(self._cursor.schedule().starts())

    def __iter__(self) -> Iterator[Any]:
        return self._run(_Loop(is_endless=False))

    def forever(self) -> Iterator[Any]:
        """Full batches without end, going on from the last batch, in a new order each epoch.

        A batch may hold the end of one epoch and the start of the next, unless `drop_last=True`.

        Examples:
            >>> batches = epistore.Loader(store.windows({"actions": 16}), 1000).forever()
            >>> [len(next(batches)["actions"]) for _ in range(4)]
            [1000, 1000, 1000, 1000]
        """
        return self._run(_Loop(is_endless=True))

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. A state of this epoch that was just loaded is kept.

        Args:
            epoch: The epoch's number, from 0.

        Examples:
            >>> loader = epistore.Loader(store.windows({"actions": 16}), 64)
            >>> first = next(iter(loader))
            >>> loader.set_epoch(0)
            >>> next(iter(loader))["step"].tolist() == first["step"].tolist()
            True
        """
        epoch = as_epoch(epoch)
        if self._loop is not None or epoch != self._cursor.position.epoch:
            self._cursor.start_epoch(epoch)
            self._loop = None

    def set_weights(self, indices: Any, weights: Any) -> None:
        """Change the weights of some samples, in a Loader that was made with `weights`.

        Four batches, and one more for each worker, may already be drawn with the old weights. Each
        rank has weights of its own, and they are not part of `state_dict`.

        Args:
            indices: Which samples, such as `batch["window"]`: an array, or a tensor on any device.
            weights: A new weight for each of them, or one for all.

        Examples:
            >>> transitions = store.transitions(fields="observations")
            >>> loader = epistore.Loader(transitions, 64, weights=np.ones(len(transitions)))
            >>> loader.set_weights(range(40, len(transitions)), 0)  # leaves the first episode
            >>> next(iter(loader))["episode"].unique().tolist()
            [0]
        """
        self._cursor.set_weights(indices, weights)

    def refresh(self) -> int:
        """Take in the episodes that were added, dropped or edited since the store was opened.

        Drops and edits count from the next batch on. So do added episodes, except in a `for`
        without weights, which first ends its epoch. The samples must be of a whole store, not of a
        view. With several ranks, all must call this at the same step.

        Returns:
            The number of new samples.

        Examples:
            >>> replay = epistore.ingest([{"actions": np.zeros((10, 2))}], "replay.zarr")
            >>> loader = epistore.Loader(replay.windows(4), 8)
            >>> with epistore.Writer("replay.zarr", append=True) as writer:
            ...     writer.add({"actions": np.ones((5, 2))})
            >>> loader.refresh()
            5
        """
        if has_own_getitem(self._dataset):
            raise UsageError("refresh() cannot go with a subclass's own __getitem__.")
        cursor = self._cursor
        added = cursor.refresh()
        if added and cursor.ordering is not cursor.next_ordering:
            if self._loop is not None and self._loop.is_endless:
                cursor.start_epoch(cursor.position.epoch + 1)
            elif self._loop is None and not cursor.position.consumed:
                cursor.start_epoch(cursor.position.epoch)
        return added

    @property
    def waiting(self) -> float:
        """The share of about the last 10 seconds that the loop spent waiting for a batch.

        If it stays above a few percent, loading holds training back.

        Examples:
            >>> loader = epistore.Loader(store.windows({"actions": 16}), 64)
            >>> for batch in loader:
            ...     pass  # a training step
            >>> 0 < loader.waiting <= 1
            True
        """
        return self._waiting.value

    @property
    def sampler(self) -> Self:
        """The loader itself, since Lightning calls `loader.sampler.set_epoch`.

        Examples:
            >>> loader = epistore.Loader(store.windows({"actions": 16}), 64)
            >>> loader.sampler.set_epoch(3)
            >>> loader.state_dict()["epoch"]
            3
        """
        return self

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, to be saved with the model.

        Returns:
            A small dict of JSON values, which is the same on every rank.

        Examples:
            >>> loader = epistore.Loader(store.windows({"actions": 16}), 64)
            >>> batch = next(iter(loader))
            >>> loader.state_dict()["consumed"]
            64
        """
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with any number of ranks, batch size and workers.

        The next loop finishes that epoch in the saved order. Episodes that were appended since join
        in the epoch after. A state from other data or other windows is refused.

        Args:
            state: What `state_dict` returned.

        Examples:
            >>> windows = store.windows({"actions": 16})
            >>> loader, resumed = epistore.Loader(windows, 400), epistore.Loader(windows, 100)
            >>> batch = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> len(windows), sum(len(batch["actions"]) for batch in resumed)
            (2400, 2000)
        """
        self._cursor.load(state)
        self._loop = None

    def __getstate__(self) -> dict[str, Any]:
        """A trainer may send a loader to its ranks, and each needs memory of its own."""
        return vars(self) | {"_pipeline": None}

    def _run(self, loop: _Loop) -> Iterator[Any]:
        """The batches of one loop. As a generator, it settles nothing until the first is asked for.

        Lightning makes an iterator first and sets the epoch afterwards.
        """
        cursor = self._cursor
        if self._loop is not None and not loop.is_endless:
            cursor.start_epoch(cursor.position.epoch + 1)
        self._loop = loop
        self._waiting.start_loop()
        while loop is self._loop:
            ordering = cursor.ordering
            with closing(self._batches(loop.is_endless)) as batches:
                for scheduled, batch in batches:
                    self._waiting.add_time_since_last_call(was_waiting=True)
                    # On the caller's thread, since a transform may seed and use a global generator.
                    if self._transform is not None:
                        batch = self._transform(batch, scheduled.transform_seed)
                    if loop is self._loop:
                        cursor.position = scheduled.after
                        cursor.latest_indices = scheduled.draw.indices, scheduled.draw.indices
                    yield batch
                    self._waiting.add_time_since_last_call(was_waiting=False)
                    del batch  # or it would stay out of the pool while the next one is gathered
                    if loop is not self._loop and ordering is not cursor.next_ordering:
                        self._follow_refresh(loop, ordering)
                    if loop is self._loop and ordering is not cursor.ordering:
                        break  # refresh() took in other episodes, so plan again
                else:
                    if loop is self._loop:
                        cursor.start_epoch(cursor.position.epoch + 1)
                        self._loop = loop if loop.is_endless else None

    def _follow_refresh(self, loop: _Loop, ordering: Ordering) -> None:
        """After a `refresh`, deal with a loop that another was started over.

        An endless one becomes the latest again. A `for` goes on only if its samples are still
        valid.
        """
        if loop.is_endless:
            self._loop = loop
            self._cursor.start_epoch(self._cursor.position.epoch + 1)
        elif not self._cursor.can_go_on_with(ordering):
            raise UsageError(
                "refresh() has changed the windows, and this loop cannot follow, since a later one "
                "was started on the same Loader. Start a new loop, or give each its own Loader."
            )

    def _batches(self, is_endless: bool) -> Generator[ReadyBatch, None, None]:
        cursor, pipeline = self._cursor, self._ready_pipeline()
        ordering, world_size = cursor.ordering, self._ranks.get()[1]
        settings = lookahead_settings(ordering, cursor.lanes(), pipeline.parallelism, world_size)
        if settings is not None and cursor.weights is not None:
            settings = settings._replace(lead=0)  # what is drawn far ahead would miss new weights
        return pipeline.run(ordering.sampler, cursor.batches(is_endless), settings)

    def _ready_pipeline(self) -> Pipeline:
        """The pipeline of the last loop if it will still do, and otherwise a new one."""
        device = self._device
        if device is not None:
            from epistore.loading.devices import current_device

            device = current_device(device)
        if self._pipeline is None or not self._can_keep(self._pipeline, device):
            self._pipeline = None  # or both would need room at once
            self._pipeline = Pipeline(
                self._dataset, self._parallelism(device), device, self._resident
            )
        return self._pipeline

    def _can_keep(self, pipeline: Pipeline, device: Any) -> bool:
        """False if the pipeline cannot serve, or if the store has grown to be worth processes."""
        is_same_data = pipeline.sampler is self._cursor.ordering.sampler
        return pipeline.can_serve(device) and bool(
            is_same_data
            or pipeline.parallelism.processes
            or not self._parallelism(device).processes
        )

    def _parallelism(self, device: Any) -> Parallelism:
        return Parallelism.choose(
            self._cursor.ordering,
            self._workers,
            is_copied_ahead=device is not None and device.type != "cpu",
            is_resident=self._resident,
            is_by_sample=has_own_getitem(self._dataset),
            is_weighted=self._cursor.weights is not None,
        )


def has_full_batches(loader: Loader) -> bool:
    """Whether even the last batch of an epoch has `batch_size` samples."""
    return loader._cursor.schedule().has_full_batches  # noqa: SLF001
