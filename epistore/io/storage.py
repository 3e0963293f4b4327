"""The one interface through which bytes are read, be they on a disk or on a server."""

from contextlib import AbstractContextManager
from typing import IO, Literal, Protocol, Self


class ReadablePath(Protocol):
    """The part of `pathlib.Path` that reading needs, so a local path is one as it stands.

    `str` gives an address that is fit to show. A missing file raises `FileNotFoundError`.
    """

    def __truediv__(self, name: str, /) -> Self: ...

    def read_bytes(self) -> bytes:
        """The whole file. From a server this is one request."""

    def open(self, mode: Literal["rb"], buffering: Literal[0]) -> AbstractContextManager[IO[bytes]]:
        """A seekable stream. From a server, each `readinto` is one request for just those bytes."""
