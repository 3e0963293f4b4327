"""Writing a part. No reader looks at it until the commit record lists it."""

from array import array
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from epistore.core.episode import NamingField
from epistore.core.errors import StoreError
from epistore.core.fields import groups_of
from epistore.core.rows import Array, as_bytes
from epistore.core.version import __version__
from epistore.format import disk, nodes
from epistore.format.array_file import crc32c
from epistore.format.array_writer import write_array
from epistore.format.cells import encode_cell
from epistore.format.column import ColumnWriter
from epistore.format.kinds import start_column
from epistore.format.part import (
    CHECKSUMS,
    FINAL_MASKS,
    SEQ_LENGTHS,
    EncodedEpisode,
    EncodedRows,
    PartHeader,
    final_columns,
    is_per_step,
    pack_lengths,
)
from epistore.format.record import PartEntry, new_part_path


class PartWriter:
    def __init__(self, root: Path, owner: str) -> None:
        self.path = new_part_path(owner)
        self._folder = root / self.path
        self._columns: dict[str, ColumnWriter] = {}
        self._checksums: dict[str, array[int]] = {}
        self._has_final: dict[str, array[int]] = {}
        self._lengths = array("q")
        self._masked = 0
        self.size = 0

    def __len__(self) -> int:
        return len(self._lengths)

    def accepts(self, episode: EncodedEpisode) -> bool:
        """A Zarr array has one codec, so an episode with another needs a new part."""
        return all(
            self._columns[name].codec is rows.codec
            for name, rows in episode.columns.items()
            if name in self._columns
        )

    def add(self, episode: EncodedEpisode) -> None:
        """Append an episode. If this fails, `undo` leaves the part as it was."""
        for name, rows in episode.columns.items():
            if name not in self._columns:
                self._start_column(name, rows)
        for name, rows in episode.columns.items():
            column, crc = self._columns[name], 0
            with NamingField(name):
                for piece in rows.pieces:
                    crc = column.write(piece, crc)
                    self.size += len(piece)
            self._checksums[name].append(crc)
        for name, flags in self._has_final.items():
            if name in episode.columns:
                flags.append(True)
            else:
                self._write_no_final(name, 1)
        self._masked += episode.masked
        self._lengths.append(episode.length)

    def undo(self) -> None:
        steps = sum(self._lengths)
        for name, column in self._columns.items():
            column.truncate(steps if is_per_step(name) else len(self))
        for per_episode in (*self._checksums.values(), *self._has_final.values()):
            del per_episode[len(self) :]

    def finish(self, is_addition: bool = False) -> PartEntry:
        steps = sum(self._lengths)
        for name, column in self._columns.items():
            column.finish(steps if is_per_step(name) else len(self))
        format = max(column.codec.format for column in self._columns.values())
        lengths = np.array(self._lengths)
        finish_part(self._folder, self._checksums, self._has_final, lengths, is_addition)
        packed = pack_lengths(lengths)
        return PartEntry(
            self.path,
            len(self),
            steps,
            self._masked,
            format=format,
            lengths=packed,
            written_by=__version__,
        )

    def abandon(self) -> None:
        for column in self._columns.values():
            column.abandon()
        with suppress(StoreError):  # the error that led here says more, and `clean` gets the rest
            disk.remove(self._folder)

    def _start_column(self, name: str, rows: EncodedRows) -> None:
        self._columns[name] = start_column(self._folder / name, rows.field, rows.codec)
        self._checksums[name] = array("I")
        if final_columns([name]):
            self._has_final[name] = array("B")
            self._write_no_final(name, len(self))

    def _write_no_final(self, name: str, episodes: int) -> None:
        column = self._columns[name]
        encode = column.codec.encode if column.field.kind == "array" else encode_cell
        padding = encode(column.field.padding)
        for _ in range(episodes):
            self._checksums[name].append(column.write(padding))
            self._has_final[name].append(False)


def finish_part(
    folder: Path,
    checksums: Mapping[str, ArrayLike],
    has_final: Mapping[str, ArrayLike],
    lengths: Array,
    is_addition: bool,
) -> None:
    """Write what describes the finished columns, and sync it all.

    Each column has one checksum, and each final one also a flag, for every episode. An addition to
    a part shares that part's lengths.
    """
    checksums = dict(checksums)
    per_episode: dict[str, Array] = {} if is_addition else {SEQ_LENGTHS: lengths.astype(np.int64)}
    if has_final:
        per_episode[FINAL_MASKS] = np.array([*has_final.values()], bool).T
    for name, values in per_episode.items():
        write_array(folder / name, values)
        checksums[name] = [crc32c(as_bytes(row)) for row in values]
    table = np.array([*checksums.values()], np.uint32).T
    write_array(folder / CHECKSUMS, table)
    for group in sorted({group for name in (*checksums, CHECKSUMS) for group in groups_of(name)}):
        nodes.write_group(folder / group)
    nodes.write_group(folder, PartHeader(tuple(checksums), crc32c(as_bytes(table))))
    disk.sync_tree(folder)
