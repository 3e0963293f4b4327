"""Setting attrs and steps of episodes: as amendments in the record, or written into the parts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
from msgspec.structs import replace

from epistore.core.episode import attrs_as_json
from epistore.core.fields import MASKS
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.format import nodes
from epistore.format.amendments import checksum_of
from epistore.format.part import ATTRS, Part, setter_of
from epistore.format.record import (
    RETIRED,
    Amendment,
    PartEntry,
    Record,
    last_serial,
    to_fields,
)
from epistore.reading.episodes import Attrs
from epistore.reading.snapshot import Snapshot
from epistore.writing.assembly import Assembly
from epistore.writing.transaction import Transaction

Spans = tuple[tuple[int, int, bytes], ...]
Changes = Mapping[str, Mapping[int, Spans]]
"""The spans to set, by column and then by the episode's number in the store."""

# Every commit and every opening handles all amendments, and a span takes about this many bytes.
_MAX_RECORD_BYTES = 2**18
_SPAN_BYTES = 100
# Only epistore applies amendments. So the first few edits of a small store go into its arrays,
# where any Zarr reader sees them. Each of those leaves the old arrays behind, until `clean`.
_FEW_PARTS = 16
_FEW_EPISODES = 2000
_FEW_BYTES = 2**20
_FEW_RETIRED = 3


def attr_changes(attrs: Mapping[int, Attrs]) -> Changes:
    return {ATTRS: {n: ((0, 1, attrs_as_json(each).encode()),) for n, each in attrs.items()}}


def amended(snapshot: Snapshot, changes: Changes) -> Record:
    """The snapshot's record, with an amendment for each change that makes a difference.

    Nothing is written.
    """
    serial = last_serial(snapshot.record) + 1
    new: defaultdict[int, list[Amendment]] = defaultdict(list)
    for name, by_episode in changes.items():
        for number, episodes in groupby(sorted(by_episode), snapshot.part_of.__getitem__):
            first = int(snapshot.first_episodes[number])
            spans = {episode - first: by_episode[episode] for episode in episodes}
            new[number] += _amendments(snapshot.parts[number], name, spans, serial)
    parts = list(snapshot.record.parts)
    for number, amendments in new.items():
        parts[number] = replace(
            parts[number],
            masked=parts[number].masked + sum(each.masked for each in amendments),
            amendments=(*parts[number].amendments, *amendments),
        )
    return replace(snapshot.record, parts=tuple(parts))


def is_worth_writing_out(transaction: Transaction, record: Record) -> bool:
    entries = [entry for entry in record.parts if entry.is_amended]
    values = (value for entry in entries for each in entry.amendments for *_, value in each.spans)
    if sum(_SPAN_BYTES + len(value) for value in values) > _MAX_RECORD_BYTES:
        return True
    retired = list(transaction.root.glob(f"{RETIRED}/*/{nodes.METADATA}"))
    episodes = sum(entry.episodes for entry in entries)
    if len(entries) > _FEW_PARTS or episodes > _FEW_EPISODES or len(retired) >= _FEW_RETIRED:
        return False
    parts = [Part(transaction.root, entry, to_fields(record.fields)) for entry in entries]
    return sum(_size(part, name) for part in parts for name in part.amended_names) <= _FEW_BYTES


def written_out(transaction: Transaction, record: Record) -> Record:
    """The record with its amendments written into new parts. Columns that have none are linked."""
    fields = to_fields(record.fields)

    def plain(entry: PartEntry) -> PartEntry:
        assembly = Assembly(transaction.root, transaction.owner)
        part = Part(transaction.root, entry, fields)
        return assembly.finish_in_place_of(part, {name: name for name in fields})

    return replace(record, parts=tuple(plain(e) if e.is_amended else e for e in record.parts))


def _size(part: Part, name: str) -> int:
    column = part.column(name)
    return column.size or column.rows * column.field.step_bytes


def _amendments(
    part: Part, name: str, spans: Mapping[int, Spans], serial: int
) -> Iterator[Amendment]:
    set_rows, checksums = setter_of(name), part.checksums(name)
    for episode, before in _rows_of(part, name, list(spans)):
        if checksum_of(before) != checksums[episode]:  # or damage would get a checksum that fits
            cause = f"episode {episode} of this part fails its checksum"
            raise nodes.damaged(part.column(name).file.path, cause)
        after = before.copy()
        for start, stop, value in spans[episode]:
            set_rows(after[start:stop], value)
        checksum = checksum_of(after)
        if checksum != checksums[episode] or not np.array_equal(before, after):
            masked = int(before.sum() - after.sum()) if name == MASKS else 0
            yield Amendment(serial, episode, name, spans[episode], checksum, masked)


def _rows_of(part: Part, name: str, episodes: Sequence[int]) -> Iterator[tuple[int, Array]]:
    """Neighbouring episodes are read together, up to a block at a time."""
    column, bounds = part.column(name), part.episode_bounds(name)
    block_rows = 1 + BLOCK_BYTES * column.rows // max(1, _size(part, name))

    def block_of(at: int) -> tuple[int, int]:
        return episodes[at] - at, bounds[episodes[at]] // block_rows

    for _, places in groupby(range(len(episodes)), block_of):
        run = [episodes[at] for at in places]
        edges = bounds[run[0] : run[-1] + 2]
        rows = column.read(int(edges[0]), int(edges[-1]))
        yield from zip(run, np.split(rows, edges[1:-1] - edges[0]), strict=True)
