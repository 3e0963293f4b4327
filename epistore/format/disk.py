"""Every change that epistore makes to a store's files, so that tests can fail each one."""

import errno
import fcntl
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from epistore.core.errors import StoreError
from epistore.core.rows import Array
from epistore.io.threads import in_parallel

Bytes: TypeAlias = bytes | Array
"""Bytes, or a one-dimensional uint8 array that stands for them without a copy."""

_BUFFER_BYTES = 2**18
_WRITEBACK_BYTES = 2**23
_SYNCS_AT_ONCE = 8
_MAX_HELD_FILES = 32
_APPENDING = os.O_WRONLY | os.O_APPEND


class NewFile:
    """A file written front to back, which can be cut back to an earlier size."""

    def __init__(self, path: Path, resume: bool = False) -> None:
        self.path = path
        self._raw = _RawFile(path, os.O_CREAT | (os.O_NOFOLLOW if resume else os.O_EXCL))
        with _reporting(path):
            self.size = path.stat().st_size if resume else 0
        self._buffered = io.BufferedWriter(self._raw, _BUFFER_BYTES)

    def write(self, data: Bytes) -> None:
        self.size += self._buffered.write(data if isinstance(data, bytes) else data.data)

    def truncate(self, size: int) -> None:
        self._buffered.flush()
        with self._raw.descriptor() as fd:
            os.ftruncate(fd, size)
        self.size = size

    def finish(self) -> None:
        with _reporting(self.path):
            self._buffered.close()

    def abandon(self) -> None:
        self._raw.close()  # so that what is still buffered is never written


class _RawFile(io.RawIOBase):
    """An unbuffered file to append to. Tests could not fail the writes of `io.FileIO` one by one.

    A recording may write thousands of files at once. Only the first few stay open between writes.
    """

    _held: ClassVar[set[int]] = set()

    def __init__(self, path: Path, flags: int) -> None:
        self._path, self._pid, self._unsent = path, os.getpid(), 0
        self._fd: int | None = None
        with _reporting(path):
            fd = os.open(path, _APPENDING | flags, 0o666)
            if len(self._held) < _MAX_HELD_FILES:
                self._fd = fd
                self._held.add(fd)
            else:
                os.close(fd)

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        with _reporting(self._path):
            fd = os.open(self._path, _APPENDING | os.O_NOFOLLOW) if self._fd is None else self._fd
            try:
                yield fd
            finally:
                if self._fd is None:
                    os.close(fd)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # a forked child flushes its copy of the buffer as it exits
            return len(data)
        with self.descriptor() as fd:
            count = os.write(fd, data)
            self._unsent += count
            if self._unsent >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                # On pages this fresh, the advice only starts their writing. The disk then works
                # while we decode, and not all at once in the final sync.
                start = max(0, os.fstat(fd).st_size - self._unsent)
                os.posix_fadvise(fd, start, 0, os.POSIX_FADV_DONTNEED)
                self._unsent = 0
        return count

    def close(self) -> None:
        if not self.closed:
            super().close()
            if self._fd is not None:
                self._held.discard(self._fd)
                os.close(self._fd)


def write_file(path: Path, data: bytes) -> None:
    file = NewFile(path)
    try:
        file.write(data)
        file.finish()
    finally:
        file.abandon()


def replace_file(path: Path, data: bytes) -> None:
    """Give a file new content atomically and durably."""
    draft = draft_of(path)
    remove(draft)
    write_file(draft, data)
    sync(draft, barrier=True)
    with _reporting(path):
        os.replace(draft, path)
    sync(path.parent, barrier=True)


def rename(source: Path, target: Path) -> None:
    with _reporting(target):
        os.rename(source, target)
    sync(target.parent)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def make_folder(path: Path) -> None:
    """Make a folder and any that are missing above it."""
    if not path.is_dir():
        make_folder(path.parent)
        with _reporting(path):
            try:
                os.mkdir(path)
            except FileExistsError:  # another process may have made it just now
                if not path.is_dir():
                    raise


def link_tree(source: Path, target: Path) -> None:
    """Copy a folder by hard links where that is possible.

    Files of a part never change, so parts can share them.
    """
    for file in sorted(source.rglob("*")):
        if file.is_file():
            twin = target / file.relative_to(source)
            make_folder(twin.parent)
            _link_or_copy(file, twin)


def _link_or_copy(source: Path, target: Path) -> None:
    with _reporting(target):
        try:
            os.link(source.resolve(), target)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP):
                raise
            shutil.copyfile(source, target)


def remove(path: Path) -> None:
    with _reporting(path):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)


def size(folder: Path) -> int:
    """The bytes of all files in a folder. A file that is linked twice counts once."""
    stats = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({(stat.st_dev, stat.st_ino): stat.st_size for stat in stats}.values())


def sync_tree(folder: Path) -> None:
    """Make a new folder, all that is in it and its own name survive a power cut."""
    errors = []

    def attempt(path: Path) -> None:
        try:
            sync(path)
        except StoreError as error:  # raised once all have ended, since the folder is then removed
            errors.append(error)

    # A part has some 50 files and folders. Syncs that wait together share the disk's flushes.
    in_parallel(attempt, [*folder.rglob("*"), folder, folder.parent], _SYNCS_AT_ONCE)
    if errors:
        raise errors[0]


def sync(path: Path, barrier: bool = False) -> None:
    with _reporting(path):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
            if barrier and hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync stops at the disk's cache
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts have no such call
                raise
        finally:
            os.close(fd)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space" if full else "Check the disk and your rights"
        raise StoreError(
            f"{path}: cannot be written ({error.strerror or error}). {remedy} and run it again; "
            "whatever was committed is intact."
        ) from error
