"""Transitions for temporal-difference learning, one per step."""

import copy
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from epistore.core.agents import REWARDS, Agents, Departures, agents_of, departures_of
from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FINAL, FLAG, MASKS, Field, in_group
from epistore.core.indices import select_fields
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.sampling import identity
from epistore.sampling.anchors import Anchors, StepLocations
from epistore.sampling.computed import summed_rewards
from epistore.sampling.episodes import Episodes
from epistore.sampling.keys import field_of, is_observation, without_mask
from epistore.sampling.plan import Assignment, Plan, StoredRows
from epistore.sampling.sampler import Draw, Sampler, served_field
from epistore.sampling.transition_rows import TransitionRows

DISCOUNT = "discount"


class TransitionSampler(Sampler):
    def __init__(
        self,
        episodes: Episodes,
        n_step: int,
        gamma: float,
        fields: str | Iterable[str] | None,
        next_actions: bool = False,
    ) -> None:
        if not isinstance(n_step, int | np.integer) or n_step < 1 or not 0 <= gamma <= 1:
            raise UsageError(f"n_step counts from 1 and gamma is 0 to 1, not {n_step} and {gamma}.")
        self.episodes = episodes
        self.n_step = int(n_step)
        self._gamma = float(gamma)
        stored = episodes.fields
        default = list(filter(is_observation, stored))
        observed = default if fields is None else select_fields(fields, stored)
        self._implied = {n for n in default if fields is None and stored[n].kind != "array"}
        self.actions = [name for name in stored if in_group(name, "actions")]
        taken = (*self.actions, DISCOUNT)
        self.observed = [n for n in observed if n not in taken and not in_group(n, REWARDS)]
        self.with_next = self.observed + (self.actions if next_actions else [])
        """The fields that are served as "next/<field>" too."""
        self.agents = agents_of(stored)
        for name in self.with_next:
            if stored.get(f"next/{name}", stored[name]) != stored[name]:
                raise UsageError(
                    f"next/{name} is {stored[f'next/{name}']} but {name} is {stored[name]}. "
                    "Ingest them alike, or leave the field out of `fields`."
                )
        layout = {name: served_field(stored[name]) for name in (*self.observed, *self.actions)}
        layout |= {f"next/{name}": served_field(stored[name]) for name in self.with_next}
        masks = {f"{MASKS}/{name}": FLAG for name in layout}
        outcomes = summed_rewards(REWARDS, stored)
        self._rewards = list(outcomes)
        keys, shape = (
            (self.agents.keys(DISCOUNT), self.agents.shape) if self.agents else ([DISCOUNT], ())
        )
        outcomes |= dict.fromkeys(keys, Field(np.dtype(np.float32), shape))
        layout |= outcomes
        masks |= {f"{MASKS}/{key}": Field(FLAG.dtype, f.shape) for key, f in outcomes.items()}
        self.layout = layout | masks | {"episode": COUNT, "step": COUNT}

    def __len__(self) -> int:
        return self.anchors.count

    def rows(self, indices: Array) -> TransitionRows:
        return TransitionRows(
            self.episodes, self.anchors.locate(indices), self.n_step, self._departures
        )

    def plan(self, draw: Draw) -> Plan:
        return self.plan_at(self.anchors.locate(draw.indices))

    def plan_at(self, places: StepLocations) -> Plan:
        episodes = self.episodes
        rows = TransitionRows(episodes, places, self.n_step, self._departures)
        valid = rows.valid(rows.spanned)
        reads, writes = [], [Assignment("episode", places.episode), Assignment("step", places.step)]
        for name in (*self.observed, *self.actions):
            reads.append(Assignment(name, StoredRows(episodes, name, rows.first)))
            writes.append(
                Assignment(f"{MASKS}/{name}", self._while_present(name, rows, valid[:, 0], 1))
            )
        for name in self.with_next:
            key = f"next/{name}"
            has_next = self._while_present(name, rows, self.has_next(name, rows), rows.count)
            writes.append(Assignment(f"{MASKS}/{key}", has_next))
            if key in episodes.fields:
                # Stored because it is not always the next row: the episode spans a reset.
                reads.append(Assignment(key, StoredRows(episodes, key, rows.last())))
                continue
            reads.append(Assignment(key, StoredRows(episodes, name, rows.following)))
            if name in self._has_final:
                ending = np.flatnonzero(self._ends_in_final(name, rows))
                slots = episodes.final_slots(places.episode[ending])
                final = StoredRows(episodes, f"{FINAL}/{name}", slots, is_near_anchor=False)
                writes.append(Assignment(key, final, ending))
        return Plan(len(places.step), self.layout, reads, writes + self._outcomes(rows, valid))

    def _outcomes(self, rows: TransitionRows, valid: Array) -> list[Assignment]:
        """The writes of the rewards and the discount, which are computed with an axis of agents."""
        spanned, left = rows.spanned, rows.steps_left
        all_valid = valid if spanned.real is None else (valid == spanned.real).all(axis=1)[:, None]
        is_present = all_valid if left is None else all_valid & (left > 0)
        terminated = rows.terminated[:, None] if left is None else rows.terminated
        discount = np.where(terminated, 0, np.reshape(self._gamma**rows.count, (-1, 1)))
        entries = self._by_agent(DISCOUNT, discount, is_present, self.agents)
        if self._rewards:
            counted, shape = Slots(spanned.parts, spanned.rows, valid), valid.shape
            columns = [take(self.episodes.values(name), counted) for name in self._rewards]
            columns = [each.reshape(*shape, math.prod(each.shape[2:])) for each in columns]
            rewards = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=2)
            agents = self.agents if self._rewards != [REWARDS] or rewards.shape[2] > 1 else None
            if agents and left is not None:
                rewards = np.where(np.arange(self.n_step)[:, None] < left[:, None], rewards, 0)
            if self.n_step > 1:
                rewards = rewards * self._gamma ** np.arange(self.n_step)[:, None]
            sums = rewards.sum(axis=1) if self.n_step > 1 else rewards[:, 0]
            entries += self._by_agent(REWARDS, sums, is_present if agents else all_valid, agents)
        return entries

    @staticmethod
    def _by_agent(key: str, values: Array, masks: Array, agents: Agents | None) -> list[Assignment]:
        """The writes of values and masks with a last axis of agents, under those agents' keys."""
        if agents is None:
            return [Assignment(key, values[:, 0]), Assignment(f"{MASKS}/{key}", masks[:, 0])]
        return [
            Assignment(prefix + own, np.broadcast_to(both, (len(both), agents.count))[:, columns])
            for own, columns in agents.keys(key).items()
            for prefix, both in (("", values), (f"{MASKS}/", masks))
        ]

    def _while_present(
        self, name: str, rows: TransitionRows, mask: Array, steps: Array | int
    ) -> Array:
        """A field's mask, made false where the agent that owns it has fewer than `steps` left."""
        agent = self.agents.owner_of(name) if self.agents else None
        if agent is None or rows.steps_left is None:
            return mask
        is_real: Array = mask & (rows.steps_left[:, agent] >= steps)
        return is_real

    def has_next(self, name: str, rows: TransitionRows) -> Array:
        """Which transitions have a real next observation in a field."""
        if f"next/{name}" in self.episodes.fields:
            return rows.valid(rows.last())[:, 0]
        has_next: Array = rows.valid(rows.following)[:, 0]
        return has_next | self._ends_in_final(name, rows) if name in self._has_final else has_next

    def _ends_in_final(self, name: str, rows: TransitionRows) -> Array:
        """Which transitions have their episode's final observation as the next one."""
        ends: Array = rows.is_last & self._has_final[name][rows.places.episode]
        return ends

    def episode_ends(self) -> Array:
        return self.anchors.ends

    def implied_keys(self) -> set[str]:
        return {key for key in self.layout if field_of(key, ()) in self._implied}

    def stores(self) -> list[Episodes]:
        return [self.episodes]

    def with_episodes(self, stores: Sequence[Episodes]) -> Sampler:
        other = copy.copy(self)  # which leaves out all that is cached
        (other.episodes,) = stores
        return other

    def identity(self) -> bytes:
        keys = [key for key in self.layout if key not in self.implied_keys()]
        if self.agents and self.agents.names:
            # States saved by version 0.2 had one discount, and no rewards per agent.
            own = (key for key in keys if not without_mask(key).startswith(f"{REWARDS}/"))
            keys = list(dict.fromkeys(re.sub(f"(?<={DISCOUNT})/.*", "", key) for key in own))
        data = identity.of_data(self.episodes, self.anchors, keys)
        return identity.of_transitions(keys, self.n_step, self._gamma) + data

    @cached_property
    def anchors(self) -> Anchors:
        return Anchors(self.episodes, slice(None))

    @cached_property
    def _departures(self) -> Departures | None:
        return departures_of(self.episodes)

    @cached_property
    def _has_final(self) -> dict[str, Array]:
        """For each field that has final observations, which episodes have one."""
        flags = {name: self.episodes.has_final(name) for name in self.with_next}
        return {name: has_final for name, has_final in flags.items() if has_final.any()}
