"""How a pickled store names its snapshot, so that another process finds it after later commits."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from epistore.core.errors import StoreError
from epistore.format.record import RETIRED, PartEntry, Record, last_serial
from epistore.io.path import RemotePath
from epistore.io.transfer import RefusedError
from epistore.reading.origin import record_at


class CommitMark(NamedTuple):
    """Names one commit by how much of each thing the record had.

    That is enough because a lineage only ever gains parts, fields and amendments. A change that
    takes something away starts a new lineage, and keeps the old one's record in the retired folder.
    """

    lineage: str
    parts: int
    fields: int
    serial: int
    """The number of the latest amendment."""
    digest: bytes


def mark_of(record: Record) -> CommitMark:
    contents = [(part.folders, part.amendments) for part in record.parts]
    digest = hashlib.sha256(repr(contents).encode()).digest()[:8]
    return CommitMark(
        record.lineage, len(record.parts), len(record.fields), last_serial(record), digest
    )


def marked_record(root: Path | RemotePath, mark: CommitMark) -> Record:
    """The record as it was when it had this mark."""
    if not mark.parts:  # an empty record is not retired, since it names nothing worth keeping
        return Record(lineage=mark.lineage, complete=True)
    record = record_at(root, partial=True)
    if record.lineage != mark.lineage:
        with suppress(StoreError, RefusedError):
            record = record_at(root / RETIRED / mark.lineage, partial=True)
    fields = record.fields[: mark.fields]
    names = {field.name for field in fields}
    parts = tuple(_as_it_was(part, mark.serial, names) for part in record.parts[: mark.parts])
    record = replace(record, fields=fields, parts=parts)
    # The lineage is not enough: two copies of a store keep it while each grows in its own way.
    if mark_of(record) != mark:
        raise StoreError(
            f"{root}: the store was replaced and cleaned since it was opened. Open it again."
        )
    return record


def _as_it_was(part: PartEntry, serial: int, fields: set[str]) -> PartEntry:
    """A part without the amendments after `serial`, and without the fields that came later."""
    if not part.is_amended:
        return part
    return replace(
        part,
        masked=part.masked - sum(each.masked for each in part.amendments if each.serial > serial),
        blank=tuple(name for name in part.blank if name in fields),
        amendments=tuple(each for each in part.amendments if each.serial <= serial),
    )
