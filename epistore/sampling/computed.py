"""Fields that windows can serve although no store holds them, and attrs as keys of a batch."""

import numpy as np

from epistore.core.fields import COUNT, Field
from epistore.core.rows import Array, object_rows
from epistore.format.part import MASKS
from epistore.reading.snapshot import Snapshot
from epistore.reading.view import View
from epistore.sampling.samples import rows_of

TIMESTEPS = "timesteps"
RETURNS_TO_GO = "returns_to_go"


class RowNumbers:
    """Gathers as a `Column` does, but yields each step's number in the store, counted from 1."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._first = np.cumsum([1, *(part.entry.steps for part in snapshot.parts)])

    def gather(
        self, parts: Array, rows: Array, real: Array | None, out: Array, at: Array | None = None
    ) -> None:
        numbers = rows + self._first[parts][:, None]
        out[rows_of(at)] = self._look_up(numbers if real is None else numbers * real)

    def _look_up(self, numbers: Array) -> Array:
        return numbers


class ComputedColumn(RowNumbers):
    """Holds one value for each step of the store in memory."""

    def __init__(self, name: str, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        dtype = computed_fields(snapshot)[name].dtype
        if name == TIMESTEPS:  # widened again in each batch
            dtype = np.min_scalar_type(snapshot.lengths.max(initial=0))
        episodes = _timesteps(snapshot) if name == TIMESTEPS else _returns_to_go(snapshot)
        self.values = np.concatenate([[0], *episodes], dtype=dtype, casting="unsafe")

    def _look_up(self, numbers: Array) -> Array:
        values: Array = self.values[numbers]
        return values


def computed_fields(snapshot: Snapshot) -> dict[str, Field]:
    """A stored field of the same name goes first."""
    fields = {TIMESTEPS: COUNT}
    if (sums := summed_rewards(snapshot)) is not None:
        fields[RETURNS_TO_GO] = sums
    return {name: field for name, field in fields.items() if name not in snapshot.fields}


def summed_rewards(snapshot: Snapshot) -> Field | None:
    """The type of a sum of rewards, if the store has one reward per step."""
    rewards = snapshot.fields.get("rewards")
    if rewards is None or rewards.kind != "array" or rewards.shape not in ((), (1,)):
        return None
    return Field(np.dtype(np.float64 if rewards.dtype == np.float64 else np.float32))


def attr_values(view: View, key: str) -> Array:
    """An attr of every episode: as numbers if it is numbers, else as objects."""
    values = view._attr_values(key)
    if values and all(type(value) in (bool, int, float) for value in values):
        return np.array(values)
    if all(value is None or isinstance(value, str) for value in values):
        values = [value or "" for value in values]
    return object_rows(values)


def _timesteps(snapshot: Snapshot) -> list[Array]:
    return [np.arange(length) for length in snapshot.lengths.tolist()]


def _returns_to_go(snapshot: Snapshot) -> list[Array]:
    """Summed per episode: a running sum over the store would carry a NaN into the others."""
    episodes = []
    for part in snapshot.parts:
        rewards = part.column("rewards").read().reshape(-1).astype(np.float64)
        rewards[~part.column(MASKS).read()] = 0
        episodes += [np.cumsum(r[::-1])[::-1] for r in np.split(rewards, part.bounds[1:-1])]
    return episodes
