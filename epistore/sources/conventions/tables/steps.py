"""The arrays of one table under the source's names, with what is known of how to read them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from epistore.core.errors import UsageError, suggest
from epistore.sources.containers.arrays import BadArray, SourceArray, described
from epistore.sources.conventions.tables.options import AmbiguousError, TableOptions

Arrays = Mapping[str, SourceArray]


@dataclass(frozen=True)
class StepArrays:
    place: str
    arrays: Arrays
    """By key. Most have a row per step, and others one per episode or a single value."""
    options: TableOptions
    is_episode: bool = False
    """Whether it is known to be one episode, as a group called `demo_3` is."""
    is_whole_file: bool = False
    """Whether it is all that one file holds. Only messages depend on this."""
    has_final_row: bool = False
    """Whether an episode's last row is no step, but only its final observation."""
    late_fields: str = ""
    """With a final row: a regex of the fields that hold a step's value in the row after it."""
    unflagged_end: Literal["truncated", "incomplete"] | None = None
    """What it means if an episode ends without an end flag, where the program that wrote it is
    known."""
    is_reordered: bool = False
    """Whether its rows are in another order than in the file."""
    is_gathered: bool = False
    """Whether the rows of its episodes lay interleaved, and were brought together."""

    def has_rows(self, key: str | None, length: int) -> bool:
        return key in self.arrays and self.arrays[str(key)].shape[:1] == (length,)

    def is_column(self, key: str | None, length: int) -> bool:
        """Whether the array of this key can be read, and has one number or text for each of
        `length` steps."""
        array = self.arrays.get(str(key))
        shapes = (length,), (length, 1)
        return array is not None and array.shape in shapes and not isinstance(array, BadArray)

    def require_arrays(self, option: str, keys: Iterable[str]) -> None:
        """Raises if an option names an array that the table lacks."""
        for key in (key for key in keys if key not in self.arrays):
            hint = suggest(key, self.arrays)
            raise UsageError(f"{option}: {self.place} has no array {key!r}. {hint}")

    def ambiguity(self, cause: str) -> AmbiguousError:
        """An error that lists the table's arrays, followed by `cause`."""
        return AmbiguousError(f"{self.place}: it holds {described(self.arrays)}, and {cause}.")
