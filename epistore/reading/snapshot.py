"""A store as one commit left it, and where each of its episodes lies."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from msgspec.structs import replace

from epistore.core.errors import StoreError
from epistore.core.fields import FINAL, FLAG, MASKS, Field
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.core.slots import Slots, StoredValues
from epistore.format.part import ATTRS, Part
from epistore.format.record import RETIRED, PartEntry, Record, to_fields
from epistore.io.path import RemotePath
from epistore.io.transfer import RefusedError
from epistore.reading.field_reader import FieldReader
from epistore.reading.origin import record_at

T = TypeVar("T")


class Reader(StoredValues, Protocol):
    """One field across all parts of a store."""

    def open(self, parts: Array) -> object:
        """Raise if the metadata of these parts is damaged."""

    def dimensions(self, slots: Slots, chosen: slice) -> Array:
        """Some of the values of each row, which is flattened."""


class Snapshot:
    """Of a store that is read where it lies. `CachedSnapshot` is for one that is fetched."""

    def __init__(self, root: Path, record: Record, earlier: Sequence[Part] = ()) -> None:
        """`earlier` are parts of another snapshot of the store, which need not be opened again."""
        self.root = root
        self.origin: Path | RemotePath = root
        self.record = record
        self.fields = to_fields(record.fields)
        known = {part.entry.path: part for part in earlier if part.fields == self.fields}
        self.parts = [
            part if (part := known.get(e.path)) and part.entry == e else self._new_part(e)
            for e in record.parts
        ]
        self.has_masked_steps = any(entry.masked for entry in record.parts)
        bounds = self._bounds()
        counts = np.array([entry.episodes for entry in record.parts], np.int64)
        self.first_episodes: Array = np.cumsum(counts) - counts
        """Per part. The arrays below are per episode."""
        self.part_of: Array = np.repeat(np.arange(len(counts)), counts)
        self.first_rows: Array = _end_to_end([edges[:-1] for edges in bounds], np.int64)
        self.lengths: Array = _end_to_end([np.diff(edges) for edges in bounds], np.int64)
        self._readers: dict[tuple[str, Resize | None], Reader] = {}

    @classmethod
    def open(cls, root: Path, partial: bool = False) -> "Snapshot":
        return cls(root.resolve(), record_at(root, partial))

    def refreshed(self) -> "Snapshot":
        """The same episodes, followed by those that were committed since."""
        record = self.current_record()
        if record.parts == self.record.parts:
            return self
        now, count = self._with(record), len(self.lengths)
        is_same = np.array_equal(now.lengths[:count], self.lengths)
        if is_same and count and record.parts[: len(self.parts)] != self.record.parts:
            # Small parts may have been joined, which moves episodes and does not change them.
            is_same = self.fields.items() <= now.fields.items() and all(
                np.array_equal(now.checksums(name)[:count], self.checksums(name))
                for name in (MASKS, ATTRS, *self.fields)
            )
        if not is_same:
            raise StoreError(
                f"{self.root}: episodes were changed or dropped since the store was opened, and "
                "only added ones can be taken in. Open it again, and make a new loader."
            )
        return now

    def current_record(self) -> Record:
        return record_at(self.origin, partial=True)

    def each_part(self, function: Callable[[Part], T], parts: Array | None = None) -> list[T]:
        """What a function gives for all parts or some. On a server they are asked all at once."""
        chosen = self.parts if parts is None else [self.parts[part] for part in parts.tolist()]
        return self._map(function, chosen)

    def reader(self, name: str, resize: Resize | None = None) -> Reader:
        """Of a field, of "masks" or of "final/<field>"."""
        if (name, resize) not in self._readers:
            field = FLAG if name == MASKS else self.fields[name.removeprefix(f"{FINAL}/")]
            self._readers.setdefault((name, resize), self._new_reader(name, field, resize))
        return self._readers[name, resize]

    def locate(self, episode: int) -> tuple[Part, int]:
        """An episode's part, and its number within that part."""
        part = self.part_of[episode]
        return self.parts[part], episode - int(self.first_episodes[part])

    def has_final(self, name: str) -> Array:
        """Which episodes have a final observation of a field."""
        flags = self.each_part(lambda p: p.has_final.get(name, np.zeros(p.entry.episodes, bool)))
        return _end_to_end(flags, bool)

    def checksums(self, name: str) -> Array:
        """The checksum of each episode's stored bytes in a field."""
        return _end_to_end(self.each_part(lambda part: part.checksums(name)), np.uint32)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (str(self.root), *mark_of(self.record))

    def _with(self, record: Record) -> "Snapshot":
        return Snapshot(self.root, record, self.parts)

    def _new_part(self, entry: PartEntry) -> Part:
        return Part(self.root, entry, self.fields)

    def _new_reader(self, name: str, field: Field, resize: Resize | None) -> Reader:
        return FieldReader(name, field, self.parts, resize)

    def _bounds(self) -> list[Array]:
        return [part.bounds for part in self.parts]

    def _map(self, function: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
        return [function(part) for part in parts]


def mark_of(record: Record) -> tuple[str, int, bytes]:
    """A few bytes by which `marked_record` finds this record, whatever is committed later."""
    return record.lineage, len(record.parts), _digest(record.parts)


def marked_record(root: Path | RemotePath, lineage: str, parts: int, digest: bytes) -> Record:
    if not parts:  # an empty record is not retired, since it names nothing worth keeping
        return Record(lineage=lineage, complete=True)
    record = record_at(root, partial=True)
    if record.lineage != lineage:
        with suppress(StoreError, RefusedError):
            record = record_at(root / RETIRED / lineage, partial=True)
    # The lineage is not enough: two copies of a store keep it while each grows in its own way.
    if record.lineage != lineage or _digest(record.parts[:parts]) != digest:
        raise StoreError(
            f"{root}: the store was replaced and cleaned since it was opened. Open it again."
        )
    return replace(record, parts=record.parts[:parts])


def _reopen(path: str, lineage: str, parts: int, digest: bytes) -> Snapshot:
    """The very same snapshot in another process."""
    return Snapshot(Path(path), marked_record(Path(path), lineage, parts, digest))


def _digest(parts: Sequence[PartEntry]) -> bytes:
    names = " ".join(folder for part in parts for folder in part.folders)
    return hashlib.sha256(names.encode()).digest()[:8]


def _end_to_end(arrays: list[Array], dtype: type) -> Array:
    return np.concatenate(arrays) if arrays else np.zeros(0, dtype)
