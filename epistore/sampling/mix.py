"""The samples of several stores as one dataset, each source at its weight."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from numbers import Real

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT
from epistore.core.rows import Array
from epistore.sampling import identity
from epistore.sampling.episodes import Episodes
from epistore.sampling.joint_layout import JointLayout
from epistore.sampling.placed import PlacedSampler
from epistore.sampling.plan import Assignment, Plan
from epistore.sampling.sampler import Draw, Sampler

_MAX_BATCH_SIZE = 4096


class MixSampler(Sampler):
    """The sampler of `mix`.

    A source's quota is its number of samples in an epoch. Each source takes up that many
    consecutive indices.
    """

    def __init__(
        self,
        sources: Mapping[str, Sampler],
        weights: Mapping[str, float] | None,
        pad_to: Mapping[str, int] | None = None,
        is_exact: bool = False,
    ) -> None:
        self.sources = list(sources.values())
        counts = {name: len(source) for name, source in sources.items()}
        self._quotas = _quotas(counts, weights, is_exact)
        self._weights = None if weights is None else dict(weights)
        self._ends = np.cumsum(self._quotas)
        if any("source" in source.layout for source in self.sources):
            raise UsageError('a mix has its own "source". Return another key from `map`.')
        joint = JointLayout(sources, {} if pad_to is None else pad_to)
        self._pad_to, self._is_exact = dict(pad_to or {}), is_exact
        self.layout = joint.fields | {"source": COUNT}
        self.placed = {
            name: PlacedSampler(source, self.layout, joint.placements(name), number)
            for number, (name, source) in enumerate(sources.items())
        }
        """By its name, each source in the mix's layout."""

    def __len__(self) -> int:
        return int(self._ends[-1])

    def by_source(self, draw: Draw) -> Iterator[tuple[int, Array, Draw]]:
        """For each source in a draw: its number, which samples are its own, and its own draw."""
        owners = self._ends.searchsorted(draw.indices, side="right")
        for number in range(len(self.sources)):
            if len(chosen := np.flatnonzero(owners == number)) or not len(owners):
                yield number, chosen, self._within_source(number, draw.only(chosen))

    def plan(self, draw: Draw) -> Plan:
        plan, placed = Plan(len(draw.indices), self.layout, [], []), list(self.placed.values())
        for number, chosen, own_draw in self.by_source(draw):
            own = placed[number].plan(own_draw)
            for entries, joint in ((own.reads, plan.reads), (own.writes, plan.writes)):
                joint += [
                    Assignment(key, source, chosen if at is None else chosen[at], within)
                    for key, source, at, within in entries
                ]
        return plan

    def _within_source(self, number: int, draw: Draw) -> Draw:
        """From the mix's indices to one source's own.

        A quota holds the whole source some times over, and then some extra samples. The extra ones
        are spread evenly over the source. They shift by one with each epoch, so that in the long
        run every sample is drawn equally often.
        """
        count, quota = len(self.sources[number]), self._quotas[number]
        indices = draw.indices - (self._ends[number] - quota)
        if quota != count:
            extras = quota % count
            extra = indices - (quota - extras)
            spread = extra * count // max(1, extras) + draw.epochs
            indices = np.where(extra < 0, indices, spread) % count
        return draw._replace(indices=indices)

    def episode_ends(self) -> Array:
        ends = []
        for source, quota, end in zip(self.sources, self._quotas, self._ends, strict=True):
            if quota:
                own, (rounds, extras) = source.episode_ends(), divmod(quota, len(source))
                whole = (own + len(source) * np.arange(rounds)[:, None]).reshape(-1)
                spread = -(-own * extras // len(source))
                ends += [end - quota + whole, end - extras + spread]
        return np.concatenate(ends) if ends else np.zeros(0, np.int64)

    def implied_keys(self) -> set[str]:
        return set[str]().union(*(source.implied_keys() for source in self.sources))

    def varies_by_epoch(self) -> bool:
        sources = zip(self.sources, self._quotas, strict=True)
        return any(s.varies_by_epoch() or (quota and quota % len(s)) for s, quota in sources)

    def quotas(self) -> list[int] | None:
        return self._quotas if self._is_exact else None

    def stores(self) -> list[Episodes]:
        return [episodes for source in self.sources for episodes in source.stores()]

    def with_episodes(self, stores: Sequence[Episodes]) -> Sampler:
        sources = zip(self.placed, self.sources, stores, strict=True)  # each reads one store
        changed = {name: source.with_episodes([episodes]) for name, source, episodes in sources}
        return MixSampler(changed, self._weights, self._pad_to, self._is_exact)

    def identity(self) -> bytes:
        sources = [source.identity() for source in self.sources]
        return identity.of_mix(self._quotas, sources, self._is_exact)


def _quotas(
    counts: Mapping[str, int], weights: Mapping[str, float] | None, is_exact: bool
) -> list[int]:
    if weights is None:
        return list(counts.values())
    if not isinstance(weights, Mapping) or weights.keys() != counts.keys():
        raise UsageError(f"weights must be a dict with exactly the keys {list(counts)}.")
    is_valid = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in weights.values())
    if not is_valid or not any(weights.values()):
        raise UsageError(f"weights must be finite, not negative and not all zero, not {weights}.")
    # Through the decimal form, so that 0.3 and 0.7 of 1,000 are exactly 300 and 700.
    shares = {name: Fraction(str(float(weights[name]))) for name in counts}
    for name, count in counts.items():
        if shares[name] and not count:
            raise UsageError(f"the source {name!r} has a weight but no windows. Leave it out.")
    scale = max(counts[name] / share for name, share in shares.items() if share)
    if is_exact and (whole := _in_whole_numbers(list(shares.values()))):
        # Rounded quotas would put an odd batch into each epoch, so the epoch grows a little.
        times = max(-(-count // n) for count, n in zip(counts.values(), whole, strict=True) if n)
        return [n * times for n in whole]
    return [round(share * scale) for share in shares.values()]


def _in_whole_numbers(shares: list[Fraction]) -> list[int] | None:
    """The shares as a ratio, such as [3, 7] for 0.3 and 0.7. None if no batch could hold it."""
    parts = [(share / sum(shares)).limit_denominator(_MAX_BATCH_SIZE) for share in shares]
    total = math.lcm(*(part.denominator for part in parts))
    is_same = sum(parts) == 1 and list(map(bool, parts)) == list(map(bool, shares))
    return [int(part * total) for part in parts] if is_same and total <= _MAX_BATCH_SIZE else None
