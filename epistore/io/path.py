"""`RemotePath`, through which every byte from a server is fetched, and what it asks of a driver."""

import errno
import zlib
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import IO, Literal, NamedTuple, Protocol, Self, TypeVar, cast

from epistore.io.stream import RangeStream, spooled
from epistore.io.transfer import (
    MissingError,
    RefusedError,
    ShortReadError,
    changed,
    note_answer_from,
    resumed,
    retried,
)
from epistore.io.url import Url

_CHECKSUM = "crc32:"
T = TypeVar("T")


class Answer(NamedTuple):
    """A server's answer to a request for bytes. It may hold more or fewer than were asked for."""

    chunks: Iterable[bytes]
    start: int
    size: int | None
    """The size of the whole file, if the answer tells it."""
    version: str
    has_ranges: bool = True
    page: str = ""
    """Where the redirects led, if that is a web page."""


class Driver(Protocol):
    """One kind of server. `stat` and `walk` retry by themselves: they may make many requests."""

    def get(
        self, path: "RemotePath", start: int, stop: int | None
    ) -> AbstractContextManager[Answer]: ...

    def stat(self, url: Url) -> "RemotePath | None":
        """The file, or None for a folder."""

    def walk(self, folder: Url, wanted: Callable[[str], bool]) -> list["RemotePath"]:
        """The files at any depth whose path below the folder is wanted.

        Where each subfolder takes a request, `wanted` is asked about it too, with a final slash.
        """

    def anonymous(self) -> "Driver | None":
        """This driver without credentials, if that is worth a try."""
        return None


@dataclass(frozen=True, slots=True)
class RemotePath:
    """A `ReadablePath` on a server. It holds no connection, so any thread or process may use it.

    A path from a listing or from `probe` is *pinned*: it has a size and a version, and reading
    it is an error once the server holds another version, or none.
    """

    driver: Driver = field(compare=False, repr=False)
    url: Url
    size: int = -1
    version: str | None = None
    has_ranges: bool = True

    def __str__(self) -> str:
        return self.url.address

    def __truediv__(self, name: str, /) -> Self:
        return type(self)(self.driver, self.url.child(name))

    def read_bytes(self) -> bytes:
        if self.version is not None:
            return self.read_range(0, self.size)
        return self._first_request(lambda path: retried(path, path.whole))

    def read_range(self, start: int, stop: int) -> bytes:
        """Exactly these bytes of a pinned path."""
        return b"".join(self._chunks(start, stop))

    def open(
        self, mode: Literal["rb"] = "rb", buffering: Literal[0] = 0
    ) -> AbstractContextManager[IO[bytes]]:
        """Opening takes one request, unless the path is pinned already."""
        if self.version is None:
            return self._first_request(RemotePath.probe)[0].open()
        if self.has_ranges:
            return cast(IO[bytes], RangeStream(self.size, self.read_range))
        return spooled(self, self.size, self._chunks(0, self.size))

    def probe(self) -> tuple["RemotePath", str]:
        """This path pinned, and `Answer.page`. It asks by GET: a URL is signed for one method."""
        return retried(self, lambda: self._pinned(0)[:2])

    def head(self, count: int) -> tuple["RemotePath", bytes]:
        """This path pinned, and up to `count` of its first bytes, from the same request."""
        pinned, _, data = self._first_request(lambda p: retried(p, lambda: p._pinned(count)))  # noqa: SLF001
        return pinned, data

    def _pinned(self, count: int) -> tuple["RemotePath", str, bytes]:
        data = b""
        with self.driver.get(self, 0, max(256, count)) as answer:
            chunks, start, size, version, has_ranges, page = answer
            if size is not None and version:
                pieces = iter(() if start else chunks)
                while len(data) < count and (chunk := next(pieces, None)) is not None:
                    data += chunk
                pinned = replace(self, size=size, version=version, has_ranges=has_ranges)
                return pinned, page, data[:count]
        size = checksum = 0  # nothing else tells its size, or one version from another
        with self.driver.get(whole := replace(self, has_ranges=False), 0, None) as answer:
            for chunk in answer.chunks:
                data += chunk[: count - len(data)]
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
        return replace(whole, size=size, version=f"{_CHECKSUM}{checksum}"), page, data

    def _first_request(self, ask: Callable[["RemotePath"], T]) -> T:
        try:
            return or_anonymously(self.driver, lambda d: ask(replace(self, driver=d)))[1]
        except MissingError:
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self)) from None

    def whole(self) -> bytes:
        """One attempt at the whole file."""
        with self.driver.get(self, 0, None) as answer:
            data = b"".join(answer.chunks)
        if answer.size not in (None, len(data)):
            raise ShortReadError
        note_answer_from(self.url)
        return data

    def _chunks(self, start: int, stop: int) -> Generator[bytes, None, None]:
        """A range in pieces. After a failure it goes on from the last byte that arrived."""
        by_checksum = str(self.version).startswith(_CHECKSUM)
        position, checksum = start, 0
        note_answer_from(self.url)  # to the process that pinned this path

        def rest() -> Generator[bytes, None, None]:
            nonlocal position, checksum
            with self.driver.get(self, position, stop) as answer:
                is_same = by_checksum or answer.version == self.version
                if not is_same or answer.size not in (None, self.size):
                    raise changed(self)
                if (at := answer.start) > position:
                    raise ShortReadError
                resent = 0  # the checksum of this answer, which must repeat what came before
                for chunk in answer.chunks:
                    old, new = chunk[: position - at], chunk[position - at : stop - at]
                    at += len(chunk)
                    if by_checksum:
                        resent = zlib.crc32(old, resent)
                        if at > self.size or (new and resent != checksum):
                            raise changed(self)
                        checksum, resent = zlib.crc32(new, checksum), zlib.crc32(new, resent)
                    if new:
                        position += len(new)
                        yield new
                    if at > stop:
                        break
            if position < stop:
                raise ShortReadError

        if start < stop:
            yield from resumed(self, rest)
        if by_checksum and position == self.size and self.version != f"{_CHECKSUM}{checksum}":
            raise changed(self)


def or_anonymously(driver: Driver, ask: Callable[[Driver], T]) -> tuple[Driver, T]:
    """A public bucket may refuse credentials that are stale or for elsewhere, and needs none."""
    try:
        return driver, ask(driver)
    except RefusedError as error:
        if isinstance(error, MissingError) or (anonymous := driver.anonymous()) is None:
            raise
    return anonymous, ask(anonymous)
