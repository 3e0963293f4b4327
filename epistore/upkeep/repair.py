"""Getting a damaged store back. Nothing is deleted: what is taken out goes to `set-aside/`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from epistore.core.errors import StoreError, counted, some_of
from epistore.core.progress import LISTENER
from epistore.format import disk, nodes
from epistore.format.backup import back_up_record
from epistore.format.part import Part
from epistore.format.record import (
    DamagedRecordError,
    PartEntry,
    encode_record,
    new_name,
    read_record,
    store_path,
    to_fields,
    write_record,
)
from epistore.upkeep.lost_record import rebuild_record
from epistore.upkeep.revision import Revision
from epistore.upkeep.verify import damage_in
from epistore.writing.lock import WriterLock
from epistore.writing.parts import write_parts
from epistore.writing.transaction import folders_of

SET_ASIDE = "set-aside"


def repair_store(root: Path, set_aside: bool) -> None:
    """Rebuild a lost record, and set damaged parts aside if asked.

    What was done goes to the current `LISTENER`.
    """
    root, note = store_path(root), LISTENER.get().note
    was_lost = _restore_record(root, note)
    if set_aside:
        with Revision(root) as revision:
            _set_damaged_parts_aside(revision, note)
    elif not was_lost:
        note(f"{root}: the commit record is intact, so nothing was changed")
    record = read_record(root)
    if not record.complete:
        note(f"{root}: its ingest is unfinished. Run it again to resume it")
    for entry in record.parts:
        try:
            Part(root, entry, to_fields(record.fields)).check_files()
        except StoreError as error:
            cause = str(error).removesuffix(nodes.DAMAGE_REMEDY)
            note(f"{cause} `epistore repair --set-aside` takes damaged episodes out")


def _is_lost(root: Path) -> bool:
    try:
        read_record(root)
    except DamagedRecordError:
        return True
    return False


def _restore_record(root: Path, note: Callable[[str], None]) -> bool:
    if not _is_lost(root):
        return False
    lock = WriterLock(root)
    try:
        if not _is_lost(root):
            return False
        record, unlisted = rebuild_record(root, note)
        for folder in unlisted:  # `clean` would delete them
            _keep(root, folder)
        if (root / nodes.METADATA).exists():
            kept = root / SET_ASIDE / f"record-{new_name()}.json"
            disk.make_folder(kept.parent)
            disk.write_file(kept, (root / nodes.METADATA).read_bytes())
            disk.sync_tree(kept.parent)
            note(f"the damaged commit record is kept as {kept}")
        back_up_record(root, encode_record(root, record))
        write_record(root, record, over_damage=True)
    finally:
        lock.release()
    episodes = counted(sum(entry.episodes for entry in record.parts), "episode")
    note(f"{root}: the commit record was rebuilt, with {episodes}")
    return True


def _set_damaged_parts_aside(revision: Revision, note: Callable[[str], None]) -> None:
    root, record = revision.root, revision.record
    entries: list[PartEntry] = []
    lost: list[int] = []
    first, total = 0, sum(entry.episodes for entry in record.parts)
    for entry in record.parts:
        part = Part(root, entry, to_fields(record.fields))
        if damage_in(part, first):
            intact = [number for number in range(entry.episodes) if _is_intact(part, number)]
            lost += sorted(set(range(first, first + entry.episodes)) - {first + n for n in intact})
            entries += write_parts(root, revision.owner, map(part.encoded, intact))
        else:
            entries.append(entry)
        first += entry.episodes
        LISTENER.get().progress(first / total, first)
    repaired = replace(record, parts=tuple(entries))
    if not (damaged := sorted(set(folders_of(record)).difference(folders_of(repaired)))):
        note(f"{root}: no part is damaged")
        return
    if not entries:
        raise StoreError(f"{root}: no episode is intact, so nothing was set aside.")
    for folder in damaged:
        _keep(root, folder)
    revision.finish(repaired, np.delete(np.arange(total), lost))
    note(f"{some_of(damaged)}: damaged, and kept in {root / SET_ASIDE}")
    if lost:
        note(
            f"{counted(len(lost), 'episode')} left the store, and the later ones moved up: "
            f"{some_of(lost, 100)}. `ingest --append` does not take them again"
        )


def _is_intact(part: Part, number: int) -> bool:
    try:
        for name in part.encoded(number).columns:
            part.check_episode(name, number)
    except StoreError:
        return False
    return True


def _keep(root: Path, folder: str) -> None:
    """Put a part into `set-aside/`.

    It is linked, so that readers which have it open go on as before.
    """
    if (root / folder).exists():
        kept = root / SET_ASIDE / f"{Path(folder).name}-{new_name()}"
        disk.make_folder(kept)
        disk.link_tree(root / folder, kept)
        disk.sync_tree(kept)
        disk.sync(root)
