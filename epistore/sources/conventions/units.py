"""Making units of work, and carrying on past a bad episode."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from epistore.core.errors import SourceError
from epistore.sources.source import Request, Unit

UNIT_BYTES = 2**25

T = TypeVar("T")
Read = TypeVar("Read")


@dataclass(frozen=True, kw_only=True)
class Unreadable(Unit):
    """A unit that only yields an error. It stands for a file that could not be planned, so that
    `skip_bad` lists that."""

    message: str

    @classmethod
    def of(cls, name: str, error: SourceError, request: Request) -> "Unreadable":
        if not request.skip_bad:
            raise error
        # What it holds is unknown, so it may be in the split that was asked for.
        splits = () if request.split is None else (request.split,)
        return cls(name=name, files=(), size=1, episodes=1, splits=splits, message=str(error))

    def read(self, request: Request) -> Iterator[SourceError]:
        yield SourceError(self.message)


def split_for_units(items: list[T], item_bytes: int) -> list[tuple[T, ...]]:
    """Divides episodes of about `item_bytes` each into groups of a unit's size."""
    count = max(1, UNIT_BYTES // max(1, item_bytes))
    return [tuple(items[at : at + count]) for at in range(0, len(items), count)]


def each_episode(read: Callable[[T], Read], items: Iterable[T]) -> Iterator[Read | SourceError]:
    """`read(item)` for each item, or the error that it raises, so that one bad episode does not
    hide the next."""
    for item in items:
        try:
            yield read(item)
        except SourceError as error:
            yield error
