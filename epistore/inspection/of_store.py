"""Inspecting a store: a field at a time, and by default a sample of each that is large."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from epistore.core.fields import FINAL, MASKS
from epistore.core.hashing import scramble, shuffled
from epistore.core.progress import Progress
from epistore.core.rows import Array
from epistore.format.codecs import VIDEO
from epistore.format.column import Column
from epistore.format.part import ATTRS
from epistore.ingesting.summary import keyframe_notes
from epistore.inspection.blocks import in_blocks, read_blocks
from epistore.inspection.cameras import SAMPLE_FRAMES, steps_to_check
from epistore.inspection.description import describe
from epistore.inspection.duplicates import Fingerprint, identifying_fields, is_leak, min_length
from epistore.inspection.findings import Findings
from epistore.reading.cached.snapshot import CachedSnapshot
from epistore.reading.view import View, episodes_of

# Without --all, at most this much is read of each field, and as much again to confirm duplicates.
BUDGET_BYTES = 2**30
# Of a store on a server, at most this much is fetched for each of those.
FETCH_BYTES = 2**25
# Fixed costs, as the bytes that could be read in the same time: of locating one step, and of
# starting to read one episode on its own.
_STEP_COST = 128
_EPISODE_COST = 2**18
# Each frame of video that is decoded counts this many times, as it is slower than a copy.
_VIDEO_COST = 2


@np.errstate(all="ignore")
def inspect_store(
    store: View, everything: bool, progress: Progress, with_list: bool = False
) -> dict[str, Any]:
    findings = Findings(store.fields)
    # This opens every column. On a server it does so for many parts at once.
    description = describe(store)
    episodes_of(store).snapshot.each_part(lambda part: part.column(ATTRS))
    for attrs in episodes_of(store).all_attrs():
        findings.add_attrs(attrs)
    budget = math.inf if everything else BUDGET_BYTES
    lengths, order = store.seq_lengths, shuffled(len(store), 0)
    names = [*findings.values, *findings.cameras]
    for number, name in enumerate(names):
        if name in findings.cameras:
            costs = _sample_costs(store, name)
        else:
            costs = lengths * (store.fields[name].step_bytes + _STEP_COST)
        costs = np.maximum(costs, _fetch_costs(store, name))
        is_listed = with_list and name == "rewards"  # the list has the return of every episode
        sample = np.sort(order[: _affordable(costs[order], math.inf if is_listed else budget)])
        if name in findings.cameras:
            passed = _check_camera(store, findings, name, sample, everything)
        else:
            passed = _check_values(store, findings, name, sample)
        for count in passed:
            done = (number + count / len(sample)) / (len(names) + 1)
            progress(done, int(done * len(store)))
    suspects = _Suspects(store, everything)
    confirmed = suspects.worth_confirming(findings, budget)
    for count, episode in enumerate(confirmed):
        findings.digests[episode] = suspects.digest(episode)
        done = (len(names) + count / len(confirmed)) / (len(names) + 1)
        progress(done, int(done * len(store)))
    unconfirmed = sum(map(len, suspects.groups)) - len(confirmed)
    masked = sum(part.masked for part in episodes_of(store).snapshot.record.parts)
    notes = keyframe_notes({name: _columns(store, name) for name in findings.cameras})
    report = findings.report(description | {"notes": notes}, lengths, masked, unconfirmed)
    return report | ({"episode_list": findings.episode_list(lengths)} if with_list else {})


def _affordable(costs: Array, budget: float) -> int:
    """How many items, taken in order, fit in the budget. At least one is always taken."""
    return max(1, int(np.count_nonzero(np.cumsum(costs) <= budget)))


def _check_values(store: View, findings: Findings, name: str, sample: Array) -> Iterator[int]:
    """Yields how many episodes of the sample are done, as `_check_camera` does."""
    episodes = episodes_of(store)
    for positions, values, valid in episodes.only(sample).scan(name):
        findings.add_steps(name, sample[positions], values, valid)
        yield int(positions[-1])
    if name in findings.finals:
        ended = sample[episodes.has_final(name)[sample]]
        for some in in_blocks(ended, store.fields[name].step_bytes):
            finals = episodes.take(f"{FINAL}/{name}", episodes.final_slots(some))
            findings.finals[name].add(some, finals[:, 0])


def _check_camera(
    store: View, findings: Findings, name: str, sample: Array, everything: bool
) -> Iterator[int]:
    for count, episode in enumerate(sample.tolist()):
        steps = steps_to_check(store.read(episode, fields=())[MASKS], everything)
        findings.cameras[name].add(
            episode, chain.from_iterable(read_blocks(store, episode, name, steps))
        )
        yield count


def _sample_costs(store: View, name: str) -> Array:
    """For each episode, the cost in bytes of reading a sample of a camera's frames."""
    snapshot, lengths = episodes_of(store).snapshot, store.seq_lengths
    columns = _columns(store, name)
    lead_ins = np.array([column.lead_in for column in columns])[snapshot.part_of]
    weights = np.array([_VIDEO_COST if c.codec is VIDEO else 1 for c in columns])[snapshot.part_of]
    frames = np.minimum(lengths, SAMPLE_FRAMES * (1 + lead_ins))
    costs: Array = frames * weights * store.fields[name].step_bytes + _EPISODE_COST
    return costs


