"""Working out what a lost commit record said.

Its backup says it all. 0.1 keeps none, so in its stores the parts are the only evidence.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from epistore.core.errors import StoreError, counted, some_of
from epistore.format import nodes
from epistore.format.backup import BACKUP, record_if_intact
from epistore.format.record import (
    INGESTS,
    PARTS,
    RETIRED,
    PartEntry,
    Record,
    is_generated,
    to_entries,
    to_fields,
)
from epistore.upkeep.compact import SMALL_PART_BYTES
from epistore.upkeep.found_part import FoundPart, find_parts
from epistore.writing.transaction import folders_of

Note = Callable[[str], None]


def rebuild_record(root: Path, note: Note) -> tuple[Record, list[str]]:
    """The record, and the whole parts that neither it nor a retired record names."""
    backup = record_if_intact(root / BACKUP)
    documents = sorted(root.glob(f"{RETIRED}/*/{nodes.METADATA}"), key=lambda d: d.stat().st_mtime)
    retired = [record for document in documents if (record := record_if_intact(document.parent))]
    known = [*retired, *filter(None, [backup])]
    named = {folder for record in known for folder in folders_of(record)}
    unnamed = find_parts(root, lambda folder: folder not in named, note)
    # The backup is written first, so a part of 0.2 or later that it lacks was never committed.
    fresh = [part for part in unnamed if not (backup and part.written)]
    if backup and not fresh:
        record = backup
        if any(other.lineage == backup.lineage for other in retired):
            note("if epistore 0.1 dropped episodes since the last backup, they are back")
    else:
        is_current = backup and all(other.lineage != backup.lineage for other in retired)
        record = _from_parts(root, fresh, retired, backup if is_current else None, note)
    listed = set(folders_of(record))
    if unlisted := [part.path for part in unnamed if part.path not in listed]:
        note(f"{some_of(unlisted)}: not known to belong to the store, so set aside")
    return record, unlisted


def _from_parts(
    root: Path, fresh: list[FoundPart], retired: list[Record], backup: Record | None, note: Note
) -> Record:
    """A record made from the parts.

    `fresh` are those that no known record names, in the order of their writing.
    """
    note(
        "the record has no up-to-date backup (epistore 0.1 makes none), so it cannot be known "
        "whether the last parts were committed, or their ingest finished. Nor can the order: parts "
        "are listed as they were written, which is right for a Writer, but perhaps not for a "
        "merge, an ingest with several workers, or a copy that lost the files' times"
    )
    additions = [part for part in fresh if part.is_addition]
    parts = [part for part in fresh if not part.is_addition]
    earlier = backup or (retired[-1] if retired else Record())
    present = tuple(entry for entry in earlier.parts if (root / entry.path).exists())
    earlier = replace(earlier, parts=present)
    kept = list(present) if backup else _still_listed(root, earlier, parts, additions, note)
    entries = [*kept, *(part.entry() for part in parts)]
    if not entries:
        raise StoreError(f"{root}: no part is whole, so there is nothing to rebuild a record from.")
    if is_continued := bool(kept) or _any_shared(root, earlier, parts):
        entries.sort(key=_place_in(root, earlier))
    known = to_fields(earlier.fields) if is_continued else {}
    fields = known if kept else parts[0].fields(known, note)
    for name in dict.fromkeys(addition.names[0] for addition in additions):
        folders = [addition for addition in additions if addition.names == [name]]
        if (paired := _with_added(root, entries, name, folders, note)) is not None:
            entries, fields = paired, fields | folders[0].fields(fields, note)
    entries = [entry for entry in entries if _names_in(root, entry) == fields.keys()]
    gone = set() if is_continued else {name for record in retired for name in record.ingests}
    receipts = sorted(root.glob(f"{INGESTS}/*/{nodes.METADATA}"), key=lambda d: d.stat().st_mtime)
    names = (document.parent.name for document in receipts)
    ingests = tuple(name for name in names if is_generated(name) and name not in gone)
    return Record(complete=True, fields=to_entries(fields), parts=tuple(entries), ingests=ingests)


def _with_added(
    root: Path, entries: list[PartEntry], name: str, folders: list[FoundPart], note: Note
) -> list[PartEntry] | None:
    """The entries with a field that `add_field` made.

    It wrote one folder for each part, in order, so this is None unless all of them are there.
    """
    lacking = [entry for entry in entries if name not in _names_in(root, entry)]
    if _counts(lacking) != [folder.counts for folder in folders]:
        return None
    if len(set(_counts(lacking))) < len(lacking):
        note(f"{name} was paired with parts of equal size by the files' times. Compute it again")
    paths = {entry.path: folder.path for entry, folder in zip(lacking, folders, strict=True)}
    return [
        replace(entry, added={**entry.added, name: paths[entry.path]})
        if entry.path in paths
        else entry
        for entry in entries
    ]


def _counts(entries: Sequence[PartEntry]) -> list[tuple[int, int]]:
    return [(entry.episodes, entry.steps) for entry in entries]


def _still_listed(
    root: Path, earlier: Record, fresh: list[FoundPart], additions: list[FoundPart], note: Note
) -> list[PartEntry]:
    """The parts of the last retired record that the next change seems to have left in place."""
    entries = list(earlier.parts)
    was_add_field = _counts(entries) == [addition.counts for addition in additions]
    if was_add_field or not entries:
        return entries
    kept = entries
    if fresh:  # `compact` leaves only large parts as they are, and an overwrite none
        copied = {mark for part in fresh for mark in part.marks}
        is_compacted = _any_shared(root, earlier, fresh)
        found = [FoundPart(root, entry.path) for entry in entries]
        kept = [
            entry
            for entry, part in zip(entries, found, strict=True)
            if is_compacted and part.size >= SMALL_PART_BYTES and copied.isdisjoint(part.marks)
        ]
    note(
        f"{RETIRED}/{earlier.lineage} lists {counted(len(entries), 'part')}, of which {len(kept)} "
        "seem to have stayed. Whether a part was left as it was or dropped whole cannot be known. "
        f"The others stay in {PARTS}/ until `epistore clean`"
    )
    return kept


def _marks_of(root: Path, record: Record) -> list[bytes]:
    return [mark for entry in record.parts for mark in FoundPart(root, entry.path).marks]


def _any_shared(root: Path, earlier: Record, parts: list[FoundPart]) -> bool:
    return not set(_marks_of(root, earlier)).isdisjoint(m for part in parts for m in part.marks)


def _place_in(root: Path, earlier: Record) -> Callable[[PartEntry], int]:
    """Where a part's first episode stood in an earlier record. New episodes come last."""
    marks = _marks_of(root, earlier)
    places = {mark: place for place, mark in reversed(list(enumerate(marks)))}
    return lambda entry: places.get(FoundPart(root, entry.path).marks[0], len(marks))


def _names_in(root: Path, entry: PartEntry) -> set[str]:
    return {*FoundPart(root, entry.path).names, *entry.added, *entry.blank}
