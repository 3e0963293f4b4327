"""A store as one commit left it, and where each of its episodes lies."""

from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from epistore.core.errors import StoreError
from epistore.core.fields import FLAG
from epistore.core.rows import Array
from epistore.format import nodes
from epistore.format.part import FINAL, MASKS, Part
from epistore.format.record import RETIRED, Record, read_record, read_whole_record, to_fields
from epistore.reading.column import Column


class Snapshot:
    def __init__(self, root: Path, record: Record) -> None:
        self.root = root
        self.record = record
        self.fields = to_fields(record.fields)
        self.parts = [Part(root, entry, self.fields) for entry in record.parts]
        self.has_masked_steps = any(entry.masked for entry in record.parts)
        bounds = [part.bounds for part in self.parts]
        counts = np.array([entry.episodes for entry in record.parts], np.int64)
        self.first_episodes: Array = np.cumsum(counts) - counts
        """Per part. The arrays below are per episode."""
        self.part_of: Array = np.repeat(np.arange(len(counts)), counts)
        self.first_rows: Array = _joined([edges[:-1] for edges in bounds])
        self.lengths: Array = _joined([np.diff(edges) for edges in bounds])
        self._columns: dict[str, Column] = {}

    @classmethod
    def open(cls, root: Path, partial: bool = False) -> "Snapshot":
        return cls(root.resolve(), read_record(root) if partial else read_whole_record(root))

    def column(self, name: str) -> Column:
        if name not in self._columns:
            field = FLAG if name == MASKS else self.fields[name.removeprefix(f"{FINAL}/")]
            self._columns.setdefault(name, Column(name, field, self.parts))
        return self._columns[name]

    def take(self, name: str, parts: Array, rows: Array, real: Array | None = None) -> Array:
        """`Column.gather` into a new array."""
        column = self.column(name)
        column.open(parts)  # damaged metadata must not get as far as an allocation
        out = np.empty(rows.shape + column.field.array_shape, column.field.array_dtype)
        column.gather(parts, rows, real, out)
        return out

    def locate(self, episode: int) -> tuple[Part, int]:
        """An episode's part, and its number within that part."""
        part = self.part_of[episode]
        return self.parts[part], episode - int(self.first_episodes[part])

    def has_final(self, name: str) -> Array:
        """Which episodes have a final observation of a field."""
        flags = [p.has_final.get(name, np.zeros(p.entry.episodes, bool)) for p in self.parts]
        return _joined(flags).astype(bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (str(self.root), self.record.lineage, len(self.parts))


def _reopen(path: str, lineage: str, parts: int) -> Snapshot:
    """The very same snapshot in another process, whatever was committed since."""
    root = Path(path)
    if not parts:  # an empty record is not retired, since it names nothing worth keeping
        return Snapshot(root, Record(lineage=lineage, complete=True))
    record = read_record(root)
    if record.lineage != lineage and (root / RETIRED / lineage / nodes.METADATA).exists():
        record = read_record(root / RETIRED / lineage)
    if record.lineage != lineage or len(record.parts) < parts:
        raise StoreError(
            f"{root}: the store was replaced and cleaned since it was opened. Open it again."
        )
    return Snapshot(root, replace(record, parts=record.parts[:parts]))


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate(arrays) if arrays else np.zeros(0, np.int64)
