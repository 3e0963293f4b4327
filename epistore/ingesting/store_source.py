"""A store, or a view of one, as a source.

Each episode is a unit, known by its number and its checksums. Parts would not do: compacting
renames them, and an append would then take their episodes a second time.
"""

import hashlib
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, StoreError, UsageError
from epistore.core.fields import FINAL, MASKS
from epistore.core.hashing import scramble
from epistore.core.rows import Array, Rows
from epistore.format.part import ATTRS, Part
from epistore.format.record import is_store
from epistore.ingesting.declaration import declaration_of
from epistore.io.file import File
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.snapshot import Snapshot
from epistore.reading.view import View, episodes_of
from epistore.sources.source import Request, SourceEpisode, Unit

FORMAT = "epistore"
"""What receipts and the summary call it."""


@dataclass(frozen=True, kw_only=True)
class StoredEpisode(Unit):
    snapshot: Snapshot
    index: int

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        part, number = self.snapshot.locate(self.index)
        fields = {name: f for name, f in self.snapshot.fields.items() if request.wants(name)}
        try:
            ended = [name for name, has in part.has_final.items() if has[number] and name in fields]
            for name in (ATTRS, MASKS):
                deque(part.checked_pieces(name, number), maxlen=0)
            episode = SourceEpisode(
                self.name,
                {name: _checked_rows(part, name, number) for name in fields},
                next(part.attrs(number, number + 1)),
                {name: _checked_final(part, name, number) for name in ended},
                part.column(MASKS).read(*part.bounds[number : number + 2].tolist()),
                {name: field.names for name, field in fields.items() if field.names},
            )
        except StoreError as error:
            yield SourceError(f"{self.name}: {error}")
        else:
            yield episode

    def file_sizes(self) -> dict[str, int]:
        part, _ = self.snapshot.locate(self.index)
        size = sum(part.column(name).size for name in part.fields)
        return {self.name: size * int(self.snapshot.lengths[self.index]) // part.entry.steps}

    def declaration(self) -> dict[str, Any] | None:
        return declaration_of(self.snapshot)


def stores_among(items: Sequence[Any]) -> list[View]:
    """The source as stores, or none if it is files."""
    stores = [view for view in map(_as_store, items) if view is not None]
    if stores and len(stores) < len(items):
        raise UsageError(
            f"{stores[0].path}: it is a store, and other sources are not. Ingest one kind, and "
            "then the other with --append."
        )
    return stores


def units_of_stores(stores: Sequence[View], request: Request) -> list[Unit]:
    units: list[Unit] = []
    copies: Counter[str] = Counter()
    for store in stores:
        episodes = episodes_of(store.select(split=request.split))
        names = list(filter(request.wants, episodes.fields))
        step_bytes = 1 + sum(episodes.fields[name].step_bytes for name in names)
        columns = episodes.indices, episodes.lengths, _stamps(episodes, names)
        for index, length, stamp in zip(*(column.tolist() for column in columns), strict=True):
            place = f"{store.path}, episode {index}"
            copies[place] += 1  # a view may hold an episode many times
            place += f" (copy {copies[place]})" * (copies[place] > 1)
            part, _ = episodes.snapshot.locate(index)
            file = File(place, length, stamp, location=f"{store.path}/{part.entry.path}/zarr.json")
            units.append(
                StoredEpisode(
                    name=place,
                    files=(file,),
                    size=length * step_bytes,
                    episodes=1,
                    snapshot=episodes.snapshot,
                    index=index,
                )
            )
    return units


def check_target(units: Sequence[Unit], root: Path, overwrite: bool) -> None:
    """Overwriting the source is safe, because its parts stay until the store is cleaned."""
    target = root.resolve()
    for source in {unit.snapshot.root for unit in units if isinstance(unit, StoredEpisode)}:
        if source in target.parents:
            raise UsageError(f"{root}: that is inside the source. Choose another path.")
        if source == target and not overwrite:
            raise UsageError(
                f"{root}: the store is its own source. Choose another path, or replace it with "
                "--overwrite."
            )


def _as_store(item: Any) -> View | None:
    if isinstance(item, View):
        return item
    path = os.path.expanduser(item)
    return View(Snapshot.open(Path(path))) if os.path.isdir(path) and is_store(Path(path)) else None


def _stamps(episodes: StoredEpisodes, names: Sequence[str]) -> Array:
    """For each episode, a number that changes when what is taken of it does."""
    types = repr(
        [(name, str(episodes.fields[name]), episodes.fields[name].names) for name in names]
    )
    seed = int.from_bytes(hashlib.sha256(types.encode()).digest()[:8])
    stamps: Array = np.full(len(episodes), seed, np.uint64)
    for name in (ATTRS, MASKS, *names):
        stamps = scramble(stamps, 0) ^ episodes.checksums(name)
    return stamps.view(np.int64)


def _checked_rows(part: Part, name: str, number: int) -> Rows:
    """Checked before anything is written, so that a damaged episode can be skipped."""
    deque(part.checked_pieces(name, number), maxlen=0)
    return part.column(name).stored_rows(*part.episode_bounds(name)[number : number + 2].tolist())


def _checked_final(part: Part, name: str, number: int) -> Any:
    rows = _checked_rows(part, f"{FINAL}/{name}", number)
    return rows[0] if isinstance(rows, np.ndarray) else rows
