"""From planned batches to delivered ones: gathered on threads, ahead of the caller."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from epistore.core.fields import is_frames
from epistore.core.machine import usable_cores
from epistore.core.rows import Array, object_rows
from epistore.loading.datasets import Dataset, has_own_getitem, own_samples, sampler_of
from epistore.loading.delivery import Delivery
from epistore.loading.lookahead import Group, Lookahead, Through
from epistore.loading.threads import threads_for_one_loop
from epistore.sampling.sampler import Batch, Draw, Sampler
from epistore.sampling.schedule import PlannedBatch, concatenated

if TYPE_CHECKING:
    from epistore.loading.resident import Resident

T = TypeVar("T")
Sent = tuple[PlannedBatch, dict[str, Any]]

# Below these sizes, threads spend more on the interpreter's lock than they gain. Frames may have
# to be decoded, so they gain sooner.
_THREADED_BATCH_BYTES = 2**22
_THREADED_FRAME_BYTES = 2**18
# Small batches cost more in calls than in copying, so several are gathered as one group.
# Threads gain from larger groups, since they pass the interpreter's lock around at each call.
_GROUP_BYTES, _THREADED_GROUP_BYTES = 2**22, 2**24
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
        self._is_resident = resident
        self._resident: Resident | None = None
        self._uploaded: Sampler | None = None
        layout = self._gathered(sampler_of(dataset)).layout
        sizes = {key: field.step_bytes * batch_size for key, field in layout.items()}
        least = int(device is not None and device.type != "cpu")  # a copy should run ahead
        self.threads = max(least, _default_threads(sizes)) if workers is None else workers
        group_bytes = _THREADED_GROUP_BYTES if self.threads else _GROUP_BYTES
        group_size = max(1, min(_MAX_GROUP_SIZE, group_bytes // sum(sizes.values())))
        self.group_size = 1 if has_own_getitem(dataset) else group_size
        if device is None:
            self._delivery = Delivery(spares=self.threads + 3)
        else:
            from epistore.loading.devices import delivery_to  # imports torch

            self._delivery = delivery_to(device, spares=self.threads + 3)

    def run(
        self, sampler: Sampler, plans: Iterator[PlannedBatch], lookahead: Lookahead | None
    ) -> Generator[Sent, None, None]:
        prepare = partial(self._prepare, self._gathered(sampler))
        groups: Iterator[Group] = iter(lambda: list(islice(plans, self.group_size)), [])
        resident = self._resident
        with threads_for_one_loop(self.threads) as pool:
            if lookahead is None:
                futures = (pool.submit(prepare, group) for group in groups)
            else:
                futures = lookahead.run(groups, partial(pool.submit, prepare))
            with closing(futures):
                for future in _started_early(futures, self.threads):
                    # Emptied, so that a batch's buffers are free as soon as the caller lets go.
                    sent = future.result()
                    while sent:
                        plan, batch = sent.pop(0)
                        batch = self._delivery.receive(batch)
                        yield plan, batch if resident is None else resident.look_up(batch)
                        del batch

    def _gathered(self, sampler: Sampler) -> Sampler:
        """What is gathered on the host: the samples, or their row numbers on the device."""
        if not self._is_resident:
            return sampler
        if self._resident is None or self._uploaded is not sampler:
            from epistore.loading.resident import Resident  # imports torch

            self._resident = None  # or the device would need room for both
            self._resident, self._uploaded = Resident(sampler, self.device), sampler
        return self._resident.sampler

    def _prepare(
        self, sampler: Sampler, group: Group, through: Through | None = None
    ) -> list[Sent]:
        draw = concatenated([plan.draw for plan in group])
        gathered = self._gather(
            sampler, draw if through is None else draw._replace(through=through)
        )
        sent, stop = [], 0
        for plan in group:
            rows = slice(stop, stop := stop + len(plan.draw.indices))
            batch = {key: values[rows] for key, values in gathered.items()}
            if (probabilities := plan.picks.probabilities) is not None:
                batch["window"] = plan.draw.indices.copy()
                batch["probability"] = probabilities.astype(np.float32)
            elif plan.is_filler:  # draws with replacement never run out, and so need none
                _blank(batch)
            sent.append((plan, self._delivery.send(batch)))
        return sent

    def _gather(self, sampler: Sampler, draw: Draw) -> Batch:
        if has_own_getitem(self._dataset):
            items = own_samples(self._dataset, draw)
            return {key: _stacked([item[key] for item in items]) for key in items[0]}
        return sampler.gather(draw, self._delivery.buffers.allocate)


def _started_early(futures: Iterator[T], count: int) -> Iterator[T]:
    """The same futures, with so many more already started."""
    ahead = deque(islice(futures, count))
    for future in futures:
        ahead.append(future)
        yield ahead.popleft()
    yield from ahead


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


def _blank(batch: Batch) -> None:
    """Filler, for a rank that has no sample left but must take a step with the others."""
    for key, values in batch.items():
        nothing = "" if values.dtype.hasobject else 0
        values[...] = -1 if key in ("episode", "step", "source") else nothing
