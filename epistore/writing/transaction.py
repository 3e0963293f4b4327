"""Changing a store atomically: take the lock, write new parts, and replace the record."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from epistore.core.errors import StoreError
from epistore.format import disk, nodes
from epistore.format.backup import BACKUP, back_up_record, record_if_intact
from epistore.format.record import (
    INGESTS,
    PARTS,
    RETIRED,
    EncodedRecord,
    Record,
    encode_record,
    is_generated,
    is_store,
    new_name,
    read_record,
    read_whole_record,
    retire_record,
    store_path,
    write_encoded,
)
from epistore.writing.lock import LOCK_FILE, WriterLock


class Transaction:
    """Holds the store's lock. On leaving, whatever it wrote and did not commit is removed."""

    def __init__(self, root: Path, *, create: bool) -> None:
        self.root = root = store_path(root)
        self.owner = new_name()
        """What the names of this transaction's parts start with."""
        self._committed: EncodedRecord | None = None
        vacant = create and _is_vacant(root)
        if not vacant:
            _check_is_store(root, create)
        self._made = [folder for folder in (root, *root.parents) if not folder.exists()]
        disk.make_folder(root)
        self._lock = WriterLock(root)
        try:
            self._stored = None if vacant and _is_vacant(root) else read_record(root)
        except BaseException:
            self._lock.release()
            raise
        self.record = self._stored or Record()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._lock.is_held

    @property
    def is_blank(self) -> bool:
        return _is_blank(self.record)

    def require_idle(self) -> None:
        """Refuse a store that an ingest has begun and not finished."""
        if self.record.pending is not None and not self.is_blank:
            raise StoreError(
                f"{self.root}: an ingest into this store is unfinished. Run it again to finish "
                f"it, or give it up with `epistore clean --unfinished {self.root}`."
            )

    def require_whole(self) -> Record:
        self.require_idle()
        return read_whole_record(self.root)

    def prepare(self) -> None:
        """Make the place for new parts. The record comes first: it marks the folder as a store."""
        if self._stored is None:
            self.commit(self.record)
            for folder in self._made:
                disk.sync(folder.parent)
        elif self.is_blank:
            self.sweep("")  # what a writer left that died before its first commit
        nodes.ensure_group(self.root / PARTS)

    def commit(self, record: Record) -> None:
        # The lock alone is not enough. On NFS and Lustre it may hold on one node only, and
        # anywhere it is lost if this process opens and closes the lock file, say for a backup.
        new = set(folders_of(record)).difference(folders_of(self.record))
        if self._read_stored() != self._stored or not self.has_folders(new):
            raise StoreError(
                f"{self.root}: another writer changed the store meanwhile, so nothing was "
                "committed. Let one writer work at a time."
            )
        if self.record.parts and record.lineage != self.record.lineage:
            retire_record(self.root, self.record)
        encoded = encode_record(self.root, record)
        self._back_up(encoded)  # first, so that the backup never lacks a commit
        if self._is_as_committed():  # so it has no attributes of the user's to keep
            disk.replace_file(self.root / nodes.METADATA, encoded.document)
        else:
            write_encoded(self.root, encoded)
        self._committed = encoded
        self.record = self._stored = encoded.record

    def has_folders(self, folders: Iterable[str]) -> bool:
        """Whether these folders of parts are whole: each one's metadata is written last."""
        return all((self.root / folder / nodes.METADATA).exists() for folder in folders)

    def sweep(self, prefix: str) -> None:
        """Remove the parts of that prefix which no record names."""
        self.discard(f"{PARTS}/{path.name}" for path in self.root.glob(f"{PARTS}/{prefix}*"))

    def discard(self, folders: Iterable[str]) -> None:
        """Remove those of these parts which no record names."""
        # Read again: a commit that raised may have taken effect all the same.
        stored = self._read_stored() or Record()
        named = {f for record in (stored, *self._retired_records()) for f in folders_of(record)}
        unnamed = {folder for folder in set(folders) - named if is_generated(Path(folder).name)}
        backup = record_if_intact(self.root / BACKUP) if unnamed else None
        is_ahead = backup is not None and not unnamed.isdisjoint(folders_of(backup))
        if is_ahead:  # it is that of a commit which failed. It goes first, as the disk may be full
            disk.remove(self.root / BACKUP)
        for folder in sorted(unnamed):
            disk.remove(self.root / folder)
        if is_ahead:
            self._back_up(encode_record(self.root, stored))

    def delete_store(self) -> None:
        """Delete the store.

        The record goes last, so that what a crash leaves is still known to be a store.
        """
        for name in (BACKUP, PARTS, INGESTS, RETIRED, _DRAFT, nodes.METADATA):
            disk.remove(self.root / name)

    def close(self) -> None:
        if not self.is_open:
            return
        try:
            # A failure to tidy up must not hide the error that ended the transaction.
            with suppress(StoreError):
                self.sweep(self.owner)
                stored = self._read_stored()
                if stored is None or (_is_blank(stored) and stored.lineage == self.record.lineage):
                    self.delete_store()
        finally:
            self._lock.release()
        for folder in self._made:
            with suppress(OSError):
                folder.rmdir()  # fails, as it should, unless the folder is empty

    def _back_up(self, encoded: EncodedRecord) -> None:
        if _is_blank(encoded.record):
            disk.remove(self.root / BACKUP)
        else:
            back_up_record(self.root, encoded)

    def _retired_records(self) -> list[Record]:
        documents = self.root.glob(f"{RETIRED}/*/{nodes.METADATA}")
        return [read_record(document.parent) for document in documents]

    def _is_as_committed(self) -> bool:
        """Whether the record's file has the bytes of the last commit, and need not be parsed."""
        with suppress(OSError):
            document = (self.root / nodes.METADATA).read_bytes()
            return self._committed is not None and document == self._committed.document
        return False

    def _read_stored(self) -> Record | None:
        if self._committed and self._is_as_committed():
            return self._committed.record
        return read_record(self.root) if (self.root / nodes.METADATA).exists() else None


def folders_of(record: Record) -> list[str]:
    """Every part folder that a record names, those of its unfinished ingest included."""
    results = record.pending.done.values() if record.pending else ()
    parts = (*record.parts, *(part for result in results for part in result.parts))
    return [folder for part in parts for folder in part.folders]


_DRAFT = disk.draft_of(Path(nodes.METADATA)).name


def _is_blank(record: Record) -> bool:
    """Whether the store was never finished and has no parts, so that it can be deleted."""
    return not record.complete and not folders_of(record)


def _is_vacant(root: Path) -> bool:
    try:
        return not set(os.listdir(root)) - {LOCK_FILE, _DRAFT}
    except FileNotFoundError:
        return True
    except OSError:
        return False


def _check_is_store(root: Path, create: bool) -> None:
    if create and not is_store(root):
        raise StoreError(
            f"{root}: the target exists and is not an epistore store, so it is left alone, also "
            "with --overwrite. Choose another path, or move it away."
        )
    read_record(root)
