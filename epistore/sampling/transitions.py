"""Transitions for temporal-difference learning, one per step."""

import copy
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FINAL, FLAG, MASKS, Field, in_group
from epistore.core.indices import require_scalar, select_fields
from epistore.core.rows import Array
from epistore.core.slots import Read, Slots, Values, all_or, positions_in, take
from epistore.sampling import identity
from epistore.sampling.anchors import Anchors, Places
from epistore.sampling.computed import summed_rewards
from epistore.sampling.episodes import Episodes
from epistore.sampling.keys import observations_among
from epistore.sampling.sampler import Batch, Draw, Need, Sampler, served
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
        observed = observations_among(stored) if fields is None else select_fields(fields, stored)
        self.actions = [name for name in stored if in_group(name, "actions")]
        self.observed = [n for n in observed if n not in (*self.actions, "rewards", "discount")]
        self.with_next = self.observed + (self.actions if next_actions else [])
        """The fields that are served as "next/<field>" too."""
        self._without_next = [] if next_actions else self.actions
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

    def fill(self, draw: Draw, out: Batch, at: Array | None = None) -> None:
        self.fill_located(self.anchors.locate(draw.indices), draw, out, at)

    def fill_located(self, places: Places, draw: Draw, out: Batch, at: Array | None) -> None:
        rows, target = TransitionRows(self.episodes, places, self.n_step), all_or(at)
        valid, spanned = rows.valid(rows.spanned), rows.spanned
        for name in self._without_next:
            if name in out:
                draw.through(self.values[name]).gather(Read(rows.first, out[name][:, None], at))
        for name in self.with_next:
            if name in out or f"next/{name}" in out:
                self._fill_with_next(name, draw, rows, out, at)
            out[f"{MASKS}/next/{name}"][target] = self.has_next(name, rows)
        for name in (*self.observed, *self.actions):
            out[f"{MASKS}/{name}"][target] = valid[:, 0]
        all_valid = valid[:, 0] if spanned.real is None else (valid == spanned.real).all(axis=1)
        if "rewards" in self.layout:
            counted = Slots(spanned.parts, spanned.rows, valid)
            rewards = take(self.episodes.values("rewards"), counted).reshape(valid.shape)
            if self.n_step > 1:
                rewards = (rewards * self._gamma ** np.arange(self.n_step)).sum(axis=1)
            out["rewards"][target] = rewards.reshape(-1)
            out[f"{MASKS}/rewards"][target] = all_valid
        out["discount"][target] = np.where(rows.terminated, 0, self._gamma**rows.count)
        out[f"{MASKS}/discount"][target] = all_valid
        out["episode"][target] = rows.places.episode
        out["step"][target] = rows.places.step

    def has_next(self, name: str, rows: TransitionRows) -> Array:
        """Which transitions have a real next observation in a field."""
        if f"next/{name}" in self.values:
            return rows.valid(rows.last())[:, 0]
        has_next: Array = rows.valid(rows.following)[:, 0] | self._ends_in_final(name, rows)
        return has_next

    def _fill_with_next(
        self, name: str, draw: Draw, rows: TransitionRows, out: Batch, at: Array | None
    ) -> None:
        now, following = Read(rows.first, out[name][:, None], at), out[f"next/{name}"][:, None]
        if f"next/{name}" in self.values:
            # Stored because it is not always the next row: the episode spans a reset.
            draw.through(self.values[name]).gather(now)
            draw.through(self.values[f"next/{name}"]).gather(Read(rows.last(), following, at))
            return
        draw.through(self.values[name]).gather(now, Read(rows.following, following, at))
        if len(ending := np.flatnonzero(self._ends_in_final(name, rows))):
            slots = self.episodes.final_slots(rows.places.episode[ending])
            read = Read(slots, following, positions_in(at, ending))
            self.episodes.values(f"{FINAL}/{name}").gather(read)

    def _ends_in_final(self, name: str, rows: TransitionRows) -> Array:
        ends: Array = rows.is_last & self._has_final[name][rows.places.episode]
        return ends

    def needs(self, draw: Draw) -> Iterator[Need]:
        rows = self.rows(draw.indices)
        yield from (Need(self.values[name], rows.first) for name in (*self.observed, *self.actions))
        for name in self.with_next:
            if f"next/{name}" in self.values:
                yield Need(self.values[f"next/{name}"], rows.last())
            else:
                yield Need(self.values[name], rows.following)

    def episode_ends(self) -> Array:
        return self.anchors.ends

    def stores(self) -> list[Episodes]:
        return [self.episodes]

    def over(self, stores: Sequence[Episodes]) -> Sampler:
        other = copy.copy(self)  # which leaves out all that is cached
        (other.episodes,) = stores
        return other

    def identity(self) -> bytes:
        data = identity.of_data(self.episodes, self.anchors, self.layout)
        return identity.of_transitions(self.layout, self.n_step, self._gamma) + data

    @cached_property
    def anchors(self) -> Anchors:
        return Anchors(self.episodes, slice(None))

    @cached_property
    def values(self) -> dict[str, Values]:
        names = (*self.observed, *self.actions, *(f"next/{name}" for name in self.with_next))
        return {name: self.episodes.values(name) for name in names if name in self.episodes.fields}

    @cached_property
    def _has_final(self) -> dict[str, Array]:
        return {name: self.episodes.has_final(name) for name in self.with_next}
