"""Inspecting a store: a cohort at a time, and by default a sample of each large field."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from epistore.core.fields import FINAL, MASKS
from epistore.core.hashing import shuffled
from epistore.core.progress import Progress
from epistore.core.rows import Array
from epistore.ingesting.summary import keyframe_notes
from epistore.inspection import budget
from epistore.inspection.blocks import in_blocks, read_blocks
from epistore.inspection.budget import (
    STEP_COST,
    affordable,
    columns_of,
    fetch_costs,
    frame_costs,
)
from epistore.inspection.checks.cohort import Cohort, Setup
from epistore.inspection.checks.compare import Comparison
from epistore.inspection.checks.footage import Footage, steps_to_check
from epistore.inspection.description import describe
from epistore.inspection.finding import CAMERA_KINDS, KINDS, Finding
from epistore.inspection.roles import is_floats
from epistore.inspection.suspects import Suspects
from epistore.inspection.tally import Tally
from epistore.reading.view import View, episodes_of

# In the progress that is shown, the rest is the search for duplicates.
_SHARE_OF_COHORTS = 0.95


class StoreInspection:
    """`run` gives the findings as they are made. Once it has ended, `report` sums them up."""

    def __init__(
        self, store: View, everything: bool, with_list: bool = False, kinds: Collection[str] = KINDS
    ) -> None:
        """`kinds` are the findings that are wanted. Frames are read only if those need them."""
        self._kinds = set(kinds)
        self._store, self._stored = store, episodes_of(store)
        self._everything, self._with_list = everything, with_list
        self._budget = math.inf if everything else budget.BUDGET_BYTES
        self._tally = Tally(store.fields, store.ids)
        self._unconfirmed = 0
        self._samples: dict[str, Array] = {}
        """By field, whether each episode is in its sample."""
        self._skimmed: set[str] = set()
        """The cameras of which only a few frames of an episode are read."""

    def run(self) -> Iterator[tuple[float, list[Finding]]]:
        """The share of the work that is done, and the new findings. Stop iterating to cancel."""
        store, tally, lengths = self._store, self._tally, self._store.seq_lengths
        for attrs, length in zip(self._stored.all_attrs(), lengths.tolist(), strict=True):
            tally.add_episode(attrs, length)
        yield 0, tally.check_attrs()
        order = shuffled(len(store), 0)
        self._choose_samples(order)
        has_signals = self._in_all(tally.layout.signals)
        is_read = np.logical_or.reduce([has_signals, *self._samples.values()])
        total, done = np.count_nonzero(is_read), 0
        for chosen in (has_signals, is_read & ~has_signals):
            for setup, numbers in tally.layout.cohorts(order[chosen[order]], tally.setups, lengths):
                for count, findings in self._check_cohort(setup, numbers):
                    yield _SHARE_OF_COHORTS * (done + count) / total, findings
                done += len(numbers)
        suspects, digests = Suspects(store, self._everything), {}
        is_wanted = self._kinds & {"duplicate", "split_leak"}
        confirmed = suspects.worth_confirming(tally.splits, self._budget) if is_wanted else []
        for count, episode in enumerate(confirmed):
            digests[episode] = suspects.digest(episode)
            yield _SHARE_OF_COHORTS + (1 - _SHARE_OF_COHORTS) * count / len(confirmed), []
        self._unconfirmed = sum(map(len, suspects.groups)) - len(confirmed)
        yield 1, tally.check_copies(digests)

    def report(self) -> dict[str, Any]:
        store, masked = self._store, 0
        if self._stored.is_whole_store:
            masked = sum(part.masked for part in self._stored.snapshot.record.parts)
        elif self._stored.has_masked_steps:
            masked = sum(int(np.count_nonzero(~self._masks(e))) for e in range(len(store)))
        notes = keyframe_notes(
            {name: columns_of(store, name) for name in self._tally.layout.cameras}
        )
        description = describe(store) | {"notes": notes}
        return self._tally.report(description, masked, self._unconfirmed, self._with_list)

    def _choose_samples(self, order: Array) -> None:
        """Of each field, as many episodes as are affordable from the start of that order."""
        store, layout, lengths = self._store, self._tally.layout, self._store.seq_lengths
        for name in (*self._tally.numbers, *layout.cameras):
            if name not in layout.cameras:
                costs = lengths * (store.fields[name].step_bytes + STEP_COST)
            elif (costs := frame_costs(store, name, skim=False)).sum() > self._budget:
                costs = frame_costs(store, name, skim=True)
                self._skimmed.add(name)
            costs = np.maximum(costs, fetch_costs(store, name))
            is_listed = self._with_list and name == "rewards"  # the list has every return
            self._samples[name] = np.zeros(len(store), bool)
            count = affordable(costs[order], math.inf if is_listed else self._budget)
            self._samples[name][order[:count]] = self._is_needed(name)

    def _is_needed(self, name: str) -> bool:
        if name not in self._tally.layout.cameras or self._kinds & CAMERA_KINDS:
            return True
        return "non_finite" in self._kinds and is_floats(self._store.fields[name])

    def _in_all(self, names: Sequence[str]) -> Array:
        everyone = np.ones(len(self._store), bool)
        chosen: Array = np.logical_and.reduce([everyone, *(self._samples[name] for name in names)])
        return chosen

    def _check_cohort(self, setup: Setup, numbers: Array) -> Iterator[tuple[int, list[Finding]]]:
        """How many of the episodes are done, and the new findings."""
        tally, lengths = self._tally, self._store.seq_lengths[numbers]
        signals, masks = {}, np.ones(lengths.sum(), bool)
        for name in tally.numbers:
            sample = numbers[self._samples[name][numbers]]
            is_kept = name in tally.layout.signals and len(sample) == len(numbers)
            blocks = [block for block in self._check_values(name, sample) if is_kept]
            if blocks:
                signals[name], masks = map(np.concatenate, zip(*blocks, strict=True))
            yield 0, []
        if not signals and self._stored.has_masked_steps:
            masks = np.concatenate([self._masks(episode) for episode in numbers.tolist()])
        comparison = Comparison(Cohort(tally.layout, setup, numbers, lengths, masks, signals))
        yield 0, tally.note(comparison.of_numbers())
        footage: dict[str, dict[int, Footage]] = {name: {} for name in tally.layout.cameras}
        by_episode = np.split(masks, np.cumsum(lengths)) if footage else []
        for count, (episode, valid) in enumerate(zip(numbers.tolist(), by_episode, strict=False)):
            for name in (name for name in footage if self._samples[name][episode]):
                steps = steps_to_check(valid, name not in self._skimmed)
                frames = read_blocks(self._store, episode, name, steps)
                footage[name][episode] = tally.add_frames(name, episode, steps, frames)
                yield count, []
        yield len(numbers), tally.note(comparison.of_cameras(footage))

    def _check_values(self, name: str, sample: Array) -> Iterator[tuple[Array, Array]]:
        """Check a field of some episodes, and give its values and masks in blocks."""
        stored, lengths, done = self._stored, self._store.seq_lengths, 0
        starts = np.cumsum(lengths[sample]) - lengths[sample]
        ends_valid = np.zeros(len(sample), bool)
        for positions, values, valid in stored.only(sample).scan(name):
            steps = np.arange(done, done := done + len(values)) - starts[positions]
            self._tally.add_steps(name, sample[positions], steps, values, valid)
            ends_valid[positions[valid & (steps == lengths[sample][positions] - 1)]] = True
            yield values, valid
        if name in self._tally.finals:
            ended = sample[stored.only(sample).has_final(name) & ends_valid]
            for some in in_blocks(ended, stored.fields[name].step_bytes):
                finals = stored.take(f"{FINAL}/{name}", stored.final_slots(some))
                self._tally.finals[name].add(some, lengths[some] - 1, finals[:, 0])

    def _masks(self, episode: int) -> Array:
        return self._store.read(episode, fields=())[MASKS]


def inspect_store(
    store: View, everything: bool, progress: Progress, with_list: bool = False
) -> dict[str, Any]:
    inspection = StoreInspection(store, everything, with_list)
    for share, _ in inspection.run():
        progress(share, int(share * len(store)))
    return inspection.report()
