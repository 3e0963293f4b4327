"""Some episodes of a snapshot, in some order. The rest of the package reads a store by these."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from epistore.core.errors import UsageError, suggest
from epistore.core.fields import FINAL, MASKS, is_frames, without_next
from epistore.core.resize import Resize
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.format.part import ATTRS
from epistore.reading.field_reader import FieldReader
from epistore.reading.ids import ids_of
from epistore.reading.snapshot import Snapshot
from epistore.reading.timeline import Timeline

Attrs = dict[str, Any]

_SCAN_BYTES = 2**22


class StoredEpisodes:
    """The episodes of a view. This is the `sampling.episodes.Episodes` of a real store.

    Methods name an episode by its position here, and `indices` holds its number in the store. With
    `resize`, all frames are read at that size.
    """

    def __init__(
        self, snapshot: Snapshot, indices: Array | None = None, resize: Resize | None = None
    ) -> None:
        self.snapshot = snapshot
        self.indices = np.arange(len(snapshot.lengths)) if indices is None else indices
        self.lengths: Array = snapshot.lengths[self.indices]
        self.has_masked_steps = snapshot.has_masked_steps
        self.history = snapshot.history
        self.resize = resize
        self._resized = {
            name: resize.field(field)
            for name, field in snapshot.fields.items()
            if resize and is_frames(without_next(name)) and len(field.shape) == 3
            if resize.field(field) != field
        }
        self.fields = snapshot.fields | self._resized
        self._readers: dict[str, FieldReader] = {}

    def __len__(self) -> int:
        return len(self.indices)

    def __reduce__(self) -> tuple[Any, ...]:
        """The indices pickle as compressed differences, so that even a large view stays small."""
        planes = np.diff(self.indices, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8).T
        return _restore, (self.snapshot, zlib.compress(planes.tobytes()), self.resize)

    def only(self, positions: Array) -> "StoredEpisodes":
        return StoredEpisodes(self.snapshot, self.indices[positions], self.resize)

    @property
    def is_whole_store(self) -> bool:
        return np.array_equal(self.indices, np.arange(len(self.snapshot.lengths)))

    def refreshed(self) -> "StoredEpisodes":
        if not self.is_whole_store:
            raise UsageError(
                "refresh() needs the windows of a whole store: a view cannot tell which new "
                "episodes belong to it. Select again from the reopened store, for a new loader."
            )
        now = self.snapshot.refreshed()
        return self if now is self.snapshot else StoredEpisodes(now, None, self.resize)

    def ids(self) -> list[str]:
        return ids_of(self.snapshot).texts(self.indices)

    def resized(self, resize: Resize | None) -> "StoredEpisodes":
        if resize is None:
            return self
        if not any(is_frames(without_next(name)) for name in self.fields):
            raise UsageError("resize applies to fields named frames/<camera>, and there are none.")
        return StoredEpisodes(self.snapshot, self.indices, resize)

    def values(self, name: str) -> FieldReader:
        """The reader of a field, of "masks" or of "final/<field>"."""
        if name not in self._readers:
            is_resized = name.removeprefix(f"{FINAL}/") in self._resized
            self._readers[name] = self.snapshot.reader(name, self.resize if is_resized else None)
        return self._readers[name]

    def locations(self, positions: Array | slice) -> tuple[Array, Array]:
        """The part that each of these episodes lies in, and its first row there."""
        indices = self.indices[positions]
        return self.snapshot.part_of[indices], self.snapshot.first_rows[indices]

    def step_slots(self, positions: Array, steps: Array) -> Slots:
        """One sample of one slot for each of these steps of these episodes."""
        parts, first_rows = self.locations(positions)
        return Slots(parts, (first_rows + steps)[:, None])

    def step_blocks(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Every step, `size` at a time, as its episode's position and its number in that."""
        ends = np.cumsum(self.lengths)
        for start in range(0, int(self.lengths.sum()), size):
            numbers = np.arange(start, min(start + size, ends[-1]))
            positions = ends.searchsorted(numbers, side="right")
            yield positions, numbers - (ends[positions] - self.lengths[positions])

    def final_slots(self, positions: Array) -> Slots:
        """The rows of these episodes in any "final/<field>", which has one row per episode."""
        indices = self.indices[positions]
        parts = self.snapshot.part_of[indices]
        return Slots(parts, (indices - self.snapshot.first_episodes[parts])[:, None])

    def has_final(self, name: str) -> Array:
        flags: Array = self.snapshot.has_final(name)[self.indices]
        return flags

    def checksums(self, name: str) -> Array:
        checksums: Array = self.snapshot.checksums(name)[self.indices]
        return checksums

    def take(self, name: str, slots: Slots) -> Array:
        """Read these slots of a field into a new array."""
        reader = self.values(name)
        reader.open(slots.parts)  # damaged metadata must not get as far as an allocation
        return take(reader, slots)

    def final(self, position: int) -> dict[str, Any]:
        part, number = self.snapshot.locate(int(self.indices[position]))
        slots = self.final_slots(np.array([position]))
        names = [name for name, present in part.has_final.items() if present[number]]
        return {name: self.take(f"{FINAL}/{name}", slots)[0, 0] for name in names}

    def attrs(self, position: int) -> Attrs:
        part, number = self.snapshot.locate(int(self.indices[position]))
        return next(part.attrs(number, number + 1))

    def all_attrs(self) -> Iterator[Attrs]:
        """The attrs of each episode in turn. Those of neighbouring episodes are read together."""
        parts = self.snapshot.part_of[self.indices]
        # Opens all columns at once, which saves waiting for a server part by part.
        self.snapshot.each_part(lambda part: part.column(ATTRS), np.unique(parts))
        breaks = np.flatnonzero((np.diff(self.indices) != 1) | (np.diff(parts) != 0)) + 1
        for run in np.split(self.indices, breaks) if len(self) else ():
            part, number = self.snapshot.locate(int(run[0]))
            yield from part.attrs(number, number + len(run))

    def attr_values(self, key: str) -> list[Any]:
        """One attr of each episode, or None where it is absent. A key that none has is refused."""
        values: list[Any] = []
        keys: set[str] = set()
        for attrs in self.all_attrs():
            values.append(attrs.get(key))
            keys.update(attrs)
        if values and key not in keys:
            raise UsageError(f"no episode has {key!r} in its attrs. {suggest(key, sorted(keys))}")
        return values

    def timeline(self, key: str) -> Timeline:
        return Timeline(self, key)

    def scan(self, name: str, dimensions: slice | None = None) -> Iterator[tuple[Array, ...]]:
        """Every step of a field, in blocks of: its episode's position, its value and its mask.

        With `dimensions`, each value is flattened and only those are read.
        """
        field = self.fields[name]
        width = len(range(math.prod(field.shape))[dimensions or slice(None)])
        stride = max(1, _SCAN_BYTES // max(32, width * field.dtype.itemsize))
        for positions, steps in self.step_blocks(stride):
            slots = self.step_slots(positions, steps)
            if dimensions is None:
                values = self.take(name, slots)
            else:
                values = self.values(name).dimensions(slots, dimensions)
            yield positions, values[:, 0], self.take(MASKS, slots)[:, 0]


def _restore(snapshot: Snapshot, packed: bytes, resize: Resize | None) -> StoredEpisodes:
    planes = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(8, -1)
    indices = np.cumsum(np.ascontiguousarray(planes.T).view("<i8").reshape(-1))
    return StoredEpisodes(snapshot, indices, resize)
