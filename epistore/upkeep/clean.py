"""Deleting what a store no longer lists."""

from pathlib import Path

from msgspec.structs import replace

from epistore.format import disk, nodes
from epistore.format.part import Part
from epistore.format.record import INGESTS, RETIRED, Record, is_generated, to_fields
from epistore.writing.transaction import Transaction, folders_of


def clean_store(root: Path, unfinished: bool) -> int:
    """Delete retired records, unlisted parts and unlisted receipts. Returns the bytes freed."""
    with Transaction(root, create=False) as transaction:
        root, record = transaction.root, transaction.record
        before = disk.size(root)
        if unfinished:
            _give_up_ingest(transaction)
            if not record.complete:
                return before - disk.size(root)
        record = transaction.record
        # If the record were damaged, a part that it fails to name could be the only good copy.
        for entry in record.parts:
            part = Part(root, entry, to_fields(record.fields))
            for name in part.column_names:
                part.column(name)
        disk.sync(root)  # a commit that a power cut could still undo must keep its old parts
        disk.remove(root / RETIRED)
        disk.sync(root)
        transaction.sweep("")
        receipts = {*record.ingests, record.pending and record.pending.name}
        for folder in root.glob(f"{INGESTS}/*"):
            if is_generated(folder.name) and folder.name not in receipts:
                disk.remove(folder)
    return max(0, before - disk.size(root))


def _give_up_ingest(transaction: Transaction) -> None:
    """Delete an unfinished ingest. Its parts go first, since they may be what filled the disk.

    After a crash in between, the ingest can still be resumed: it does again the tasks whose parts
    have lost their metadata.
    """
    root, record = transaction.root, transaction.record
    kept = replace(record, pending=None) if record.complete else Record()
    for folder in set(folders_of(record)).difference(folders_of(kept)):
        if is_generated(Path(folder).name) and (root / folder).exists():
            disk.remove(root / folder / nodes.METADATA)
            disk.sync(root / folder)
            disk.remove(root / folder)
    if not record.complete:
        transaction.delete_store()
    elif record.pending is not None:
        transaction.commit(kept)
