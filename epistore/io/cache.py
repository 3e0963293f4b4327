"""A folder of files that processes share, which drops those used longest ago to keep its size.

An entry is one file, which is renamed into place when it is whole and never changes. No reader
holds one for longer than a batch. So deleting one frees its space, and cannot harm a reader: the
next read finds it missing and makes it again.

    entries/KEY           its modification time is when it was last used
    drafts/KEY            locked while that entry is being made
    drafts/RANDOM-BYTES/  where an entry of about that size is being written, locked likewise
    usage                 the bytes of all entries and drafts, so that adding needs no listing

Whatever in `drafts` is not locked was left by a process that died.
"""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from epistore.core.errors import StoreError

_BLOCK_BYTES = 4096
# Eviction lists all entries, so it frees more than is needed at the moment.
_KEPT_SHARE = 0.9
_ATTEMPTS = 8
_POLL_SECONDS = 0.02
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_locks: set[int] = set()


def default_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "epistore")


def key_of(*names: object) -> str:
    return hashlib.sha256(repr(names).encode()).hexdigest()[:32]


class Cache:
    """The cache in one folder.

    Entries are handed out as open descriptors, which the caller closes.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self.folder = folder
        self.size = size
        own = self._own = folder / "epistore-cache"  # so that nothing of the user's is evicted
        self._entries, self._drafts, self._usage = own / "entries", own / "drafts", own / "usage"

    def path_of(self, key: str) -> str:
        return f"{self._entries}/{key}"

    def touch(self, key: str) -> bool:
        """Mark an entry as used. False if it is not there."""
        try:
            os.utime(self.path_of(key))
        except OSError:
            return False
        return True

    def open(self, key: str, make: Callable[[], int]) -> int:
        """Open an entry.

        If it is missing, one caller runs `make`, which calls `add`, and the others wait.
        """
        with suppress(OSError):
            return os.open(self.path_of(key), os.O_RDONLY)
        with ExitStack() as stack:
            with suppress(OSError):  # `add` will say what is wrong with the folder
                self._make_folders()
                stack.enter_context(_locked(self._drafts / key))
                stack.callback(_remove, self._drafts / key)
                return os.open(self.path_of(key), os.O_RDONLY)
            return make()

    def add(self, key: str, size: int, write: Callable[[Path], Path], waits: bool = False) -> int:
        """Make an entry of about `size` bytes from the file that `write` makes in a folder.

        With `waits`, it does not start while the drafts of others fill the cache.
        """
        is_disk_full = False
        for _ in range(_ATTEMPTS):
            try:
                with self._draft(_in_blocks(size), waits, is_disk_full) as draft:
                    return self._publish(key, write(draft), draft)
            except (OSError, StoreError) as error:
                cause = error if isinstance(error, OSError) else error.__cause__
                if not isinstance(cause, OSError):
                    raise
                is_disk_full, reason = cause.errno in _DISK_FULL, cause.strerror
                # Any other failure within the folder may be because someone is deleting it.
                if not (is_disk_full or str(cause.filename).startswith(str(self.folder))):
                    raise
        raise StoreError(
            f"{self.folder}: the cache cannot be written ({reason}). "
            f"{'Free some space' if is_disk_full else 'Check your rights'}, or give another cache=."
        )

    def discard(self, key: str) -> None:
        """Delete an entry. `usage` stays too high until the next eviction counts again."""
        _remove(self._entries / key)

    def _make_folders(self) -> None:
        """Make the folders, for their owner alone: what is fetched may have needed credentials."""
        self._own.mkdir(parents=True, exist_ok=True)
        self._own.chmod(0o700)
        self._drafts.mkdir(exist_ok=True)
        self._entries.mkdir(exist_ok=True)

    @contextmanager
    def _draft(self, size: int, waits: bool, is_disk_full: bool) -> Iterator[Path]:
        draft = self._drafts / f"{secrets.token_hex(8)}-{size}"
        with ExitStack() as stack:
            while True:
                self._make_folders()
                with _locked(self._usage) as usage:
                    used = _read_number(usage)
                    if used is None or used + size > self.size or is_disk_full:
                        room = (used or 0) // 2 if is_disk_full else int(_KEPT_SHARE * self.size)
                        _write_number(usage, used := self._evict(room - size))
                    if not (waits and used and used + size > self.size):
                        _write_number(usage, used + size)
                        draft.mkdir()
                        stack.enter_context(_locked(draft, os.O_RDONLY))
                        stack.callback(self._abandon, draft)
                        break
                time.sleep(_POLL_SECONDS)
            yield draft

    def _publish(self, key: str, file: Path, draft: Path) -> int:
        with ExitStack() as stack, _locked(self._usage) as usage:
            stack.callback(os.close, entry := os.open(file, os.O_RDONLY))
            os.replace(file, self._entries / key)
            _add_to(usage, _in_blocks(os.fstat(entry).st_size) - _reserved_by(draft))
            stack.pop_all()
        _remove(draft)
        return entry

    def _abandon(self, draft: Path) -> None:
        if draft.exists():
            with suppress(OSError), _locked(self._usage) as usage:
                _remove(draft)
                _add_to(usage, -_reserved_by(draft))

    def _evict(self, room: int) -> int:
        """Delete what dead processes left, then entries. Returns the bytes that remain in use."""
        used, entries = 0, []
        for draft in self._drafts.iterdir():
            try:
                with _locked(draft, os.O_RDONLY, fcntl.LOCK_NB):
                    _remove(draft)
            except BlockingIOError:
                used += _reserved_by(draft)
            except FileNotFoundError:
                continue
        for entry in os.scandir(self._entries):
            with suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, _in_blocks(status.st_size), entry.name))
        used += sum(size for _, size, _ in entries)
        for _, size, key in sorted(entries):
            if used <= max(0, room):
                break
            self.discard(key)
            used -= size
        return used


@contextmanager
def _locked(path: Path, flags: int = os.O_RDWR | os.O_CREAT, options: int = 0) -> Iterator[int]:
    """This is `flock`, which excludes threads as well as processes, and ends with its process."""
    while True:
        _locks.add(lock := os.open(path, flags, 0o666))
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | options)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
            if os.fstat(lock).st_nlink:  # or else the last holder has removed it
                yield lock
                return
        finally:
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)
            _locks.discard(lock)
            os.close(lock)


def _close_inherited_locks() -> None:
    """A forked child would keep its parent's locks alive if the parent were killed."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)


def _read_number(file: int) -> int | None:
    text = os.pread(file, 20, 0)
    return int(text) if len(text) == 20 and text.isdigit() else None


def _write_number(file: int, number: int) -> None:
    os.pwrite(file, b"%020d" % number, 0)


def _add_to(file: int, amount: int) -> None:
    if (number := _read_number(file)) is not None:
        _write_number(file, max(0, number + amount))


def _reserved_by(draft: Path) -> int:
    size = draft.name.partition("-")[2]
    return int(size) if size.isdecimal() else 0


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
