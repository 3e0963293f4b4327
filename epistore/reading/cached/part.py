"""A part that is fetched, and the excerpts of its columns."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from epistore.core.errors import StoreError
from epistore.core.fields import FINAL, FLAG, MASKS, TEXT, Field
from epistore.core.rows import Array
from epistore.format import nodes
from epistore.format.column import Column
from epistore.format.kinds import open_column, start_column
from epistore.format.part import ATTRS, FINAL_MASKS, SEQ_LENGTHS, Part
from epistore.format.record import PartEntry
from epistore.io.bundle import BundlePath, Table, join_files, read_table
from epistore.io.cache import key_of
from epistore.io.cached_path import CachedPath, afresh, passing_through
from epistore.io.transfer import ChangedError, MissingError

T = TypeVar("T")


class CachedPart(Part):
    """Its columns describe the files at the origin. Their values are read through an `Excerpt`."""

    def __init__(self, root: CachedPath, entry: PartEntry, fields: Mapping[str, Field]) -> None:
        super().__init__(root, entry, fields)
        self.cache = root.cache
        self._origin = Part(root, entry, fields)
        self._whole: dict[str, Column] = {}
        self._has_final: dict[str, Array] | None = None

    def column(self, name: str) -> Column:
        if name not in (ATTRS, FINAL_MASKS):
            return self.at_origin(lambda part: part.column(name))
        if name not in self._whole:  # `Part` reads these two by itself, so they are excerpts
            self._whole[name] = Excerpt(self, name, 0, self.entry.episodes).column()
        return self._whole[name]

    def checksums(self, name: str) -> Array:
        return self.at_origin(lambda part: part.checksums(name))

    def field_of(self, name: str) -> Field:
        known = self.fields.get(name.removeprefix(f"{FINAL}/"))
        return known or {ATTRS: TEXT, MASKS: FLAG}.get(name) or self._origin.column(name).field

    def load_bounds(self) -> None:
        self.bounds = self.at_origin(_computing("bounds"))

    @property
    def has_final(self) -> dict[str, Array]:
        if self._has_final is None:
            self.checksums(SEQ_LENGTHS)  # so that the header is not fetched under a lock
            self._has_final = _computing("has_final")(self)
        return self._has_final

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


def _computing(name: str) -> Callable[[Part], Any]:
    """A cached property without its lock, which before Python 3.12 all instances share."""
    return cast(Callable[[Part], Any], vars(Part)[name].func)


class Excerpt:
    """The episodes `first:stop` of a column, which the cache holds as a column of their own.

    They are checked against their checksums on the way in. Any read may find them evicted, and
    then fetches them again.
    """

    def __init__(self, part: CachedPart, name: str, first: int, stop: int) -> None:
        self._part, self._name, self._first, self._stop = part, name, first, stop
        self._cache = part.cache
        self._bounds = part.episode_bounds(name)[first : stop + 1]
        self._address = f"{part.root}/{part.folder_of(name)}/{name}"
        self._column: Column | None = None
        self.key = key_of(self._address, first, stop)

    def fetch(self) -> None:
        os.close(self._cache.open(self.key, self._add))

    def column(self) -> Column:
        """Its rows count from the excerpt's first."""
        if self._column is None:
            bundle, table = self._open_whole()
            size = os.fstat(bundle).st_size
            os.close(bundle)
            folder = BundlePath(self._address, table, partial(self._open, table, size))
            self._column = open_column(folder, self._part.field_of(self._name), self._rows)
        return self._column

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
            column = origin.column(self._name)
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
        files = [path for path in folder.rglob("*") if path.is_file()]
        open_column(folder, column.field, self._rows)  # none was deleted before it was listed
        return join_files(folder, files)
