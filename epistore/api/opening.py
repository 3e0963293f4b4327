"""The public functions that open a store."""

import os
from pathlib import Path

from epistore.core.errors import UsageError
from epistore.core.progress import LISTENER
from epistore.core.sizes import parse_size
from epistore.format.record import store_path
from epistore.io.path import RemotePath
from epistore.reading.cached.snapshot import open_cached
from epistore.reading.origin import origin_of
from epistore.reading.snapshot import Snapshot
from epistore.reading.view import episodes_of
from epistore.store import Store
from epistore.upkeep.revision import changed_since_opened
from epistore.upkeep.stage import stage_store

StorePath = str | os.PathLike[str]


def open(
    path: StorePath,
    *,
    partial: bool = False,
    cache: StorePath | None = None,
    cache_size: str | int | None = None,
) -> Store:
    """Open a store for reading, as a snapshot: what is committed later does not show in it.

    Args:
        path: The store's folder or URL. A store at a URL is fetched as it is read.
        partial: Open an unfinished ingest with the episodes that it has so far. By default it
            is refused.
        cache: The folder for what is fetched, by default `epistore` in `XDG_CACHE_HOME` or
            `~/.cache`. A node's processes and stores share it. If it is given, a path is read
            through it too, which suits a slow mount.
        cache_size: Roughly how large the cache may grow, by default "20GB". Use the same size in
            every process that shares it.

    Examples:
        >>> store = epistore.open("demos.zarr")
        >>> len(store), sorted(store.fields)
        (60, ['actions', 'frames/image', 'observations', 'rewards'])
    """
    origin = origin_of(path)
    size = None if cache_size is None else parse_size(cache_size, "cache_size")
    if cache is not None or not isinstance(origin, Path):
        return Store(open_cached(origin, cache, size, partial))
    if size is not None:
        raise UsageError(f"{origin}: a path is read in place. To cache it, give cache= as well.")
    return Store(Snapshot.open(origin, partial))


def stage(source: StorePath | Store, path: StorePath) -> Store:
    """Copy a store to this node's own disk, and open the copy.

    Every rank may call this: one copies and the others wait. An interrupted copy is resumed, and
    each part is checked against its checksums before the copy becomes visible.

    Args:
        source: A store, or its path or URL.
        path: The copy's folder.

    Examples:
        >>> copy = epistore.stage("demos.zarr", "local/demos.zarr")
        >>> copy.fingerprint == store.fingerprint
        True
    """
    origin = place_of(source, unchanged=True)
    return Store(stage_store(origin, store_path(path), LISTENER.get().progress))


def root_of(store: StorePath | Store, unchanged: bool = False) -> Path:
    """The folder of a store. `unchanged` is for work that depends on which episodes it shows."""
    if not isinstance(store, Store):
        return store_path(store)
    if not isinstance(root := place_of(store, unchanged), Path):
        raise UsageError(
            f"{root}: this call needs a store on disk, and this one is at a URL. "
            "epistore.stage(store, path) makes a copy to work on."
        )
    return root


def place_of(store: StorePath | Store, unchanged: bool = False) -> Path | RemotePath:
    """As `root_of`, for work that only reads, and so takes a URL too."""
    if not isinstance(store, Store):
        return origin_of(store)
    episodes = episodes_of(store)
    if not episodes.is_whole_store:
        raise UsageError(
            f"{store.path}: this is a view of some episodes, and the call works on a whole store. "
            "Pass view.path to mean all of it."
        )
    if unchanged and episodes.snapshot.current_record().parts != episodes.snapshot.record.parts:
        raise changed_since_opened(episodes.snapshot)
    return episodes.snapshot.origin
