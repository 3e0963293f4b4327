"""Which episodes are held out for validation. It depends on their ids, and not on their places."""

import numpy as np

from epistore.core.errors import UsageError, counted
from epistore.core.fields import is_frames
from epistore.core.hashing import key_of, scramble
from epistore.core.progress import log_note
from epistore.core.rows import Array
from epistore.core.slots import Slots
from epistore.format.codecs import JPEG, VIDEO
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.ids import digests_of, id_columns, ids_of, telling_fields
from epistore.reading.snapshot import Snapshot

# How far the mean of a region, of 255, may be from that of the same frame at another quality.
_CODEC_LEVELS = 16


def held_out(episodes: StoredEpisodes, val: float | int, seed: int) -> Array:
    """One bool for each episode. Copies have one rank, so the count is met as nearly as can be."""
    total = len(episodes)
    count = round(val * total) if isinstance(val, float | np.floating) else val
    if 0 < val < 1:
        count = max(1, min(count, total - 1))
    if not (val >= 0 and count < total):
        remedy = "Give a share below 1, or a smaller count."
        raise UsageError(
            f"val={val} of {counted(total, 'episode')} leaves nothing to train on. "
            + (remedy if total > 1 else "A split is by episode, so it takes at least two.")
        )
    if not count:
        return np.zeros(total, bool)
    ranks = scramble(_families(episodes.snapshot)[episodes.indices], key_of(seed))
    distinct, sizes = np.unique(ranks, return_counts=True)
    if len(distinct) == 1:
        log_note(f"all {total:,} episodes are copies of one, so none is held out for validation")
        return np.zeros(total, bool)
    is_held: Array = ranks <= distinct[np.argmin(abs(np.cumsum(sizes)[:-1] - count))]
    return is_held


def _families(snapshot: Snapshot) -> Array:
    """For each episode, a number that comes from its id and that only its copies share.

    Copies have the same digest in their ids, however they were encoded or edited since, or else
    the same values now.
    """
    ids, fields = ids_of(snapshot), snapshot.fields
    cameras = [name for name in telling_fields(fields) if is_frames(name)]
    numbers = [name for name in id_columns(fields) if name in fields]
    families = ids.digests
    if cameras and len(ids.shared):
        is_apart = np.isin(families, _with_other_frames(snapshot, cameras, numbers))
        families = np.where(is_apart, families + (ids.copies - 1).astype(np.uint64), families)
    if not (cameras or numbers):
        return families
    _, values = np.unique(digests_of(snapshot, cameras + numbers), return_inverse=True)
    lowest = np.full(len(families), 2**64 - 1, np.uint64)
    np.minimum.at(lowest, values, families)
    return lowest[values]


def _with_other_frames(snapshot: Snapshot, cameras: list[str], numbers: list[str]) -> Array:
    """The digests that episodes with different frames share, as where the actions are all zero.

    Checksums compare frames only within a codec, and a lossy one may have had two qualities.
    """
    ids = ids_of(snapshot)
    codecs = snapshot.each_part(lambda part: str([part.column(n).codec.name for n in cameras]))
    columns = (
        ids.digests,
        digests_of(snapshot, numbers),
        np.unique(codecs, return_inverse=True)[1].astype(np.uint64)[snapshot.part_of],
        digests_of(snapshot, cameras),
    )
    kinds = np.unique(np.stack(columns, axis=1)[ids.shared], axis=0)
    differ_in_frames_only = (kinds[1:, :-1] == kinds[:-1, :-1]).all(axis=1)
    digests = np.unique(kinds[1:, 0][differ_in_frames_only])
    sharing = (ids.shared[ids.digests[ids.shared] == digest] for digest in digests)
    return digests[[not _look_alike(snapshot, each, cameras) for each in sharing]]


def _look_alike(snapshot: Snapshot, numbers: Array, cameras: list[str]) -> bool:
    """Whether these episodes differ only as much as lossy codecs explain. It reads until not."""
    episodes = StoredEpisodes(snapshot, numbers)
    for name in cameras:
        checksums = episodes.checksums(name)
        if (checksums == checksums[0]).all():
            continue
        codecs = {
            snapshot.parts[n].column(name).codec for n in np.unique(snapshot.part_of[numbers])
        }
        if codecs.isdisjoint((JPEG, VIDEO)):
            return False
        first = _coarse_frames(episodes, 0, name)
        others = (_coarse_frames(episodes, at, name) for at in range(1, len(episodes)))
        if any(abs(other - first).max() > _CODEC_LEVELS for other in others):
            return False
    return True


def _coarse_frames(episodes: StoredEpisodes, position: int, name: str) -> Array:
    """An episode's first, middle and last frame, as the means of 8x8 regions."""
    parts, first_rows = episodes.locations(slice(position, position + 1))
    steps = np.linspace(0, episodes.lengths[position] - 1, 3).astype(np.int64)
    means: Array = episodes.take(name, Slots(parts, (first_rows + steps)[None]))[0]
    for axis in (1, 2):
        strips = np.array_split(means, min(8, means.shape[axis]), axis)
        means = np.stack([strip.mean(axis) for strip in strips], axis)
    return means
