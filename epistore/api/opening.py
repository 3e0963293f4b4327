"""The public functions that open a store."""

import os
from pathlib import Path

from epistore.core.errors import UsageError
from epistore.core.progress import LISTENER
from epistore.format.record import read_record, store_path
from epistore.reading.snapshot import Snapshot
from epistore.reading.view import episodes_of
from epistore.store import Store
from epistore.upkeep.stage import stage_store

StorePath = str | os.PathLike[str]


def open(path: StorePath, *, partial: bool = False) -> Store:
    """A snapshot of a store: what is committed later does not show in it.

    An unfinished ingest is refused, unless `partial` asks for the episodes that it has so far.
    """
    return Store(Snapshot.open(store_path(path), partial))


def stage(source: StorePath | Store, path: StorePath) -> Store:
    """Copy the store at a URL or path to `path` on this node, and open the copy.

    Every rank may call this: one copies and the others wait. An interrupted copy is resumed, and
    each part is checked against its checksums before the copy becomes visible.
    """
    origin = root_of(source, unchanged=True) if isinstance(source, Store) else source
    return Store(stage_store(os.fspath(origin), store_path(path), LISTENER.get().progress))


def root_of(store: StorePath | Store, unchanged: bool = False) -> Path:
    """The folder of a store. `unchanged` is for work that depends on which episodes it shows."""
    if not isinstance(store, Store):
        return store_path(store)
    episodes = episodes_of(store)
    if episodes.indices.tolist() != list(range(len(episodes.snapshot.lengths))):
        raise UsageError(
            f"{store.path}: this is a view of some episodes, and the call works on a whole store. "
            "Pass view.path to mean all of it."
        )
    if unchanged and read_record(store.path).parts != episodes.snapshot.record.parts:
        raise UsageError(f"{store.path}: the store has changed since it was opened. Open it again.")
    return store.path
