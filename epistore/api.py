"""The public functions that open, make and change a store."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from epistore.core.episode import Episode
from epistore.core.errors import FaultsError, UsageError, escaped
from epistore.core.indices import as_integers, select_fields
from epistore.core.progress import LISTENER
from epistore.format.record import read_record, store_path
from epistore.ingesting.executors import Executor
from epistore.ingesting.ingest import mode_of, run_ingest
from epistore.ingesting.plan import Source
from epistore.ingesting.settings import Settings, Transform
from epistore.reading.snapshot import Snapshot
from epistore.reading.view import episodes_of
from epistore.store import Store
from epistore.upkeep.added_field import write_field
from epistore.upkeep.clean import clean_store
from epistore.upkeep.compact import compact_store
from epistore.upkeep.comparison import find_differences
from epistore.upkeep.merge import merge_stores
from epistore.upkeep.stage import stage_store
from epistore.upkeep.verify import find_damage
from epistore.writing.encoding import Encoder
from epistore.writing.transaction import Transaction

StorePath = str | os.PathLike[str]


def open(path: StorePath, *, partial: bool = False) -> Store:
    """A snapshot of a store: what is committed later does not show in it.

    An unfinished ingest is refused, unless `partial` asks for the episodes that it has so far.
    """
    return Store(Snapshot.open(store_path(path), partial))


def ingest(
    source: Source,
    path: StorePath,
    *,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    codec: str = "auto",
    resize: str | tuple[int, int] | None = None,
    keep: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    split: str | None = None,
    limit: int | str | None = None,
    shard: str | tuple[int, int] | None = None,
    transform: Transform | None = None,
    workers: int | None = None,
    executor: str = "local",
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
) -> Store:
    """Import a source into the store at `path`, and open it.

    The source is a path, glob or URL, a list of them, an iterable of episode dicts, or a
    `ray.data.Dataset` of episodes or of RLlib's rows. The other arguments are the flags of
    `epistore ingest`, with `options` for `-o`. `transform` takes each episode and returns it
    changed, or None to drop it. The lines of the summary go to the logger "epistore". Running the
    same ingest again resumes it, or does nothing if it is done.
    """
    settings = Settings.parse(
        format=format,
        options=options or {},
        codec=codec,
        resize=resize,
        keep=keep,
        drop=drop,
        rename=rename or {},
        split=split,
        limit=limit,
        shard=shard,
        transform=transform,
    )
    root, mode = store_path(path), mode_of(append, overwrite)
    progress = LISTENER.get().progress
    run_ingest(source, root, settings, mode, Executor(executor, workers), skip_bad, progress)
    return open(path)


def stage(source: StorePath | Store, path: StorePath) -> Store:
    """Copy the store at a URL or path to `path` on this node, and open the copy.

    Every rank may call this: one copies and the others wait. An interrupted copy is resumed, and
    each part is checked against its checksums before the copy becomes visible.
    """
    origin = _root(source, unchanged=True) if isinstance(source, Store) else source
    return Store(stage_store(os.fspath(origin), store_path(path), LISTENER.get().progress))


def verify(
    path: StorePath | Store, source: Source | None = None, *, transform: Transform | None = None
) -> None:
    """Check every checksum and, given the source, every value. The error lists all faults."""
    root, progress = _root(path), LISTENER.get().progress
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
    sources, root = [_root(store, unchanged=True) for store in stores], _root(path)
    merge_stores(sources, root, append, LISTENER.get().progress)
    return open(root)


def compact(path: StorePath | Store, *, drop: Iterable[int] = ()) -> Store:
    """Join small parts, and leave out the episodes whose indices are in `drop`."""
    indices = as_integers(drop, "drop").reshape(-1).tolist()
    root = _root(path, unchanged=bool(indices))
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
    with Transaction(_root(path), create=False) as transaction:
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
    return clean_store(_root(path), unfinished)


def _root(store: StorePath | Store, unchanged: bool = False) -> Path:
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
