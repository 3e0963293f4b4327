"""Writing a store an episode at a time."""

import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from epistore.core.episode import Episode, validate
from epistore.core.errors import EpisodeError, StoreError, UsageError
from epistore.core.progress import log_note
from epistore.format.record import to_entries, to_fields
from epistore.writing.encoding import check_codec
from epistore.writing.pipeline import Pipeline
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
        check_codec(codec)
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
        fields = to_fields(record.fields) if record.parts else {}
        self._episodes_before = sum(part.episodes for part in record.parts)
        root, owner = self._transaction.root, self._transaction.owner
        self._pipeline = Pipeline(root, owner, codec, fields, note=cache(log_note))  # each once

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
            self._check_open()
            try:
                self._pipeline.add(validate(episode, attrs, final))
            except EpisodeError as error:
                number = self._episodes_before + self._pipeline.episodes
                raise EpisodeError(
                    f"{self._transaction.root}, episode {number}: {error}"
                ) from error

    def commit(self) -> None:
        """Make all episodes added so far durable, and visible to whoever opens the store next."""
        with self._in_turn():
            self._check_open()
            try:
                record = self._transaction.record
                parts = self._pipeline.parts.finish()
                if parts or not record.complete:
                    fields, parts = to_entries(self._pipeline.fields), record.parts + parts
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
                self._pipeline.parts.abandon()
                self._transaction.close()

    def _in_turn(self) -> AbstractContextManager[object]:
        self._check_open()  # before waiting too: a forked child may have inherited a held lock
        return self._turn

    def _check_open(self) -> None:
        if not self._transaction.is_open:
            raise UsageError(
                f"{self._transaction.root}: this Writer is closed, or belongs to another process. "
                "Open a new one with append=True."
            )
