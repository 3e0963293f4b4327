"""Seekable streams over ranges of bytes, and copies in scratch space.

fsspec's own file objects are not used: they take a short answer for the end of a file, and mostly
do not notice a file that changes between two requests.
"""

import io
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any, cast

from epistore.io.transfer import TransferError

REQUEST_BYTES = 2**23


class RangeStream(io.RawIOBase):
    """`fetch(start, stop)` gives at least the first byte of a range. A failure of it is final."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.failure: TransferError | None = None
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(self._size), b""))

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        if self.failure is not None:
            raise self.failure
        stop = self._size if size < 0 else min(self._position + size, self._size)
        try:
            data = self._fetch(self._position, stop) if stop > self._position else b""
        except TransferError as error:
            self.failure = error
            raise
        self._position += len(data)
        return data


@contextmanager
def spooled(place: object, size: int, chunks: Generator[bytes, None, None]) -> Iterator[IO[bytes]]:
    """For a server without ranges: one download, read as far as needed into a nameless file."""

    def fetch(start: int, stop: int) -> bytes:
        while spool.tell() < stop:
            write_scratch(place, [next(chunks)], spool)
        if spool.tell() == size:
            next(chunks, None)  # lets the download check the whole file
        return os.pread(spool.fileno(), stop - start, start)

    with tempfile.TemporaryFile() as spool, closing(chunks):
        yield cast(IO[bytes], RangeStream(size, fetch))


def blocks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(REQUEST_BYTES), b"")


def write_scratch(place: object, blocks: Iterable[bytes], copy: IO[bytes]) -> None:
    """Unlike `shutil.copyfileobj`, this tells a full disk from a source that cannot be read."""
    for block in blocks:
        try:
            copy.write(block)
            copy.flush()
        except OSError as error:
            with suppress(OSError):  # or closing it later would fail again, and hide the cause
                copy.close()
            raise TransferError(
                f"{place}: it cannot be copied to {tempfile.gettempdir()} ({error.strerror}). "
                "Free some space there, or set TMPDIR to a larger disk."
            ) from error
