"""Checking for episodes that are there twice, and for splits that share one."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations
from typing import Any

import numpy as np

from epistore.core.errors import some_of
from epistore.core.fields import Field, in_group, is_frames
from epistore.core.rows import Array, as_bytes
from epistore.format.disk import Bytes
from epistore.inspection.finding import Finding, severity, warning
from epistore.inspection.roles import is_identifier, is_observed
from epistore.inspection.wording import numbered

Splits = frozenset[str]

_TRAINING = frozenset({"train", "training"})
_HELD_OUT = frozenset({"val", "valid", "validation", "test", "eval"})


def identifying_fields(fields: Mapping[str, Field]) -> list[str]:
    """The fields that tell episodes apart: observations and actions.

    Copies of an episode may differ in ids, labels and attrs.
    """
    kinds = ("array", "ragged")
    names = [n for n, field in fields.items() if field.kind in kinds and not is_identifier(n)]
    if any(map(is_observed, names)):
        return [name for name in names if is_observed(name) or in_group(name, "actions")]
    return names  # the observations go by some other name, and actions alone may agree by chance


def min_length(names: Sequence[str]) -> int:
    """The fewest steps of a duplicate. Without frames, single steps are often equal by chance."""
    return 1 if any(map(is_frames, names)) else 2


class EpisodeDigest:
    """A digest of one episode's masks and values."""

    def __init__(self, masks: Array) -> None:
        self._hashes = {"": hashlib.sha256(masks.tobytes())}

    def add(self, name: str, values: Bytes) -> None:
        if isinstance(values, np.ndarray) and values.dtype.hasobject:  # a ragged field
            for cell in values:
                self.add(name, repr(cell.shape).encode() + cell.tobytes())
            return
        data = values if isinstance(values, bytes) else as_bytes(values).data
        self._hashes.setdefault(name, hashlib.sha256()).update(data)

    def digest(self) -> bytes:
        # A source's episodes need not list their fields in one order.
        digests = (self._hashes[name].digest() for name in sorted(self._hashes))
        return hashlib.sha256(b"".join(digests)).digest()[:16]


def is_leak(splits: Iterable[Splits]) -> bool:
    """Whether equal episodes in these splits are a leak, as between training and validation.

    Sharing a split is no leak otherwise, since subsets such as "20_percent" are meant to overlap.
    """
    tagged = set(splits) - {frozenset()}
    names = {name.lower() for name in chain.from_iterable(tagged)}
    if names & _TRAINING and names & _HELD_OUT:
        return True
    return any(one.isdisjoint(other) for one, other in combinations(tagged, 2))


class Copies:
    """The groups of equal episodes.

    An episode without a digest equals no other, but may itself be tagged with two splits.
    """

    def __init__(self, digests: Mapping[int, bytes], splits: Sequence[Splits]) -> None:
        self._splits = splits
        by_digest: defaultdict[bytes, list[int]] = defaultdict(list)
        for episode in sorted(digests):
            by_digest[digests[episode]].append(episode)
        self._leaks: list[list[int]] = []
        self._repeats: list[list[int]] = []
        for group in by_digest.values():
            if len(group) > 1:
                (self._leaks if is_leak(splits[e] for e in group) else self._repeats).append(group)
        leaky = {tags for tags in set(splits) if is_leak([tags])}
        grouped = set(chain.from_iterable(self._leaks))
        self._leaks += [[e] for e, tags in enumerate(splits) if tags in leaky and e not in grouped]

    def findings(self, lengths: Sequence[int], rejected: Container[int]) -> Iterator[Finding]:
        """A finding for each copy but one, so that rejecting by this kind keeps that one."""
        for kind, groups in (("split_leak", self._leaks), ("duplicate", self._repeats)):
            for group in groups:
                kept = next((episode for episode in group if episode not in rejected), group[0])
                splits = self._split_names(group) if kind == "split_leak" else ""
                for episode in group:
                    if episode != kept:
                        but = f", and the two are in the splits {splits}" if splits else ""
                        message = f"It is a copy of episode {kept}{but}."
                    elif is_leak([self._splits[episode]]):
                        message = f"It is in each of the splits {self._split_names([episode])}."
                    else:
                        continue
                    yield Finding(kind, episode, 0, lengths[episode], message, severity(kind))

    def warnings(self) -> Iterator[dict[str, Any]]:
        if leaks := self._leaks:
            episodes = list(chain.from_iterable(leaks))
            names = self._split_names(episodes)
            count = "1 episode is" if len(leaks) == 1 else f"{len(leaks):,} episodes are each"
            message = f"{count} in more than one of the splits {names}: {_listed(leaks)}."
            yield warning("split_leak", message, episodes=episodes, groups=leaks)
        if repeats := self._repeats:
            episodes = list(chain.from_iterable(repeats))
            extra = len(episodes) - len(repeats)
            count = "1 episode repeats" if extra == 1 else f"{extra:,} episodes repeat"
            message = f"{count} an earlier one: {_listed(repeats)}."
            yield warning("duplicate", message, episodes=episodes, groups=repeats)

    def _split_names(self, episodes: Iterable[int]) -> str:
        return some_of(map(repr, sorted({name for e in episodes for name in self._splits[e]})))


def _listed(groups: Sequence[Sequence[int]]) -> str:
    return some_of(
        " = ".join(map(str, group)) if len(group) <= 4 else f"({numbered('episode', group)})"
        for group in groups
    )
