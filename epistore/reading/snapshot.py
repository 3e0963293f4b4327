"""A store as one commit left it, and where each of its episodes lies."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from epistore.core.errors import StoreError
from epistore.core.fields import FINAL, FLAG, MASKS
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.format import nodes
from epistore.format.part import ATTRS, Part
from epistore.format.record import (
    RETIRED,
    PartEntry,
    Record,
    read_record,
    read_whole_record,
    to_fields,
)
from epistore.reading.field_reader import FieldReader


class Snapshot:
    def __init__(self, root: Path, record: Record, earlier: Sequence[Part] = ()) -> None:
        """`earlier` are parts of another snapshot of the store, which need not be opened again."""
        self.root = root
        self.record = record
        self.fields = to_fields(record.fields)
        known = {part.entry.path: part for part in earlier if part.fields == self.fields}
        self.parts = [
            part if (part := known.get(e.path)) and part.entry == e else Part(root, e, self.fields)
            for e in record.parts
        ]
        self.has_masked_steps = any(entry.masked for entry in record.parts)
        bounds = [part.bounds for part in self.parts]
        counts = np.array([entry.episodes for entry in record.parts], np.int64)
        self.first_episodes: Array = np.cumsum(counts) - counts
        """Per part. The arrays below are per episode."""
        self.part_of: Array = np.repeat(np.arange(len(counts)), counts)
        self.first_rows: Array = _end_to_end([edges[:-1] for edges in bounds], np.int64)
        self.lengths: Array = _end_to_end([np.diff(edges) for edges in bounds], np.int64)
        self._readers: dict[tuple[str, Resize | None], FieldReader] = {}

    @classmethod
    def open(cls, root: Path, partial: bool = False) -> "Snapshot":
        return cls(root.resolve(), read_record(root) if partial else read_whole_record(root))

    def refreshed(self) -> "Snapshot":
        """The same episodes, followed by those that were committed since."""
        record = read_record(self.root)
        if record.parts == self.record.parts:
            return self
        now, count = Snapshot(self.root, record, self.parts), len(self.lengths)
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

    def reader(self, name: str, resize: Resize | None = None) -> FieldReader:
        """Of a field, of "masks" or of "final/<field>"."""
        if (name, resize) not in self._readers:
            field = FLAG if name == MASKS else self.fields[name.removeprefix(f"{FINAL}/")]
            self._readers.setdefault((name, resize), FieldReader(name, field, self.parts, resize))
        return self._readers[name, resize]

    def locate(self, episode: int) -> tuple[Part, int]:
        """An episode's part, and its number within that part."""
        part = self.part_of[episode]
        return self.parts[part], episode - int(self.first_episodes[part])

    def has_final(self, name: str) -> Array:
        """Which episodes have a final observation of a field."""
        flags = [p.has_final.get(name, np.zeros(p.entry.episodes, bool)) for p in self.parts]
        return _end_to_end(flags, bool)

    def checksums(self, name: str) -> Array:
        """The checksum of each episode's stored bytes in a field."""
        return _end_to_end([part.checksums(name) for part in self.parts], np.uint32)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.record.parts
        return _reopen, (str(self.root), self.record.lineage, len(parts), _digest(parts))


def _reopen(path: str, lineage: str, parts: int, digest: bytes) -> Snapshot:
    """The very same snapshot in another process, whatever was committed since."""
    root = Path(path)
    if not parts:  # an empty record is not retired, since it names nothing worth keeping
        return Snapshot(root, Record(lineage=lineage, complete=True))
    record = read_record(root)
    if record.lineage != lineage and (root / RETIRED / lineage / nodes.METADATA).exists():
        record = read_record(root / RETIRED / lineage)
    # The lineage is not enough: two copies of a store keep it while each grows in its own way.
    if record.lineage != lineage or _digest(record.parts[:parts]) != digest:
        raise StoreError(
            f"{root}: the store was replaced and cleaned since it was opened. Open it again."
        )
    return Snapshot(root, replace(record, parts=record.parts[:parts]))


def _digest(parts: Sequence[PartEntry]) -> bytes:
    names = " ".join(folder for part in parts for folder in part.folders)
    return hashlib.sha256(names.encode()).digest()[:8]


def _end_to_end(arrays: list[Array], dtype: type) -> Array:
    return np.concatenate(arrays) if arrays else np.zeros(0, dtype)
