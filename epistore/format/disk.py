"""Every change that epistore makes to a store's files, so that tests can fail each one."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from epistore.core.errors import StoreError
from epistore.core.rows import Array

Bytes: TypeAlias = bytes | Array
"""Bytes, or a one-dimensional uint8 array that stands for them without a copy."""

_BUFFER_BYTES = 2**18
_WRITEBACK_BYTES = 2**23


class NewFile:
    """A file written front to back, which can be cut back to an earlier size."""

    def __init__(self, path: Path, resume: bool = False) -> None:
        self.path = path
        self._buffer = bytearray()
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_NOFOLLOW if resume else os.O_EXCL)
        with _reporting(path):
            self._fd = os.open(path, flags, 0o666)
            self.size = self._sent_to_disk = os.fstat(self._fd).st_size if resume else 0

    def write(self, data: Bytes) -> None:
        self.size += len(data)
        if len(self._buffer) + len(data) > _BUFFER_BYTES:
            self._flush()
        if len(data) > _BUFFER_BYTES // 4:
            self._flush()
            self._write_through(data)
        else:
            self._buffer += data if isinstance(data, bytes) else data.data

    def truncate(self, size: int) -> None:
        self._flush()
        with _reporting(self.path):
            os.ftruncate(self._fd, size)
        self.size = size

    def finish(self) -> None:
        self._flush()
        fd, self._fd = self._fd, -1
        with _reporting(self.path):
            os.close(fd)

    def abandon(self) -> None:
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            os.close(fd)

    def _flush(self) -> None:
        if self._buffer:
            self._write_through(bytes(self._buffer))
            self._buffer.clear()

    def _write_through(self, data: Bytes) -> None:
        with _reporting(self.path):
            while len(data):
                data = data[os.write(self._fd, data if isinstance(data, bytes) else data.data) :]
            if self.size - self._sent_to_disk >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                # On pages this fresh, the advice only starts their writing. The disk then works
                # while we decode, and not all at once in the final sync.
                os.posix_fadvise(self._fd, self._sent_to_disk, 0, os.POSIX_FADV_DONTNEED)
                self._sent_to_disk = self.size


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


def link_or_copy(source: Path, target: Path) -> None:
    """Files of a store never change, so on one file system two stores can share them."""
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


def sync_tree(folder: Path) -> None:
    """Make a new folder, all that is in it and its own name survive a power cut."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        sync(path)


def sync(path: Path, barrier: bool = False) -> None:
    with _reporting(path):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
            if barrier and hasattr(
                fcntl, "F_FULLFSYNC"
            ):  # macOS's fsync stops at the drive's cache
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
