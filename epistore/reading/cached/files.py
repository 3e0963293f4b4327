"""Fetching from a store at a URL: the excerpts that a batch needs, many at once and ahead of it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import cast

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.slots import Slots
from epistore.format.part import Part
from epistore.io.threads import BACKGROUND, in_parallel
from epistore.reading.cached.part import CachedPart, excerpt_rows, is_narrow
from epistore.reading.excerpts import Excerpts
from epistore.reading.field_reader import Fetcher
from epistore.reading.row_table import RowTable

# Opening a file for each window is slow for narrow rows, so they are copied into a table. Each
# worker pays for its own copy, so a larger field is read from the files.
MAX_COPIED_BYTES = 2**28


class CachedFiles(Fetcher):
    """Fetches a field's excerpts into the cache, and copies narrow rows on into a table.

    No locks are taken, since a fork could inherit one. Fetching an excerpt twice is harmless.
    """

    def __init__(self, name: str, field: Field, parts: Sequence[Part], uses_table: bool) -> None:
        super().__init__(name, field, parts, uses_table)
        self._parts = cast(Sequence[CachedPart], parts)
        self.cache_size = self._parts[0].cache.size if parts else None
        self.first_rows = np.cumsum([1, *self.row_counts])
        self._table: RowTable | None = None
        if is_narrow(field) and sum(self.row_counts) * field.step_bytes <= MAX_COPIED_BYTES:
            with suppress(MemoryError):
                self._table = RowTable(field, int(self.first_rows[-1]))
        self._opened: set[int] = set()
        self._excerpts = Excerpts(name, parts, excerpt_rows(field))
        self._is_copied = np.zeros(len(self._excerpts), bool)
        self._are_all_copied = False

    @property
    def table(self) -> RowTable:
        assert self._table is not None
        return self._table

    def open(self, parts: Array) -> None:
        if len(self._opened) < len(self.parts):
            new = list(set(parts.tolist()) - self._opened)
            in_parallel(lambda part: self.parts[part].column(self.name), new)
            self._opened.update(new)

    def fetch(self, slots: Slots) -> bool:
        in_parallel(self._fetch_excerpt, self._missing(slots))
        if self._table is None:
            self.open(slots.parts)
        return self._table is not None

    def will_need(self, slots: Slots) -> None:
        for number in self._missing(slots):
            BACKGROUND.start((self, number), partial(self._fetch_excerpt, number))

    def _missing(self, slots: Slots) -> list[int]:
        """The excerpts of these slots that must still be fetched, or copied into the table."""
        if self._are_all_copied:
            return []
        numbers = self._excerpts.holding(slots, self._is_copied)
        return [n for n in numbers if not self._touch(n) or self._table is not None]

    def _touch(self, number: int) -> bool:
        """Whether the cache has an excerpt. If so, it is marked as used, to be evicted last."""
        at, first, stop = self._excerpts[number]
        return self._parts[at].cache.touch(self._parts[at].key_of(self.name, first, stop))

    def _fetch_excerpt(self, number: int) -> None:
        at, first, stop = self._excerpts[number]
        part = self._parts[at]
        if self._table is None:
            if self.name not in part.entry.blank:
                part.cached(self.name).fetch(first)
        elif not self._is_copied[number]:
            start, end = part.episode_bounds(self.name)[[first, stop]].tolist()
            rows = self._table.rows[self.first_rows[at] :]
            rows[start:end] = part.column(self.name).read(start, end)
            self._is_copied[number] = True
            self._are_all_copied = bool(self._is_copied.all())
