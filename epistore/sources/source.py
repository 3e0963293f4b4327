"""What a format offers: it detects its files, splits them into units of work, and reads a unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from epistore.core.errors import SourceError
from epistore.core.rows import Array, Rows
from epistore.io.file import File
from epistore.io.listing import Listing

Note = Callable[[str], None]
Wants = Callable[[str], bool]


@dataclass(frozen=True)
class Request:
    """What a format is told of the ingest that it reads for."""

    wants: Wants = lambda name: True
    """Whether the field of this name is kept. The ingest drops the others anyway. A format asks so
    that it need not read them, and so that damage in them cannot fail the ingest."""
    note: Note = lambda line: None
    """Adds a line to the summary, for whatever is dropped, renamed or decided. Equal lines are
    shown once, so leave the episode out of the wording."""
    split: str | None = None
    skip_bad: bool = False
    taken: frozenset[str] = frozenset()
    """The files that the store already holds, on append. Units already taken are skipped by
    name; only a format that joins all of its files into one unit has to leave these out."""
    dropped: Sequence[str] = ()
    """The patterns of `drop`, while planning. They let a column go unparsed before the name of its
    field is known."""


@dataclass
class SourceEpisode:
    """An episode under the store's field names. Reserved and unsafe names are changed later."""

    place: str
    """The file and the place in it, for messages and for `attrs["source"]`."""
    fields: dict[str, Rows]
    attrs: dict[str, Any] = field(default_factory=dict)
    final: dict[str, Any] = field(default_factory=dict)
    """The observation after the last action: per field, one step's value or encoded image."""
    masks: Array | None = None
    """False where the source marks a step as not valid."""
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For a vector field, what the source calls each entry of its last axis."""


@dataclass(frozen=True, kw_only=True)
class Unit(ABC):
    """Consecutive episodes that one process can read alone. It is pickled, so keep it small."""

    name: str
    """Unique, and the same in every run: a file's path, and a place in it if need be."""
    files: tuple[File, ...]
    """All files that it reads. Once one of them has changed, it no longer counts as the unit that
    an earlier ingest took."""
    metadata_files: tuple[File, ...] = ()
    """Files that describe it and are rewritten as the dataset grows. After a change to one, an
    ingest cannot be resumed, but new units can still be appended."""
    size: int
    """Roughly the bytes that it yields, with video decoded. Work is shared out, and progress shown,
    by this."""
    episodes: int | None = None
    """How many items `read` yields, where that is known for certain."""
    splits: tuple[str, ...] = ()
    """The splits that all of its episodes are in."""

    is_foreign: ClassVar[bool] = True
    """False for the caller's own iterable, which can be read only once, and whose exceptions reach
    the caller as they are."""

    @abstractmethod
    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        """Yield the episodes in order.

        Yield an error in place of a bad episode if the next can still be found; raise it if not.
        An episode's lazy rows are read at most once, and before the next episode is asked for.
        """

    def file_sizes(self) -> dict[str, int]:
        """The bytes of each of its files, which the summary compares with the store's."""
        return {str(file): file.size for file in self.files}

    def changed_meaning(self, options: Mapping[str, Any]) -> str:
        """How an earlier version read this unit differently, or "" if it did not.

        `options` are those in the receipt of an earlier ingest, and show which version made it. An
        append is refused if there is a difference.
        """
        return ""

    def count(self, request: Request) -> int:
        """The number of episodes, for `limit`. Override this if reading is the slow way to it."""
        return sum(1 for _ in self.read(request)) if self.episodes is None else self.episodes


@dataclass(frozen=True)
class Format(ABC):
    """A kind of dataset. Each subclass is a frozen dataclass, whose fields are the format's `-o
    KEY=VALUE` options."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def detect(cls, listing: Listing) -> list[File]:
        """The listed files that belong to datasets of this format, metadata and media included.

        Cheap, and never raises: a damaged file that is evidently of this format is claimed, so
        that reading it gives the right message, and a stray file is not.
        """

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        """The files to read when the user names this format and `detect` finds nothing."""
        return []

    @abstractmethod
    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        """Split the detected files into units, in episode order, without reading bulk data."""
