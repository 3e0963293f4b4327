"""From scheduled batches to delivered ones. Each is planned, fetched, decoded and taken.

The caller's thread plans a few batches ahead, and hands out the work: decoding to processes, and
large copies to threads. It does whatever is small itself, when the batch is due.
"""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.errors import EpistoreError
from epistore.core.rows import Array, object_rows
from epistore.loading.buffers import BufferPool
from epistore.loading.datasets import Dataset, has_own_getitem, subclass_samples
from epistore.loading.decoders import Decoders
from epistore.loading.delivery import Delivery
from epistore.loading.lookahead import BatchGroup, Lookahead, LookaheadSettings
from epistore.loading.shuffle_buffer import ShuffleBuffer
from epistore.loading.workers import Parallelism, PendingWork, Workers
from epistore.reading.field_reader import FieldReader
from epistore.sampling.plan import Batch, PendingBatch
from epistore.sampling.sampler import NO_SAMPLES, Sampler
from epistore.sampling.schedule import ScheduledBatch, concatenated

if TYPE_CHECKING:
    from epistore.loading.resident import ResidentTables

ReadyBatch = tuple[ScheduledBatch, dict[str, Any]]


class Pipeline:
    """Makes a loader's batches, and holds what outlasts a loop: decoding processes and memory."""

    def __init__(
        self, dataset: Dataset, parallelism: Parallelism, device: Any, resident: bool
    ) -> None:
        """`device` is a torch device, or None for NumPy batches."""
        self.parallelism = parallelism
        self._dataset, self._device, self._is_resident = dataset, device, resident
        self._is_by_sample = has_own_getitem(dataset)
        self._process = os.getpid()
        self._lock = threading.Lock()
        """Loops on several threads take turns at the processes and the shuffle buffer."""
        self.sampler: Sampler | None = None
        """The sampler of the latest loop."""
        self._resident: ResidentTables | None = None
        self._lookahead: Lookahead | None = None
        self._decoders = Decoders(parallelism.processes) if parallelism.processes else None
        self._delivery = delivery = Delivery()
        if device is not None:
            from epistore.loading.devices import delivery_to  # imports torch

            self._delivery = delivery = delivery_to(device)
        spares = parallelism.groups_ahead + 3
        self._buffers = self._frame_buffers = BufferPool(spares, delivery.new_memory)
        if (decoders := self._decoders) is not None:
            self._frame_buffers = BufferPool(
                spares, lambda size: delivery.pinned(decoders.new_memory(size)), is_shared=True
            )

    def can_serve(self, device: Any) -> bool:
        """Whether it is for this device and this process, and its decoding processes are alive."""
        is_alive = self._decoders is None or self._decoders.are_alive
        return is_alive and self._process == os.getpid() and device == self._device

    def run(
        self,
        sampler: Sampler,
        batches: Iterator[ScheduledBatch],
        settings: LookaheadSettings | None,
    ) -> Generator[ReadyBatch, None, None]:
        """Yield each scheduled batch with its values. `settings` are a shuffle buffer's."""
        with self._lock:
            self._get_ready_for(sampler, settings)
            resident, lookahead, parallelism = self._resident, self._lookahead, self.parallelism
        groups = self._groups(sampler, batches, resident)
        groups = groups if lookahead is None else lookahead.planned_ahead(groups)
        started: deque[tuple[int, PendingWork[list[ReadyBatch]]]] = deque()
        group = None
        with Workers(parallelism.threads, self._decoders, sampler) as workers:
            while True:
                if parallelism.groups_ahead and self._process != os.getpid():
                    raise EpistoreError(
                        "a loop cannot go on in a forked process, which lacks its workers. "
                        "Start a new loop there."
                    )
                with self._lock:
                    while len(started) <= parallelism.groups_ahead:
                        if (group := group or next(groups, None)) is None:
                            break
                        if self._decoders is not None:
                            self._decoders.catch_up()
                        if lookahead and not lookahead.load(group.number, workers, bool(started)):
                            break
                        work = self._start(group, workers, lookahead, resident)
                        started.append((group.number, work))
                        group = None
                    if not started:
                        return
                    number, work = started.popleft()
                    ready = work.result()
                    if lookahead and lookahead.buffer:
                        lookahead.buffer.release(number)
                while ready:  # emptied, so that a batch's memory is free once the caller lets go
                    scheduled, batch = ready.pop(0)
                    batch = self._delivery.receive(batch)
                    yield scheduled, batch if resident is None else resident.look_up(batch)
                    del batch

    def _get_ready_for(self, sampler: Sampler, settings: LookaheadSettings | None) -> None:
        """Set up what is resident or buffered, keeping the last loop's if it had the same data."""
        earlier = self._lookahead.hand_over() if self._lookahead else None
        if sampler is not self.sampler:
            self._resident = self._lookahead = earlier = None  # or both would need room at once
            if self._is_resident:
                from epistore.loading.resident import ResidentTables  # imports torch

                self._resident = ResidentTables(sampler, self._device)
            self.sampler = sampler
        if settings is not None:
            buffer = earlier or ShuffleBuffer(settings.buffer_bytes)
            self._lookahead = Lookahead(sampler, buffer, settings)

    def _groups(
        self, sampler: Sampler, batches: Iterator[ScheduledBatch], resident: "ResidentTables | None"
    ) -> Iterator[BatchGroup]:
        size = self.parallelism.group_size
        for number, some in enumerate(iter(lambda: list(islice(batches, size)), [])):
            draw = concatenated([batch.draw for batch in some])
            plan = sampler.plan(NO_SAMPLES if self._is_by_sample else draw)
            yield BatchGroup(number, some, draw, resident.numbered(plan) if resident else plan)

    def _start(
        self,
        group: BatchGroup,
        workers: Workers,
        lookahead: Lookahead | None,
        resident: "ResidentTables | None",
    ) -> PendingWork[list[ReadyBatch]]:
        """Allocate a group's arrays, and hand its reads to the shuffle buffer and the processes."""
        allocate = partial(resident.allocate, self._allocate) if resident else self._allocate
        pending = PendingBatch(group.plan, allocate)
        buffer = lookahead.buffer if lookahead else None
        awaited = buffer.serve(pending, group.number) if buffer else []
        for values, reads in list(pending.reads.items()) if self.parallelism.groups_ahead else ():
            if not isinstance(values, FieldReader):
                continue
            for read in reads:
                values.will_need(read.slots)
            if jobs := workers.start_decoding(values, reads):
                awaited += jobs
                del pending.reads[values]
        subclass = self._dataset if self._is_by_sample else None
        work = workers.start(partial(_finish, group, pending, awaited, subclass, self._delivery))
        if buffer:
            buffer.readers.append(work)
        return work

    def _allocate(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Frames get memory that the decoding processes can write to."""
        may_be_frames = len(shape) > 3
        return (self._frame_buffers if may_be_frames else self._buffers).allocate(key, shape, dtype)


def _finish(
    group: BatchGroup,
    pending: PendingBatch,
    awaited: list[PendingWork[None]],
    subclass: Dataset | None,
    delivery: Delivery,
) -> list[ReadyBatch]:
    """Do what is left of a group, and cut it into its batches.

    `subclass` is a dataset with its own `__getitem__`, whose samples replace the planned ones.
    This is no method, since the Pipeline holds the work, which must not hold the Pipeline in turn.
    """
    for work in awaited:
        work.result()
    if subclass is not None:
        items = subclass_samples(subclass, group.draw)
        gathered = {key: _stacked([item[key] for item in items]) for key in items[0]}
    else:
        gathered = pending.finish()
    ready, stop = [], 0
    for scheduled in group.batches:
        rows = slice(stop, stop := stop + len(scheduled.draw.indices))
        batch = {key: values[rows] for key, values in gathered.items()}
        if (probabilities := scheduled.picks.probabilities) is not None:
            batch["window"] = scheduled.draw.indices.copy()
            batch["probability"] = probabilities.astype(np.float32)
        elif scheduled.is_filler:  # draws with replacement never run out, and so need none
            _blank(batch)
        ready.append((scheduled, delivery.send(batch)))
    return ready


def _stacked(values: list[Any]) -> Array:
    """Samples' values as one array: of objects, unless they are numbers of one shape."""
    with suppress(ValueError):
        if (stacked := np.stack(values)).dtype.kind not in "SU":
            return stacked
    return object_rows(values)


def _blank(batch: Batch) -> None:
    """Make a batch a filler, for a rank that has no sample left but must step with the others."""
    for key, values in batch.items():
        nothing = "" if values.dtype.hasobject else 0
        values[...] = -1 if key in ("episode", "step", "source") else nothing
