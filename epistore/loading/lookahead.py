"""Filling a shuffle buffer ahead of need, from the plans of the batches to come.

A run is some neighbouring samples that share frames (see `sampling.lanes`). Its rows are loaded
together before its first sample is due, and each row is dropped after the last batch that needs it.
Small batches are planned in groups, and here a group counts as one batch.
"""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from epistore.core.rows import Array
from epistore.core.slots import Slots, StoredValues, positions_or_all
from epistore.loading.ordering import Ordering
from epistore.loading.shuffle_buffer import ShuffleBuffer
from epistore.loading.workers import Parallelism, Workers
from epistore.reading.field_reader import FieldReader
from epistore.sampling.lane_choice import is_buffered
from epistore.sampling.lanes import Lanes
from epistore.sampling.plan import Plan
from epistore.sampling.sampler import Draw, Sampler
from epistore.sampling.schedule import ScheduledBatch

_MIN_LEAD = 4


class BatchGroup(NamedTuple):
    """Some consecutive batches, which are planned and gathered as one."""

    number: int
    batches: list[ScheduledBatch]
    draw: Draw
    plan: Plan


class LookaheadSettings(NamedTuple):
    """The size of a shuffle buffer, and how far to look ahead for it."""

    buffer_bytes: int
    span: int
    """How many batches lie between a run's first sample and its last."""
    lead: int
    """How many batches before its first sample a run may be loaded."""
    run: int
    """The samples in a run. If the order has no runs, so many neighbouring indices make one."""
    holds_everything: bool


