"""The copy of the commit record that `repair` works from."""

from pathlib import Path

from epistore.core.errors import StoreError
from epistore.format import disk
from epistore.format.record import Record, read_record, write_record

BACKUP = "backup"


def back_up_record(root: Path, record: Record) -> None:
    if not (root / BACKUP).is_dir():
        disk.make_folder(root / BACKUP)
        disk.sync(root)
    write_record(root / BACKUP, record, over_damage=True)


def record_if_intact(folder: Path) -> Record | None:
    try:
        return read_record(folder)
    except StoreError:
        return None
