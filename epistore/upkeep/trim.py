"""Copying a part with fewer steps in some episodes. No frame is encoded again."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from epistore.core.fields import FINAL, MASKS
from epistore.core.rows import Encoded
from epistore.format.codecs import LZ4, RAW, ZSTD, Codec
from epistore.format.column import Column
from epistore.format.disk import Bytes
from epistore.format.part import ATTRS, EncodedEpisode, EncodedRows, Part
from epistore.format.record import PartEntry
from epistore.writing.parts import write_parts
from epistore.writing.transaction import Transaction


def trimmed_part(
    transaction: Transaction, part: Part, names: dict[str, str], cuts: dict[int, range]
) -> tuple[PartEntry, ...]:
    """`names` maps each kept field to its new name, and `cuts` an episode to its kept steps."""
    renamed = {ATTRS: ATTRS, MASKS: MASKS, **names}
    renamed |= {f"{FINAL}/{old}": f"{FINAL}/{new}" for old, new in names.items()}

    def edited(number: int) -> EncodedEpisode:
        episode = part.encoded(number)
        kept = {name: rows for name, rows in episode.columns.items() if name in renamed}
        episode = replace(episode, columns=kept)
        if number in cuts:
            episode = _trimmed(part, number, episode, cuts[number])
        return replace(episode, columns={renamed[n]: rows for n, rows in episode.columns.items()})

    return write_parts(transaction.root, transaction.owner, map(edited, range(part.entry.episodes)))


def _trimmed(part: Part, number: int, episode: EncodedEpisode, steps: range) -> EncodedEpisode:
    """If its end is cut, its final observations become the first step that was cut off."""
    start, stop = (int(part.bounds[number]) + step for step in (steps.start, steps.stop))
    columns = dict(episode.columns)
    for name in (MASKS, *(name for name in part.fields if name in columns)):
        part.check_episode(name, number)  # or damage would get a checksum that fits
        column = part.column(name)
        columns[name] = _rows(column, start, stop)
        if steps.stop < episode.length and (final := columns.get(f"{FINAL}/{name}")):
            columns[f"{FINAL}/{name}"] = _final(column, stop, final.codec)
    masked = len(steps) - np.count_nonzero(part.column(MASKS).read(start, stop))
    return EncodedEpisode(len(steps), int(masked), columns)


def _final(column: Column, row: int, codec: Codec) -> EncodedRows:
    """`codec` is that of the final observation which this one replaces."""
    if codec is column.codec:
        return _rows(column, row, row + 1)
    codec = codec if codec in (LZ4, ZSTD) else RAW  # no other keeps every bit
    return EncodedRows(column.field, codec, [codec.encode(column.read(row, row + 1)[0])])


def _rows(column: Column, start: int, stop: int) -> EncodedRows:
    pieces: Iterable[Bytes] | None
    if column.codec is RAW:
        pieces = (piece for _, piece in column.pieces([start, stop]))
    else:
        rows = column.stored_rows(start, stop)
        pieces = rows.pieces() if isinstance(rows, Encoded) else None
    assert pieces is not None, "stored frames can always be kept"
    return EncodedRows(column.field, column.codec, pieces)
