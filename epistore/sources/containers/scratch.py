"""A file on the local disk for values that are decoded once and read later, by any process."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epistore.io.transfer import TransferError


@dataclass(frozen=True)
class Scratch:
    """It is only a path, so whatever refers to it can be pickled. One process writes at a time."""

    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def put(self, value: object) -> int:
        """Appends a value, and returns the offset at which `get` finds it."""
        try:
            with self.path.open("ab") as stream:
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
