"""Surveying a store: a field at a time, and by default a sample of each that is large."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from epistore.core.fields import FINAL, MASKS
from epistore.core.hashing import scramble, shuffled
from epistore.core.progress import Progress
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.inspection.cameras import SAMPLE_FRAMES, steps_to_check
from epistore.inspection.description import describe
from epistore.inspection.duplicates import Fingerprint, identifying_fields, is_leak, min_length
from epistore.inspection.survey import Survey
from epistore.reading.view import View, episodes_of

# What is read by default of each field, and again to confirm duplicates.
BUDGET_BYTES = 2**30
# Finding a step, or an episode that is read on its own, takes about as long as reading so much.
_STEP_COST = 128
_EPISODE_COST = 2**18


@np.errstate(all="ignore")
def inspect_store(store: View, everything: bool, progress: Progress) -> dict[str, Any]:
    survey = Survey(store.fields)
    for attrs in episodes_of(store).all_attrs():
        survey.add_attrs(attrs)
    budget = math.inf if everything else BUDGET_BYTES
    lengths, order = store.seq_lengths, shuffled(len(store), 0)
    names = [*survey.values, *survey.cameras]
    for number, name in enumerate(names):
        step_bytes = store.fields[name].step_bytes
        if name in survey.cameras:
            costs = np.minimum(lengths, SAMPLE_FRAMES) * step_bytes + _EPISODE_COST
        else:
            costs = lengths * (step_bytes + _STEP_COST)
        sample = np.sort(order[: _affordable(costs[order], budget)])
        if name in survey.cameras:
            passed = _check_camera(store, survey, name, sample, everything)
        else:
            passed = _check_values(store, survey, name, sample)
        for count in passed:
            done = (number + count / len(sample)) / (len(names) + 1)
            progress(done, int(done * len(store)))
    suspects = _Suspects(store, everything)
    confirmed = suspects.worth_confirming(survey, budget)
    for count, episode in enumerate(confirmed):
        survey.digests[episode] = suspects.digest(episode)
        done = (len(names) + count / len(confirmed)) / (len(names) + 1)
        progress(done, int(done * len(store)))
    unconfirmed = sum(map(len, suspects.groups)) - len(confirmed)
    masked = sum(part.masked for part in episodes_of(store).snapshot.record.parts)
    return survey.report(describe(store) | {"notes": []}, lengths, masked, unconfirmed)


def _affordable(costs: Array, budget: float) -> int:
    """How many of the first things the budget pays for. At least one."""
    return max(1, int(np.count_nonzero(np.cumsum(costs) <= budget)))


def _check_values(store: View, survey: Survey, name: str, sample: Array) -> Iterator[int]:
    """Yields how many episodes of the sample are done, as `_check_camera` does."""
    episodes = episodes_of(store)
    for positions, values, valid in episodes.only(sample).scan(name):
        survey.add_steps(name, sample[positions], values, valid)
        yield int(positions[-1])
    if name in survey.finals:
        ended = sample[episodes.has_final(name)[sample]]
        for some in _in_blocks(ended, store.fields[name].step_bytes):
            finals = episodes.take(f"{FINAL}/{name}", episodes.final_slots(some))
            survey.finals[name].add(some, finals[:, 0])


def _check_camera(
    store: View, survey: Survey, name: str, sample: Array, everything: bool
) -> Iterator[int]:
    for count, episode in enumerate(sample.tolist()):
        steps = steps_to_check(store.read(episode, fields=())[MASKS], everything)
        survey.cameras[name].add(episode, chain.from_iterable(_read(store, episode, name, steps)))
        yield count


def _read(store: View, episode: int, name: str, steps: Array) -> Iterator[Array]:
    for block in _in_blocks(steps, store.fields[name].step_bytes):
        yield store.read(episode, block, [name])[name]


def _in_blocks(rows: Array, row_bytes: int) -> Iterator[Array]:
    stride = max(1, BLOCK_BYTES // (row_bytes + _STEP_COST))
    return (rows[at : at + stride] for at in range(0, len(rows), stride))


class _Suspects:
    """The episodes whose stored checksums agree. Among many, some of those agree by chance."""

    def __init__(self, store: View, everything: bool) -> None:
        self._store = store
        self._names = identifying_fields(store.fields)
        self._snapshot = episodes_of(store).snapshot
        parts = self._snapshot.parts
        # A checksum is of the stored bytes, so it says nothing across codecs.
        summed = [n for n in self._names if len({p.column(n).codec.name for p in parts}) == 1]
        # Where the checksums of all frames agree, a sample of them rules out chance.
        self._sampled = [] if everything else [n for n in summed if len(store.fields[n].shape) == 3]
        self.groups = self._agreeing([MASKS, *summed]) if parts and self._names else []

    def worth_confirming(self, survey: Survey, budget: float) -> list[int]:
        """As many as the budget pays for, leaks between splits first, and at least one pair."""
        groups = sorted(self.groups, key=lambda g: not is_leak(survey.splits[e] for e in g))
        episodes = np.fromiter(chain.from_iterable(groups), np.int64)
        lengths = self._store.seq_lengths[episodes]
        costs = np.full(len(episodes), _EPISODE_COST)
        for name in self._names:
            steps = np.minimum(lengths, SAMPLE_FRAMES) if name in self._sampled else lengths
            costs += steps * self._store.fields[name].step_bytes
        affordable: list[int] = episodes[: max(2, _affordable(costs, budget))].tolist()
        return affordable

    def digest(self, episode: int) -> bytes:
        masks = self._store.read(episode, fields=())[MASKS]
        fingerprint = Fingerprint(masks)
        for name in self._names:
            steps = steps_to_check(np.ones_like(masks), name not in self._sampled)
            for block in _read(self._store, episode, name, steps):
                fingerprint.add(name, block)
        part, number = self._snapshot.locate(episode)
        for name in self._sampled:
            fingerprint.add(name, part.checksums(name)[number : number + 1])
        return fingerprint.digest()

    def _agreeing(self, names: Sequence[str]) -> list[list[int]]:
        lengths = self._store.seq_lengths
        keys: Array = lengths.astype(np.uint64)
        for name in names:
            keys = scramble(keys, 0) ^ self._snapshot.checksums(name)
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        episodes = np.flatnonzero((counts[inverse] > 1) & (lengths >= min_length(self._names)))
        episodes = episodes[np.argsort(keys[episodes], kind="stable")]
        edges = [*np.flatnonzero(np.diff(inverse[episodes], prepend=-1)).tolist(), len(episodes)]
        return sorted(episodes[start:stop].tolist() for start, stop in pairwise(edges))
