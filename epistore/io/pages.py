"""Reading a source's file on a server in few requests, however little a parser asks for at a time.

Detection, planning and reading each open a file anew, so its pages are kept by the process.
fsspec's caches and `io.BufferedReader` last only as long as one open file.
"""

import gc
import io
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, cast

from epistore.io.path import RemotePath
from epistore.io.stream import REQUEST_BYTES, RangeStream

PAGE_BYTES = 2**16
CACHE_BYTES = 12 * REQUEST_BYTES

_pages: OrderedDict[tuple[RemotePath, int], bytes] = OrderedDict()
"""The pages that are kept, by file and page number, the least recently used first."""
_pauses: list[bool] = []
"""For each pause of the garbage collector that is under way, whether it was on before."""
_lock = threading.Lock()


@contextmanager
def open_paged(path: RemotePath) -> Iterator[IO[bytes]]:
    paged = RangeStream(path.size, partial(_read, path))
    with nullcontext(paged) if path.has_ranges else path.open() as opened:
        raw = cast(RangeStream, opened)
        try:
            yield io.BufferedReader(raw)
        except Exception:
            if raw.failure is None:
                raise
        # A C library that was reading may have taken the failure for damage, or for the end.
        if raw.failure is not None:
            raise raw.failure


def _read(path: RemotePath, start: int, stop: int) -> bytes:
    """The part of a range that lies in its first page."""
    number, offset = divmod(start, PAGE_BYTES)
    with _lock:
        if page := _pages.get((path, number)):
            _pages.move_to_end((path, number))
    page = page or _load(path, number, -(-stop // PAGE_BYTES) - number)
    return page[offset : offset + stop - start]


def _load(path: RemotePath, first: int, needed: int) -> bytes:
    # Reads ahead by twice the run of cached pages that ends here: little after a jump, and ever
    # more where reading goes on in order, even if it does so at several places in turn.
    most = REQUEST_BYTES // PAGE_BYTES
    behind = next((n for n in range(most) if (path, first - 1 - n) not in _pages), most)
    count = min(max(needed, 2 * behind), most)
    count = next((n for n in range(1, count) if (path, first + n) in _pages), count)
    with _collector_paused():
        data = path.read_range(first * PAGE_BYTES, min((first + count) * PAGE_BYTES, path.size))
    with _lock:
        for number, at in enumerate(range(0, len(data), PAGE_BYTES), first):
            _pages[path, number] = data[at : at + PAGE_BYTES]
        while len(_pages) > CACHE_BYTES // PAGE_BYTES:
            _pages.popitem(last=False)
    return data[:PAGE_BYTES]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """h5py holds its lock while it waits for us, and we wait for fsspec's thread. Were that
    thread to collect an h5py object, it would wait for the lock. The last pause to end restores
    what the first one found."""
    with _lock:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop() and not _pauses:
                gc.enable()


def _after_fork() -> None:
    """The threads that had paused the collector do not exist in the child."""
    if any(_pauses):
        gc.enable()
    _pauses.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
