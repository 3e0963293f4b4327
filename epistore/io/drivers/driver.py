"""What a kind of server must offer, and what is known of a file on one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass

from epistore.io.url import Url

CHUNK_BYTES = 2**20

Chunks = Generator[bytes, None, None]
Wanted = Callable[[str], bool]
"""Takes a file's path below a folder."""


@dataclass(frozen=True, slots=True)
class Remote:
    """One version of a file on a server. It holds no connection, so it can go to any process."""

    driver: "Driver"
    url: Url
    size: int
    version: str
    has_ranges: bool = True
    """False if the server only sends it from its start."""


@dataclass(frozen=True)
class Driver(ABC):
    """`stat` and `walk` retry by themselves, since they may make many requests."""

    @abstractmethod
    def stat(self, url: Url) -> Remote | None:
        """The file, or None for a folder."""

    @abstractmethod
    def walk(self, folder: Url, wanted: Wanted) -> list[Remote]:
        """The files at any depth."""

    @abstractmethod
    def get(self, file: Remote, start: int, stop: int) -> Chunks:
        """One request for a range of that very version. It may end early."""

    def anonymous(self) -> "Driver | None":
        """The same without credentials, if that is worth a try."""
        return None
