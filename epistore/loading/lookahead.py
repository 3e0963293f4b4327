"""Filling a shuffle buffer ahead of need, by looking at the batches to come.

Small batches are gathered in groups, and here a group counts as one batch.
"""

import math
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from epistore.core.machine import usable_cores
from epistore.core.slots import StoredValues, Values
from epistore.loading.shuffle_buffer import ShuffleBuffer, Wanted
from epistore.loading.threads import succeeds, threads_for_one_loop
from epistore.sampling.lane_choice import LaneChoice, is_buffered, row_keys
from epistore.sampling.lanes import Lanes
from epistore.sampling.sampler import Draw, Sampler
from epistore.sampling.schedule import PlannedBatch, concatenated

T = TypeVar("T")
Group = list[PlannedBatch]
Through = Callable[[Values], Values]

# Fetches are announced for this many batches at a time, since each announcement has a fixed cost.
_ANNOUNCED_TOGETHER = 4
_MAX_THREADS = 32


class Reach(NamedTuple):
    """How far to look, in batches."""

    life: int
    """From the first sample of a run to its last."""
    lead: int
    """How much sooner than its first sample a run may be loaded."""
    run: int
    """For an order without runs of its own, so many neighbouring indices count as one."""
    holds_everything: bool
    threads: int


def reach_of(
    choice: LaneChoice, lanes: Lanes | None, batch_size: int, world_size: int, threads: int | None
) -> Reach:
    threads = min(usable_cores(), _MAX_THREADS) if threads is None else threads
    count, run, _ = lanes or Lanes(1, choice.good_run)
    life = math.ceil(run * count / (batch_size * world_size)) + 1
    lead = max(life // 2, math.ceil(2 * threads * run / batch_size), _ANNOUNCED_TOGETHER)
    return Reach(
        0 if choice.holds_everything else life, lead, run, choice.holds_everything, threads
    )


class _Sample(NamedTuple):
    batch: int
    number: int
    epoch: int


class Lookahead:
    """Serves one loop. It takes the buffer over from the one before, which then reads without."""

    def __init__(
        self, sampler: Sampler, size: int, reach: Reach, before: "Lookahead | None"
    ) -> None:
        self._sampler, self._reach = sampler, reach
        self._process = os.getpid()
        earlier = None if before is None else before.hand_over(sampler)
        self._buffer: ShuffleBuffer | None = earlier or ShuffleBuffer(size)
        self._waiting: OrderedDict[int, list[_Sample]] = OrderedDict()
        """The runs that are not loaded yet, in the order of their first samples."""
        self._kept: set[int] = set()
        self._gathering: deque[tuple[int, Future[Any]]] = deque()
        self._seed = 0

    def run(
        self, groups: Iterator[Group], gather: Callable[[Group, Through | None], Future[T]]
    ) -> Generator[Future[T], None, None]:
        """Starts the gathering of each group, once its rows are on their way."""
        numbered = enumerate(groups)
        coming: deque[tuple[int, Group]] = deque()
        horizon = 1 + self._reach.life + self._reach.lead
        with threads_for_one_loop(self._reach.threads) as loaders:
            while True:
                while len(coming) < horizon:
                    together = _ANNOUNCED_TOGETHER if self._reach.lead else 1
                    if not (new := list(islice(numbered, together))):
                        break
                    self._look_at(new)
                    coming += new
                if not coming:
                    return
                batch, group = coming.popleft()
                if self._buffer is None:
                    yield gather(group, None)
                    continue
                self._load(self._buffer, batch, loaders)
                future = gather(group, partial(self._buffer.values_for, batch))
                self._gathering.append((batch, future))
                yield future

    def hand_over(self, sampler: Sampler) -> ShuffleBuffer | None:
        buffer, self._buffer = self._buffer, None
        # In a forked child, the threads that were filling the buffer do not exist.
        if buffer is None or sampler is not self._sampler or self._process != os.getpid():
            return None
        while self._gathering:
            succeeds(self._gathering.pop()[1])
        buffer.start_over()
        return buffer

    def _look_at(self, groups: list[tuple[int, Group]]) -> None:
        """Sort the samples into their runs, and have the store fetch what new runs will need."""
        if self._buffer is None:
            return
        draws = []
        for batch, group in groups:
            for plan in group:
                draw, firsts = plan.draw, []
                has_runs = plan.picks.runs is not None and not self._reach.holds_everything
                runs = plan.picks.runs if has_runs else draw.indices // self._reach.run
                rows = np.broadcast_arrays(runs, draw.indices, draw.epochs)  # type: ignore[arg-type]
                for at, (run, index, epoch) in enumerate(np.transpose(rows).tolist()):
                    if run not in self._kept:
                        samples = self._waiting.setdefault(run, [])
                        firsts += [] if samples else [at]
                        samples.append(_Sample(batch, index, epoch))
                draws += [draw.only(np.array(firsts))] if firsts else []
                self._seed = draw.seed
        for values, slots, _ in self._sampler.needs(concatenated(draws)) if draws else ():
            if isinstance(values, StoredValues):
                values.will_need(slots)

    def _load(self, buffer: ShuffleBuffer, batch: int, loaders: Executor) -> None:
        """Load runs in the order of need, as far as there is room."""
        while self._gathering and self._gathering[0][1].done():
            buffer.release(self._gathering.popleft()[0])
        while self._waiting:
            run, samples = next(iter(self._waiting.items()))
            if samples[0].batch > batch + self._reach.lead:
                return
            wanted = self._wanted(run, [sample for sample in samples if sample.batch >= batch])
            while not buffer.load(wanted, loaders):
                if samples[0].batch > batch:
                    return
                if not self._gathering:  # it does not fit, and its batch reads from the store
                    break
                succeeds(self._gathering[0][1])
                buffer.release(self._gathering.popleft()[0])
            else:
                samples = []
            del self._waiting[run]
            if self._reach.holds_everything:
                self._kept.add(run)
            elif later := [sample for sample in samples if sample.batch > batch]:
                self._waiting[run] = later

    def _wanted(self, run: int, samples: list[_Sample]) -> Wanted:
        if not samples:
            return {}
        untils, indices, epochs = np.array(samples).T
        if self._reach.holds_everything:
            first = run * self._reach.run
            indices = np.arange(first, min(first + self._reach.run, len(self._sampler)))
            untils, epochs = np.full(len(indices), math.inf), np.full(len(indices), epochs[0])
        wanted: defaultdict[Values, dict[int, float]] = defaultdict(dict)
        for values, slots, owners in self._sampler.needs(Draw(indices, epochs, self._seed)):
            if isinstance(values, StoredValues) and is_buffered(values.field):
                rows, own = wanted[values], untils if owners is None else untils[owners]
                for keys, until in zip(row_keys(slots).tolist(), own.tolist(), strict=True):
                    for key in keys:
                        if key >= 0 and rows.get(key, -1) < until:
                            rows[key] = until
        return wanted
