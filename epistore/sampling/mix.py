"""The samples of several stores as one dataset, each source at its weight."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from numbers import Real

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, MASKS, Field, in_group, is_frames, without_next
from epistore.core.rows import Array
from epistore.core.slots import all_or, positions_in
from epistore.sampling import identity
from epistore.sampling.episodes import Episodes
from epistore.sampling.sampler import Batch, Draw, Need, Sampler


class MixSampler(Sampler):
    """Each source has a quota of an epoch's samples, and takes up that many consecutive indices."""

    def __init__(self, sources: Mapping[str, Sampler], weights: Mapping[str, float] | None) -> None:
        self.sources = list(sources.values())
        self._quotas = _quotas({name: len(source) for name, source in sources.items()}, weights)
        self._names, self._weights = list(sources), None if weights is None else dict(weights)
        self._ends = np.cumsum(self._quotas)
        layout = _joint_layout({name: source.layout for name, source in sources.items()})
        self._padded = [
            key
            for key, field in layout.items()
            if any(source.layout.get(key, field) != field for source in self.sources)
        ]
        dims = {
            f"{MASKS}/dims/{key}": Field(FLAG.dtype, layout[key].shape[-1:]) for key in self._padded
        }
        self._absent = [[key for key in layout if key not in s.layout] for s in self.sources]
        self.layout = layout | dims | {"source": COUNT}

    def __len__(self) -> int:
        return int(self._ends[-1])

    def by_source(self, draw: Draw) -> Iterator[tuple[int, Array, Draw]]:
        """For each source in a draw: its number, which samples are its own, and its own draw."""
        owners = self._ends.searchsorted(draw.indices, side="right")
        for number in range(len(self.sources)):
            if len(chosen := np.flatnonzero(owners == number)):
                yield number, chosen, self._within_source(number, draw.only(chosen))

    def fill(self, draw: Draw, out: Batch, at: Array | None = None) -> None:
        for number, chosen, own in self.by_source(draw):
            source, target, narrowed = self.sources[number], positions_in(at, chosen), dict(out)
            out["source"][target] = number
            for key in self._absent[number]:
                out[key][target] = 0
            for key in self._padded:
                width = source.layout[key].shape[-1]
                narrowed[key] = out[key][..., :width]
                out[key][target, ..., width:] = 0
                out[f"{MASKS}/dims/{key}"][target] = np.arange(out[key].shape[-1]) < width
            source.fill(own, narrowed, target)

    def _within_source(self, number: int, draw: Draw) -> Draw:
        """A quota holds the whole source some times over, and then some extra samples.

        The extra ones are spread evenly over the source. They shift by one with each epoch, so that
        in the long run every sample is drawn equally often.
        """
        count, quota = len(self.sources[number]), self._quotas[number]
        indices = draw.indices - (self._ends[number] - quota)
        if quota != count:
            extras = quota % count
            extra = indices - (quota - extras)
            spread = extra * count // max(1, extras) + draw.epochs
            indices = np.where(extra < 0, indices, spread) % count
        return draw._replace(indices=indices)

    def needs(self, draw: Draw) -> Iterator[Need]:
        for number, chosen, own in self.by_source(draw):
            for values, slots, samples in self.sources[number].needs(own):
                yield Need(values, slots, chosen[all_or(samples)])

    def episode_ends(self) -> Array:
        ends = []
        for source, quota, end in zip(self.sources, self._quotas, self._ends, strict=True):
            if quota:
                own, (rounds, extras) = source.episode_ends(), divmod(quota, len(source))
                whole = (own + len(source) * np.arange(rounds)[:, None]).reshape(-1)
                spread = -(-own * extras // len(source))
                ends += [end - quota + whole, end - extras + spread]
        return np.concatenate(ends) if ends else np.zeros(0, np.int64)

    def stores(self) -> list[Episodes]:
        return [episodes for source in self.sources for episodes in source.stores()]

    def over(self, stores: Sequence[Episodes]) -> Sampler:
        sources = zip(self._names, self.sources, stores, strict=True)  # each reads one store
        return MixSampler({name: each.over([own]) for name, each, own in sources}, self._weights)

    def identity(self) -> bytes:
        return identity.of_mix(self._quotas, [source.identity() for source in self.sources])


def _quotas(counts: Mapping[str, int], weights: Mapping[str, float] | None) -> list[int]:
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
    return [round(share * scale) for share in shares.values()]


def _joint_layout(layouts: Mapping[str, Mapping[str, Field]]) -> dict[str, Field]:
    joint: dict[str, Field] = {}
    for key in dict.fromkeys(key for layout in layouts.values() for key in layout):
        having = {name: layout[key] for name, layout in layouts.items() if key in layout}
        lacking = [name for name in layouts if name not in having]
        if lacking and not is_frames(without_next(key.removeprefix(f"{MASKS}/"))):
            raise UsageError(
                f"{key!r} is in the source {next(iter(having))!r} but not in {lacking[0]!r}, and "
                "only cameras may be absent. Choose the same `fields` for each source."
            )
        fields = list(having.values())
        joint[key] = max(fields, key=lambda field: field.shape[-1:])
        steps = {layouts[name].get(f"{MASKS}/{key}") for name in having}
        if len(set(fields)) > 1 and not (
            in_group(key, "actions") and _differ_in_width(fields, steps)
        ):
            found = ", ".join(f"{field} in {name!r}" for name, field in having.items())
            raise UsageError(
                f"{key!r} is {found}, and only the width of actions may differ. "
                f"{_remedy(key, fields, steps)}, or leave the field out."
            )
    return joint


def _remedy(key: str, fields: list[Field], masks: set[Field | None]) -> str:
    if len(masks) > 1:
        return "Give the sources the same offsets"
    if len({field.dtype for field in fields}) > 1:
        return "Convert it to one dtype, with a transform at ingest"
    if is_frames(without_next(key)):
        return "Give the frames one size, with resize= on the windows or --resize at ingest"
    return "Give it one shape, with a transform at ingest"


def _differ_in_width(fields: list[Field], masks: set[Field | None]) -> bool:
    """Whether they differ only in a last axis that is not an axis of steps."""
    has_width = all(m is not None and len(m.shape) < len(fields[0].shape) for m in masks)
    return has_width and len({(f.dtype, len(f.shape), f.shape[:-1]) for f in fields}) == 1
