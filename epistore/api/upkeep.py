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
    """Check every checksum and, given the source, every value. The error lists all faults.

    `decode` also decodes every frame, which finds those that were damaged in the source.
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
    """Join stores with the same fields into one at `path`, in order. They stay as they are.

    The stores of an ingest with `shard` are put in source order, and must all be there unless
    `append` is set.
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
    """Join small parts, and leave out the episodes whose indices or ids are in `drop`.

    `drop_rejected` also leaves out those whose attr "rejected" is set. `erase` removes the frames
    that video holds beyond its steps, as after a trim, by encoding those groups again.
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
    """Store `compute(episode)`, one row per step, as a new field. No other field is rewritten.

    A dict of such arrays makes the fields "<name>/<key>", or "<key>" if `name` is "". Where
    `compute` returns None, the steps hold "", False or 0.

    `fields` names what `compute` needs to see, by default everything. Where all that it reads has
    a final observation, it is called again to give the new field one. A run that was cut off
    resumes when it is called again.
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
    """Correct a store in one atomic step. No frame is encoded again, and only `trim` copies any.

    `attrs`, `labels` and `trim` go by an episode's index or id. `attrs` sets some of its attrs,
    and `trim` gives the steps of it to keep. A label `(start, stop, value)` sets those steps of a
    field or of "masks". A field that is new is made, and its other steps hold "", False or 0.
    `fps` is set for every episode. `names` says what a field's dimensions are called, under its
    new name.

        epistore.edit(path, attrs={3: {"success": True}}, trim={3: slice(15, None)})
        epistore.edit(path, labels={3: {"subtask": [(10, 40, "grasp")], "masks": [(0, 15, False)]}})
    """
    changes = Edit(
        attrs or {}, labels or {}, trim or {}, rename or {}, drop_fields, fps, names or {}
    )
    with _revision(path, names_episodes=bool(attrs or labels or trim)) as revision:
        return Store(edit_store(revision, changes, LISTENER.get().progress))


def repair(path: StorePath | Store, *, set_aside: bool = False) -> Store:
    """Rebuild a lost or damaged commit record. What was done goes to the logger "epistore".

    `set_aside` also checks every checksum, and takes damaged episodes out. Nothing is deleted.
    """
    root = root_of(path)
    repair_store(root, set_aside)
    return open(root, partial=True)


def clean(path: StorePath | Store, *, unfinished: bool = False) -> int:
    """Delete the parts that compact, overwrite and dead writers left. Returns the bytes freed.

    A Store that was opened before those changes may fail afterwards. `unfinished` also gives up
    an ingest that could still be resumed.
    """
    return clean_store(root_of(path), unfinished)


def _revision(path: StorePath | Store, names_episodes: bool) -> Revision:
    """Episodes that were chosen by looking at a Store must still be as it shows them."""
    seen = episodes_of(path).snapshot if names_episodes and isinstance(path, Store) else None
    return Revision(root_of(path), seen)
