"""Joining small parts and leaving out episodes, by copying encoded bytes."""

from collections.abc import Callable, Collection, Iterator
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from epistore.core.errors import OutOfRangeError, UsageError
from epistore.core.progress import Progress, unreported
from epistore.format.part import Part
from epistore.format.record import PartEntry, new_name, to_fields
from epistore.writing.parts import PART_BYTES, PartSequence
from epistore.writing.transaction import Transaction

SMALL_PART_BYTES = PART_BYTES // 4


def compact_store(root: Path, drop: Collection[int], progress: Progress = unreported) -> None:
    with Transaction(root, create=False) as transaction:
        record = transaction.require_whole()
        total = sum(entry.episodes for entry in record.parts)
        for episode in drop:
            if not 0 <= episode < total:
                raise OutOfRangeError(f"{root}: there is no episode {episode}: there are {total}.")
        if drop and len(set(drop)) == total:
            raise UsageError(f"{root}: that would drop every episode. Delete the store instead.")
        entries: list[PartEntry] = []
        done, kept = 0, total - len(set(drop))

        def advance(episodes: int) -> None:
            nonlocal done
            done += episodes
            progress(done / kept, done)

        runs = groupby(_kept(transaction, set(drop)), key=lambda pair: _joins_with(*pair))
        for _, pairs in runs:
            run = list(pairs)
            if len(run) == 1 and len(run[0][1]) == run[0][0].entry.episodes:
                entries.append(run[0][0].entry)
                advance(entries[-1].episodes)
            else:
                entries += _rewritten(transaction, run, advance)
        if tuple(entries) != record.parts:
            transaction.commit(replace(record, lineage=new_name(), parts=tuple(entries)))


def _kept(transaction: Transaction, drop: set[int]) -> Iterator[tuple[Part, list[int]]]:
    """Each part that keeps any episodes, with their numbers within it."""
    first, fields = 0, to_fields(transaction.record.fields)
    for entry in transaction.record.parts:
        part = Part(transaction.root, entry, fields)
        if kept := [number for number in range(len(part.bounds) - 1) if first + number not in drop]:
            yield part, kept
        first += entry.episodes


def _joins_with(part: Part, kept: list[int]) -> object:
    """A key that is equal for parts to join: small or trimmed ones with the same codecs."""
    columns = [part.column(name) for name in part.fields]
    if sum(c.size for c in columns) >= SMALL_PART_BYTES and len(kept) == part.entry.episodes:
        return part
    return [column.codec.name for column in columns]


def _rewritten(
    transaction: Transaction, run: list[tuple[Part, list[int]]], advance: Callable[[int], None]
) -> tuple[PartEntry, ...]:
    parts = PartSequence(transaction.root, transaction.owner)
    try:
        for part, kept in run:
            for number in kept:
                parts.add(part.encoded(number))
                advance(1)
        return parts.finish()
    finally:
        parts.abandon()
