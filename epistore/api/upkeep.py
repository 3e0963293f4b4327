"""The public functions that check or change a store."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from epistore.api.opening import StorePath, open, place_of, root_of
from epistore.core.episode import Episode
from epistore.core.errors import FaultsError, escaped
from epistore.core.progress import LISTENER
from epistore.ingesting.plan import Source
from epistore.ingesting.settings import Transform
from epistore.reading.selection import numbers_and_ids
from epistore.reading.view import episodes_of
from epistore.store import Store
from epistore.upkeep.added_field import FieldAdder
from epistore.upkeep.clean import clean_store
from epistore.upkeep.compact import compact_store
from epistore.upkeep.comparison import find_differences
from epistore.upkeep.computation import Computation
from epistore.upkeep.edit import Edit, edit_store
from epistore.upkeep.merge import merge_stores
from epistore.upkeep.repair import repair_store
from epistore.upkeep.revision import Revision
from epistore.upkeep.verify import find_damage
from epistore.writing.encoding import Encoder


def verify(
    path: StorePath | Store,
    source: Source | None = None,
    *,
    transform: Transform | None = None,
    decode: bool = False,
) -> None:
    """Check every checksum of a store and, given its source, every value.

    Args:
        path: A store, or its path. Without `source`, also its URL.
        source: What the store was ingested from.
        transform: The transform that the ingest had.
        decode: Also decode every frame, which finds those that were damaged in the source.

    Raises:
        EpistoreError: If there are faults. It lists them all, with their fields and episodes.

    Examples:
        >>> epistore.verify("demos.zarr", source="demos")  # all is well, so nothing is raised
    """
    root = place_of(path) if source is None else root_of(path)
    progress = LISTENER.get().progress
    faults = find_damage(root, progress, decode)
    if source is not None and not faults:
        faults = find_differences(open(root_of(path)), source, transform, progress)
    if faults:
        lines = [f"{root}: the store is not as it should be.", *faults]
        raise FaultsError("\n".join(map(escaped, lines)))


def merge(
    stores: Iterable[StorePath | Store], path: StorePath | Store, *, append: bool = False
) -> Store:
    """Join stores that have the same fields into one, and open it.

    The given stores stay as they are. On one file system their files are linked, not copied.

    Args:
        stores: The stores or their paths, in order. The shards of an ingest are put in the order
            of their source, and must all be there unless `append` is set.
        path: The joined store's folder.
        append: Add to a store that exists.

    Examples:
        >>> len(epistore.merge(["demos.zarr", "demos.zarr"], "twice.zarr"))
        120
    """
    stores = [stores] if isinstance(stores, str | os.PathLike | Store) else stores
    sources, root = [root_of(store, unchanged=True) for store in stores], root_of(path)
    return Store(merge_stores(sources, root, append, LISTENER.get().progress))


def compact(
    path: StorePath | Store,
    *,
    drop: Iterable[int | str] = (),
    drop_rejected: bool = False,
    erase: bool = False,
) -> Store:
    """Join a store's parts of under 1 GiB, optionally leave out episodes, and open the result.

    No frame is encoded again, except by `erase`. The old parts take up space until `clean`.

    Args:
        path: A store, or its path.
        drop: The numbers or ids of episodes to leave out.
        drop_rejected: Also leave out the rejected episodes.
        erase: Remove the frames that video holds beyond its steps, as after a trim, by encoding
            their groups of frames again.

    Examples:
        >>> len(epistore.compact("demos.zarr", drop=[7]))
        59
    """
    gone = numbers_and_ids(drop)
    with _revision(path, names_episodes=bool(gone)) as revision:
        return Store(compact_store(revision, gone, drop_rejected, erase, LISTENER.get().progress))


def add_field(
    path: StorePath | Store,
    name: str,
    compute: Callable[[Episode], Any],
    *,
    fields: str | Iterable[str] | None = None,
    codec: str = "auto",
    replace: bool = False,
) -> Store:
    """Compute a new field for every episode, store it, and open the result.

    No other field is rewritten. A run that was cut off resumes when it is called again.

    Args:
        path: A store, or its path.
        name: The new field's name.
        compute: Gets each `Episode`, and returns one row per step. A dict of such arrays makes
            the fields `<name>/<key>`, or `<key>` if `name` is "". If it returns None, the
            episode's steps hold "", False or 0.
        fields: The fields that `compute` needs, by default all.
        codec: How new frames are stored, as in `ingest`.
        replace: Replace a field of that name.

    Examples:
        >>> def is_near(episode):
        ...     return episode["rewards"] > -5
        >>> store = epistore.add_field("demos.zarr", "is_near", is_near, fields="rewards")
        >>> store.read(0, [0, 39])["is_near"].tolist()
        [False, True]
    """
    note = cache(LISTENER.get().note)  # each once
    encoder = Encoder(codec, note)
    with _revision(path, names_episodes=False) as revision:
        computation = Computation(Store(revision.before), name, compute, fields, note)
        return Store(FieldAdder(revision, name, computation, encoder).run(replace))


def edit(
    path: StorePath | Store,
    *,
    attrs: Mapping[Any, Mapping[str, Any]] | None = None,
    labels: Mapping[Any, Mapping[str, Iterable[tuple[int | None, int | None, Any]]]] | None = None,
    trim: Mapping[Any, slice] | None = None,
    rename: Mapping[str, str] | None = None,
    drop_fields: str | Iterable[str] = (),
    fps: float | None = None,
    names: Mapping[str, Sequence[str] | None] | None = None,
) -> Store:
    """Correct or label a store in one commit, and open the result.

    No frame is encoded again, and only `trim` copies any. Episodes go by their numbers or ids.

    Args:
        path: A store, or its path.
        attrs: By episode, the attrs to set. Its other attrs stay.
        labels: By episode and then by field, a list of `(start, stop, value)` that sets those
            steps. A new field is made, and its other steps hold "", False or 0. The field
            "masks" takes False to mask steps.
        trim: By episode, a slice of the steps to keep.
        rename: New names for fields or groups.
        drop_fields: Fields, groups or globs to remove.
        fps: The steps a second, for every episode.
        names: By a field's new name, what its dimensions are called. None removes the names.

    Examples:
        >>> store = epistore.edit("demos.zarr", labels={3: {"subtask": [(0, 20, "reach")]}})
        >>> store.read(3, [19, 20])["subtask"].tolist()
        ['reach', '']
        >>> store = epistore.edit(store, attrs={7: {"rejected": True}}, trim={0: slice(15, None)})
        >>> len(store.select(rejected=False)), int(store.seq_lengths[0])
        (59, 25)
    """
    changes = Edit(
        attrs or {}, labels or {}, trim or {}, rename or {}, drop_fields, fps, names or {}
    )
    with _revision(path, names_episodes=bool(attrs or labels or trim)) as revision:
        return Store(edit_store(revision, changes, LISTENER.get().progress))


def repair(path: StorePath | Store, *, set_aside: bool = False) -> Store:
    """Rebuild a store's lost or damaged commit record, and open the store.

    Nothing is deleted. What was done is reported to the logger "epistore".

    Args:
        path: A store, or its path.
        set_aside: Also check every checksum, and move damaged episodes out of the store.

    Examples:
        >>> from pathlib import Path
        >>> Path("demos.zarr/zarr.json").unlink()
        >>> len(epistore.repair("demos.zarr"))
        60
    """
    root = root_of(path)
    repair_store(root, set_aside)
    return open(root, partial=True)


def clean(path: StorePath | Store, *, unfinished: bool = False) -> int:
    """Delete the files that edits, `compact`, `overwrite` and dead writers left behind.

    A `Store` that was opened before those changes may fail afterwards.

    Args:
        path: A store, or its path.
        unfinished: Also give up an ingest that could still be resumed. This works on a full disk.

    Returns:
        The number of bytes freed.

    Examples:
        >>> store = epistore.compact("demos.zarr", drop=range(30))
        >>> epistore.clean(store) > 0
        True
    """
    return clean_store(root_of(path), unfinished)


def _revision(path: StorePath | Store, names_episodes: bool) -> Revision:
    """Episodes that were chosen by looking at a Store must still be as it shows them."""
    seen = episodes_of(path).snapshot if names_episodes and isinstance(path, Store) else None
    return Revision(root_of(path), seen)
