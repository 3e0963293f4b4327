"""How a driver and its tasks on other machines keep in touch: by a small file in the store.

The driver makes one such file, a lease, for each attempt at a task. The attempt writes its progress
into it before each episode, and stops if the file is missing. That means that its node does not
share the store's folder, or that the driver has given the attempt up.
"""

import os
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from epistore.core.errors import StoreError
from epistore.format import disk
from epistore.format.record import TaskResult, new_name, new_part_path

_PROGRESS = struct.Struct("<qq")
_RENEW_SECONDS = 0.1


@dataclass
class Lease:
    root: Path
    file: Path
    _next_renewal: float = 0.0

    def renew(self, size: int, episodes: int) -> None:
        if time.monotonic() < self._next_renewal:
            return
        try:
            with self.file.open("r+b") as stream:
                stream.write(_PROGRESS.pack(size, episodes))
        except OSError as error:
            raise StoreError(
                f"{self.root}: the node {os.uname().nodename} cannot reach this store "
                f"({error.strerror}). Put it where all nodes mount it under the same path."
            ) from None
        self._next_renewal = time.monotonic() + _RENEW_SECONDS


class Leases:
    """The leases that the driver has granted, by the number of the task."""

    def __init__(self, root: Path, owner: str) -> None:
        self._root = root
        # Named like a part, so that it is swept like one if the driver is killed.
        self._folder = root / new_part_path(owner)
        self._files: dict[int, Path] = {}
        self._size = self._episodes = 0
        disk.make_folder(self._folder)

    def grant(self, number: int) -> Lease:
        file = self._files[number] = self._folder / new_name()
        disk.write_file(file, _PROGRESS.pack(0, 0))
        return Lease(self._root, file)

    def revoke(self, number: int, size: int = 0, result: TaskResult | None = None) -> None:
        """End a task's lease. If it has a result, that stays in the progress."""
        disk.remove(self._files.pop(number))
        self._size += size
        self._episodes += sum(part.episodes for part in result.parts) if result else 0

    def progress(self) -> tuple[int, int]:
        """The size and the number of episodes that all tasks together have done."""
        size, episodes = self._size, self._episodes
        for file in self._files.values():
            with suppress(OSError, struct.error):  # a wrong progress bar must not stop the ingest
                more = _PROGRESS.unpack(file.read_bytes())
                size, episodes = size + more[0], episodes + more[1]
        return size, episodes

    def close(self) -> None:
        with suppress(StoreError):  # the sweep tries again
            disk.remove(self._folder)
