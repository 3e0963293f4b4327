"""Goals for goal-conditioned learning: other steps of the view, drawn anew in each epoch."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from numbers import Integral, Real

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, MASKS, RESERVED
from epistore.core.hashing import key_of, scramble
from epistore.core.rows import Array
from epistore.core.slots import take
from epistore.sampling import identity
from epistore.sampling.anchors import Anchors, StepLocations
from epistore.sampling.plan import Assignment, Plan, StoredRows
from epistore.sampling.sampler import Draw, Sampler, SamplerWrapper, served_field
from epistore.sampling.transitions import TransitionSampler
from epistore.sampling.windows import WindowSampler

# Of a sample's 64 random bits, these choose the kind of goal, and the others choose the step.
_KIND_BITS = 24


@dataclass(frozen=True)
class Goals:
    """How a goal is drawn, for `goals=` of `Store.windows` and `Store.transitions`.

    A goal is one step. Under its name, a sample gets that step's observations and frames, its
    `episode` and `step`, and `reached`, which says whether it is the anchor step. Each epoch has
    new goals. The three chances must add up to 1.

    Args:
        current: The chance that the goal is the anchor step.
        future: The chance that it is a later step of the same episode.
        random: The chance that it is any step of the view.
        discount: A future goal lies a geometric number of steps ahead, 1 / (1 - `discount`) on
            average, and at most at the episode's last step. With None, every later step is about as
            likely.
        max_distance: The most steps that a future goal lies ahead.

    Examples:
        >>> goals = {"goal": epistore.Goals(future=1, max_distance=5)}
        >>> sample = store.transitions(fields="observations", goals=goals)[0]
        >>> sample["goal/observations"].shape, 1 <= int(sample["goal/step"]) <= 5
        ((4,), True)
    """

    current: float = 0.0
    future: float = 0.0
    random: float = 0.0
    discount: float | None = 0.99
    max_distance: int | None = None

    def __post_init__(self) -> None:
        chances = (self.current, self.future, self.random)
        is_valid = all(isinstance(chance, Real) and chance >= 0 for chance in chances)
        if not is_valid or not math.isclose(sum(chances), 1, rel_tol=1e-6):
            raise UsageError(f"current, future and random must add up to 1, and are {chances}.")
        if self.discount is not None and not (
            isinstance(self.discount, Real) and 0 < self.discount < 1
        ):
            raise UsageError(f"discount is between 0 and 1, or None, not {self.discount!r}.")
        if self.max_distance is not None and not (
            isinstance(self.max_distance, Integral) and self.max_distance >= 1
        ):
            raise UsageError(f"max_distance counts steps from 1, not {self.max_distance!r}.")


class GoalSampler(SamplerWrapper):
    """Adds goals to the windows or transitions of another sampler."""

    source: WindowSampler | TransitionSampler

    def __init__(
        self, source: WindowSampler | TransitionSampler, goals: Mapping[str, Goals]
    ) -> None:
        if not isinstance(goals, Mapping) or not all(isinstance(g, Goals) for g in goals.values()):
            raise UsageError('goals takes a dict, such as {"goal": epistore.Goals(future=1)}.')
        if not source.observed:
            raise UsageError("goals are made of observations or frames, and there are none.")
        self.source, self._goals, self._observed = source, dict(goals), source.observed
        self.layout = dict(source.layout)
        taken = {key.partition("/")[0] for key in self.layout} | RESERVED | {"", "next", "dims"}
        for name in goals:
            if not isinstance(name, str) or "/" in name or name in taken:
                raise UsageError(
                    f"a goal cannot be called {name!r}. Take one word that no key has."
                )
            for field in source.observed:
                self.layout[f"{name}/{field}"] = served_field(source.episodes.fields[field])
                self.layout[f"{MASKS}/{name}/{field}"] = FLAG
            self.layout |= {f"{name}/episode": COUNT, f"{name}/step": COUNT}
            self.layout[f"{name}/reached"] = FLAG

    def plan(self, draw: Draw) -> Plan:
        anchors, episodes = self.source.anchors.locate(draw.indices), self.source.episodes
        size, _, reads, writes = self.source.plan_at(anchors)
        for name, goals in self._goals.items():
            places = _choose_goals(goals, _random_bits(draw, name), anchors, self._all_steps)
            slots = places.slots()
            valid = take(episodes.values(MASKS), slots)[:, 0] if episodes.has_masked_steps else True
            for field in self._observed:
                rows = StoredRows(episodes, field, slots, is_near_anchor=False)
                reads.append(Assignment(f"{name}/{field}", rows))
                writes.append(Assignment(f"{MASKS}/{name}/{field}", valid))
            is_anchor = (places.step == anchors.step) & (places.episode == anchors.episode)
            writes.append(Assignment(f"{name}/episode", places.episode))
            writes.append(Assignment(f"{name}/step", places.step))
            writes.append(Assignment(f"{name}/reached", is_anchor))
        return Plan(size, self.layout, reads, writes)

    def implied_keys(self) -> set[str]:
        fields = self.source.episodes.fields
        varied = [field for field in self._observed if fields[field].kind != "array"]
        keys = {f"{name}/{field}" for name in self._goals for field in varied}
        return self.source.implied_keys() | keys | {f"{MASKS}/{key}" for key in keys}

    def varies_by_epoch(self) -> bool:
        return True

    def with_source(self, source: Sampler) -> Sampler:
        assert isinstance(source, WindowSampler | TransitionSampler)
        return GoalSampler(source, self._goals)

    def identity(self) -> bytes:
        goals = {name: astuple(goals) for name, goals in self._goals.items()}
        return self.source.identity() + identity.of_goals(goals)

    @cached_property
    def _all_steps(self) -> Anchors:
        return Anchors(self.source.episodes, slice(None))


def _random_bits(draw: Draw, name: str) -> Array:
    """64 random bits for each sample, from the seed, its epoch, its index and the goal's name."""
    key = key_of(draw.seed, zlib.crc32(name.encode()))
    starts = scramble(np.array(draw.epochs, np.uint64, ndmin=1), key)
    return scramble(starts + draw.indices.astype(np.uint64), key)


def _choose_goals(
    goals: Goals, bits: Array, anchors: StepLocations, steps: Anchors
) -> StepLocations:
    """Each sample's goal, by the rule of OGBench's datasets. `steps` numbers all of the view's."""
    kind = (bits & np.uint64(2**_KIND_BITS - 1)).view(np.int64) * 2.0**-_KIND_BITS
    uniform = (bits >> np.uint64(_KIND_BITS)).view(np.int64) * 2.0 ** (_KIND_BITS - 64)
    now, last = anchors.step, anchors.length - 1
    if goals.max_distance is not None:
        last = np.minimum(last, now + goals.max_distance)
    if goals.discount is None:
        first = np.minimum(now + 1, last)
        future = first + np.rint(uniform * (last - first)).astype(np.int64)
    else:
        ahead = np.log(1 - uniform) / math.log(goals.discount)
        future = np.minimum(now + 1 + ahead.astype(np.int64), last)
    places = anchors._replace(step=np.where(kind < goals.current, now, future))
    if not len(anywhere := np.flatnonzero(kind >= 1 - goals.random)):
        return places
    table = np.stack(places)
    table[:, anywhere] = steps.locate((uniform[anywhere] * steps.count).astype(np.int64))
    return StepLocations(*table)
