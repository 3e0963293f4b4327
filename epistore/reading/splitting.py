"""Which episodes are held out for validation. It depends on their ids, and not on their places."""

import numpy as np

from epistore.core.errors import UsageError, counted
from epistore.core.fields import is_frames
from epistore.core.hashing import key_of, scramble
from epistore.core.progress import log_note
from epistore.core.rows import Array
from epistore.format.codecs import JPEG, VIDEO
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.ids import content_fields, digests_of, id_columns, ids_of
from epistore.reading.snapshot import Snapshot

# How many levels of 255 the mean of a region may differ between two lossy encodings of a frame.
_MAX_CODEC_ERROR = 16


def held_out(episodes: StoredEpisodes, val: float | int, seed: int) -> Array:
    """For each episode, whether it goes to validation.

    Copies of an episode stay together, so the count is met only as nearly as they allow.
    """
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
    ranks = scramble(_copy_groups(episodes.snapshot)[episodes.indices], key_of(seed))
    distinct, sizes = np.unique(ranks, return_counts=True)
    if len(distinct) == 1:
        log_note(f"all {total:,} episodes are copies of one, so none is held out for validation")
        return np.zeros(total, bool)
    is_held: Array = ranks <= distinct[np.argmin(abs(np.cumsum(sizes)[:-1] - count))]
    return is_held


def _copy_groups(snapshot: Snapshot) -> Array:
    """For each episode, a number that comes from its id and that only its copies share.

    Copies have the same digest in their ids, however they were encoded or edited since, or else the
    same values now. Episodes with equal numbers and other frames are not copies.
    """
    ids, fields = ids_of(snapshot), snapshot.fields
    cameras = [name for name in content_fields(fields) if is_frames(name)]
    numbers = [name for name in id_columns(fields) if name in fields]
    groups = ids.digests
    if cameras and len(ids.shared):
        is_apart = np.isin(groups, _digests_with_unlike_frames(snapshot, cameras, numbers))
        groups = np.where(is_apart, groups + (ids.copies - 1).astype(np.uint64), groups)
    if not (cameras or numbers):
        return groups
    _, values = np.unique(digests_of(snapshot, cameras + numbers), return_inverse=True)
    lowest = np.full(len(groups), 2**64 - 1, np.uint64)
    np.minimum.at(lowest, values, groups)
    return lowest[values]


def _digests_with_unlike_frames(
    snapshot: Snapshot, cameras: list[str], numbers: list[str]
) -> Array:
    """The digests that episodes share although their frames differ, as where all actions are zero.

    Checksums can compare frames only within one codec. Even then a lossy codec may have been used
    at two qualities, so the pictures decide.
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
    """Whether the frames of these episodes differ only as much as lossy codecs explain."""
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
        if any(abs(other - first).max() > _MAX_CODEC_ERROR for other in others):
            return False
    return True


def _coarse_frames(episodes: StoredEpisodes, position: int, name: str) -> Array:
    """An episode's first, middle and last frame, as the means of 8x8 regions."""
    steps = np.linspace(0, episodes.lengths[position] - 1, 3).astype(np.int64)
    means: Array = episodes.take(name, episodes.step_slots(np.full(3, position), steps))[:, 0]
    for axis in (1, 2):
        strips = np.array_split(means, min(8, means.shape[axis]), axis)
        means = np.stack([strip.mean(axis) for strip in strips], axis)
    return means
