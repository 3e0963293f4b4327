"""A file on the local disk for values that are decoded once and read later, by any process."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from uuid import uuid4

from epistore.io.transfer import TransferError


@dataclass(frozen=True)
class Scratch:
    """A file of pickled values. The object is only a path, so it can be sent to a worker. One
    process writes at a time."""

    path: Path

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator["Scratch"]:
        """A scratch file for the length of the block. It is made only by the first `put`."""
        path = Path(gettempdir(), f"epistore-{uuid4().hex}")
        try:
            yield cls(path)
        finally:
            path.unlink(missing_ok=True)

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def put(self, value: object) -> int:
        """Appends a value, and returns the offset at which `get` finds it."""
        try:
            with open(self.path, "ab", opener=partial(os.open, mode=0o600)) as stream:
                offset = stream.tell()
                pickle.dump(value, stream, protocol=5)
        except OSError as error:
            raise TransferError(
                f"{self.path}: it cannot be written ({error.strerror}). Free some space there, or "
                "set TMPDIR to a larger disk."
            ) from error
        return offset

    def get(self, offset: int) -> Any:
        with self.path.open("rb") as stream:
            stream.seek(offset)
            return pickle.load(stream)  # written by `put`, so it is no dataset's pickle
