"""All that sampling needs of a store, or of a view of one."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.slots import FieldValues, Slots


class ChangingAttr(Protocol):
    """An attr that may change within an episode, such as the task."""

    @property
    def changes(self) -> bool: ...

    def at(self, positions: Array, steps: Array) -> Array:
        """The value in force at each step, as objects. None where there is none."""


class Episodes(Protocol):
    """Some episodes, named by their position from 0. Arrays have an entry for each. It pickles."""

    @property
    def fields(self) -> Mapping[str, Field]: ...

    @property
    def lengths(self) -> Array: ...

    @property
    def has_masked_steps(self) -> bool:
        """Whether any step may be masked. If not, "masks" need not be read."""

    def only(self, positions: Array) -> Self:
        """The episodes at these positions."""

    def refreshed(self) -> Self:
        """The episodes that the store has now, or itself if nothing was committed."""

    @property
    def history(self) -> object:
        """A token that stays the same for as long as episodes are only appended to the store."""

    def ids(self) -> list[str]: ...

    def values(self, name: str) -> FieldValues:
        """The reader of a field, of "masks", or of "final/<field>"."""

    def locations(self, positions: Array | slice) -> tuple[Array, Array]:
        """The part that each of these episodes lies in, and its first row there."""

    def final_slots(self, positions: Array) -> Slots:
        """The rows of these episodes in any "final/<field>", which has one row per episode."""

    def has_final(self, name: str) -> Array:
        """Which episodes have a final observation of a field."""

    def attr_values(self, key: str) -> list[Any]:
        """One attr of each episode, or None where it is absent. A key that none has is refused."""

    def timeline(self, key: str) -> ChangingAttr: ...

    def checksums(self, name: str) -> Array:
        """Each episode's checksum of a field, which is the same wherever the store lies."""

    def scan(self, name: str) -> Iterator[tuple[Array, ...]]:
        """Every step of a field, in blocks of: its episode's position, its value and its mask."""


def episodes_after(episodes: Episodes, count: int) -> Episodes:
    """All but the first `count` episodes."""
    return episodes.only(np.arange(count, len(episodes.lengths)))
