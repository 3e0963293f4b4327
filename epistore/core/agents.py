"""Rewards and end flags that are per agent: along an axis, or as a group with a field for each."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import Field, escape_name, in_group
from epistore.core.rows import Array

REWARDS, TERMINATED, TRUNCATED = "rewards", "terminated", "truncated"
# RLlib's flag for all agents at once.
_ALL = escape_name("__all__")


class ScannableEpisodes(Protocol):
    @property
    def fields(self) -> Mapping[str, Field]: ...

    @property
    def lengths(self) -> Array: ...

    def scan(self, name: str) -> Iterator[tuple[Array, ...]]:
        """Every step of a field, in blocks of: its episode's position, its value and its mask."""


@dataclass(frozen=True)
class Agents:
    count: int
    names: tuple[str, ...] | None = None
    """The agents' names, if each has a field of its own. None if they lie along an axis."""

    def keys(self, key: str) -> dict[str, int | slice]:
        """The batch keys of a value that each agent has, and which agents each key holds."""
        if self.names is None:
            return {key: slice(None)}
        return {f"{key}/{name}": number for number, name in enumerate(self.names)}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one step under each name that `keys` gives."""
        return (self.count,) if self.names is None else ()

    def owner_of(self, field: str) -> int | None:
        """The agent whose name is one of the parts of a field's, as in observations/<agent>/x."""
        parts = field.split("/")[1:]
        return next((n for n, name in enumerate(self.names or ()) if name in parts), None)


def agents_in(role: str, fields: Mapping[str, Field]) -> Agents | None:
    """The agents that the rewards or one kind of end flag are for. None unless they are several."""
    members = {name: field for name, field in fields.items() if in_group(name, role)}
    for name, field in members.items():
        shape = field.shape[1:] if name == role else field.shape
        if field.kind != "array" or shape not in ((), (1,)) or not field.step_bytes:
            raise UsageError(
                f"{name!r} is {field}, and this needs one number per step, or one for each agent. "
                "Make such a field with add_field, and put it in its place with edit."
            )
    if role in members:
        return Agents(count) if (count := (members[role].shape or (1,))[0]) > 1 else None
    names = (name.removeprefix(f"{role}/") for name in members)
    return Agents(len(own), own) if (own := tuple(n for n in names if n != _ALL)) else None


def agents_of(fields: Mapping[str, Field]) -> Agents | None:
    """The agents of the rewards and of both end flags, which must be the same."""
    forms = {role: agents_in(role, fields) for role in (REWARDS, TERMINATED, TRUNCATED)}
    found = {role: agents for role, agents in forms.items() if agents}
    if len({(each.count, frozenset(each.names or ())) for each in found.values()}) > 1:
        each = (f"{role} has {agents.names or agents.count}" for role, agents in found.items())
        raise UsageError(
            f"the rewards and end flags are of different agents: {', '.join(each)}. "
            "Give them the same with edit's rename or drop_fields."
        )
    return next(iter(found.values()), None)


class Departures(NamedTuple):
    """An agent leaves with its first end flag, and does not come back within the episode."""

    last_steps: Array
    """This and the others have a row for each episode and a column for each agent."""
    is_terminated: Array
    is_truncated: Array


def departures_of(episodes: ScannableEpisodes) -> Departures | None:
    """When and how each agent leaves each episode. None unless an end flag is per agent."""
    fields, lengths = episodes.fields, episodes.lengths
    agents = None
    with suppress(UsageError):  # whatever needs such flags says what is wrong with them
        if agents_in(TERMINATED, fields) or agents_in(TRUNCATED, fields):
            agents = agents_of(fields)
    if agents is None:
        return None
    firsts = {role: np.tile(lengths[:, None], agents.count) for role in (TERMINATED, TRUNCATED)}
    for role, first in firsts.items():
        for name in (name for name in fields if in_group(name, role)):
            number = agents.keys(role).get(name)
            own = first[:, number, None] if isinstance(number, int) else first
            for positions, steps, flags, _ in _with_steps(episodes, name):
                shape = len(flags), own.shape[1]
                rows, columns = np.nonzero(np.broadcast_to(flags.reshape(len(flags), -1), shape))
                np.minimum.at(own, (positions[rows], columns), steps[rows])
    terminated, truncated = firsts.values()
    last = np.minimum(np.minimum(terminated, truncated), lengths[:, None] - 1)
    return Departures(last, terminated == last, (truncated == last) & (terminated != last))


def counted_rewards(episodes: ScannableEpisodes) -> Iterator[tuple[Array, Array]]:
    """In blocks: each step's episode, and its rewards with a column for each agent.

    A masked step counts as 0, and so does one after its agent has left.
    """
    has_agents = agents_in(REWARDS, episodes.fields) is not None
    agents = agents_of(episodes.fields) if has_agents else None
    departures = departures_of(episodes) if has_agents else None
    names = agents.keys(REWARDS) if agents else [REWARDS]
    for blocks in zip(*(_with_steps(episodes, name) for name in names), strict=True):
        positions, steps, _, valid = blocks[0]
        rewards = np.hstack([block[2].reshape(len(valid), -1).astype(float) for block in blocks])
        counts = valid[:, None]
        if departures is not None:
            counts = counts & (steps[:, None] <= departures.last_steps[positions])
        yield positions, np.where(counts, rewards, 0)


def _with_steps(episodes: ScannableEpisodes, name: str) -> Iterator[tuple[Array, ...]]:
    starts, done = np.cumsum(episodes.lengths) - episodes.lengths, 0
    for positions, values, valid in episodes.scan(name):
        yield positions, done + np.arange(len(valid)) - starts[positions], values, valid
        done += len(valid)
