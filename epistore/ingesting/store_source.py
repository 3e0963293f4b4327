"""A store, or a view of one, as a source.

Each episode is a unit, known by its number and its checksums. Parts would not do: compacting
renames them, and an append would then take their episodes a second time.
"""

import glob
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.errors import EpistoreError, SourceError, StoreError, UsageError
from epistore.core.fields import FINAL, MASKS
from epistore.core.hashing import scramble
from epistore.core.resize import Resize
from epistore.core.rows import Array, Rows, to_array
from epistore.format.part import ATTRS, KEPT_ID
from epistore.format.receipt import resizes_of
from epistore.format.record import DamagedRecordError, is_store
from epistore.io.drivers import remote_path
from epistore.io.file import File
from epistore.io.remote import local_path
from epistore.io.transfer import UnreachableError
from epistore.io.url import is_url, shown
from epistore.reading.cached.snapshot import open_cached
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.origin import fetch_record, origin_of
from epistore.reading.snapshot import Snapshot
from epistore.reading.view import View, episodes_of
from epistore.sources.source import Request, SourceEpisode, Unit

FORMAT = "epistore"
"""What receipts and the summary call it."""


@dataclass(frozen=True, kw_only=True)
class StoredEpisode(Unit):
    snapshot: Snapshot
    index: int
    id: str

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        part, number = self.snapshot.locate(self.index)
        fields = {name: f for name, f in self.snapshot.fields.items() if request.wants(name)}
        try:
            ended = [name for name, has in part.has_final.items() if has[number] and name in fields]
            part.check_episode(ATTRS, number)
            episode = SourceEpisode(
                self.name,
                {name: self._rows(name) for name in fields},
                next(part.attrs(number, number + 1)) | {KEPT_ID: self.id},
                {name: _only_step(self._rows(f"{FINAL}/{name}")) for name in ended},
                to_array(self._rows(MASKS)),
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

    def _rows(self, name: str) -> Rows:
        """A column's rows, checked before anything is written so that damage can be skipped."""
        part, number = self.snapshot.locate(self.index)
        part.check_episode(name, number)
        return part.episode_rows(name, number)


def is_store_at(location: str | os.PathLike[str]) -> bool:
    """Whether a path or a URL is that of a store. For a URL this takes one request."""
    if (path := local_path(os.fspath(location))) is not None:
        path = os.path.expanduser(path)
        return os.path.isdir(path) and is_store(Path(path))
    url = remote_path(os.fspath(location))
    if glob.has_magic(url.url.name):
        return False
    try:
        fetch_record(url, partial=True)
    except UnreachableError:
        raise
    except DamagedRecordError:  # opening it will say so
        return True
    except EpistoreError:  # reading it as files will tell what is wrong, if anything is
        return False
    return True


def stores_in(items: Sequence[Any]) -> list[Any]:
    """The items that are stores. Further URLs are asked only if the first item is a store."""
    stores: list[Any] = []
    for number, item in enumerate(items):
        may_ask = number == len(stores) or not (isinstance(item, str) and is_url(item))
        if isinstance(item, View) or (may_ask and is_store_at(item)):
            stores.append(item)
    return stores


def opened_stores(items: Sequence[Any], ask_any_url: bool = False) -> list[View]:
    """The source as stores, or none if it is files.

    Most URLs are of files, so by default a server is asked only about a name that ends in .zarr.
    """
    first = items[0] if items and isinstance(items[0], str) else ""
    if is_url(first) and not (ask_any_url or shown(first).rstrip("/").endswith(".zarr")):
        return []
    if 0 < len(stores := stores_in(items)) < len(items):
        raise UsageError(
            "some sources are stores, and other sources are not. Ingest one kind, and then the "
            "other with --append."
        )
    return [store if isinstance(store, View) else _opened(store) for store in stores]


def units_of_stores(stores: Sequence[View], request: Request) -> list[Unit]:
    units: list[Unit] = []
    copies: Counter[str] = Counter()
    for store in stores:
        view = store.select(split=request.split)
        episodes = episodes_of(view)
        names = list(filter(request.wants, episodes.fields))
        step_bytes = 1 + sum(episodes.fields[name].step_bytes for name in names)
        columns = episodes.indices, episodes.lengths, _stamps(episodes, names)
        for id, index, length, stamp in zip(view.ids, *(c.tolist() for c in columns), strict=True):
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
                    id=id,
                )
            )
    return units


def resizes_in(units: Iterable[Unit]) -> list[tuple[Resize, ...]]:
    """How the stores that these units come from were resized, which a robot has to repeat."""
    snapshots = dict.fromkeys(unit.snapshot for unit in units if isinstance(unit, StoredEpisode))
    return [way for snapshot in snapshots for way in resizes_of(snapshot.origin, snapshot.record)]


def check_target(units: Sequence[Unit], root: Path, overwrite: bool) -> None:
    """Refuse a target that is a source or lies inside one.

    Overwriting the source is safe, because its parts stay until the store is cleaned.
    """
    target = root.resolve()
    for source in {unit.snapshot.root for unit in units if isinstance(unit, StoredEpisode)}:
        if source in target.parents:
            raise UsageError(f"{root}: that is inside the source. Choose another path.")
        if source == target and not overwrite:
            raise UsageError(
                f"{root}: the store is its own source. Choose another path, or replace it with "
                "--overwrite."
            )


def _opened(location: str | os.PathLike[str]) -> View:
    root = origin_of(location)
    return View(
        Snapshot.open(root) if isinstance(root, Path) else open_cached(root, None, None, False)
    )


def _only_step(rows: Rows) -> Any:
    return rows[0] if isinstance(rows, np.ndarray) else rows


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
