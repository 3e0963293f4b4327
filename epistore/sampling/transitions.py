"""Transitions for temporal-difference learning, one per step."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, Field, in_group, is_frames
from epistore.core.rows import Array
from epistore.format.part import FINAL, MASKS
from epistore.loading.items import Batch
from epistore.reading.indices import select_fields
from epistore.reading.view import View
from epistore.sampling.anchors import Anchors, Places
from epistore.sampling.computed import summed_rewards
from epistore.sampling.samples import Samples, rows_of


class Transitions(Samples):
    """See `Store.transitions`."""

    def __init__(
        self, store: View, n_step: int, gamma: float, fields: str | Iterable[str] | None
    ) -> None:
        if not isinstance(n_step, int | np.integer) or n_step < 1 or not 0 <= gamma <= 1:
            raise UsageError(f"n_step counts from 1 and gamma is 0 to 1, not {n_step} and {gamma}.")
        self._view = store
        self._gamma = float(gamma)
        self._offsets = np.arange(n_step)
        stored = store.fields
        if fields is None:
            names = [name for name, field in stored.items() if field.kind == "array"]
            observed = [name for name in names if is_frames(name) or in_group(name, "observations")]
        else:
            observed = select_fields(fields, stored)
        self._actions = [name for name in stored if in_group(name, "actions")]
        self._observed = [n for n in observed if n not in (*self._actions, "rewards", "discount")]
        self._rewards = summed_rewards(store._snapshot)
        for name in {"rewards", "terminated", "truncated"}.intersection(stored):
            store._scalar_field(name)
        for name in self._observed:
            if stored.get(f"next/{name}", stored[name]) != stored[name]:
                raise UsageError(
                    f"next/{name} is {stored[f'next/{name}']} but {name} is {stored[name]}. "
                    "Ingest them alike, or leave the field out of `fields`."
                )

        def served(name: str) -> Field:
            return Field(stored[name].array_dtype, stored[name].array_shape)

        layout = {name: served(name) for name in (*self._observed, *self._actions)}
        layout |= {f"next/{name}": served(name) for name in self._observed}
        layout |= {} if self._rewards is None else {"rewards": self._rewards}
        layout["discount"] = Field(np.dtype(np.float32))
        masks = {f"{MASKS}/{name}": FLAG for name in layout}
        self._layout = layout | masks | {"episode": COUNT, "step": COUNT}

    def __len__(self) -> int:
        return self._anchors.count

    def _fill(self, indices: Array, out: Batch, at: Array | None = None) -> None:
        snapshot, target = self._view._snapshot, rows_of(at)
        places = self._anchors.locate(indices)
        steps = places.step[:, None] + self._offsets
        rows = steps + places.first_row[:, None]
        taken = steps < places.length[:, None]
        terminated, truncated = (
            self._flags(n, places, rows, taken) for n in ("terminated", "truncated")
        )
        # Flags may be set before the last row, where a recording went on past them.
        taken[:, 1:] &= ~np.logical_or.accumulate(terminated | truncated, axis=1)[:, :-1]
        terminated, truncated = np.logical_or.reduce(
            [terminated & taken, truncated & taken], axis=2
        )
        count = taken.sum(axis=1)
        valid = self._valid(places, rows, taken)
        all_valid = (valid == taken).all(axis=1)
        for name in (*self._observed, *self._actions):
            snapshot.column(name).gather(places.part, rows[:, :1], None, out[name][:, None], at)
            out[f"{MASKS}/{name}"][target] = valid[:, 0]
        for name in self._observed:
            real = self._fill_next(name, places, count, truncated, out[f"next/{name}"][:, None], at)
            out[f"{MASKS}/next/{name}"][target] = real
        if self._rewards is not None:
            rewards = snapshot.take("rewards", places.part, rows, valid).reshape(taken.shape)
            out["rewards"][target] = (rewards * self._gamma**self._offsets).sum(axis=1)
            out[f"{MASKS}/rewards"][target] = all_valid
        out["discount"][target] = np.where(terminated, 0, self._gamma**count)
        out[f"{MASKS}/discount"][target] = all_valid
        out["episode"][target] = places.position
        out["step"][target] = places.step

    def _fill_next(
        self,
        name: str,
        places: Places,
        count: Array,
        truncated: Array,
        following: Array,
        at: Array | None,
    ) -> Array:
        """Write the observation `count` steps on, and return where it is real."""
        snapshot = self._view._snapshot
        rows = (places.first_row + places.step + count)[:, None]
        if f"next/{name}" in snapshot.fields:
            # Stored because it is not always the next row: the episode spans a reset.
            snapshot.column(f"next/{name}").gather(places.part, rows - 1, None, following, at)
            return self._valid(places, rows - 1, np.ones(rows.shape, bool))[:, 0]
        is_last = places.step + count == places.length
        inside = ~(is_last | truncated)[:, None]  # after a time limit comes a reset
        snapshot.column(name).gather(places.part, rows, inside, following, at)
        episodes = self._view._episodes[places.position]
        is_final = is_last & self._has_final[name][episodes]
        if is_final.any():
            parts = places.part[is_final]
            numbers = (episodes[is_final] - snapshot.first_episodes[parts])[:, None]
            where = np.flatnonzero(is_final) if at is None else at[is_final]
            snapshot.column(f"{FINAL}/{name}").gather(parts, numbers, None, following, where)
        real: Array = self._valid(places, rows, inside)[:, 0] | is_final
        return real

    def _flags(self, name: str, places: Places, rows: Array, inside: Array) -> Array:
        snapshot = self._view._snapshot
        if name not in snapshot.fields:
            return np.zeros(rows.shape, bool)
        return snapshot.take(name, places.part, rows, inside).reshape(rows.shape).astype(bool)

    def _valid(self, places: Places, rows: Array, inside: Array) -> Array:
        snapshot = self._view._snapshot
        if not snapshot.has_masked_steps:
            return inside
        return snapshot.take(MASKS, places.part, rows, inside)

    def _identity(self) -> bytes:
        spec = list(self._layout), len(self._offsets), self._gamma
        return repr(spec).encode() + self._anchors.identity(self._layout)

    @cached_property
    def _anchors(self) -> Anchors:
        return Anchors(self._view, slice(None))

    @cached_property
    def _has_final(self) -> dict[str, Array]:
        return {name: self._view._snapshot.has_final(name) for name in self._observed}
