"""Adding a field to a store. No other field is rewritten.

The values are saved in batches of episodes, under names that a second run finds again.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from epistore.core.episode import ValidEpisode
from epistore.core.errors import EpisodeError, StoreError, UsageError, counted
from epistore.core.fields import FINAL, Field, check_names, check_same_fields
from epistore.core.progress import LISTENER
from epistore.core.rows import Array
from epistore.format import disk
from epistore.format.part import EncodedEpisode, EncodedRows, Part, pack_lengths
from epistore.format.part_writer import PartWriter
from epistore.format.record import PARTS, PartEntry, new_name, to_entries, to_fields
from epistore.writing.assembly import Assembly
from epistore.writing.encoding import Encoder
from epistore.writing.transaction import Transaction

_SECONDS_PER_BATCH = 30.0
_SECONDS_PER_LINE = 10.0


class FieldAdder:
    """`compute` gives an episode that has the new field only."""

    def __init__(
        self,
        transaction: Transaction,
        name: str,
        compute: Callable[[int], ValidEpisode],
        encoder: Encoder,
    ) -> None:
        self._transaction, self._root, self._name = transaction, transaction.root, name
        self._compute, self._encoder = compute, encoder
        # Not the transaction's own name, or its end would remove what was saved.
        self._owner = hashlib.sha256(name.encode()).hexdigest()[:16]
        self._field: dict[str, Field] = {}
        self._episodes = sum(entry.episodes for entry in transaction.record.parts)
        self._resumed = 0
        self._next_line = time.monotonic() + _SECONDS_PER_LINE

    def run(self, may_replace: bool) -> None:
        record, name = self._transaction.record, self._name
        fields = to_fields(record.fields)
        if not record.parts:
            raise UsageError(f"{self._root}: the store has no episodes. Choose another store.")
        if name in fields and not may_replace:
            raise UsageError(
                f"{self._root}: the store already has the field {name!r}. Choose another name, "
                "or pass replace=True."
            )
        check_names({*fields, name})
        self._encoder.note_if_unused([name])
        entries: list[PartEntry] = []
        first = 0
        try:
            for entry in record.parts:
                part = Part(self._root, entry, fields)
                entries.append(self._with_field(part, list(self._batches(part, first))))
                first += entry.episodes
        except EpisodeError:  # a second run would fail in the same way
            self._transaction.sweep(self._owner)
            raise
        schema = to_entries(fields | self._field)
        self._transaction.commit(
            replace(record, lineage=new_name(), fields=schema, parts=tuple(entries))
        )
        self._transaction.sweep(self._owner)
        if self._resumed:
            LISTENER.get().note(
                f"{name}: the values of {counted(self._resumed, 'episode')} are those of an "
                "unfinished earlier run. If `compute` has changed since, run it with replace=True"
            )

    def _batches(self, part: Part, first: int) -> Iterator[Part]:
        """The values for a part's episodes, as parts that have only this field."""
        lengths, done = np.diff(part.bounds), 0
        while done < len(lengths):
            # Named by the part too, so that a change to the store cannot pair them wrongly.
            place = hashlib.sha256(f"{part.entry.folders} {done}".encode()).hexdigest()[:8]
            prefix = f"{self._owner}-{place}"
            batch = None
            if saved := max(self._root.glob(f"{PARTS}/{prefix}*"), default=None):
                batch = self._opened(saved, lengths[done:])
                if self._field or (batch := self._if_reproduced(batch, first + done)):
                    self._resumed += batch.entry.episodes
            if batch is None:
                saved = self._save_batch(prefix, range(first + done, first + len(lengths)))
                batch = self._opened(saved, lengths[done:])
            yield batch
            done += batch.entry.episodes

    def _opened(self, folder: Path, lengths: Array) -> Part:
        own = lengths[: int(folder.name[-8:], 16)]
        counts = len(own), int(own.sum())
        entry = PartEntry(f"{PARTS}/{folder.name}", *counts, lengths=pack_lengths(own))
        return Part(self._root, entry, self._field)

    def _if_reproduced(self, saved: Part, index: int) -> Part | None:
        """An earlier run counts only if its first episode comes out the same again."""
        with self._naming(index):
            episode = self._compute(index)
            rows = self._encoder.encode_rows(self._name, episode.rows[self._name])
            batch = Part(self._root, saved.entry, episode.fields)
            with suppress(StoreError):  # as for another shape
                column, crc = batch.column(self._name), 0
                for piece in rows.pieces:
                    crc = column.checksum(piece, crc)
                if crc == batch.checksums(self._name)[0]:
                    self._field = episode.fields
                    return batch
        self._transaction.sweep(self._owner)
        return None

    def _save_batch(self, prefix: str, episodes: range) -> Path:
        """As many episodes as take half a minute, or are done when `compute` fails."""
        writer = PartWriter(self._root, self._transaction.owner)
        end = time.monotonic() + _SECONDS_PER_BATCH

        def save() -> Path:
            writer.finish(is_addition=True)
            folder = self._root / PARTS / f"{prefix}{len(writer):08x}"
            disk.rename(self._root / writer.path, folder)
            return folder

        try:
            for index in episodes:
                with self._naming(index):
                    try:
                        episode = self._compute(index)
                    except BaseException:
                        if len(writer):
                            save()
                        raise
                    self._add(writer, episode)
                self._report(index + 1)
                if time.monotonic() >= end:
                    break
            return save()
        finally:
            writer.abandon()

    def _report(self, done: int) -> None:
        """In lines too, since no command shows a bar for this."""
        LISTENER.get().progress(done / self._episodes, done)
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_PER_LINE
            LISTENER.get().note(f"{self._name}: {done:,} of {self._episodes:,} episodes are done")

    def _add(self, writer: PartWriter, episode: ValidEpisode) -> None:
        check_same_fields(episode.fields, self._field or episode.fields)
        self._field = episode.fields
        encoded = self._encoder.encode(episode).columns
        columns = {n: encoded[n] for n in (self._name, f"{FINAL}/{self._name}") if n in encoded}
        _append(writer, episode.length, columns)

    def _with_field(self, part: Part, batches: list[Part]) -> PartEntry:
        name, owner = self._name, self._transaction.owner
        values = batches[0] if len(batches) == 1 else self._joined(batches)
        assembly = Assembly(self._root, owner)
        assembly.link(values, {name: name})
        if name in part.fields or values.has_final:  # finals must lie in the part's own folder
            return assembly.finish_in_place_of(part, {n: n for n in part.fields if n != name})
        addition = assembly.finish(np.diff(part.bounds), 0, is_addition=True)
        added = {**part.entry.added, name: addition.path}
        return replace(part.entry, added=added, format=max(part.entry.format, addition.format))

    def _joined(self, batches: list[Part]) -> Part:
        writer, final = PartWriter(self._root, self._transaction.owner), f"{FINAL}/{self._name}"
        try:
            for batch in batches:
                for number, length in enumerate(np.diff(batch.bounds).tolist()):
                    has_final = batch.has_final and batch.has_final[self._name][number]
                    names = (self._name, final) if has_final else (self._name,)
                    _append(writer, length, {n: batch.encoded_rows(n, number) for n in names})
            return Part(self._root, writer.finish(is_addition=True), self._field)
        except BaseException:
            writer.abandon()
            raise

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except EpisodeError as error:
            raise EpisodeError(f"{self._name!r} of episode {index}: {error}") from error


def _append(writer: PartWriter, length: int, columns: dict[str, EncodedRows]) -> None:
    episode = EncodedEpisode(length, 0, columns)
    if not writer.accepts(episode):
        raise EpisodeError("JPEG files and other images are mixed. Return pixels instead.")
    writer.add(episode)
