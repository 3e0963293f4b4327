"""From planned batches to delivered ones: gathered on threads, ahead of the caller."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from epistore.core.fields import is_frames
from epistore.core.machine import usable_cores
from epistore.core.rows import Array, object_rows
from epistore.loading.datasets import Dataset, has_own_getitem, sampler_of
from epistore.loading.delivery import Delivery
from epistore.sampling.sampler import Batch, Draw
from epistore.sampling.schedule import PlannedBatch, concatenated

Sent = tuple[PlannedBatch, dict[str, Any]]

# Below these sizes, threads spend more on the interpreter's lock than they gain. Frames may have
# to be decoded, so they gain sooner.
_THREADED_BATCH_BYTES = 2**22
_THREADED_FRAME_BYTES = 2**18
# Small batches cost more in calls than in copying, so several are gathered as one group.
_GROUP_BYTES = 2**22
_MAX_GROUP_SIZE = 16
_MAX_THREADS = 16
_MAX_PREFETCHED_BYTES = 2**31


class Pipeline:
    def __init__(
        self, dataset: Dataset, batch_size: int, workers: int | None, device: Any, resident: bool
    ) -> None:
        """`device` is a torch device, or None for NumPy batches."""
        self.device = device
        self._dataset = dataset
        self._sampler = sampler_of(dataset)
        self._resident = None
        if resident:
            from epistore.loading.resident import Resident  # imports torch

            self._resident = Resident(self._sampler, device)
            self._sampler = self._resident.sampler
        sizes = {key: f.step_bytes * batch_size for key, f in self._sampler.layout.items()}
        least = int(device is not None and device.type != "cpu")  # a copy should run ahead
        self._threads = max(least, _default_threads(sizes)) if workers is None else workers
        group_size = max(1, min(_MAX_GROUP_SIZE, _GROUP_BYTES // sum(sizes.values())))
        self._group_size = 1 if has_own_getitem(dataset) else group_size
        if device is None:
            self._delivery = Delivery(spares=self._threads + 3)
        else:
            from epistore.loading.devices import delivery_to  # imports torch

            self._delivery = delivery_to(device, spares=self._threads + 3)

    def run(self, plans: Iterator[PlannedBatch]) -> Iterator[Sent]:
        for plan, batch in self._prefetched(plans):
            batch = self._delivery.receive(batch)
            yield plan, batch if self._resident is None else self._resident.look_up(batch)
            del batch  # or it would stay out of the pool while the next one is gathered

    def _prefetched(self, plans: Iterator[PlannedBatch]) -> Iterator[Sent]:
        groups = iter(lambda: list(islice(plans, self._group_size)), [])
        if not self._threads:
            yield from chain.from_iterable(map(self._prepare, groups))
            return
        # The threads last for one loop only, so a fork between loops finds none.
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix="epistore")
        ahead: deque[Future[list[Sent]]] = deque()
        is_finalizing = sys.is_finalizing
        try:
            for group in groups:
                ahead.append(pool.submit(list, self._prepare(group)))
                if len(ahead) > self._threads:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()
        finally:
            # An abandoned loop may end only as Python exits, when the pool's module is half gone.
            if not is_finalizing():
                pool.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, group: list[PlannedBatch]) -> Iterator[Sent]:
        gathered, stop = self._gather(concatenated([plan.draw for plan in group])), 0
        for plan in group:
            rows = slice(stop, stop := stop + len(plan.draw.indices))
            batch = {key: values[rows] for key, values in gathered.items()}
            yield plan, self._delivery.send(_blanked(batch) if plan.is_filler else batch)

    def _gather(self, draw: Draw) -> Batch:
        if has_own_getitem(self._dataset):
            items = [self._dataset[index] for index in draw.indices.tolist()]
            return {key: _stacked([item[key] for item in items]) for key in items[0]}
        return self._sampler.gather(draw, self._delivery.buffers.allocate)


def _default_threads(sizes: Mapping[str, int]) -> int:
    total, frames = sum(sizes.values()), sum(sizes[key] for key in sizes if is_frames(key))
    if total < _THREADED_BATCH_BYTES and frames < _THREADED_FRAME_BYTES:
        return 0
    return max(1, min(usable_cores(), _MAX_THREADS, _MAX_PREFETCHED_BYTES // total))


def _stacked(values: list[Any]) -> Array:
    """Text, and whatever else is not numbers of one shape, stays one object per sample."""
    with suppress(ValueError):
        if (stacked := np.stack(values)).dtype.kind not in "SU":
            return stacked
    return object_rows(values)


def _blanked(batch: Batch) -> Batch:
    """Filler, for a rank that has no sample left but must take a step with the others."""
    for key, values in batch.items():
        nothing = "" if values.dtype.hasobject else 0
        values[...] = -1 if key in ("episode", "step", "source") else nothing
    return batch
