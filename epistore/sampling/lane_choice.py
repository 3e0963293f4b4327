"""Choosing how many lanes, and how long a run, a shuffle buffer has room for. See `lanes`."""

import math
from collections import defaultdict

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.sizes import size_of_at_least
from epistore.core.slots import FieldValues, StoredValues
from epistore.sampling.lanes import Lanes
from epistore.sampling.sampler import Draw, Sampler

BOOKKEEPING_BYTES = 200
"""What the buffer spends on each row besides the row itself."""

_RUNS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 384)
"""The lengths of run to choose from."""
_PROBES = 12
# Narrower rows are read about as fast at random as in order.
_MIN_BUFFERED_BYTES = 4096
# The rest of the buffer holds the runs that are loaded ahead.
_SHARE_IN_USE = 0.9
# Many lanes help learning more than long runs help speed. So a run is only as long as it takes to
# keep the work within `_GOOD_WORK` times that of reading everything once, and at least `_GOOD_RUN`.
# A buffer that lacks room even for the poor run gets a warning.
_GOOD_WORK, _POOR_WORK = 1.15, 2.0
_GOOD_RUN, _POOR_RUN = 16, 8
_MAX_LANES_PER_RANK = 1024
# In video, a frame on the way to a wanted one is decoded, but not converted or copied.
_LEAD_IN_WORK = 0.5
# A lane that works through one episode's worth of runs touches two, while a third is fetched.
_CACHED_EPISODES_PER_LANE = 3
_MAX_GROUP_EPISODES = 4
_MAX_RANKS_PER_CACHE = 8


def is_buffered(field: Field) -> bool:
    """Whether a shuffle buffer holds this field's rows: frames and other wide arrays."""
    is_wide = len(field.shape) == 3 or field.step_bytes >= _MIN_BUFFERED_BYTES
    return field.kind == "array" and is_wide and field.step_bytes > 0


