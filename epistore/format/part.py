"""Reading a part: whole episodes laid end to end, one column per field."""

import json
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from epistore.core.caching import cached_property
from epistore.core.fields import COUNT, FINAL, FLAG, MASKS, TEXT, Field, in_group
from epistore.core.rows import Array, Rows, as_bytes
from epistore.format import nodes
from epistore.format.amendments import AmendedColumn, blank_checksums, overwrite, update_attrs
from epistore.format.array_file import crc32c
from epistore.format.codecs import Codec
from epistore.format.column import Column
from epistore.format.disk import Bytes
from epistore.format.holds import hold
from epistore.format.kinds import open_column
from epistore.format.record import Amendment, PartEntry
from epistore.io.storage import ReadablePath

# These lie under reserved names, so that no field can collide with them.
SEQ_LENGTHS = "seq_lengths"
ATTRS = "episode/attrs"
CHECKSUMS = "episode/checksums"
FINAL_MASKS = "final/masks"
KEPT_ID = "epistore.id"
"""The stored attr that holds an episode's id, where that no longer follows from its values."""


class PartHeader(Struct, frozen=True):
    """The attributes of a part's group."""

    columns: tuple[str, ...]
    """What each column of `episode/checksums` is the checksum of."""
    crc32c: int
    """The checksum of the values of `episode/checksums`."""
    written: float = msgspec.field(default_factory=time.time)
    """When the part was written, from which `repair` tells the order. 0.1 leaves it out."""


class EncodedRows(NamedTuple):
    field: Field
    codec: Codec
    pieces: Iterable[Bytes]


@dataclass(frozen=True)
class EncodedEpisode:
    """An episode's stored bytes by column: what is written to a part, and copied between parts."""

    length: int
    masked: int
    columns: dict[str, EncodedRows]


def is_per_step(column: str) -> bool:
    return not (column in (SEQ_LENGTHS, ATTRS) or in_group(column, FINAL))


def setter_of(column: str) -> Callable[[Array, bytes], None]:
    """How an amendment's value changes rows."""
    return update_attrs if column == ATTRS else overwrite


def final_columns(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if in_group(name, FINAL) and name != FINAL_MASKS]


def pack_lengths(lengths: Array) -> bytes:
    """The lowest byte of every int64, then the next byte of each, and so on, through zlib."""
    return zlib.compress(lengths.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes())


def _unpack_lengths(entry: PartEntry) -> Array:
    try:
        planes = zlib.decompressobj().decompress(entry.lengths, 8 * entry.episodes)
        return np.frombuffer(planes, np.uint8).reshape(8, -1).T.copy().view("<i8").reshape(-1)
    except (zlib.error, ValueError):
        return np.zeros(0, np.int64)


