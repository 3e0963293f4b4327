"""The public functions that check or change a store."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from epistore.api.opening import StorePath, open, root_of
from epistore.core.episode import Episode
from epistore.core.errors import FaultsError, escaped
from epistore.core.indices import as_integers, select_fields
from epistore.core.progress import LISTENER
from epistore.ingesting.plan import Source
from epistore.ingesting.settings import Transform
from epistore.reading.snapshot import Snapshot
from epistore.store import Store
from epistore.upkeep.added_field import write_field
from epistore.upkeep.clean import clean_store
from epistore.upkeep.compact import compact_store
from epistore.upkeep.comparison import find_differences
from epistore.upkeep.merge import merge_stores
from epistore.upkeep.verify import find_damage
from epistore.writing.encoding import Encoder
from epistore.writing.transaction import Transaction


def verify(
    path: StorePath | Store, source: Source | None = None, *, transform: Transform | None = None
) -> None:
    """Check every checksum and, given the source, every value. The error lists all faults."""
    root, progress = root_of(path), LISTENER.get().progress
    faults = find_damage(root, progress)
    if source is not None and not faults:
        faults = find_differences(open(root), source, transform, progress)
    if faults:
        lines = [f"{root}: the store is not as it should be.", *faults]
        raise FaultsError("\n".join(map(escaped, lines)))


def merge(
    stores: Iterable[StorePath | Store], path: StorePath | Store, *, append: bool = False
) -> Store:
    """Join stores with the same fields into one at `path`, in order. They stay as they are.

    The stores of an ingest with `shard` are put in source order, and must all be there unless
    `append` is set.
    """
    stores = [stores] if isinstance(stores, str | os.PathLike | Store) else stores
    sources, root = [root_of(store, unchanged=True) for store in stores], root_of(path)
    merge_stores(sources, root, append, LISTENER.get().progress)
    return open(root)


def compact(path: StorePath | Store, *, drop: Iterable[int] = ()) -> Store:
    """Join small parts, and leave out the episodes whose indices are in `drop`."""
    indices = as_integers(drop, "drop").reshape(-1).tolist()
    root = root_of(path, unchanged=bool(indices))
    compact_store(root, indices, LISTENER.get().progress)
    return open(root)


def add_field(
    path: StorePath | Store,
    name: str,
    compute: Callable[[Episode], Any],
    *,
    fields: str | Iterable[str] | None = None,
    codec: str = "auto",
) -> Store:
    """Store `compute(episode)`, one row per step, as a new field. No other field is rewritten.

    `fields` names what `compute` needs to see, by default everything.
    """
    encoder = Encoder(codec, LISTENER.get().note)
    with Transaction(root_of(path), create=False) as transaction:
        store = Store(Snapshot(transaction.root, transaction.require_whole()))
        names = None if fields is None else select_fields(fields, store.fields)
        computed = (
            (length, compute(Episode(store.read(i, fields=names), store.attrs(i), store.final(i))))
            for i, length in enumerate(store.seq_lengths.tolist())
        )
        write_field(transaction, name, computed, encoder)
    return open(transaction.root)


def clean(path: StorePath | Store, *, unfinished: bool = False) -> int:
    """Delete the parts that compact, overwrite and dead writers left. Returns the bytes freed.

    A Store that was opened before those changes may fail afterwards. `unfinished` also gives up
    an ingest that could still be resumed.
    """
    return clean_store(root_of(path), unfinished)
