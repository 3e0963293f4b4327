"""Making a part column by column, where a `PartWriter` makes one episode by episode.

A column is either written or linked from another part. So a part can be made anew with one column
changed, at no cost for the others, and several threads can each write a column.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from epistore.core.episode import NamingField
from epistore.core.errors import StoreError
from epistore.core.fields import FINAL, MASKS, Field
from epistore.core.rows import Array, blank_rows
from epistore.core.version import __version__
from epistore.format import disk, nodes
from epistore.format.codecs import RAW, Codec
from epistore.format.column import ColumnWriter
from epistore.format.kinds import open_column, start_column
from epistore.format.part import (
    ATTRS,
    FINAL_MASKS,
    EncodedRows,
    Part,
    pack_lengths,
)
from epistore.format.part_writer import finish_part
from epistore.format.record import PartEntry, new_name, new_part_path


class Assembly:
    def __init__(self, root: Path, owner: str) -> None:
        self._root = root
        self._path = new_part_path(owner)
        self._folder = root / self._path
        self._checksums: dict[str, Array] = {}
        self._has_final: dict[str, Array] = {}
        self._formats = {1}

    def link(self, part: Part, names: Mapping[str, str]) -> None:
        """Take columns of a part in the same store, each with its final observations.

        `names` maps their names there to their names here.
        """
        if part.has_final:  # it is written anew, and must not get a checksum that hides damage
            part.check_values(FINAL_MASKS)
        for old, new in names.items():
            (self._copy if part.amends(old) else self._link)(part, old, new)
            if old in part.has_final:
                self._link(part, f"{FINAL}/{old}", f"{FINAL}/{new}")
                self._has_final[f"{FINAL}/{new}"] = part.has_final[old]

    def write(self, name: str, episodes: Iterable[EncodedRows], rows: int) -> None:
        column, checksums = None, []
        try:
            for episode in episodes:
                column = column or self.start(name, episode.field, episode.codec)
                crc = 0
                with NamingField(name):
                    for piece in episode.pieces:
                        crc = column.write(piece, crc)
                checksums.append(crc)
            assert column is not None
            self.complete(name, column, rows, checksums)
        finally:
            if column is not None:
                column.abandon()

    def start(self, name: str, field: Field, codec: Codec) -> ColumnWriter:
        """Start a column that the caller writes bit by bit, and then hands to `complete`."""
        return start_column(self._folder / name, field, codec)

    def complete(self, name: str, column: ColumnWriter, rows: int, checksums: list[int]) -> None:
        column.finish(rows)
        self._formats.add(column.codec.format)
        self._checksums[name] = np.array(checksums, np.uint32)
        if name.startswith(f"{FINAL}/"):
            self._has_final[name] = np.ones(len(checksums), bool)

    def take_back(self, name: str, column: ColumnWriter, rows: int) -> Iterator[Array]:
        """The rows of a raw column that was started. Meanwhile it may be started anew."""
        field, aside = column.field, self._folder / f".{new_name()}"
        column.finish(rows)
        disk.rename(self._folder / name, aside)
        if not field.step_bytes:
            yield blank_rows(field, rows)
        else:
            for _, piece in open_column(aside, field, rows).pieces([0, rows]):
                yield np.frombuffer(piece, field.dtype).reshape(-1, *field.shape)
        disk.remove(aside)

    def finish(self, lengths: Array, masked: int, is_addition: bool = False) -> PartEntry:
        finish_part(self._folder, self._checksums, self._has_final, lengths, is_addition)
        counts = len(lengths), int(lengths.sum()), masked
        format = max(self._formats)
        return PartEntry(
            self._path,
            *counts,
            format=format,
            lengths=pack_lengths(lengths),
            written_by=__version__,
        )

    def finish_in_place_of(self, part: Part, names: Mapping[str, str]) -> PartEntry:
        """Finish with these fields of a part, and with its masks and its attrs if none are here."""
        own = {name: name for name in (ATTRS, MASKS) if name not in self._checksums}
        self.link(part, {**own, **names})
        return self.finish(np.diff(part.bounds), part.entry.masked)

    def abandon(self) -> None:
        with suppress(StoreError):  # the error that led here says more, and `clean` gets the rest
            disk.remove(self._folder)

    def _link(self, part: Part, old: str, new: str) -> None:
        self._formats.add(part.column(old).codec.format)
        self._checksums[new] = part.checksums(old)
        disk.link_tree(self._root / part.folder_of(old) / old, self._folder / new)

    def _copy(self, part: Part, old: str, new: str) -> None:
        column = part.column(old)
        episodes = groupby(column.pieces(part.episode_bounds(old).tolist()), itemgetter(0))
        rows = (EncodedRows(column.field, RAW, map(itemgetter(1), each)) for _, each in episodes)
        self.write(new, rows, column.rows)
        if not np.array_equal(self._checksums[new], part.checksums(old)):
            raise nodes.damaged(column.file.path, "it fails its checksums")
