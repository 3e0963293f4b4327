"""Checking for episodes that are there twice, and for splits that share one."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations

from epistore.core.errors import some_of
from epistore.core.fields import Field, in_group, is_frames
from epistore.core.rows import Array, as_bytes
from epistore.format.disk import Bytes
from epistore.inspection.fault import Fault
from epistore.inspection.roles import is_identifier, is_observed
from epistore.inspection.wording import numbered

Splits = frozenset[str]

_TRAINING = frozenset({"train", "training"})
_HELD_OUT = frozenset({"val", "valid", "validation", "test", "eval"})


def identifying_fields(fields: Mapping[str, Field]) -> list[str]:
    """The fields that tell episodes apart: observations and actions.

    Copies of an episode may differ in ids, labels and attrs.
    """
    names = [n for n, field in fields.items() if field.kind == "array" and not is_identifier(n)]
    if any(map(is_observed, names)):
        return [name for name in names if is_observed(name) or in_group(name, "actions")]
    return names  # the observations go by some other name, and actions alone may agree by chance


def min_length(names: Sequence[str]) -> int:
    """The fewest steps of a duplicate. Without frames, single steps are often equal by chance."""
    return 1 if any(map(is_frames, names)) else 2


class Fingerprint:
    """A digest of one episode's masks and values."""

    def __init__(self, masks: Array) -> None:
        self._hashes = {"": hashlib.sha256(masks.tobytes())}

    def add(self, name: str, values: Bytes) -> None:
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


def duplicate_faults(digests: Mapping[int, bytes], splits: Sequence[Splits]) -> Iterator[Fault]:
    """An episode without a digest equals no other, but may itself be tagged with two splits."""
    by_digest: defaultdict[bytes, list[int]] = defaultdict(list)
    for episode in sorted(digests):
        by_digest[digests[episode]].append(episode)
    twins = [group for group in by_digest.values() if len(group) > 1]
    leaks: list[list[int]] = []
    repeats: list[list[int]] = []
    for group in twins:
        (leaks if is_leak(splits[episode] for episode in group) else repeats).append(group)
    leaky = {tags for tags in set(splits) if is_leak([tags])}
    grouped = set(chain.from_iterable(leaks))
    leaks += [[e] for e, tags in enumerate(splits) if tags in leaky and e not in grouped]
    if leaks:
        episodes = sorted(chain.from_iterable(leaks))
        names = some_of(map(repr, sorted({name for e in episodes for name in splits[e]})))
        count = "1 episode is" if len(leaks) == 1 else f"{len(leaks):,} episodes are each"
        message = f"{count} in more than one of the splits {names}: {_listed(leaks)}."
        yield Fault("split_leak", message, episodes=episodes, groups=leaks)
    if repeats:
        episodes = sorted(chain.from_iterable(repeats))
        extra = len(episodes) - len(repeats)
        count = "1 episode repeats" if extra == 1 else f"{extra:,} episodes repeat"
        message = f"{count} an earlier one: {_listed(repeats)}."
        yield Fault("duplicate", message, episodes=episodes, groups=repeats)


def _listed(groups: Sequence[Sequence[int]]) -> str:
    return some_of(
        " = ".join(map(str, group)) if len(group) <= 4 else f"({numbered('episode', group)})"
        for group in groups
    )
