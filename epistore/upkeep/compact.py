"""Joining small parts and leaving out episodes, by copying encoded bytes."""

from collections.abc import Callable, Iterator
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np
from msgspec.structs import replace

from epistore.core.errors import OutOfRangeError, UsageError
from epistore.core.progress import Progress, unreported
from epistore.core.rows import Array
from epistore.format.part import EncodedEpisode, Part
from epistore.format.record import PartEntry
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.selection import REJECTED, named, with_value
from epistore.reading.snapshot import Snapshot
from epistore.upkeep.amending import written_out
from epistore.upkeep.cut_frames import holds_cut_frames, without_cut_frames
from epistore.upkeep.revision import Revision
from epistore.writing.parts import PART_BYTES, write_parts

SMALL_PART_BYTES = PART_BYTES // 4


def compact_store(
    revision: Revision,
    drop: list[Any],
    drop_rejected: bool,
    erase: bool,
    progress: Progress = unreported,
) -> Snapshot:
    before = revision.before
    is_kept = _is_kept(StoredEpisodes(before), drop, drop_rejected)
    entries: list[PartEntry] = []
    done, total = 0, int(is_kept.sum())

    def advance(episodes: int) -> None:
        nonlocal done
        done += episodes
        progress(done / total, done)

    for _, pairs in groupby(_kept(before, is_kept), key=lambda pair: _joins_with(*pair)):
        run = list(pairs)
        is_whole = len(run) == 1 and len(run[0][1]) == run[0][0].entry.episodes
        if is_whole and not (erase and holds_cut_frames(run[0][0])):
            entries.append(run[0][0].entry)
            advance(entries[-1].episodes)
        else:
            entries += write_parts(revision.root, revision.owner, _episodes_of(run, erase, advance))
    record = written_out(revision, replace(before.record, parts=tuple(entries)))
    return revision.finish(record, np.flatnonzero(is_kept))


def _is_kept(episodes: StoredEpisodes, drop: list[Any], drop_rejected: bool) -> Array:
    root, total = episodes.snapshot.root, len(episodes)
    for episode in drop:  # deleting is no place to count from the end
        if isinstance(episode, Integral) and not 0 <= int(episode) < total:
            raise OutOfRangeError(f"{root}: there is no episode {episode}: there are {total}.")
    is_kept = np.ones(total, bool)
    is_kept[named(episodes, drop)] = False
    if drop_rejected:
        is_kept[with_value(episodes, REJECTED, True)] = False
    if total and not is_kept.any():
        raise UsageError(f"{root}: that would drop every episode. Delete the store instead.")
    return is_kept


def _kept(snapshot: Snapshot, is_kept: Array) -> Iterator[tuple[Part, list[int]]]:
    """Each part that keeps any episodes, with their numbers within it."""
    for first, part in zip(snapshot.first_episodes.tolist(), snapshot.parts, strict=True):
        if kept := np.flatnonzero(is_kept[first : first + part.entry.episodes]).tolist():
            yield part, kept


def _joins_with(part: Part, kept: list[int]) -> object:
    """A key that is equal for parts to join: small or trimmed ones with the same codecs."""
    columns = [part.column(name) for name in part.fields]
    if sum(c.size for c in columns) >= SMALL_PART_BYTES and len(kept) == part.entry.episodes:
        return part
    return [column.codec.name for column in columns]


def _episodes_of(
    run: list[tuple[Part, list[int]]], erase: bool, advance: Callable[[int], None]
) -> Iterator[EncodedEpisode]:
    for part, kept in run:
        for episode in map(part.encoded, kept):
            yield without_cut_frames(episode) if erase else episode
            advance(1)
