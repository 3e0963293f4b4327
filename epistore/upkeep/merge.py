"""Joining stores. Their parts are linked where the file system allows it, and else copied."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from epistore.core.errors import StoreError, UsageError
from epistore.core.fields import Field, named_like
from epistore.core.progress import LISTENER, Progress, unreported
from epistore.format import disk
from epistore.format.part import Part
from epistore.format.receipt import read_receipt, write_receipt
from epistore.format.record import (
    PartEntry,
    Record,
    new_name,
    new_part_path,
    read_whole_record,
    to_entries,
    to_fields,
)
from epistore.format.widening import joined
from epistore.ingesting.task import check_fits
from epistore.reading.ids import id_columns, ids_of
from epistore.reading.snapshot import Snapshot
from epistore.upkeep.amending import written_out
from epistore.upkeep.job_arrays import check_shards_come_once, in_source_order
from epistore.upkeep.mcap_releases import check_same_mcap_meaning
from epistore.upkeep.revision import commit_once, with_ids
from epistore.writing.transaction import Transaction


def merge_stores(
    sources: Sequence[Path], root: Path, append: bool, progress: Progress = unreported
) -> Snapshot:
    if not sources:
        raise UsageError("name the stores to merge, and then the store to write.")
    stores = in_source_order([(s, read_whole_record(s)) for s in sources], need_all=not append)
    with Transaction(root, create=True) as transaction:
        transaction.require_idle()
        if not (append or transaction.is_blank):
            raise StoreError(f"{root}: the store exists. Add to it with --append, or name another.")
        with_target = [(transaction.root, transaction.record), *stores]
        check_shards_come_once(with_target)
        check_same_mcap_meaning(with_target, LISTENER.get().note)
        fields = to_fields(transaction.record.fields)
        for source, record in stores:
            if record.parts:
                own = to_fields(record.fields)
                check_fits(str(source), own, fields)
                fields = own | named_like(fields, own)
        transaction.prepare()
        merged, ingests = transaction.record, list(transaction.record.ingests)
        done, total = 0, sum(entry.episodes for _, record in stores for entry in record.parts)
        for source, record in stores:
            own, parts = to_fields(record.fields), []
            for entry in record.parts:
                parts.append(_linked_part(source, Part(source, entry, own), transaction))
                done += entry.episodes
                progress(done / total, done)
            merged = joined(merged, own, _keeping_ids(transaction, own, parts, fields))
            ingests += _taken_receipts(source, record, transaction)
        merged = replace(merged, complete=True, ingests=tuple(ingests), pending=None)
        return Snapshot(transaction.root.resolve(), commit_once(transaction, merged))


def _keeping_ids(
    transaction: Transaction,
    own: dict[str, Field],
    parts: list[PartEntry],
    fields: dict[str, Field],
) -> Sequence[PartEntry]:
    """The parts, with their episodes' ids written into the attrs if the merge would change them.

    That happens where one store computed a field that another recorded, since ids follow from the
    recorded fields.
    """
    if not parts or set(id_columns(own)) == set(id_columns(fields)):
        return parts
    snapshot = Snapshot(transaction.root, Record(fields=to_entries(own), parts=tuple(parts)))
    episodes = np.arange(len(snapshot.lengths))
    record = with_ids(snapshot, episodes, ids_of(snapshot).texts(episodes))
    return written_out(transaction, record).parts


def _linked_part(source: Path, part: Part, transaction: Transaction) -> PartEntry:
    part.check_files()  # a missing or cut file should stop the merge, not a training run
    renamed = {folder: new_part_path(transaction.owner) for folder in part.entry.folders}
    for old, new in renamed.items():
        disk.link_tree(source / old, transaction.root / new)
        disk.sync_tree(transaction.root / new)
    added = {name: renamed[folder] for name, folder in part.entry.added.items()}
    return replace(part.entry, path=renamed[part.entry.path], added=added)


def _taken_receipts(source: Path, record: Record, transaction: Transaction) -> list[str]:
    """Copy the receipts, so that a later append still knows which sources the store holds."""
    names = {name: new_name() for name in record.ingests}
    for old, new in names.items():
        write_receipt(transaction.root, new, read_receipt(source, old))
    return list(names.values())
