"""Writing a store an episode at a time."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from epistore.core.episode import Episode, validate
from epistore.core.errors import EpisodeError, StoreError, UsageError
from epistore.core.fields import check_same_fields
from epistore.core.progress import log_note
from epistore.format.record import to_entries, to_fields
from epistore.writing.encoding import Encoder
from epistore.writing.parts import PartSequence
from epistore.writing.transaction import Transaction


class Writer:
    """Adds episodes to a new store, or with `append=True` to one that may exist.

    Leaving the `with` block commits. Leaving it by an exception keeps what was committed before
    and nothing else. Threads may share a Writer: their calls take turns.
    """

    def __init__(
        self, path: str | os.PathLike[str], codec: str = "auto", append: bool = False
    ) -> None:
        self._turn = threading.RLock()
        self._notes: set[str] = set()
        self._encoder = Encoder(codec, self._note)
        self._transaction = Transaction(Path(path), create=True)
        try:
            self._transaction.require_idle()
            if not (append or self._transaction.is_blank):
                raise StoreError(
                    f"{path}: the store exists. Pass append=True to add to it, or choose "
                    "another path."
                )
            self._transaction.prepare()
        except BaseException:
            self._transaction.close()
            raise
        record = self._transaction.record
        self._fields = to_fields(record.fields) if record.parts else {}
        self._episodes = sum(part.episodes for part in record.parts)
        self._parts = PartSequence(self._transaction.root, self._transaction.owner)

    def add(
        self,
        episode: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        final: Mapping[str, Any] | None = None,
    ) -> None:
        """Add one episode: a dict of fields with one row per step.

        `attrs` holds JSON values about the whole episode, and `final` the observations after
        the last action. An episode that is refused leaves the writer as it was.
        """
        if isinstance(episode, Episode):
            attrs = episode.attrs if attrs is None else attrs
            final = episode.final if final is None else final
        with self._in_turn():
            try:
                valid = validate(episode, attrs, final)
                check_same_fields(valid.fields, self._fields or valid.fields)
                self._parts.add(self._encoder.encode(valid))
            except EpisodeError as error:
                place = f"{self._transaction.root}, episode {self._episodes}"
                raise EpisodeError(f"{place}: {error}") from error
            self._fields = self._fields or valid.fields
            self._episodes += 1

    def commit(self) -> None:
        """Make all episodes added so far durable, and visible to whoever opens the store next."""
        with self._in_turn():
            try:
                record = self._transaction.record
                parts = self._parts.finish()
                if parts or not record.complete:
                    fields, parts = to_entries(self._fields), record.parts + parts
                    self._transaction.commit(
                        replace(record, complete=True, fields=fields, parts=parts, pending=None)
                    )
            except BaseException:
                self._abandon()  # a later commit would silently lack this one's episodes
                raise

    def close(self) -> None:
        """Commit, and let other writers in."""
        if self._transaction.is_open:
            with self._in_turn():
                self.commit()
                self._transaction.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._abandon()

    def _abandon(self) -> None:
        if self._transaction.is_open:
            with self._turn:
                self._parts.abandon()
                self._transaction.close()

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        self._check_open()  # before waiting too: a forked child may have inherited a held lock
        with self._turn:
            self._check_open()
            yield

    def _check_open(self) -> None:
        if not self._transaction.is_open:
            raise UsageError(
                f"{self._transaction.root}: this Writer is closed, or belongs to another process. "
                "Open a new one with append=True."
            )

    def _note(self, line: str) -> None:
        if line not in self._notes:
            self._notes.add(line)
            log_note(line)
