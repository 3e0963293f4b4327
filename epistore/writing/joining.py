"""Joining the small parts that a `Writer` commits, while it goes on."""

import time
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from epistore.core.errors import StoreError
from epistore.core.progress import log_note
from epistore.format import disk
from epistore.format.holds import is_held
from epistore.format.part import Part
from epistore.format.record import RETIRED, PartEntry, Record, new_name, retire_record, to_fields
from epistore.writing.parts import write_parts
from epistore.writing.transaction import Transaction

# A part's dozens of folders and files take about 250 kB, which matters little above this size.
_JOINABLE_BYTES = 2**22
_PARTS_PER_JOIN = 32
# A part is copied again only once the later ones have a quarter of its episodes. So an episode
# is copied a few times, however many follow it.
_GROWTH = 4
# Between reading the record and holding its parts, a reader cannot be seen.
_GRACE_SECONDS = 0.25


class _Retired(NamedTuple):
    record: Record
    fewest_parts: int
    """The fewest parts that a snapshot of this record's lineage can have."""
    time: float


class Joiner:
    """Joins a Writer's small parts.

    A join is a commit of its own, and what it replaces is deleted once no reader holds it.
    """

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._retired: list[_Retired] = []
        self._parts_after_join = 0
        self._has_failed = False

    def marked(self, parts: tuple[PartEntry, ...]) -> tuple[PartEntry, ...]:
        """New parts as they are to be listed: a single small one is joinable."""
        if len(parts) == 1 and disk.size(self._transaction.root / parts[0].path) < _JOINABLE_BYTES:
            return (replace(parts[0], joinable=True),)
        return parts

    def after_commit(self, is_last: bool) -> None:
        if self._has_failed:
            return
        try:
            tail = self._tail()
            if len(tail) >= (2 if is_last and self._parts_after_join else _PARTS_PER_JOIN):
                self._join(tail)
            if is_last and self._retired:
                time.sleep(max(0, self._retired[-1].time + _GRACE_SECONDS - time.monotonic()))
            self._delete_unheld()
        except StoreError as error:  # the episodes are committed, and a recording should go on
            self._has_failed = True
            log_note(f"This Writer stops joining small parts: {error}")

    def _tail(self) -> list[PartEntry]:
        tail = _joinable_end(self._transaction.record.parts)
        while len(tail) > 1 and tail[0].episodes > _GROWTH * sum(e.episodes for e in tail[1:]):
            del tail[0]
        return tail

    def _join(self, tail: list[PartEntry]) -> None:
        root, record = self._transaction.root, self._transaction.record
        parts = (Part(root, entry, to_fields(record.fields)) for entry in tail)
        episodes = (part.encoded(n) for part in parts for n in range(part.entry.episodes))
        joined = self.marked(write_parts(root, self._transaction.owner, episodes))
        listed = record.parts[: -len(tail)] + joined
        self._transaction.commit(replace(record, lineage=new_name(), parts=listed))
        self._retired.append(_Retired(record, self._parts_after_join or 1, time.monotonic()))
        self._parts_after_join = len(listed)

    def _delete_unheld(self) -> None:
        root, now = self._transaction.root, time.monotonic()
        for retired in [each for each in self._retired if now >= each.time + _GRACE_SECONDS]:
            record, fewest_parts, _ = retired
            # Every snapshot holds its last part, if that is joinable.
            last_parts = _joinable_end(record.parts[fewest_parts - 1 :])
            if any(is_held(root / entry.path) for entry in last_parts):
                continue
            self._retired.remove(retired)
            if len(earlier := record.parts[: -len(last_parts)]) >= fewest_parts:
                retire_record(root, replace(record, parts=earlier))  # for snapshots without a hold
            else:
                disk.remove(root / RETIRED / record.lineage)
                disk.sync(root / RETIRED)
            self._transaction.discard(f for e in _joinable_end(record.parts) for f in e.folders)


def _joinable_end(parts: Sequence[PartEntry]) -> list[PartEntry]:
    return list(takewhile(lambda entry: entry.joinable, reversed(parts)))[::-1]
