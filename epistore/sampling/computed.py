"""Values that windows can serve although no store holds them, and attrs as keys of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, Field
from epistore.core.rows import Array, object_rows
from epistore.core.slots import Read, Slots, Values, positions_or_all
from epistore.sampling.episodes import Episodes, after

TIMESTEPS = "timesteps"
RETURNS_TO_GO = "returns_to_go"


class StepNumbers:
    """Numbers the steps of some episodes from 1, so that they can index a table. Padding is 0."""

    field = COUNT

    def __init__(self, episodes: Episodes) -> None:
        parts, first_rows = episodes.locations(slice(None))
        self._rows_per_part = int((first_rows + episodes.lengths).max(initial=1))
        self._starts, distinct = np.unique(parts * self._rows_per_part + first_rows, True)
        self.episodes = episodes.only(distinct)
        """In the order of their numbers. One that a view repeats is here once."""
        self._first_numbers = 1 + np.cumsum(self.episodes.lengths) - self.episodes.lengths

    def gather(self, *reads: Read) -> None:
        for slots, out, at in reads:
            values = self._values(*self._episodes_and_steps(slots))
            out[positions_or_all(at)] = (
                values if slots.real is None else np.where(slots.real, values, 0)
            )

    def _episodes_and_steps(self, slots: Slots) -> tuple[Array, Array]:
        rows = slots.rows + slots.parts[:, None] * self._rows_per_part
        episodes = self._starts.searchsorted(rows[:, :1], side="right") - 1
        return episodes, rows - self._starts[episodes]

    def _values(self, episodes: Array, steps: Array) -> Array:
        numbers: Array = self._first_numbers[episodes] + steps
        return numbers


class Timesteps(StepNumbers):
    def _values(self, episodes: Array, steps: Array) -> Array:
        return steps


class ReturnsToGo(StepNumbers):
    """Holds one number for each step in memory."""

    def __init__(self, episodes: Episodes, earlier: "ReturnsToGo | None" = None) -> None:
        """`earlier` is of the same store when it had fewer episodes, which are not read again."""
        super().__init__(episodes)
        self.field = computed_fields(episodes.fields)[RETURNS_TO_GO]
        new = after(self.episodes, len(earlier.episodes.lengths) if earlier else 0)
        blocks = [np.where(valid, r.reshape(-1), 0) for _, r, valid in new.scan("rewards")]
        rewards = np.concatenate([[], *blocks], dtype=np.float64, casting="unsafe")
        # Summed per episode: a running sum over the store would carry a NaN into the others.
        sums = [np.cumsum(each[::-1])[::-1] for each in np.split(rewards, new.lengths.cumsum())]
        known = earlier._table if earlier else np.zeros(1)  # noqa: SLF001
        self._table: Array = np.concatenate([known, *sums], dtype=self.field.dtype)

    def _values(self, episodes: Array, steps: Array) -> Array:
        values: Array = self._table[super()._values(episodes, steps)]
        return values


def computed_fields(stored: Mapping[str, Field]) -> dict[str, Field]:
    """A stored field of the same name goes first."""
    fields = {TIMESTEPS: COUNT}
    if (sums := summed_rewards(stored)) is not None:
        fields[RETURNS_TO_GO] = sums
    return {name: field for name, field in fields.items() if name not in stored}


def computed_values(episodes: Episodes, name: str, earlier: Values | None = None) -> Values:
    """`earlier` is the same field when the store had fewer episodes."""
    if name == TIMESTEPS:
        return Timesteps(episodes)
    return ReturnsToGo(episodes, earlier if isinstance(earlier, ReturnsToGo) else None)


def summed_rewards(stored: Mapping[str, Field]) -> Field | None:
    """The type of a sum of rewards, if the store has one reward per step."""
    rewards = stored.get("rewards")
    if rewards is None or rewards.kind != "array" or rewards.shape not in ((), (1,)):
        return None
    return Field(np.dtype(np.float64 if rewards.dtype == np.float64 else np.float32))


def attr_values(episodes: Episodes, key: str, known: Sequence[Any] = ()) -> list[Any]:
    """An attr of every episode. Those of the first episodes are `known`, and not read again."""
    if not known:
        return episodes.attr_values(key)
    new = after(episodes, len(known))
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
