"""The copy of the commit record that `repair` works from."""

from pathlib import Path

from epistore.core.errors import StoreError
from epistore.format import disk, nodes
from epistore.format.record import EncodedRecord, Record, read_record

BACKUP = "backup"


def back_up_record(root: Path, encoded: EncodedRecord) -> None:
    if not (root / BACKUP).is_dir():
        disk.make_folder(root / BACKUP)
        disk.sync(root)
    disk.replace_file(root / BACKUP / nodes.METADATA, encoded.document)


def record_if_intact(folder: Path) -> Record | None:
    try:
        return read_record(folder)
    except StoreError:
        return None
