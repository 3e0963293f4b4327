"""Deleting what a store no longer lists."""

from pathlib import Path

from msgspec.structs import replace

from epistore.format import disk
from epistore.format.part import Part
from epistore.format.record import INGESTS, RETIRED, Record, is_generated, to_fields
from epistore.writing.transaction import Transaction


def clean_store(root: Path, unfinished: bool) -> int:
    """Returns the bytes freed."""
    with Transaction(root, create=False) as transaction:
        root, record = transaction.root, transaction.record
        before = _size(root)
        if unfinished and not record.complete:
            transaction.commit(Record(lineage=record.lineage))
        elif unfinished and record.pending is not None:
            transaction.commit(replace(record, pending=None))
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
    return max(0, before - _size(root))


def _size(root: Path) -> int:
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
