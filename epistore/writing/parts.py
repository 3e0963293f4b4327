"""Writing a stream of encoded episodes to as many parts as it needs."""

from collections.abc import Iterable
from pathlib import Path

from epistore.core.errors import StoreError
from epistore.format.part import EncodedEpisode
from epistore.format.part_writer import PartWriter
from epistore.format.record import PartEntry
from epistore.format.widening import with_blanks

# Large enough to spare a cluster's file system many files, and small enough to copy quickly.
PART_BYTES = 2**32


class PartSequence:
    """Starts a new part when the last is full, or when a field's codec changes."""

    def __init__(self, root: Path, owner: str) -> None:
        self._root = root
        self._owner = owner
        self._finished: list[PartEntry] = []
        self._part: PartWriter | None = None
        self._broken = False

    def add(self, episode: EncodedEpisode) -> None:
        """After any error but a `StoreError`, the sequence is as it was before the call."""
        self._check_intact()
        part = self._part
        if part is not None and (part.size >= PART_BYTES or not part.accepts(episode)):
            self._finish_part()
        if self._part is None:
            self._part = PartWriter(self._root, self._owner)
        self._broken = True
        try:
            self._part.add(episode)
        except StoreError:
            raise
        except BaseException:
            if len(self._part):
                self._part.undo()
            else:
                self.abandon()
            self._broken = False
            raise
        self._broken = False

    def finish(self) -> tuple[PartEntry, ...]:
        """The parts written since the last call, complete and synced."""
        self._check_intact()
        self._finish_part()
        finished, self._finished = self._finished, []
        return tuple(finished)

    def add_blanks(self, names: Iterable[str]) -> None:
        """The episodes to come have these fields of labels, which those so far lack."""
        self._finished = list(with_blanks(self.finish(), names))

    def abandon(self) -> None:
        if self._part is not None:
            self._part.abandon()
            self._part = None

    def _finish_part(self) -> None:
        if self._part is not None:
            self._broken = True
            self._finished.append(self._part.finish())
            self._part, self._broken = None, False

    def _check_intact(self) -> None:
        # After a failed write or sync, nobody can say what the files hold.
        if self._broken:
            raise StoreError(
                f"{self._root}: a write failed, so the episodes since the last commit are lost. "
                "Open a new Writer with append=True and add them again."
            )


def write_parts(
    root: Path, owner: str, episodes: Iterable[EncodedEpisode]
) -> tuple[PartEntry, ...]:
    """Write these episodes to new parts, which are complete and synced but not committed."""
    parts = PartSequence(root, owner)
    try:
        for episode in episodes:
            parts.add(episode)
        return parts.finish()
    finally:
        parts.abandon()
