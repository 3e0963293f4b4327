"""From a sample's index to its anchor: the episode and step that the sample is built around.

The memory that this takes grows with the episodes, and not with the samples.
"""

from typing import Any, NamedTuple

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import MASKS
from epistore.core.indices import select_fields
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.sampling.episodes import Episodes, episodes_after

# So that the temporary arrays stay in the processor's cache.
_EPISODES_AT_ONCE = 2**13
_SCAN_STEPS = 2**18
# Fewer numbers than this are found faster by binary search than by the table of `Ranges`.
_MIN_LOOKED_UP = 200


class StepLocations(NamedTuple):
    """Where some steps lie, such as the anchors of a batch. Each array has an entry per step."""

    episode: Array
    """The episode's position in the view."""
    step: Array
    length: Array
    """The episode's length. `part` and `first_row` say where the episode is stored."""
    part: Array
    first_row: Array

    def slots(self) -> Slots:
        return Slots(self.part, (self.first_row + self.step)[:, None])


class Ranges:
    """Consecutive ranges of numbers from 0 on, such as the indices of each episode's samples."""

    def __init__(self, ends: Array) -> None:
        self.ends = ends

    def containing(self, numbers: Array) -> Array:
        """Which range each number lies in.

        A binary search would mispredict a branch at every level. So numbers are looked up in a
        table with a few entries per range, and only those that lie more than one range past their
        entry are searched for.
        """
        if len(numbers) < _MIN_LOOKED_UP:
            return self.ends.searchsorted(numbers, side="right")
        shift, table = self._table
        found: Array = table.take(numbers >> shift)
        found += self.ends.take(found) <= numbers
        (missed,) = (self.ends.take(found) <= numbers).nonzero()
        if len(missed):
            found[missed] = self.ends.searchsorted(numbers[missed], side="right")
        return found

    @cached_property
    def _table(self) -> tuple[int, Array]:
        """`(shift, table)`, where `table[i]` is the range that holds the number `i << shift`."""
        count = int(self.ends[-1])
        shift = max(0, (count // len(self.ends)).bit_length() - 1)
        entries_so_far = -(-self.ends >> shift)
        return shift, np.repeat(np.arange(len(self.ends)), np.diff(entries_so_far, prepend=0))


class Anchors:
    """The steps that get a sample, numbered by episode and then by step.

    These are the slice `chosen` of each episode, less the steps that do not have `before` steps
    before them and `after` steps after them.
    """

    def __init__(
        self, episodes: Episodes, chosen: slice, before: Array | int = 0, after: Array | int = 0
    ) -> None:
        bounds = (chosen.start, chosen.stop, chosen.step)
        is_whole = all(isinstance(bound, int | np.integer | None) for bound in bounds)
        if not is_whole or (chosen.step is not None and chosen.step < 1):
            raise UsageError(f"anchors must be a forward slice, such as slice(-7), not {chosen!r}.")
        self._stride = stride = chosen.step or 1
        shape = episodes.lengths.shape
        self.ends = np.empty(shape, np.int64)
        """For each episode, the index after that of its last sample."""
        # One row per episode, so that a sample costs one cache miss and a batch one call.
        self._table = np.empty((*shape, 4), np.int64)
        self.count = 0
        for start in range(0, len(self.ends), _EPISODES_AT_ONCE):
            some = slice(start, start + _EPISODES_AT_ONCE)
            lengths = episodes.lengths[some]
            first = _slice_bound(chosen.start or 0, lengths)
            stop = lengths if chosen.stop is None else _slice_bound(chosen.stop, lengths)
            first += _strides(np.broadcast_to(before, shape)[some] - first, stride) * stride
            stop = np.minimum(stop, lengths - np.broadcast_to(after, shape)[some])
            counts = _strides(stop - first, stride)
            self.ends[some] = ends = self.count + np.cumsum(counts)
            self.count = int(ends[-1])
            origins = first - (ends - counts) * stride
            np.stack([origins, lengths, *episodes.locations(some)], axis=1, out=self._table[some])
        self.origins = self._table[:, 0]
        """For each episode: its sample of index i is anchored at step `origin + i * stride`."""
        self._ranges = Ranges(self.ends)

    def locate(self, indices: Array) -> StepLocations:
        episode = self._ranges.containing(indices)
        origin, length, part, first_row = self._table.take(episode, axis=0).T
        return StepLocations(episode, origin + indices * self._stride, length, part, first_row)


class FlaggedSteps(NamedTuple):
    """The steps at which a flag is true, as runs of neighbours within one episode."""

    runs: Array
    """A row for each run: its episode, its first step, and the step after its last."""
    field: str | None
    """Where the flags are stored. None if they were given as an array."""
    episode_count: int

    def with_episodes(self, episodes: Episodes) -> "FlaggedSteps":
        """The flags after the store gained or lost episodes at its end. Only new ones are read."""
        count = len(episodes.lengths)
        if count <= self.episode_count:
            return FlaggedSteps(self.runs[self.runs[:, 0] < count], self.field, count)
        new = self.read_again(episodes_after(episodes, self.episode_count)).runs
        new[:, 0] += self.episode_count
        return FlaggedSteps(np.concatenate([self.runs, new]), self.field, count)

    def read_again(self, episodes: Episodes) -> "FlaggedSteps":
        """The flags of the same field in other episodes."""
        if self.field is None:
            raise UsageError(
                "anchors= was given as an array, which says nothing of other episodes. "
                "Record the flags as a bool field, and give its name instead."
            )
        return flagged_steps(episodes, self.field)


class FlaggedAnchors(Anchors):
    """Anchors at flagged steps, in place of a slice. Its table has a row for each run of them."""

    def __init__(
        self, episodes: Episodes, chosen: FlaggedSteps, before: Array | int, after: Array | int
    ) -> None:
        super().__init__(episodes, slice(None))
        episode, first, stop = chosen.runs.T
        first = np.maximum(first, np.broadcast_to(before, self.ends.shape)[episode])
        counts = np.maximum(0, np.minimum(stop, (episodes.lengths - after)[episode]) - first)
        self._ranges = Ranges(run_ends := np.cumsum(counts))
        origins = first - (run_ends - counts)
        self._table = np.column_stack([episode, origins, self._table[episode, 1:]])
        runs_so_far = episode.searchsorted(np.arange(len(self.ends)), side="right")
        self.ends = np.append(0, run_ends)[runs_so_far]
        self.count = int(counts.sum())

    def locate(self, indices: Array) -> StepLocations:
        run = self._ranges.containing(indices)
        episode, origin, length, part, first_row = self._table.take(run, axis=0).T
        return StepLocations(episode, origin + indices, length, part, first_row)


def flagged_steps(episodes: Episodes, flags: Any) -> FlaggedSteps:
    """The steps that `anchors=` chooses by the name of a bool field, or by one bool per step."""
    steps = Anchors(episodes, slice(None))
    field = _flag_field(episodes, flags) if isinstance(flags, str) else None
    if field is None:
        flags = _flag_array(flags, steps.count)
    runs = [np.zeros((0, 3), np.int64)]
    for start in range(0, steps.count, _SCAN_STEPS):
        numbers = np.arange(start, min(start + _SCAN_STEPS, steps.count))
        places = steps.locate(numbers)
        is_set = flags[numbers] if field is None else take(episodes.values(field), places.slots())
        chosen = np.flatnonzero(is_set)
        runs.append(
            _merged_runs(np.stack([places.episode, places.step, places.step + 1], 1)[chosen])
        )
    return FlaggedSteps(_merged_runs(np.concatenate(runs)), field, len(episodes.lengths))


def _flag_field(episodes: Episodes, name: str) -> str:
    if name != MASKS:
        names = select_fields(name, [*episodes.fields, MASKS])
        field = episodes.fields.get(name)
        if field is None or field.dtype != bool or field.shape not in ((), (1,)):
            raise UsageError(
                f"anchors needs a field with one bool per step, and {name!r} is {field or names}. "
                "Compute one bool for each step of the view from it, and pass those."
            )
    return name


def _flag_array(flags: Any, count: int) -> Array:
    try:
        array: Array = np.asarray(flags)
    except ValueError:  # a list for each episode
        array = np.empty(len(flags), object)
    if array.dtype != bool or array.shape != (count,):
        raise UsageError(
            "anchors must be a forward slice, the name of a bool field, or one bool for each of "
            f"the view's {count:,} steps in one flat array, not {array.dtype}{list(array.shape)}."
        )
    return array


def _merged_runs(runs: Array) -> Array:
    """Join each run to the one before it, where that ends at its first step."""
    is_first = np.ones(len(runs), bool)
    is_first[1:] = (runs[1:, 0] != runs[:-1, 0]) | (runs[1:, 1] != runs[:-1, 2])
    return np.column_stack([runs[is_first, :2], runs[np.roll(is_first, -1), 2]])


def _slice_bound(bound: int, lengths: Array) -> Array:
    """A slice's start or stop, resolved for each episode's length."""
    bounded: Array = np.clip(lengths + bound if bound < 0 else bound, 0, lengths)
    return bounded


def _strides(distance: Array, stride: int) -> Array:
    """How many strides it takes to cover a distance, and 0 for a negative one."""
    strides: Array = np.maximum(0, -(-distance // stride))
    return strides