def _fetch_costs(store: View, name: str) -> Array:
    """For each episode, what fetching a field of it takes from `BUDGET_BYTES`. On disk, nothing.

    An episode's field is fetched whole, and small ones come with their neighbours'.
    """
    snapshot = episodes_of(store).snapshot
    columns = _columns(store, name) if isinstance(snapshot, CachedSnapshot) else []
    if sum(column.size for column in columns) <= FETCH_BYTES:
        return np.zeros(len(store))
    step_bytes = np.array([column.size / column.rows for column in columns])[snapshot.part_of]
    fetched: Array = np.maximum(store.seq_lengths * step_bytes, _EPISODE_COST)
    return fetched * (BUDGET_BYTES / FETCH_BYTES)


def _columns(store: View, name: str) -> list[Column]:
    return episodes_of(store).snapshot.each_part(lambda part: part.column(name))


class _Suspects:
    """The episodes whose stored checksums agree. Among many, some of those agree by chance."""

    def __init__(self, store: View, everything: bool) -> None:
        self._store = store
        self._names = identifying_fields(store.fields)
        self._snapshot = episodes_of(store).snapshot
        parts = self._snapshot.parts
        # A checksum is of the stored bytes, so it says nothing across codecs.
        summed = [n for n in self._names if len({c.codec.name for c in _columns(store, n)}) == 1]
        # If the checksums of a camera agree, comparing a few of its frames rules out chance.
        self._sampled = [] if everything else [n for n in summed if len(store.fields[n].shape) == 3]
        self.groups = self._agreeing([MASKS, *summed]) if parts and self._names else []

    def worth_confirming(self, findings: Findings, budget: float) -> list[int]:
        """The suspects to compare by value: as many as fit in the budget, and at least two.

        Those that would be a leak between splits come first.
        """
        groups = sorted(self.groups, key=lambda g: not is_leak(findings.splits[e] for e in g))
        episodes = np.fromiter(chain.from_iterable(groups), np.int64)
        lengths = self._store.seq_lengths[episodes]
        costs = np.full(len(episodes), _EPISODE_COST, float)
        for name in self._names:
            costs += _fetch_costs(self._store, name)[episodes]
            if name in self._sampled:
                costs += _sample_costs(self._store, name)[episodes] - _EPISODE_COST
            else:
                costs += lengths * self._store.fields[name].step_bytes
        affordable: list[int] = episodes[: max(2, _affordable(costs, budget))].tolist()
        return affordable

    def digest(self, episode: int) -> bytes:
        masks = self._store.read(episode, fields=())[MASKS]
        fingerprint = Fingerprint(masks)
        for name in self._names:
            steps = steps_to_check(np.ones_like(masks), name not in self._sampled)
            for block in read_blocks(self._store, episode, name, steps):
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
