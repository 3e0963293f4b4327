"""Adding computed fields to a store. No other field is rewritten.

The values are saved in batches of episodes, under names that a second run finds again.
"""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from epistore.core.episode import ValidEpisode
from epistore.core.errors import EpisodeError, StoreError, UsageError, counted
from epistore.core.fields import FINAL, Field, check_names, check_same_fields, in_group
from epistore.core.progress import LISTENER
from epistore.core.rows import Array, blank_rows
from epistore.format import disk
from epistore.format.part import EncodedEpisode, EncodedRows, Part, pack_lengths
from epistore.format.part_writer import PartWriter
from epistore.format.record import PARTS, PartEntry, to_entries
from epistore.reading.snapshot import Snapshot
from epistore.upkeep.revision import Revision
from epistore.writing.assembly import Assembly
from epistore.writing.encoding import Encoder

_SECONDS_PER_BATCH = 30.0
_SECONDS_PER_LINE = 10.0


class FieldAdder:
    """Runs one `add_field`. `compute` gives an episode that has the new fields only, or None."""

    def __init__(
        self,
        revision: Revision,
        name: str,
        compute: Callable[[int], ValidEpisode | None],
        encoder: Encoder,
    ) -> None:
        self._revision, self._root, self._name = revision, revision.root, name
        self._compute, self._encoder = compute, encoder
        # Not the transaction's own name, or its end would remove what was saved.
        self._owner = hashlib.sha256(name.encode()).hexdigest()[:16]
        self._lengths = revision.before.lengths
        self._resumed = 0
        self._next_line = time.monotonic() + _SECONDS_PER_LINE

    def run(self, may_replace: bool) -> Snapshot:
        before = self._revision.before
        if not before.parts:
            raise UsageError(f"{self._root}: the store has no episodes. Choose another store.")
        self._check_is_new([self._name], may_replace)
        try:
            if not self._can_resume():
                self._revision.sweep(self._owner)
                self._compute_first()
            self._check_is_new(list(self._fields), may_replace)
            check_names({*before.fields, *self._fields})
            self._encoder.note_if_unused(self._fields)
            entries = tuple(
                self._with_fields(part, list(self._batches(part, first)))
                for first, part in zip(before.first_episodes.tolist(), before.parts, strict=True)
            )
        except EpisodeError:  # a second run would fail in the same way
            self._revision.sweep(self._owner)
            raise
        fields = before.fields | {name: self._as_stored(name) for name in self._fields}
        after = self._revision.finish(
            replace(before.record, fields=to_entries(fields), parts=entries)
        )
        with suppress(StoreError):  # the fields are committed, and `clean` gets what is left
            self._revision.sweep(self._owner)
        if self._resumed:
            LISTENER.get().note(
                f"{self._name}: the values of {counted(self._resumed, 'episode')} are those of an "
                "unfinished earlier run. If `compute` has changed since, run it with replace=True"
            )
        return after

    def _check_is_new(self, names: list[str], may_replace: bool) -> None:
        for name in () if may_replace else self._revision.before.fields.keys() & names:
            raise UsageError(
                f"{self._root}: the store already has the field {name!r}. Choose another name, "
                "or pass replace=True."
            )

    def _as_stored(self, name: str) -> Field:
        replaced = self._revision.before.fields.get(name)
        origin = replaced.origin if replaced else "computed"
        return dataclasses.replace(self._fields[name], origin=origin)

    def _can_resume(self) -> bool:
        """Whether an earlier run saved values, and its first values come out the same again."""
        if not any(self._root.glob(f"{PARTS}/{self._owner}*")):
            return False
        self._compute_first()
        return self._saved(self._prefix(self._revision.before.parts[0], 0)) is not None

    def _compute_first(self) -> None:
        """Compute up to the first episode that gets values.

        They tell what the fields are, also for earlier episodes that get nothing.
        """
        for index in range(len(self._lengths)):
            with self._naming(index):
                if (episode := self._compute(index)) is None:
                    continue
                self._first_index, self._first, self._fields = index, episode, episode.fields
                digest = hashlib.sha256(f"{index} {episode.fields}".encode())
                for rows in self._encoded(episode).values():
                    for piece in rows.pieces:
                        digest.update(bytes(piece))
                self._digest_of_first = digest.hexdigest()
                return
        raise EpisodeError(f"{self._name!r}: `compute` returned None for every episode.")

    def _prefix(self, part: Part, done: int) -> str:
        """How a saved batch's name starts.

        It depends on the part too, so that a changed store cannot be paired with it.
        """
        place = f"{self._digest_of_first} {part.entry.folders} {part.entry.amendments} {done}"
        return f"{self._owner}-{hashlib.sha256(place.encode()).hexdigest()[:8]}"

    def _saved(self, prefix: str) -> Path | None:
        return max(self._root.glob(f"{PARTS}/{prefix}*"), default=None)

    def _batches(self, part: Part, first: int) -> Iterator[Part]:
        """The values for a part's episodes, as parts that have only these fields."""
        lengths, done = np.diff(part.bounds), 0
        while done < len(lengths):
            prefix, rest = self._prefix(part, done), range(first + done, first + len(lengths))
            saved = self._saved(prefix)
            batch = self._opened(saved or self._save_batch(prefix, rest), lengths[done:])
            self._resumed += batch.entry.episodes if saved else 0
            yield batch
            done += batch.entry.episodes

    def _opened(self, folder: Path, lengths: Array) -> Part:
        own = lengths[: int(folder.name[-8:], 16)]
        counts = len(own), int(own.sum())
        entry = PartEntry(f"{PARTS}/{folder.name}", *counts, lengths=pack_lengths(own))
        return Part(self._root, entry, self._fields)

    def _save_batch(self, prefix: str, episodes: range) -> Path:
        """Compute and save as many episodes as take half a minute, or as are done at a failure."""
        writer = PartWriter(self._root, self._revision.owner)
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
                        episode = self._values(index)
                    except BaseException:
                        if len(writer):
                            save()
                        raise
                    check_same_fields(episode.fields, self._fields)
                    _append(writer, episode.length, self._encoded(episode))
                self._report(index + 1)
                if time.monotonic() >= end:
                    break
            return save()
        finally:
            writer.abandon()

    def _values(self, index: int) -> ValidEpisode:
        if index == self._first_index:
            return self._first
        if index > self._first_index and (episode := self._compute(index)) is not None:
            return episode
        length = int(self._lengths[index])
        rows = {name: blank_rows(field, length) for name, field in self._fields.items()}
        return ValidEpisode(length, self._fields, dict(rows), np.ones(length, bool), {}, "{}")

    def _encoded(self, episode: ValidEpisode) -> dict[str, EncodedRows]:
        columns = self._encoder.encode(episode).columns
        return {n: rows for n, rows in columns.items() if n in self._fields or in_group(n, FINAL)}

    def _report(self, done: int) -> None:
        """Report the progress, also in notes, since no command shows a bar for `add_field`."""
        total = len(self._lengths)
        LISTENER.get().progress(done / total, done)
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_PER_LINE
            LISTENER.get().note(f"{self._name}: {done:,} of {total:,} episodes are done")

    def _with_fields(self, part: Part, batches: list[Part]) -> PartEntry:
        values = batches[0] if len(batches) == 1 else self._joined(batches)
        assembly = Assembly(self._root, self._revision.owner)
        assembly.link(values, {name: name for name in self._fields})
        others = {name: name for name in part.fields if name not in self._fields}
        if len(others) < len(part.fields) or values.has_final:  # finals lie in the part's folder
            return assembly.finish_in_place_of(part, others)
        addition = assembly.finish(np.diff(part.bounds), 0, is_addition=True)
        added = part.entry.added | dict.fromkeys(self._fields, addition.path)
        return replace(part.entry, added=added, format=max(part.entry.format, addition.format))

    def _joined(self, batches: list[Part]) -> Part:
        writer = PartWriter(self._root, self._revision.owner)
        try:
            for batch in batches:
                for number, length in enumerate(np.diff(batch.bounds).tolist()):
                    finals = [f"{FINAL}/{n}" for n, has in batch.has_final.items() if has[number]]
                    names = (*self._fields, *finals)
                    _append(writer, length, {n: batch.encoded_rows(n, number) for n in names})
            return Part(self._root, writer.finish(is_addition=True), self._fields)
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
