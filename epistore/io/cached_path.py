"""A path on a server or a slow mount, whose small reads are kept in a cache.

What is kept here has not been checked. Whoever finds fault with it asks again with `afresh`.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import IO, Literal, NamedTuple, Self, cast

import msgspec

from epistore.io.cache import Cache, key_of
from epistore.io.path import RemotePath
from epistore.io.stream import RangeStream, blocks_of

# A file's first bytes come with its size, so a small file takes one request and one disk block.
_HEAD_BYTES = 3900
_DIGEST_BYTES = 4
_WHOLE_FILE_SHARE = 0.25

Writing = Callable[[IO[bytes]], object]

_IS_AFRESH = ContextVar("is_afresh", default=False)
_IS_PASSING = ContextVar("is_passing", default=False)


def afresh() -> AbstractContextManager[None]:
    """Within this block, what the cache holds is fetched again and replaced."""
    return _setting(_IS_AFRESH)


def passing_through() -> AbstractContextManager[None]:
    """Within this block, ranges are not kept: they are data that the caller keeps by itself."""
    return _setting(_IS_PASSING)


class _Head(NamedTuple):
    size: int
    version: str | None
    has_ranges: bool
    data: bytes


class CachedPath:
    """A `ReadablePath`. Its entries are named by its address, which holds no credentials."""

    def __init__(self, origin: Path | RemotePath, cache: Cache) -> None:
        self._origin = origin
        self.cache = cache
        self._head: _Head | None = None

    def __str__(self) -> str:
        return str(self._origin)

    def __truediv__(self, name: str, /) -> Self:
        return type(self)(self._origin / name, self.cache)

    def read_bytes(self) -> bytes:
        return self._kept("whole", self._origin.read_bytes)

    def open(
        self, mode: Literal["rb"] = "rb", buffering: Literal[0] = 0
    ) -> AbstractContextManager[IO[bytes]]:
        head = self._head = self._head or self._load_head()

        def read(start: int, stop: int) -> bytes:
            if stop <= len(head.data):
                return head.data[start:stop]
            if _IS_PASSING.get():
                return self._fetch(head, start, stop)
            return self._kept((start, stop, head.size), lambda: self._fetch(head, start, stop))

        return cast(IO[bytes], RangeStream(head.size, read))

    def _load_head(self) -> _Head:
        def fetch() -> bytes:
            if isinstance(self._origin, RemotePath):
                path, data = self._origin.head(_HEAD_BYTES)
                return msgspec.msgpack.encode(_Head(path.size, path.version, path.has_ranges, data))
            with self._origin.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                return msgspec.msgpack.encode(_Head(size, None, True, file.read(_HEAD_BYTES)))

        return msgspec.msgpack.decode(self._kept("head", fetch), type=_Head)

    def _fetch(self, head: _Head, start: int, stop: int) -> bytes:
        with self._opened(head) as file:
            file.seek(start)
            return file.read(stop - start)

    def _opened(self, head: _Head) -> AbstractContextManager[IO[bytes]]:
        """From a server without ranges a file is kept whole, or each read would fetch it anew."""
        if not isinstance(self._origin, RemotePath):
            return self._origin.open("rb")
        pin = replace(
            self._origin, size=head.size, version=head.version, has_ranges=head.has_ranges
        )
        if head.has_ranges or head.size > _WHOLE_FILE_SHARE * self.cache.size:
            return pin.open()

        def write(file: IO[bytes]) -> None:
            with pin.open() as stream:
                file.writelines(blocks_of(stream))

        return self._entry(head.version, lambda: (head.size, write))

    def _kept(self, which: object, fetch: Callable[[], bytes]) -> bytes:
        """An entry starts with a digest of its bytes, since a power cut may leave it torn."""

        def prepare() -> tuple[int, Writing]:
            data = fetch()
            return _DIGEST_BYTES + len(data), lambda file: file.write(_digest(data) + data)

        with self._entry(which, prepare) as entry:
            digest, data = entry.read(_DIGEST_BYTES), entry.read()
        if digest == _digest(data):
            return data
        self.cache.discard(key_of(str(self), which))
        return fetch()

    def _entry(self, which: object, prepare: Callable[[], tuple[int, Writing]]) -> IO[bytes]:
        """`prepare` gives the size of an entry that is missing, and what writes it."""
        key = key_of(str(self), which)

        def make() -> int:
            size, write = prepare()

            def write_in(folder: Path) -> Path:
                with (folder / key).open("wb") as file:
                    write(file)
                return folder / key

            return self.cache.add(key, size, write_in)

        if self.cache.touch(key) and _IS_AFRESH.get():
            self.cache.discard(key)
        return open(self.cache.open(key, make), "rb")


def _digest(data: bytes) -> bytes:
    return zlib.crc32(data, 1).to_bytes(_DIGEST_BYTES)


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)
