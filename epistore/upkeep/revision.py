"""Committing a change to the episodes that a store has, so that each keeps its id."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from epistore.core.caching import cached_property
from epistore.core.errors import StoreError, UsageError
from epistore.core.progress import LISTENER
from epistore.core.rows import Array
from epistore.format.backup import record_if_intact
from epistore.format.part import KEPT_ID
from epistore.format.record import Record, last_serial, new_name
from epistore.reading.ids import Ids, hand_on_ids, id_columns, ids_of
from epistore.reading.snapshot import Snapshot
from epistore.upkeep.amending import amended, attr_changes, is_worth_writing_out, written_out
from epistore.writing.transaction import Transaction, folders_of


class Revision(Transaction):
    """A transaction on a whole store. `seen` is the snapshot that the caller's numbers refer to."""

    def __init__(self, root: Path, seen: Snapshot | None = None) -> None:
        super().__init__(root, create=False)
        try:
            self.require_whole()
            if seen is not None and seen.record.parts != self.record.parts:
                raise changed_since_opened(seen)
            if seen is not None and seen.record == self.record:
                self.before = seen  # it may know the ids already
        except BaseException:
            self.close()
            raise

    @cached_property
    def before(self) -> Snapshot:
        return self.snapshot(self.record)

    def snapshot(self, record: Record) -> Snapshot:
        return Snapshot(self.root.resolve(), record)

    def finish(self, record: Record, kept: Array | None = None) -> Snapshot:
        """Commit the record. `kept` are the earlier numbers of its episodes, if some have left."""
        if record == self.record:
            return self.before
        if not self._only_amends(record) or self._amends_ids(record):
            record = self._with_earlier_ids(record, kept)
        if not self._only_amends(record) or is_worth_writing_out(self, record):
            record = replace(written_out(self, record), lineage=new_name())
            return self.snapshot(commit_once(self, record))
        before = self.before
        after = self.snapshot(commit_once(self, record))
        hand_on_ids(before, after)
        return after

    def _only_amends(self, record: Record) -> bool:
        has_same_fields = record.fields[: len(self.record.fields)] == self.record.fields
        return has_same_fields and folders_of(record) == folders_of(self.record)

    def _amends_ids(self, record: Record) -> bool:
        serial, columns = last_serial(self.record), id_columns(self.before.fields)
        amendments = (each for part in record.parts for each in part.amendments)
        return any(each.serial > serial and each.column in columns for each in amendments)

    def _with_earlier_ids(self, record: Record, kept: Array | None) -> Record:
        try:
            earlier = ids_of(self.before)
        except StoreError:  # there are no ids to keep, and damaged episodes must be able to leave
            return record
        kept = np.arange(len(self.before.lengths)) if kept is None else kept
        after = self.snapshot(record)
        now, digests = Ids(after), earlier.digests[kept]
        differs = (now.digests != digests) | (now.copies != earlier.copies[kept])
        # Copies are counted in order, so giving one its id back may change another's.
        changed = np.flatnonzero(np.isin(digests, digests[differs]))
        return with_ids(after, changed, earlier.texts(kept[changed]))


def with_ids(snapshot: Snapshot, episodes: Array, ids: list[str]) -> Record:
    attrs = {n: {KEPT_ID: text} for n, text in zip(episodes.tolist(), ids, strict=True)}
    return amended(snapshot, attr_changes(attrs))


def commit_once(transaction: Transaction, record: Record) -> Record:
    """Commit, and raise only if that had no effect.

    Told of a failure, a caller would trim twice.
    """
    try:
        transaction.commit(record)
    except StoreError as error:
        stored = record_if_intact(transaction.root)
        if stored is None or replace(stored, format=record.format) != record:
            raise
        LISTENER.get().note(
            f"{transaction.root}: the change is made, so do not make it again. But the disk did "
            f"not confirm it ({error.__cause__ or error}), and a power cut could still undo it"
        )
        return stored
    return transaction.record


def changed_since_opened(snapshot: Snapshot) -> UsageError:
    return UsageError(f"{snapshot.root}: the store has changed since it was opened. Open it again.")