class LaneChoice:
    """Estimates the memory of a run of each length, from the plans of a few runs.

    It reads no frames, and comes to the same result on every rank.
    """

    def __init__(self, sampler: Sampler, buffer_bytes: int, batch_size: int) -> None:
        self._buffer_bytes, self._batch_size, self._count = buffer_bytes, batch_size, len(sampler)
        self._run_bytes: dict[int, float] = dict.fromkeys(_RUNS, 0.0)
        """By a run's length, the mean bytes of the buffered rows that it needs."""
        self._lead_in_bytes = 0.0
        """The work of decoding up to a run's first frame, as so many bytes of rows."""
        self._cache_share = 0.0
        """The share of the cache that one sample fills. 0 for a store that is not fetched."""
        self._probe(sampler)
        sizes = np.diff(sampler.episode_ends(), prepend=0).astype(float)
        self._episode_samples = float(sizes @ sizes) / max(1, self._count)
        """How many samples the episode of a random sample has, on average."""
        longest, half = self._run_bytes[_RUNS[-1]], self._run_bytes[_RUNS[-2]]
        self._sample_bytes = max(longest - half, longest / 4) / _RUNS[-2]
        """What one more sample adds to a long run."""
        self.total_bytes = self._sample_bytes * self._count
        """About what all buffered rows take together."""
        self.room = min(buffer_bytes, int(2 * self.total_bytes) + 2**20)
        """The bytes to set aside. Capped by the data, so a user may ask for more than there is."""
        self.holds_everything = (
            self.total_bytes <= buffer_bytes and self._cache_share * self._count <= 1
        )
        self.is_idle = not (self.total_bytes or self._cache_share)
        """Whether there is nothing to buffer or to fetch, as in a local store of vectors."""
        self.good_run = self._shortest_run(_GOOD_WORK, _GOOD_RUN)

    def lanes(self, world_size: int) -> Lanes | None:
        """The lanes and run that fit. None if the buffer holds everything, for a full shuffle."""
        if self.holds_everything:
            return None
        run = max((r for r in _RUNS if r <= self.good_run and self._batches_held(r)), default=1)
        batches = min(self._batches_held(run), _MAX_LANES_PER_RANK // self._batch_size)
        if not self._cache_share:
            return Lanes(max(1, batches) * self._batch_size * world_size, run)
        episodes = self._cached_episodes(world_size) / self._batch_size
        batches = max(1, min(batches, int(episodes / _CACHED_EPISODES_PER_LANE)))
        grouped = min(max(episodes / batches / 2 - 1, 1), _MAX_GROUP_EPISODES)
        group = math.ceil(grouped * self._episode_samples / run)
        return Lanes(batches * self._batch_size * world_size, run, group)

    def warnings(self, world_size: int) -> list[str]:
        lines = []
        if self.holds_everything:
            return []
        if not self._batches_held(self._shortest_run(_POOR_WORK, _POOR_RUN)):
            enough = self._run_bytes[self.good_run] * self._batch_size / _SHARE_IN_USE
            lines.append(
                f"shuffle_buffer is too small to mix batches of {self._batch_size} well and still "
                "read each frame only about once, so frames are read again and again. "
                f'"{size_of_at_least(min(enough, self.total_bytes))}" would be enough'
            )
        needed = self._batch_size * _CACHED_EPISODES_PER_LANE
        if self._cache_share and (room := self._cached_episodes(world_size)) < needed:
            times = min(needed / room, self._cache_share * self._count)
            if times > 1:
                lines.append(
                    f"the cache is too small to mix batches of {self._batch_size} well, so "
                    f"episodes are fetched again and again. Make cache_size {times:.1f} "
                    "times as large"
                )
        return lines

    def _batches_held(self, run: int) -> int:
        """How many batches' worth of lanes fit in the buffer, if each lane holds one such run."""
        batch_bytes = max(1.0, self._run_bytes[run] * self._batch_size)
        return int(self._buffer_bytes * _SHARE_IN_USE / batch_bytes + 1e-9)

    def _cached_episodes(self, world_size: int) -> float:
        """How many episodes the cache holds for each rank. The ranks of a node share the cache."""
        ranks = min(world_size, _MAX_RANKS_PER_CACHE)
        return 1 / (self._cache_share * self._episode_samples * ranks)

    def _shortest_run(self, work: float, at_least: int) -> int:
        """The shortest run that takes at most `work` times the work of reading each row once."""
        for run in _RUNS[_RUNS.index(at_least) :]:
            if self._run_bytes[run] + self._lead_in_bytes <= work * run * self._sample_bytes:
                return run
        return _RUNS[-1]

    def _probe(self, sampler: Sampler) -> None:
        """Finds the mean size of a run of each length, from stretches spread over all samples."""
        if not self._count:
            return
        length = min(_RUNS[-1], self._count)
        starts = np.linspace(0, self._count - length, min(_PROBES, -(-self._count // length)))
        indices = (starts.astype(np.int64)[:, None] + np.arange(length)).reshape(-1)
        wanted: defaultdict[FieldValues, list[Array]] = defaultdict(list)
        for rows, samples in sampler.plan(Draw(indices)).rows():
            if rows.is_near_anchor:
                keys = rows.slots.keys()
                owners = np.arange(len(keys)) if samples is None else samples
                pairs = np.stack(np.broadcast_arrays(keys, owners[:, None]))
                wanted[rows.values].append(pairs[:, keys >= 0])
        for values, found in wanted.items():
            if isinstance(values, StoredValues):
                self._add_field(values, np.hstack(found), len(indices))

    def _add_field(self, values: StoredValues, pairs: Array, probed: int) -> None:
        """Add a field's cost. Each column of `pairs` is a row's key and a sample that wants it."""
        keys, samples = pairs[:, np.lexsort(pairs[::-1])]
        is_new_row, cost = np.diff(keys, prepend=-1) != 0, values.cost()

        def rows_per_sample(run: int) -> float:
            is_new = is_new_row | (np.diff(samples // run, prepend=-1) != 0)
            return int(np.count_nonzero(is_new)) / probed

        if cost.cache_size:
            self._cache_share += rows_per_sample(_RUNS[-1]) * cost.stored_bytes / cost.cache_size
        if is_buffered(values.field):
            row_bytes = values.field.step_bytes + BOOKKEEPING_BYTES
            share = len(np.unique(samples)) / probed  # in a mix, only some samples have this field
            self._lead_in_bytes += share * cost.lead_in * _LEAD_IN_WORK * row_bytes
            for run in _RUNS:
                self._run_bytes[run] += rows_per_sample(run) * run * row_bytes
