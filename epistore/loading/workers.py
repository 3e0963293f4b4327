"""Who does a loader's work, and how many of them: processes decode, and threads copy."""

import copy
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from epistore.core.errors import EpistoreError
from epistore.core.fields import is_frames
from epistore.core.machine import cores_of_this_rank
from epistore.core.slots import FieldValues, Read, StoredValues
from epistore.loading.decoders import DecodeJob, Decoders
from epistore.loading.ordering import Ordering
from epistore.sampling.plan import Plan
from epistore.sampling.sampler import NO_SAMPLES, Sampler
from epistore.sampling.weights import WEIGHTED_BATCHES

# For a batch below both sizes, threads lose more to the interpreter's lock than they gain. Frames
# may have to be fetched, so threads pay off sooner for them.
_THREADED_BATCH_BYTES = 2**22
_THREADED_FRAME_BYTES = 2**18
# An epoch with fewer bytes of frames takes less time to decode than a process takes to start.
_MIN_EPOCH_BYTES_FOR_PROCESSES = 2**24
# Small batches cost more in calls than in copying, so several are gathered as one group.
# Processes and a shuffle buffer get larger groups, since they add a fixed cost to each group.
_GROUP_BYTES, _PROCESSES_GROUP_BYTES, _BUFFERED_GROUP_BYTES = 2**22, 2**24, 2**25
# Each thread fills a group of its own, while one more waits and one is with the trainer.
_BYTES_OF_ALL_THREADED_GROUPS = 2**28
_MAX_GROUP_SIZE = 16
_MIN_GROUPS_PER_BUFFER = 16
_MAX_THREADS, _MAX_PROCESSES = 16, 32
_MAX_PREFETCHED_BYTES = 2**31
# Each group is shared out among all processes, so a few groups keep any number of them busy.
_GROUPS_AHEAD_OF_PROCESSES = 3

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Parallelism:
    """How many processes and threads a loader works with, and on how much at a time."""

    processes: int
    threads: int
    group_size: int
    """How many batches are planned and gathered as one."""
    groups_ahead: int
    """How many groups are worked on besides the one that is being handed over."""

    @classmethod
    def choose(
        cls,
        ordering: Ordering,
        workers: int | None,
        *,
        is_copied_ahead: bool,
        is_resident: bool,
        is_by_sample: bool,
        is_weighted: bool,
    ) -> Self:
        """The numbers for a loader's `workers`, or by default for its batches and cores.

        `is_copied_ahead` says that batches go to an accelerator, and `is_by_sample` that they come
        from a subclass's own `__getitem__`.
        """
        sampler, batch_size, buffer_bytes = (
            ordering.sampler,
            ordering.batch_size,
            ordering.buffer_room,
        )
        plan = sampler.plan(NO_SAMPLES)
        sizes = {key: field.step_bytes * batch_size for key, field in plan.layout.items()}
        encoded = set() if is_resident or is_by_sample else _encoded_fields(plan)
        decoded_bytes = len(sampler) * sum(values.field.step_bytes for values in encoded)
        cores = cores_of_this_rank()
        spare_cores = cores - 1 if cores > 2 else cores
        processes = workers if encoded else 0
        if processes is None:
            is_worth_it = decoded_bytes >= _MIN_EPOCH_BYTES_FOR_PROCESSES
            processes = min(spare_cores, _MAX_PROCESSES) if is_worth_it else 0
        copied = dict(sizes)
        if processes and not buffer_bytes:  # they decode straight into the batch
            copied |= {key: 0 for key, rows, _, _ in plan.reads if rows.values in encoded}
        threads = max(_threads_for(copied, spare_cores, bool(buffer_bytes)), int(is_copied_ahead))
        if workers is not None:
            threads = min(threads, workers) if processes else workers
        group_bytes = _PROCESSES_GROUP_BYTES if processes else _GROUP_BYTES
        if threads and not processes:
            group_bytes = _BYTES_OF_ALL_THREADED_GROUPS // (threads + 2)
        if buffer_bytes:  # the groups that are under way hold on to their rows
            group_bytes = min(_BUFFERED_GROUP_BYTES, buffer_bytes // _MIN_GROUPS_PER_BUFFER)
        group_size = max(1, min(_MAX_GROUP_SIZE, group_bytes // sum(sizes.values())))
        ahead = min(processes + 1, _GROUPS_AHEAD_OF_PROCESSES) if processes else threads
        if is_weighted:  # so that few batches are drawn before they are due
            group_size = min(group_size, 1 if ahead else WEIGHTED_BATCHES)
        return cls(processes, threads, 1 if is_by_sample else group_size, ahead)


def _encoded_fields(plan: Plan) -> set[FieldValues]:
    """The fields of a plan that need decoding or resizing, which is the processes' work."""
    return {
        values
        for rows, _ in plan.rows()
        if rows.name in rows.episodes.fields  # final observations are too few to matter
        and isinstance(values := rows.values, StoredValues)
        and values.needs_decoding(rows.episodes.locations(slice(None))[0])
    }


def _threads_for(sizes: dict[str, int], cores: int, has_buffer: bool) -> int:
    """How many threads should copy batches whose keys have these sizes in bytes."""
    total, frames = sum(sizes.values()), sum(sizes[key] for key in sizes if is_frames(key))
    if total < _THREADED_BATCH_BYTES and frames < _THREADED_FRAME_BYTES and not has_buffer:
        return 0
    return max(1, min(cores, _MAX_THREADS, _MAX_PREFETCHED_BYTES // total))


class PendingWork(Protocol[T_co]):
    """Work whose result can be asked for."""

    def result(self) -> T_co:
        """Waits for the work, and raises what that raised."""


class Workers:
    """Hands out one loop's work. Its threads end with it, so a fork between loops finds none."""

    def __init__(self, threads: int, decoders: Decoders | None, sampler: Sampler) -> None:
        self._decoders = decoders
        self._encoded = _encoded_fields(sampler.plan(NO_SAMPLES)) if decoders else set()
        self._pool = ThreadPoolExecutor(threads, "epistore") if threads else None
        self._is_finalizing = sys.is_finalizing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # An abandoned loop may end only as Python exits, when the pool's module is half gone. It
        # may also be collected on one of its own threads, which is why this does not wait.
        if self._pool is not None and not self._is_finalizing():
            self._pool.shutdown(wait=False, cancel_futures=True)

    @property
    def are_busy(self) -> bool:
        return self._decoders is not None and self._decoders.are_busy

    def decoders_of(self, values: FieldValues) -> Decoders | None:
        """The processes, if this field is theirs to decode."""
        return self._decoders if values in self._encoded else None

    def start(self, work: Callable[[], T]) -> PendingWork[T]:
        """Start work on a thread. Without threads, whoever first asks for the result does it."""
        return _Postponed(work if self._pool is None else self._pool.submit(work).result)

    def start_reading(self, values: StoredValues, read: Read) -> PendingWork[None]:
        """Start one read: in a process if that can do it, and otherwise as `start` does."""
        if (decoders := self.decoders_of(values)) and decoders.can_write_to(read.out):
            return _start_job(decoders, values, [read])
        return self.start(partial(values.gather, read))

    def start_decoding(
        self, values: StoredValues, reads: Sequence[Read]
    ) -> list[PendingWork[None]]:
        """Share reads out among the processes. Returns no work if they cannot do these reads."""
        decoders = self.decoders_of(values)
        if not (decoders and all(decoders.can_write_to(read.out) for read in reads)):
            return []
        count = min(len(decoders), max(len(read.slots) for read in reads))
        shares = [np.array_split(np.arange(len(read.slots)), count) for read in reads]
        return [
            _start_job(decoders, values, list(map(Read.only, reads, samples)))
            for samples in zip(*shares, strict=True)
        ]


def _start_job(
    decoders: Decoders, values: StoredValues, reads: Sequence[Read]
) -> PendingWork[None]:
    return _Postponed(partial(_finish_job, decoders.submit(values, reads), values, reads))


def _finish_job(job: DecodeJob, values: StoredValues, reads: Sequence[Read]) -> None:
    if (error := job.wait()) is not None:
        if values.cost().cache_size is None:
            raise copy.copy(error)  # for the reason that `_Postponed` gives
        # A URL may be of a file system that only this process has set up, so try again here.
        values.gather(*reads)


class _Postponed(Generic[T]):
    """Work that is done when its result is first asked for.

    It is done only once, even if it fails: by a second time, a shuffle buffer may have reused its
    rows. An error that was raised is never kept, only a copy without a traceback. The traceback
    leads to the Loader, which would then be in a cycle, and keep its processes and memory until the
    next garbage collection.
    """

    _value: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def result(self) -> T:
        with self._lock:
            if self._work is not None:
                try:
                    self._value = self._work()
                except Exception as error:
                    self._work, self._error = None, _without_traceback(error)
                    raise
                self._work = None
        if self._error is not None:
            raise _without_traceback(self._error)
        return self._value


def _without_traceback(error: Exception) -> Exception:
    try:
        return copy.copy(error)
    except Exception:  # a user's own class may need other arguments than those that it keeps
        return EpistoreError(f"a batch could not be made: {error!r}.")
