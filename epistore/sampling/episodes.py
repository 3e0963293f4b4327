"""All that sampling needs of a store, or of a view of one."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.slots import Slots, Values


class ChangingAttr(Protocol):
    """An attr that may change within an episode, such as the task."""

    @property
    def changes(self) -> bool: ...

    def at(self, positions: Array, steps: Array) -> Array:
        """The value in force at each step, as objects. None where there is none."""


class Episodes(Protocol):
    """Episodes are named by their position, and arrays have an entry for each. It pickles."""

    @property
    def fields(self) -> Mapping[str, Field]: ...

    @property
    def lengths(self) -> Array: ...

    @property
    def has_masked_steps(self) -> bool:
        """If not, "masks" is true throughout and need not be read."""

    def only(self, positions: Array) -> Self: ...

    def refreshed(self) -> Self:
        """The episodes that the store has now, or itself if nothing was committed."""

    @property
    def history(self) -> object:
        """The same for episodes that differ only by some more or fewer at their end."""

    def ids(self) -> list[str]: ...

    def values(self, name: str) -> Values:
        """Of a field, of "masks", or of "final/<field>"."""

    def locations(self, positions: Array | slice) -> tuple[Array, Array]:
        """The part that each of these episodes lies in, and its first row there."""

    def final_slots(self, positions: Array) -> Slots:
        """Where these episodes lie in any "final/<field>"."""

    def has_final(self, name: str) -> Array: ...

    def attr_values(self, key: str) -> list[Any]: ...

    def timeline(self, key: str) -> ChangingAttr: ...

    def checksums(self, name: str) -> Array:
        """Equal for equal stored values of a field, wherever the store lies."""

    def scan(self, name: str) -> Iterator[tuple[Array, ...]]:
        """Every step of a field, in blocks of: its episode's position, its value and its mask."""


def after(episodes: Episodes, count: int) -> Episodes:
    """All but the first `count` episodes."""
    return episodes.only(np.arange(count, len(episodes.lengths)))