def lookahead_settings(
    ordering: Ordering, lanes: Lanes | None, parallelism: Parallelism, world_size: int
) -> LookaheadSettings | None:
    """The settings for a loader's shuffle buffer, or None if it has none to fill."""
    if (choice := ordering.lane_choice) is None or ordering.buffer_room is None:
        return None
    count, run, _ = lanes or Lanes(1, choice.good_run)
    samples, workers = (
        ordering.batch_size * parallelism.group_size,
        parallelism.processes or parallelism.threads,
    )
    span = math.ceil(run * count / (samples * world_size)) + 1
    lead = max(span // 2, math.ceil(2 * workers * run / samples), _MIN_LEAD)
    span = 0 if choice.holds_everything else span
    return LookaheadSettings(ordering.buffer_room, span, lead, run, choice.holds_everything)


@dataclass
class _WaitingRun:
    """The rows of a run that is not loaded yet, and the first batch that needs any of them."""

    first_batch: int
    rows: defaultdict[StoredValues, dict[int, float]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """For each field, the keys of its rows, and the last batch that needs each."""


class Lookahead:
    """Fills the shuffle buffer for one loop. If a later loop takes it, this one goes on without."""

    def __init__(
        self, sampler: Sampler, buffer: ShuffleBuffer, settings: LookaheadSettings
    ) -> None:
        self.buffer: ShuffleBuffer | None = buffer
        self._sampler, self._settings = sampler, settings
        self._waiting: OrderedDict[int, _WaitingRun] = OrderedDict()
        """The runs that are not loaded yet, in the order of their first samples."""
        self._seen_runs: set[int] = set()
        """In a buffer that holds everything, the runs that were planned already."""

    def hand_over(self) -> ShuffleBuffer | None:
        """Give the buffer up to the next loop."""
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.start_over()
        return buffer

    def planned_ahead(self, groups: Iterator[BatchGroup]) -> Iterator[BatchGroup]:
        """Pass the groups on, looking so far ahead that all of a run is known when it loads."""
        span, lead = self._settings.span, self._settings.lead
        coming: deque[tuple[BatchGroup, list[tuple[StoredValues, Slots]]]] = deque()
        announced = 0
        while True:
            coming += (
                (g, self._add_to_runs(g)) for g in islice(groups, 1 + span + lead - len(coming))
            )
            # Fetching starts `lead` batches ahead. Any sooner, and what is fetched would push
            # what is still in use out of the cache.
            for _, first_reads in islice(coming, announced, 1 + lead):
                for values, slots in first_reads:
                    values.will_need(slots)
                announced += 1
            if not coming:
                return
            announced -= 1
            yield coming.popleft()[0]

    def load(self, batch: int, workers: Workers, can_wait: bool) -> bool:
        """Load runs in the order of need, as far as there is room and the workers can take them.

        Returns False if this batch's own rows lack room and `can_wait` says that earlier batches
        are still under way, which will free some.
        """
        if (buffer := self.buffer) is None:
            return True
        # If this is interrupted, the buffer is half updated and must not reach the next loop.
        self.buffer = None
        is_ready, without_room = True, {}
        while self._waiting:
            number, run = next(iter(self._waiting.items()))
            if run.first_batch > batch + (0 if workers.are_busy else self._settings.lead):
                break
            if not buffer.hold(run.rows, workers):
                if run.first_batch > batch or can_wait:
                    is_ready = run.first_batch > batch
                    break
                without_room[number] = run  # so this batch reads its rows from the store
            del self._waiting[number]
        for number, run in without_room.items():
            self._wait_again(number, run, batch)
        buffer.start_reading(workers)
        self.buffer = buffer
        return is_ready

    def _wait_again(self, number: int, run: _WaitingRun, batch: int) -> None:
        """A run that found no room tries again at the next batch, with the rows still needed."""
        later = _WaitingRun(batch + 1)
        for values, last_batches in run.rows.items():
            later.rows[values] = {key: last for key, last in last_batches.items() if last > batch}
        if any(later.rows.values()) and not self._settings.holds_everything:
            self._waiting[number] = later
            self._waiting.move_to_end(number, last=False)

    def _add_to_runs(self, group: BatchGroup) -> list[tuple[StoredValues, Slots]]:
        """Add each sample's rows to its run. Returns what the first samples of new runs read."""
        plan, last_batch, runs = group.plan, float(group.number), self._runs_of(group)
        if self._settings.holds_everything:
            (plan, runs), last_batch = self._whole_runs(runs, group.draw), math.inf
        is_first = np.zeros(len(runs), bool)
        for sample, number in enumerate(runs.tolist()):
            if number not in self._waiting:
                self._waiting[number], is_first[sample] = _WaitingRun(group.number), True
        first_reads: list[tuple[StoredValues, Slots]] = []
        for rows, samples in plan.rows():
            if rows.is_near_anchor and isinstance(values := rows.values, FieldReader):
                own = positions_or_all(samples)
                first_reads.append((values, rows.slots.only(np.flatnonzero(is_first[own]))))
                if is_buffered(values.field):
                    for number, keys in zip(runs[own].tolist(), rows.slots.keys().tolist()):  # noqa: B905
                        self._waiting[number].rows[values].update(dict.fromkeys(keys, last_batch))
        return first_reads

    def _runs_of(self, group: BatchGroup) -> Array:
        """The number of each sample's run."""
        runs = [batch.picks.runs for batch in group.batches if batch.picks.runs is not None]
        if len(runs) == len(group.batches) and not self._settings.holds_everything:
            return np.concatenate(runs)
        numbers: Array = group.draw.indices // self._settings.run
        return numbers

    def _whole_runs(self, runs: Array, draw: Draw) -> tuple[Plan, Array]:
        """A plan of all samples of those runs that are new, and the run of each of its samples.

        In a full shuffle, a run's other samples may come much later than its first.
        """
        new = [number for number in dict.fromkeys(runs.tolist()) if number not in self._seen_runs]
        self._seen_runs.update(new)
        length = self._settings.run
        indices = (np.array(new, np.int64)[:, None] * length + np.arange(length)).reshape(-1)
        indices = indices[indices < len(self._sampler)]
        epoch = int(np.min(draw.epochs))
        return self._sampler.plan(Draw(indices, epoch, draw.seed)), indices // length
