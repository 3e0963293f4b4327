"""How many processes and threads a loader works with, and on how much at a time."""

from dataclasses import dataclass
from typing import Self

from epistore.core.fields import is_frames
from epistore.core.machine import cores_of_this_rank
from epistore.core.slots import StoredValues, Values
from epistore.sampling.plan import Plan
from epistore.sampling.sampler import NO_SAMPLES, Sampler

# Below these sizes, threads spend more on the interpreter's lock than they gain. Frames may have
# to be fetched, so they gain sooner.
_THREADED_BATCH_BYTES = 2**22
_THREADED_FRAME_BYTES = 2**18
# An epoch with fewer bytes of frames is decoded sooner than a process starts.
MIN_EPOCH_BYTES_FOR_PROCESSES = 2**24
# Small batches cost more in calls than in copying, so several are gathered as one group.
# Workers gain from larger groups, since each handing over has a fixed cost.
_GROUP_BYTES, _WORKERS_GROUP_BYTES = 2**22, 2**24
_MAX_GROUP_SIZE = 16
_MIN_GROUPS_PER_BUFFER = 16
_MAX_THREADS, _MAX_PROCESSES = 16, 32
_MAX_PREFETCHED_BYTES = 2**31
# Each group is shared out among all processes, so a few groups keep any number of them busy.
_GROUPS_AHEAD_OF_PROCESSES = 3


@dataclass(frozen=True)
class Staffing:
    processes: int
    threads: int
    group_size: int
    """In batches."""
    groups_ahead: int
    """How many are worked on besides the one that is being handed over."""

    @classmethod
    def choose(
        cls,
        sampler: Sampler,
        batch_size: int,
        workers: int | None,
        *,
        buffer_bytes: int | None,
        is_copied_ahead: bool,
        reads_rows: bool,
    ) -> Self:
        """`is_copied_ahead` is for an accelerator. Without `reads_rows`, others do the reading."""
        plan = sampler.plan(NO_SAMPLES)
        sizes = {key: field.step_bytes * batch_size for key, field in plan.layout.items()}
        encoded = encoded_fields(plan) if reads_rows else set()
        decoded_bytes = len(sampler) * sum(values.field.step_bytes for values in encoded)
        cores = cores_of_this_rank()
        spare_cores = cores - 1 if cores > 2 else cores
        processes = workers if encoded else 0
        if processes is None:
            is_worth_it = decoded_bytes >= MIN_EPOCH_BYTES_FOR_PROCESSES
            processes = min(spare_cores, _MAX_PROCESSES) if is_worth_it else 0
        copied = dict(sizes)
        for key, rows, _, _ in plan.reads if processes and not buffer_bytes else ():
            copied[key] *= rows.values not in encoded
        threads = max(_threads_for(copied, spare_cores, bool(buffer_bytes)), int(is_copied_ahead))
        if workers is not None:
            threads = min(threads, workers) if processes else workers
        group_bytes = _WORKERS_GROUP_BYTES if threads or processes else _GROUP_BYTES
        if buffer_bytes:  # the groups that are under way hold on to their rows
            group_bytes = min(group_bytes, buffer_bytes // _MIN_GROUPS_PER_BUFFER)
        group_size = max(1, min(_MAX_GROUP_SIZE, group_bytes // sum(sizes.values())))
        ahead = min(processes + 1, _GROUPS_AHEAD_OF_PROCESSES) if processes else threads
        return cls(processes, threads, group_size, ahead)

    def encoded(self, sampler: Sampler) -> set[Values]:
        """The fields that are for the processes."""
        return encoded_fields(sampler.plan(NO_SAMPLES)) if self.processes else set()


def encoded_fields(plan: Plan) -> set[Values]:
    return {
        values
        for rows, _ in plan.rows()
        if rows.name in rows.episodes.fields  # final observations are too few to matter
        and isinstance(values := rows.values, StoredValues)
        and values.needs_decoding(rows.episodes.locations(slice(None))[0])
    }


def _threads_for(sizes: dict[str, int], cores: int, has_buffer: bool) -> int:
    total, frames = sum(sizes.values()), sum(sizes[key] for key in sizes if is_frames(key))
    if total < _THREADED_BATCH_BYTES and frames < _THREADED_FRAME_BYTES and not has_buffer:
        return 0
    return max(1, min(cores, _MAX_THREADS, _MAX_PREFETCHED_BYTES // total))
