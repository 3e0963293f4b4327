"""One writer per store.

This is `lockf`, not `flock`: the kernel drops it when its process dies, whereas `flock` would
live on in that process's forked children.
"""

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from epistore.core.errors import StoreError

LOCK_FILE = ".lock"

_POLL_SECONDS = 0.2

# `lockf` does not exclude a second writer within a process, so each process lists its own.
_held: dict[tuple[int, Path], object] = {}


class BusyError(StoreError):
    """A store whose lock another writer holds."""


class WriterLock:
    def __init__(self, root: Path) -> None:
        self._path = root.resolve() / LOCK_FILE
        self._key = (os.getpid(), self._path)
        self._fd = -1
        busy = BusyError(f"{root}: another writer is at work on this store. Wait for it to end.")
        token = object()
        if _held.setdefault(self._key, token) is not token:
            raise busy
        try:
            while not self._acquire():
                pass
        except OSError as error:
            del _held[self._key]
            if error.errno == errno.EAGAIN:
                raise busy from None
            raise StoreError(
                f"{root}: cannot be opened for writing ({error.strerror}). "
                "Check your rights, or write to another place."
            ) from error

    @classmethod
    def when_free(cls, root: Path) -> Self:
        while True:
            try:
                return cls(root)
            except BusyError:
                time.sleep(_POLL_SECONDS)

    def _acquire(self) -> bool:
        """Take the lock. False if its last holder removed the file before it was locked here."""
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _lock(fd)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(fd), os.stat(self._path)):
                    self._fd = fd
        finally:
            if self._fd != fd:
                os.close(fd)
        return self._fd == fd

    @property
    def is_held(self) -> bool:
        """Whether this process holds the lock.

        A forked child inherits this object but not the lock.
        """
        return self._fd >= 0 and self._key[0] == os.getpid()

    def release(self) -> None:
        if self.is_held:
            with suppress(OSError):
                os.unlink(self._path)
            os.close(self._fd)
            self._fd = -1
            del _held[self._key]

    def __del__(self) -> None:
        self.release()


def _lock(fd: int) -> None:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except PermissionError:  # POSIX allows either code for a lock that is taken
        raise OSError(errno.EAGAIN, "locked") from None
    except OSError as error:
        # Some cluster mounts have no locks. There, `Transaction.commit` notices a second writer.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