class Part:
    """A part's columns. Each file is opened when it is first needed, and no descriptor is kept."""

    def __init__(self, root: ReadablePath, entry: PartEntry, fields: Mapping[str, Field]) -> None:
        self.root = root
        self.entry = entry
        self.fields = fields
        self.hold = hold(root / entry.path) if entry.joinable and isinstance(root, Path) else None
        self._columns: dict[str, Column] = {}
        self._amended: dict[str, Column] = {}
        self.amended_names = {*entry.blank, *(each.column for each in entry.amendments)}
        self._amended_checksums: dict[str, Array] = {}
        self._checksums: dict[str, dict[str, Array]] = {}

    def column(self, name: str) -> Column:
        if not self.amends(name):
            return self.stored_column(name)
        if name not in self._amended:
            stored = None if name in self.entry.blank else self.stored_column(name)
            self._amended[name] = AmendedColumn(
                stored,
                (stored or self.stored_column(MASKS)).file,
                self._field_of(name),
                self.episode_bounds(name),
                self.amendments_to(name),
                setter_of(name),
            )
        return self._amended[name]

    def amends(self, name: str) -> bool:
        """Whether the commit record changes this column, so that its files must not be served."""
        return name in self.amended_names

    def amendments_to(self, name: str) -> list[Amendment]:
        return [each for each in self.entry.amendments if each.column == name]

    def stored_column(self, name: str) -> Column:
        if name not in self._columns:
            folder = self.root / self.folder_of(name) / name
            field = self._field_of(name)
            rows = self.entry.steps if is_per_step(name) else self.entry.episodes
            self._columns.setdefault(name, open_column(folder, field, rows))
        return self._columns[name]

    @property
    def column_names(self) -> list[str]:
        finals = [FINAL_MASKS, *self._final_columns] if self._final_columns else []
        return [SEQ_LENGTHS, ATTRS, MASKS, *self.fields, *finals]

    @cached_property
    def bounds(self) -> Array:
        """The first row of each episode, and the end of the last."""
        if self.entry.lengths:
            lengths, origin = _unpack_lengths(self.entry), self.root / nodes.METADATA
        else:
            lengths, origin = self.column(SEQ_LENGTHS).read(), self.column(SEQ_LENGTHS).file.path
        steps = self.entry.steps
        is_whole = len(lengths) == self.entry.episodes and lengths.sum() == steps
        if not is_whole or lengths.min() < 1 or lengths.max() > steps:
            raise nodes.damaged(origin, f"the lengths do not add up to {steps} steps")
        return np.concatenate([[0], np.cumsum(lengths)])

    @cached_property
    def has_final(self) -> dict[str, Array]:
        """For each field with final observations here, which episodes have one."""
        if not self._final_columns:
            return {}
        names = [column.removeprefix(f"{FINAL}/") for column in self._final_columns]
        return dict(zip(names, self.column(FINAL_MASKS).read().T, strict=True))

    def episode_bounds(self, name: str) -> Array:
        """`bounds` within a column, which may have one row per episode."""
        return self.bounds if is_per_step(name) else self._numbers

    @cached_property
    def _numbers(self) -> Array:
        return np.arange(self.entry.episodes + 1)

    def attrs(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        column = self.column(ATTRS)
        for episode, text in enumerate(column.read(start, stop), start):
            try:
                attrs = json.loads(text)
            except (ValueError, RecursionError):
                attrs = None
            if not isinstance(attrs, dict):
                raise nodes.damaged(column.file.path, f"row {episode} is not a JSON object")
            attrs.pop(KEPT_ID, None)
            yield attrs

    def checked_pieces(self, name: str, episode: int) -> Iterator[Bytes]:
        """The stored bytes of one episode, then an error if they are not as they were written."""
        column = self.column(name)
        expected = self.checksums(name)[episode]
        crc = 0
        for _, piece in column.pieces(self.episode_bounds(name)[episode : episode + 2].tolist()):
            crc = column.checksum(piece, crc)
            yield piece
        if crc != expected:
            raise nodes.damaged(
                column.file.path, f"episode {episode} of this part fails its checksum"
            )

    def check_episode(self, name: str, episode: int) -> None:
        """Raise if one episode of a column fails its checksum."""
        deque(self.checked_pieces(name, episode), maxlen=0)

    def episode_rows(self, name: str, episode: int) -> Rows:
        """One episode of a column, unchecked. Frames stay encoded, and arrays are read lazily."""
        start, stop = self.episode_bounds(name)[episode : episode + 2].tolist()
        return self.column(name).stored_rows(start, stop)

    def failing_episodes(self, name: str) -> list[int]:
        """The episodes that fail their checksum, found in one pass over the column."""
        column, expected = self.column(name), self.checksums(name)
        found = [0] * len(expected)
        for episode, piece in column.pieces(self.episode_bounds(name).tolist()):
            found[episode] = column.checksum(piece, found[episode])
        failing: list[int] = np.flatnonzero(expected != found).tolist()
        return failing

    def check_values(self, name: str) -> None:
        if self.failing_episodes(name):
            raise nodes.damaged(self.column(name).file.path, "it fails its checksums")

    def encoded_rows(self, name: str, episode: int) -> EncodedRows:
        column = self.column(name)
        return EncodedRows(column.field, column.codec, self.checked_pieces(name, episode))

    def encoded(self, episode: int) -> EncodedEpisode:
        """An episode as it is stored, to be written to another part."""
        start, stop = self.bounds[episode : episode + 2].tolist()
        finals = [f"{FINAL}/{name}" for name, has in self.has_final.items() if has[episode]]
        for derived in {SEQ_LENGTHS, FINAL_MASKS}.intersection(self.column_names):
            self.check_episode(derived, episode)
        names = (ATTRS, MASKS, *self.fields, *finals)
        columns = {name: self.encoded_rows(name, episode) for name in names}
        masked = stop - start - np.count_nonzero(self.column(MASKS).read(start, stop))
        return EncodedEpisode(stop - start, int(masked), columns)

    def check_files(self) -> None:
        """Raise if a file is missing or cut. This reads no values."""
        for name in self.column_names:
            self.checksums(name)
            self.column(name).check()

    def checksums(self, name: str) -> Array:
        if not self.amends(name):
            return self.stored_checksums(name)
        if name not in self._amended_checksums:
            if name in self.entry.blank:
                checksums = blank_checksums(self.fields[name], np.diff(self.bounds))
            else:
                checksums = self.stored_checksums(name).copy()
            for amendment in self.amendments_to(name):
                checksums[amendment.episode] = amendment.checksum
            self._amended_checksums[name] = checksums
        return self._amended_checksums[name]

    def stored_checksums(self, name: str) -> Array:
        folder = self.folder_of(name)
        if folder not in self._checksums:
            self._checksums[folder] = self._read_checksums(self.root / folder)
        if name not in self._checksums[folder]:
            raise nodes.damaged(self.root / folder / nodes.METADATA, f"it does not list {name!r}")
        return self._checksums[folder][name]

    def _read_checksums(self, folder: ReadablePath) -> dict[str, Array]:
        header = nodes.read_group(folder, PartHeader)
        field = Field(np.dtype(np.uint32), (len(header.columns),))
        column = open_column(folder / CHECKSUMS, field, self.entry.episodes)
        table = column.read()
        column.check()
        if crc32c(as_bytes(table)) != header.crc32c:
            raise nodes.damaged(column.file.path, "the table of checksums fails its own checksum")
        return dict(zip(header.columns, table.T, strict=True))

    @cached_property
    def _final_columns(self) -> list[str]:
        folder = self.root / self.entry.path
        columns = nodes.read_group(folder, PartHeader).columns
        known = {SEQ_LENGTHS, ATTRS, MASKS, FINAL_MASKS, *self.fields}
        for unknown in set(columns) - known - {f"{FINAL}/{name}" for name in self.fields}:
            raise nodes.damaged(folder / nodes.METADATA, f"{unknown!r} is not a field")
        return final_columns(columns)

    def folder_of(self, name: str) -> str:
        return self.entry.added.get(name, self.entry.path)

    def _field_of(self, name: str) -> Field:
        if name == FINAL_MASKS:
            return Field(FLAG.dtype, (len(self._final_columns),))
        own = {SEQ_LENGTHS: COUNT, MASKS: FLAG, ATTRS: TEXT}
        return own[name] if name in own else self.fields[name.removeprefix(f"{FINAL}/")]
