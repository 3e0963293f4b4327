"""Values that windows can serve although no store holds them, and attrs as keys of a batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from epistore.core.agents import (
    REWARDS,
    Agents,
    Departures,
    agents_in,
    agents_of,
    counted_rewards,
    departures_of,
)
from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, Field, in_group
from epistore.core.rows import Array, object_rows
from epistore.core.slots import Slots
from epistore.sampling.anchors import StepLocations
from epistore.sampling.episodes import Episodes, episodes_after

TIMESTEPS = "timesteps"
RETURNS_TO_GO = "returns_to_go"
AGENTS_PRESENT = "agents_present"


def computed_fields(stored: Mapping[str, Field]) -> dict[str, Field]:
    """The fields that can be computed from these, unless the store has one of the same name."""
    fields = {TIMESTEPS: COUNT}
    with suppress(UsageError):  # rewards that cannot be added up can still be served
        fields |= summed_rewards(RETURNS_TO_GO, stored)
        if agents := agents_of(stored):
            fields[AGENTS_PRESENT] = Field(FLAG.dtype, (agents.count,), names=agents.names)
    return {name: field for name, field in fields.items() if name not in stored}


def summed_rewards(key: str, stored: Mapping[str, Field]) -> dict[str, Field]:
    """The keys and types of a sum of rewards called `key`: per agent if the rewards are."""
    dtypes = {field.dtype for name, field in stored.items() if in_group(name, REWARDS)}
    dtype = np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
    if agents := agents_in(REWARDS, stored):
        return dict.fromkeys(agents.keys(key), Field(dtype, agents.shape))
    return {key: Field(dtype)} if REWARDS in stored else {}


class ComputedFields:
    """The values of `computed_fields` for some episodes, each worked out when first asked for."""

    def __init__(self, episodes: Episodes, earlier: "ComputedFields | None" = None) -> None:
        """`earlier` covers the same store when it had fewer episodes, which are not read again."""
        self._episodes = episodes
        if earlier is not None and "_returns" in vars(earlier):
            self._returns = _returns_to_go(episodes, earlier._returns)  # noqa: SLF001

    def at(self, name: str, places: StepLocations) -> Array:
        if name == TIMESTEPS:
            return places.step
        if name == AGENTS_PRESENT:
            return self.are_present(places)
        firsts, sums = self._returns
        column = self.agents.keys(RETURNS_TO_GO)[name] if self._has_rewards_per_agent else 0
        returns: Array = sums[firsts[places.episode] + places.step, column]
        return returns

    def are_present(self, places: StepLocations) -> Array:
        """Which agents have not left yet at these steps, along a last axis."""
        if self.departures is None:
            return np.ones((*places.step.shape, self.agents.count), bool)
        are_present: Array = places.step[..., None] <= self.departures.last_steps[places.episode]
        return are_present

    def owner_that_may_leave(self, field: str) -> int | None:
        """The number of the agent that a field belongs to, if agents leave one by one."""
        with suppress(UsageError):
            if (agent := self.agents.owner_of(field)) is not None and self.departures is not None:
                return agent
        return None

    @cached_property
    def agents(self) -> Agents:
        return agents_of(self._episodes.fields) or Agents(1)

    @cached_property
    def departures(self) -> Departures | None:
        return departures_of(self._episodes)

    @cached_property
    def _has_rewards_per_agent(self) -> bool:
        return agents_in(REWARDS, self._episodes.fields) is not None

    @cached_property
    def _returns(self) -> tuple[Array, Array]:
        return _returns_to_go(self._episodes, None)


def _returns_to_go(episodes: Episodes, known: tuple[Array, Array] | None) -> tuple[Array, Array]:
    """Each episode's first row in a table, and that table, with the return to go of each step.

    `known` is the result for the first episodes, which are not read again.
    """
    new = episodes_after(episodes, 0 if known is None else len(known[0]))
    parts, first_rows = new.locations(slice(None))
    # An episode that a view repeats is in the table once.
    _, distinct, which = np.unique(Slots(parts, first_rows[:, None]).keys()[:, 0], True, True)
    new = new.only(distinct)
    dtype = next(iter(summed_rewards(REWARDS, episodes.fields).values())).dtype
    width = (agents_in(REWARDS, episodes.fields) or Agents(1)).count
    firsts, sums = known or (np.zeros(0, np.int64), np.zeros((0, width), dtype))
    rewards = np.concatenate([sums[:0], *(block for _, block in counted_rewards(new))])
    # Summed per episode: a running sum over the store would carry a NaN into the others.
    ends = new.lengths.cumsum()
    each = [np.cumsum(own[::-1], axis=0)[::-1] for own in np.split(rewards, ends)]
    starts = len(sums) + (ends - new.lengths)[which]
    return np.concatenate([firsts, starts]), np.concatenate([sums, *each], dtype=dtype)


def attr_values(episodes: Episodes, key: str, known: Sequence[Any] = ()) -> list[Any]:
    """An attr of every episode. Those of the first episodes are `known`, and not read again."""
    if not known:
        return episodes.attr_values(key)
    new = episodes_after(episodes, len(known))
    try:
        return [*known, *new.attr_values(key)][: len(episodes.lengths)]
    except UsageError:  # none of the new ones has it, which is no misspelling here
        return [*known, *[None] * len(new.lengths)]


def attr_array(values: list[Any]) -> Array:
    """An attr of every episode: as numbers if a NumPy dtype holds them exactly, else as objects."""
    if values and all(type(value) in (bool, int, float) for value in values):
        # Left to itself, NumPy rounds a mix of small and very large integers to floats.
        is_unsigned = all(type(value) is not float and 0 <= value < 2**64 for value in values)
        numbers = np.array(values, np.uint64 if is_unsigned and max(values) >= 2**63 else None)
        if all(a == b or a != a for a, b in zip(values, numbers.tolist(), strict=True)):
            return numbers
    if all(value is None or isinstance(value, str) for value in values):
        values = [value or "" for value in values]
    return object_rows(values)
