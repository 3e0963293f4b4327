"""A store as one commit left it, and where each of its episodes lies."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from epistore.core.errors import StoreError
from epistore.core.fields import FINAL, FLAG, MASKS
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.format.part import ATTRS, Part
from epistore.format.record import PartEntry, Record, to_fields
from epistore.io.path import RemotePath
from epistore.reading.field_reader import Fetcher, FieldReader
from epistore.reading.mapped_files import MappedFiles
from epistore.reading.marks import CommitMark, mark_of, marked_record
from epistore.reading.origin import record_at

T = TypeVar("T")


class Snapshot:
    """A store that is read where it lies. `CachedSnapshot` is for one that is fetched."""

    _FETCHER: type[Fetcher] = MappedFiles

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
        """For each part, the number of its first episode. The arrays below are per episode."""
        self.part_of: Array = np.repeat(np.arange(len(counts)), counts)
        self.first_rows: Array = _end_to_end([edges[:-1] for edges in bounds], np.int64)
        self.lengths: Array = _end_to_end([np.diff(edges) for edges in bounds], np.int64)
        self.history = object()
        """A token that `refreshed` passes on for as long as episodes were only appended."""
        self._readers: dict[tuple[str, Resize | None], FieldReader] = {}

    @classmethod
    def open(cls, root: Path, partial: bool = False) -> "Snapshot":
        return cls(root.resolve(), record_at(root, partial))

    def refreshed(self) -> "Snapshot":
        """The store as it is now."""
        record = self.current_record()
        if record.parts == self.record.parts:
            return self
        now = self._with_record(record)
        if record.parts and not self.fields.items() <= now.fields.items():
            raise StoreError(
                f"{self.root}: fields were dropped, renamed or replaced since the store was "
                "opened. Open it again, and make a new loader."
            )
        if record.parts[: len(self.parts)] == self.record.parts or self._is_start_of(now):
            now.history = self.history
        return now

    def current_record(self) -> Record:
        return record_at(self.origin, partial=True)

    def each_part(self, function: Callable[[Part], T], parts: Array | None = None) -> list[T]:
        """What a function gives for all parts or some. On a server they are asked all at once."""
        chosen = self.parts if parts is None else [self.parts[part] for part in parts.tolist()]
        return self._map(function, chosen)

    def reader(self, name: str, resize: Resize | None = None) -> FieldReader:
        """The reader of a field, of "masks" or of "final/<field>"."""
        if (name, resize) not in self._readers:
            field = FLAG if name == MASKS else self.fields[name.removeprefix(f"{FINAL}/")]
            reader = FieldReader(self._FETCHER, name, field, self.parts, resize)
            self._readers.setdefault((name, resize), reader)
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
        return _reopen, (str(self.root), mark_of(self.record))

    def _is_start_of(self, other: "Snapshot") -> bool:
        """Whether `other` begins with the same episodes, even if small parts were joined since."""
        count = len(self.lengths)
        with suppress(StoreError):  # what was cleaned away cannot be compared
            return np.array_equal(other.lengths[:count], self.lengths) and all(
                np.array_equal(other.checksums(name)[:count], self.checksums(name))
                for name in (MASKS, ATTRS, *self.fields)
            )
        return False

    def _with_record(self, record: Record) -> "Snapshot":
        return Snapshot(self.root, record, self.parts)

    def _new_part(self, entry: PartEntry) -> Part:
        return Part(self.root, entry, self.fields)

    def _bounds(self) -> list[Array]:
        """For each part, the first row of each episode and the end of the last."""
        return [part.bounds for part in self.parts]

    def _map(self, function: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
        return [function(part) for part in parts]


def _reopen(path: str, mark: CommitMark) -> Snapshot:
    """The very same snapshot in another process."""
    return Snapshot(Path(path), marked_record(Path(path), mark))


def _end_to_end(arrays: list[Array], dtype: type) -> Array:
    return np.concatenate(arrays) if arrays else np.zeros(0, dtype)
