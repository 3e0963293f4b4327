"""A part that is fetched, and the excerpts of its columns."""

import os
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import StoreError
from epistore.core.fields import FINAL, FLAG, MASKS, TEXT, Field
from epistore.core.rows import Array, Rows
from epistore.format import nodes
from epistore.format.column import Column
from epistore.format.disk import Bytes
from epistore.format.kinds import open_column, start_column
from epistore.format.part import ATTRS, FINAL_MASKS, SEQ_LENGTHS, Part
from epistore.format.record import PartEntry
from epistore.io.bundle import BundlePath, Table, join_files, read_table
from epistore.io.cache import key_of
from epistore.io.cached_path import CachedPath, afresh, passing_through
from epistore.io.transfer import ChangedError, MissingError

# Small columns whose values are read straight from a part. Each is one excerpt.
_READ_WHOLE = (ATTRS, MASKS, FINAL_MASKS)
# From here on, mapping a file for one batch costs less than reading it.
_MIN_MAPPED_BYTES = 2**21

T = TypeVar("T")


class CachedPart(Part):
    """Its columns describe the files at the origin. Their values are read through an `Excerpt`."""

    def __init__(self, root: CachedPath, entry: PartEntry, fields: Mapping[str, Field]) -> None:
        super().__init__(root, entry, fields)
        self.cache = root.cache
        self._origin = Part(root, entry, fields)
        self._served: dict[str, Column] = {}

    def column(self, name: str) -> Column:
        if name not in self._served:
            if name in _READ_WHOLE:
                column = Excerpt(self, name, 0, self.entry.episodes).column()
            else:
                column = copy(self.origin_column(name))
                # Copying an episode to another store must not take unchecked bytes either.
                vars(column)["stored_rows"] = partial(self._stored_rows, name)
            self._served[name] = column
        return self._served[name]

    def origin_column(self, name: str) -> Column:
        return self.at_origin(lambda part: _settled(part.column(name)))

    def checked_pieces(self, name: str, episode: int) -> Iterator[Bytes]:
        column = Excerpt(self, name, episode, episode + 1).column()
        return (piece for _, piece in column.pieces([0, column.rows]))

    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        bounds = self.episode_bounds(name)
        episode = int(bounds.searchsorted(start, side="right")) - 1
        first, column = int(bounds[episode]), Excerpt(self, name, episode, episode + 1).column()
        return column.stored_rows(start - first, stop - first)

    def checksums(self, name: str) -> Array:
        return self.at_origin(lambda part: part.checksums(name))

    def field_of(self, name: str) -> Field:
        known = self.fields.get(name.removeprefix(f"{FINAL}/"))
        return known or {ATTRS: TEXT, MASKS: FLAG}.get(name) or self.origin_column(name).field

    def load_bounds(self) -> None:
        self.bounds = self.at_origin(lambda part: part.bounds)

    @cached_property
    def has_final(self) -> dict[str, Array]:
        self.checksums(SEQ_LENGTHS)  # fetches the header, with a second try if need be
        return super().has_final

    def at_origin(self, ask: Callable[[Part], T]) -> T:
        """The origin is blamed only for a fault that is still there when all is fetched afresh.

        A transfer may have gone wrong, or the same files may have been uploaded again.
        """
        try:
            return ask(self._origin)
        except (StoreError, ChangedError, MissingError):
            origin = Part(self.root, self.entry, self.fields)
        with afresh():
            answer = ask(origin)
        self._origin = origin
        return answer


class Excerpt:
    """The episodes `first:stop` of a column, which the cache holds as a column of their own.

    They are checked against their checksums on the way in. Any read may find them evicted, and
    then fetches them again.
    """

    def __init__(self, part: CachedPart, name: str, first: int, stop: int) -> None:
        self._part, self._name, self._first, self._stop = part, name, first, stop
        self._cache = part.cache
        self._bounds = part.episode_bounds(name)[first : stop + 1]
        self._address = f"{part.root}/{part.folder_of(name)}/{name}[{self._bounds[0]}:]"
        self._column: Column | None = None
        self.key = key_of(self._address, stop)

    def fetch(self) -> int:
        """Returns its size in the cache."""
        with open(self._cache.open(self.key, self._add), "rb", buffering=0) as bundle:
            return bundle.seek(0, os.SEEK_END)

    def column(self) -> Column:
        """Its rows count from the excerpt's first."""
        if self._column is None:
            self._column = self._open_column()
        return self._column

    def column_for_one_batch(self) -> Column:
        """A large one is mapped, since a kind may take a whole episode to decode a few rows.

        Its file keeps its disk space for as long as the column is held, even if it is evicted.
        """
        column = self.column()
        if column.lead_in and column.size >= _MIN_MAPPED_BYTES:
            column = self._open_column()
            column.file.map()
        return column

    def _open_column(self) -> Column:
        bundle, table = self._open_whole()
        size = os.fstat(bundle).st_size
        os.close(bundle)
        reopen = partial(self._open, table, size)
        folder = BundlePath(self._address, self._cache.path_of(self.key), table, reopen)
        return _settled(open_column(folder, self._part.field_of(self._name), self._rows))

    @property
    def _rows(self) -> int:
        return int(self._bounds[-1] - self._bounds[0])

    def _open(self, table: Table, size: int) -> int:
        bundle = self._cache.open(self.key, self._add)
        if os.fstat(bundle).st_size != size:
            os.close(bundle)
            self._cache.discard(self.key)
            bundle, found = self._open_whole()
            if found != table:
                os.close(bundle)
                raise self._unusable()
        return bundle

    def _open_whole(self) -> tuple[int, Table]:
        for _ in range(2):
            if table := read_table(bundle := self._cache.open(self.key, self._add)):
                return bundle, table
            os.close(bundle)
            self._cache.discard(self.key)
        raise self._unusable()

    def _unusable(self) -> StoreError:
        return StoreError(
            f"{self._cache.folder}: the cache does not give back what was written to it. Check "
            "the disk, and give each version of epistore a cache of its own."
        )

    def _add(self) -> int:
        def add(origin: Part) -> int:
            checksums = origin.checksums(self._name)[self._first : self._stop]
            column = _settled(origin.column(self._name))
            start, stop = column.byte_range(int(self._bounds[0]), int(self._bounds[-1]))
            write = partial(self._write, column, checksums)
            return self._cache.add(self.key, stop - start, write, waits=True)

        return self._part.at_origin(add)

    def _write(self, column: Column, checksums: Array, folder: Path) -> Path:
        found = [0] * len(checksums)
        writer = start_column(folder, column.field, column.codec)
        try:
            with passing_through():
                for episode, piece in column.pieces(self._bounds.tolist()):
                    found[episode] = writer.write(piece, found[episode])
            for episode in np.flatnonzero(checksums != found).tolist():
                cause = f"episode {self._first + episode} of this part fails its checksum"
                raise nodes.damaged(column.file.path, cause)
            writer.finish(self._rows)
        finally:
            writer.abandon()
        files = [Path(top, name) for top, _, names in os.walk(folder) for name in names]
        open_column(folder, column.field, self._rows)  # none was deleted before it was listed
        return join_files(folder, files)


def _settled(column: Column) -> Column:
    """Load the column's cached properties now, while a failed fetch can still be tried again."""
    # The class's dict can grow meanwhile: copying a column on another thread adds `__slotnames__`.
    for name, member in vars(type(column)).copy().items():
        if isinstance(member, cached_property):
            getattr(column, name)
    return column
