"""Transitions for temporal-difference learning, one per step."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FINAL, FLAG, MASKS, Field, in_group
from epistore.core.indices import require_scalar, select_fields
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.sampling import identity
from epistore.sampling.anchors import Anchors, Places
from epistore.sampling.computed import summed_rewards
from epistore.sampling.episodes import Episodes
from epistore.sampling.keys import field_of, is_observation
from epistore.sampling.plan import Entry, Plan, StoredRows
from epistore.sampling.sampler import Draw, Sampler, served
from epistore.sampling.transition_rows import TransitionRows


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
        self.observed = [n for n in observed if n not in (*self.actions, "rewards", "discount")]
        self.with_next = self.observed + (self.actions if next_actions else [])
        """The fields that are served as "next/<field>" too."""
        for name in {"rewards", "terminated", "truncated"}.intersection(stored):
            require_scalar(name, stored)
        for name in self.with_next:
            if stored.get(f"next/{name}", stored[name]) != stored[name]:
                raise UsageError(
                    f"next/{name} is {stored[f'next/{name}']} but {name} is {stored[name]}. "
                    "Ingest them alike, or leave the field out of `fields`."
                )
        layout = {name: served(stored[name]) for name in (*self.observed, *self.actions)}
        layout |= {f"next/{name}": served(stored[name]) for name in self.with_next}
        rewards = summed_rewards(stored)
        layout |= {} if rewards is None else {"rewards": rewards}
        layout["discount"] = Field(np.dtype(np.float32))
        masks = {f"{MASKS}/{name}": FLAG for name in layout}
        self.layout = layout | masks | {"episode": COUNT, "step": COUNT}

    def __len__(self) -> int:
        return self.anchors.count

    def rows(self, indices: Array) -> TransitionRows:
        return TransitionRows(self.episodes, self.anchors.locate(indices), self.n_step)

    def plan(self, draw: Draw) -> Plan:
        return self.plan_at(self.anchors.locate(draw.indices))

    def plan_at(self, places: Places) -> Plan:
        episodes, rows = self.episodes, TransitionRows(self.episodes, places, self.n_step)
        valid, spanned = rows.valid(rows.spanned), rows.spanned
        reads, writes = [], [Entry("episode", places.episode), Entry("step", places.step)]
        for name in (*self.observed, *self.actions):
            reads.append(Entry(name, StoredRows(episodes, name, rows.first)))
            writes.append(Entry(f"{MASKS}/{name}", valid[:, 0]))
        for name in self.with_next:
            key = f"next/{name}"
            writes.append(Entry(f"{MASKS}/{key}", self.has_next(name, rows)))
            if key in episodes.fields:
                # Stored because it is not always the next row: the episode spans a reset.
                reads.append(Entry(key, StoredRows(episodes, key, rows.last())))
                continue
            reads.append(Entry(key, StoredRows(episodes, name, rows.following)))
            if name in self._has_final:
                ending = np.flatnonzero(self._ends_in_final(name, rows))
                slots = episodes.final_slots(places.episode[ending])
                final = StoredRows(episodes, f"{FINAL}/{name}", slots, is_near_anchor=False)
                writes.append(Entry(key, final, ending))
        all_valid = valid[:, 0] if spanned.real is None else (valid == spanned.real).all(axis=1)
        if "rewards" in self.layout:
            counted = Slots(spanned.parts, spanned.rows, valid)
            rewards = take(episodes.values("rewards"), counted).reshape(valid.shape)
            if self.n_step > 1:
                rewards = (rewards * self._gamma ** np.arange(self.n_step)).sum(axis=1)
            writes += [Entry("rewards", rewards.reshape(-1)), Entry(f"{MASKS}/rewards", all_valid)]
        discount = np.where(rows.terminated, 0, self._gamma**rows.count)
        writes += [Entry("discount", discount), Entry(f"{MASKS}/discount", all_valid)]
        return Plan(len(places.step), self.layout, reads, writes)

    def has_next(self, name: str, rows: TransitionRows) -> Array:
        """Which transitions have a real next observation in a field."""
        if f"next/{name}" in self.episodes.fields:
            return rows.valid(rows.last())[:, 0]
        has_next: Array = rows.valid(rows.following)[:, 0]
        return has_next | self._ends_in_final(name, rows) if name in self._has_final else has_next

    def _ends_in_final(self, name: str, rows: TransitionRows) -> Array:
        ends: Array = rows.is_last & self._has_final[name][rows.places.episode]
        return ends

    def episode_ends(self) -> Array:
        return self.anchors.ends

    def implied_keys(self) -> set[str]:
        return {key for key in self.layout if field_of(key, ()) in self._implied}

    def stores(self) -> list[Episodes]:
        return [self.episodes]

    def over(self, stores: Sequence[Episodes]) -> Sampler:
        other = copy.copy(self)  # which leaves out all that is cached
        (other.episodes,) = stores
        return other

    def identity(self) -> bytes:
        keys = [key for key in self.layout if key not in self.implied_keys()]
        data = identity.of_data(self.episodes, self.anchors, keys)
        return identity.of_transitions(keys, self.n_step, self._gamma) + data

    @cached_property
    def anchors(self) -> Anchors:
        return Anchors(self.episodes, slice(None))

    @cached_property
    def _has_final(self) -> dict[str, Array]:
        """For each field that has final observations, which episodes have one."""
        flags = {name: self.episodes.has_final(name) for name in self.with_next}
        return {name: has_final for name, has_final in flags.items() if has_final.any()}
