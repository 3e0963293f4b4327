"""A file on a server as a seekable stream, which ends only where the file does."""

import gc
import io
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from epistore.io.drivers.driver import Chunks, Remote
from epistore.io.transfer import TransferError, changed, retried

PAGE_BYTES = 2**16
REQUEST_BYTES = 2**23
_CACHE_BYTES = 12 * REQUEST_BYTES


class ShortReadError(ConnectionError):
    """An answer that ended before the bytes that were asked for did."""


@contextmanager
def open_remote(file: Remote) -> Iterator[IO[bytes]]:
    raw = _Paged(file) if file.has_ranges else _Spooled(file)
    with io.BufferedReader(raw) as stream:
        try:
            yield stream
        except Exception:
            if raw.failure is None:
                raise
        # A C library that was reading may have taken the failure for damage, or for the end.
        if raw.failure is not None:
            raise raw.failure


@contextmanager
def writing_scratch(place: object) -> Iterator[None]:
    """A full disk is no fault of the file's."""
    try:
        yield
    except OSError as error:
        raise TransferError(
            f"{place}: it cannot be copied to {tempfile.gettempdir()} ({error.strerror}). "
            "Free some space there, or set TMPDIR to a larger disk."
        ) from error


class _Stream(io.RawIOBase):
    def __init__(self, file: Remote) -> None:
        self.failure: TransferError | None = None
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._file.size), b""))

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        stop = min(self._position + count, self._file.size)
        try:
            data = self._some(self._position, stop) if stop > self._position else b""
        except TransferError as error:
            self.failure = error
            raise
        self._position += len(data)
        return data

    def _some(self, start: int, stop: int) -> bytes:
        """At least the first byte of a range."""
        raise NotImplementedError


class _Pages:
    """The pages last used in this process. Detection, planning and reading all open a file anew."""

    def __init__(self) -> None:
        self._pages: OrderedDict[tuple[Remote, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: tuple[Remote, int]) -> bool:
        return key in self._pages

    def get(self, file: Remote, number: int) -> bytes | None:
        with self._lock:
            if (page := self._pages.get((file, number))) is not None:
                self._pages.move_to_end((file, number))
            return page

    def put(self, file: Remote, number: int, page: bytes) -> None:
        with self._lock:
            self._pages[file, number] = page
            while len(self._pages) > _CACHE_BYTES // PAGE_BYTES:
                self._pages.popitem(last=False)


_pages = _Pages()


class _Paged(_Stream):
    """Asks for ranges: a page after a jump, and ever more where reading goes on in order."""

    def _some(self, start: int, stop: int) -> bytes:
        number, offset = divmod(start, PAGE_BYTES)
        page = _pages.get(self._file, number) or self._load(number, -(-stop // PAGE_BYTES) - number)
        return page[offset : offset + stop - start]

    def _load(self, first: int, needed: int) -> bytes:
        # Judging by the pages just before it follows several columns that are read in turns, too.
        file, most = self._file, REQUEST_BYTES // PAGE_BYTES
        behind = next((n for n in range(most) if (file, first - 1 - n) not in _pages), most)
        count = min(max(needed, 2 * behind), most)
        count = next((n for n in range(1, count) if (file, first + n) in _pages), count)
        data = self._fetch(first * PAGE_BYTES, min((first + count) * PAGE_BYTES, file.size))
        for number, at in enumerate(range(0, len(data), PAGE_BYTES), first):
            _pages.put(file, number, bytes(data[at : at + PAGE_BYTES]))
        return bytes(data[:PAGE_BYTES])

    def _fetch(self, start: int, stop: int) -> memoryview:
        file, data = self._file, bytearray()

        def fetch_rest() -> None:
            if start + len(data) < stop:
                with closing(file.driver.get(file, start + len(data), stop)) as chunks:
                    for chunk in chunks:
                        data.extend(chunk)
            if start + len(data) < stop:
                raise ShortReadError

        with _collector_paused():
            retried(file.url, fetch_rest, data.__len__)
        return memoryview(data)


class _Spooled(_Stream):
    """For a server without ranges: one request, read as far as needed into a nameless file."""

    def __init__(self, file: Remote) -> None:
        super().__init__(file)
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._chunks: Chunks | None = None
        self._held = self._received = 0

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._spool.close()
        super().close()

    def _some(self, start: int, stop: int) -> bytes:
        if self._held <= start:
            with _collector_paused():
                retried(self._file.url, lambda: self._receive(start), lambda: self._held)
        return os.pread(self._spool.fileno(), min(stop, self._held) - start, start)

    def _receive(self, beyond: int) -> None:
        chunks, self._chunks = self._chunks, None  # one that fails is not used again
        if chunks is None:
            chunks, self._received = self._file.driver.get(self._file, 0, self._file.size), 0
        for chunk in chunks:
            # A second request starts over, and has to agree with what the first one gave.
            again = os.pread(self._spool.fileno(), len(chunk), self._received)
            if not chunk.startswith(again):
                raise changed(self._file.url)
            with writing_scratch(self._file.url):
                while (done := self._held - self._received) < len(chunk):
                    self._held += self._spool.write(chunk[done:])
            self._received += len(chunk)
            if self._held > beyond:
                self._chunks = chunks
                return
        raise ShortReadError


@contextmanager
def _collector_paused() -> Iterator[None]:
    """h5py holds its lock while it waits for us, and we wait for fsspec's thread. Were that
    thread to collect an h5py object, it would wait for the lock."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
