"""Remembering which stretches of which files were found sound, across processes and runs.

The memory is a file of 8 MB in the user's cache folder: a hash table of 64-bit marks. A mark may
be lost, to a full bucket or to two writers at once, and that only costs another check. So it needs
no lock and no cleaning, and where it cannot be written nothing is remembered.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from epistore.io.cache import default_folder

_MARK_BYTES = 8
_BUCKET_BYTES = 8 * _MARK_BYTES
_BUCKETS = 2**17
# A file's times are coarse, so one that has just changed may change again and keep them.
_SETTLED_SECONDS = 2


class CheckMark:
    """The mark of a stretch of a file as it is now. A copy or a changed file has another mark."""

    def __init__(self, file: Path, stretch: object) -> None:
        status = file.stat()
        identity = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, stretch
        self._mark = hashlib.sha256(repr(identity).encode()).digest()[:_MARK_BYTES]
        self._bucket = int.from_bytes(self._mark) % _BUCKETS * _BUCKET_BYTES
        self._is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        self._table = default_folder() / "checked-files"

    def is_set(self) -> bool:
        with suppress(OSError), self._table.open("rb", buffering=0) as table:
            return self._mark in os.pread(table.fileno(), _BUCKET_BYTES, self._bucket)
        return False

    def set(self) -> None:
        """Remember the mark. It goes first in its bucket, whose oldest mark drops out."""
        if self._is_settled:
            with suppress(OSError):
                self._table.parent.mkdir(parents=True, exist_ok=True)
                with open(os.open(self._table, os.O_RDWR | os.O_CREAT, 0o600), "rb", 0) as table:
                    newest = os.pread(table.fileno(), _BUCKET_BYTES - _MARK_BYTES, self._bucket)
                    os.pwrite(table.fileno(), self._mark + newest, self._bucket)
