"""The public methods that read episodes and choose among them."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from epistore.core.agents import REWARDS, agents_in, counted_rewards
from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import MASKS, Field, is_frames
from epistore.core.indices import as_integers, as_positions, select_fields
from epistore.core.rows import Array
from epistore.core.slots import Slots
from epistore.core.stats import statistics
from epistore.reading.episodes import Attrs, StoredEpisodes
from epistore.reading.fingerprint import fingerprint_of
from epistore.reading.ids import ids_of
from epistore.reading.selection import chosen_by, in_split, with_value
from epistore.reading.snapshot import Snapshot
from epistore.reading.splitting import held_out


class View:
    """The base of `Store`: reading and choosing episodes, without anything for training."""

    def __init__(self, episodes: Snapshot | StoredEpisodes) -> None:
        self._stored = StoredEpisodes(episodes) if isinstance(episodes, Snapshot) else episodes
        self._snapshot = self._stored.snapshot
        self._lengths = self._stored.lengths

    def __len__(self) -> int:
        return len(self._stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._stored,)

    @property
    def path(self) -> Path:
        """Where the store lies. For a URL, this is a pure path without any credentials.

        Examples:
            >>> store.path.name
            'demos.zarr'
        """
        return self._snapshot.root

    @property
    def fields(self) -> Mapping[str, Field]:
        """By each field's name, the `shape`, `dtype` and `kind` of one step.

        The kind is `"array"`, `"ragged"`, `"text"` or `"bytes"`. `names` holds the names of the
        last axis, where the source gave some.

        Examples:
            >>> field = store.fields["frames/image"]
            >>> field.shape, field.dtype.name, field.kind
            ((64, 64, 3), 'uint8', 'array')
        """
        return MappingProxyType(self._snapshot.fields)

    @property
    def seq_lengths(self) -> Array:
        """The number of steps of each episode.

        Examples:
            >>> store.seq_lengths[:3].tolist()
            [40, 40, 40]
        """
        return _read_only(self._lengths)

    @property
    def indices(self) -> Array:
        """For each episode of this view, its number in the whole store.

        Examples:
            >>> store.select(slice(10, 13)).indices.tolist()
            [10, 11, 12]
        """
        return _read_only(self._stored.indices)

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """For each episode, a name that it keeps when the store is edited, merged or copied.

        Examples:
            >>> name = store.ids[7]
            >>> store.select([name]).indices.tolist()
            [7]
        """
        return tuple(ids_of(self._snapshot).texts(self._stored.indices))

    @cached_property
    def fingerprint(self) -> str:
        """A short string that changes with this view's episodes, their order, values and attrs.

        It does not depend on where the store lies. Log it to record what a run was trained on.

        Examples:
            >>> store.fingerprint == store.select(slice(None)).fingerprint
            True
            >>> store.fingerprint == store.select(slice(1, None)).fingerprint
            False
        """
        return fingerprint_of(self._stored)

    @cached_property
    def returns(self) -> Array:
        """The sum of each episode's rewards over its valid steps.

        With rewards per agent it has a column for each, in the order of their axis or fields.

        Examples:
            >>> best = store.select(store.returns >= np.quantile(store.returns, 0.9))
            >>> len(best)
            6
        """
        select_fields(REWARDS, self.fields)
        agents = agents_in(REWARDS, self.fields)
        returns = np.zeros((len(self), agents.count if agents else 1))
        for episodes, rewards in counted_rewards(self._stored):
            firsts = np.flatnonzero(np.diff(episodes, prepend=-1))
            returns[episodes[firsts]] += np.add.reduceat(rewards, firsts)
        return _read_only(returns if agents else returns[:, 0])

    def attrs(self, idx: int) -> Attrs:
        """What is known about an episode as a whole, such as `task`, `splits` and `source`.

        Args:
            idx: The episode's number in this view.

        Examples:
            >>> int(store.attrs(0)["fps"])
            10
        """
        return self._stored.attrs(self._position(idx))

    def final(self, idx: int) -> dict[str, Any]:
        """The observations after an episode's last action, by field. Empty if it has none.

        Args:
            idx: The episode's number in this view.

        Examples:
            >>> steps = {"observations": np.array([0.0, 1.0])}
            >>> episode = epistore.Episode(steps, final={"observations": 2.0})
            >>> float(epistore.ingest([episode], "one.zarr").final(0)["observations"])
            2.0
        """
        return self._stored.final(self._position(idx))

    def read(
        self,
        idx: int,
        frames: Iterable[int] | slice | None = None,
        fields: str | Iterable[str] | None = None,
    ) -> dict[str, Array]:
        """Some steps of an episode as they are stored, in NumPy.

        Args:
            idx: The episode's number in this view.
            frames: Step numbers, or a slice of the steps. By default all. A number outside 0..T-1
                gives zeros with a false mask, so -1 is the step before the first, not the last.
            fields: Which fields. By default all.

        Returns:
            An array for each field, and `"masks"`, which is true for real and valid steps. Text and
            ragged fields are arrays of objects.

        Examples:
            >>> steps = store.read(0, [-1, 0, 1], "actions")
            >>> steps["actions"].shape, steps["masks"].tolist()
            ((3, 2), [False, True, True])
        """
        position = self._position(idx)
        length = int(self._lengths[position])
        if frames is None or isinstance(frames, slice):
            frames = range(length)[frames or slice(None)]
        steps = as_integers(frames, "frames")
        if steps.ndim != 1:
            raise UsageError("frames must be a flat sequence of step numbers, such as [0, 1].")
        names = self.fields if fields is None else select_fields(fields, [*self.fields, MASKS])
        parts, first_rows = self._stored.locations(slice(position, position + 1))
        slots = Slots(parts, (first_rows + steps)[None], ((steps >= 0) & (steps < length))[None])
        return {name: self._stored.take(name, slots)[0] for name in (*names, MASKS)}

    def select(self, which: Any = None, /, *, split: Any = None, **attrs: Any) -> Self:
        """A view of the episodes that meet all the given conditions.

        Args:
            which: Numbers or ids, a slice, one bool per episode, or a function that is given an
                episode's attrs and says whether to keep it.
            split: The name of one of the source's splits, such as `"train"`, or a list of names.
            **attrs: The values that attrs must have. A list means any of its values, and a task or
                a text label counts if it holds at any step. `rejected=False` also keeps the
                episodes that lack that attr.

        Examples:
            >>> store.select([3, 1]).indices.tolist()
            [3, 1]
            >>> len(store.select(store.seq_lengths >= 40, rejected=False))
            60
        """
        chosen = self._stored
        if which is not None:
            chosen = chosen.only(chosen_by(chosen, which))
        if split is not None:
            chosen = chosen.only(in_split(chosen, split))
        for key, wanted in attrs.items():
            chosen = chosen.only(with_value(chosen, key, wanted))
        return self if chosen is self._stored else type(self)(chosen)

    def split(self, val: float | int = 0.05, seed: int = 0) -> tuple[Self, Self]:
        """Training and validation views that share no episode.

        Episodes are ranked by a hash of the seed and their id, so dropping or adding k of them
        moves k others at most. Copies of an episode fall on the same side.

        Args:
            val: The share of the episodes to hold out, as a float, or their number, as an int.
            seed: Another seed gives another split.

        Examples:
            >>> train, val = store.split(val=0.1)
            >>> len(train), len(val)
            (54, 6)
        """
        is_held_out = held_out(self._stored, val, seed)
        return self._at(np.flatnonzero(~is_held_out)), self._at(np.flatnonzero(is_held_out))

    def shard(self, i: int, n: int) -> Self:
        """One of n views that together hold every episode once, with about equally many steps each.

        Args:
            i: Which view, counted from 0.
            n: How many views there are.

        Examples:
            >>> [len(store.shard(i, 4)) for i in range(4)]
            [15, 15, 15, 15]
        """
        if not 0 <= i < n:
            raise UsageError(f"there is no shard {i} of {n}. Count from 0.")
        # The longest episode first, each to the shard that has the fewest steps so far.
        loads = [(0, shard) for shard in range(n)]
        lengths = self._lengths.tolist()
        mine = []
        for position in np.argsort(-self._lengths, kind="stable").tolist():
            load, shard = loads[0]
            heapq.heapreplace(loads, (load + lengths[position], shard))
            if shard == i:
                mine.append(position)
        return self._at(np.sort(np.array(mine, np.int64)))

    def stats(self, field: str) -> dict[str, Array]:
        """Statistics of a field over the valid steps of this view.

        They are per dimension, or per channel for frames, and leave NaN out. Values count as they
        are stored, so uint8 frames give 0..255. A large field is read in several passes, so it need
        not fit in memory.

        Args:
            field: The name of one field of real numbers.

        Returns:
            Arrays under the keys `"mean"`, `"std"` (of the population), `"min"`, `"max"`, and the
            exact quantiles `"q01"`, `"q10"`, `"q50"`, `"q90"` and `"q99"`.

        Examples:
            >>> stats = store.stats("actions")
            >>> stats["mean"].shape, bool((stats["q01"] < stats["q99"]).all())
            ((2,), True)
        """
        names = select_fields(field, self.fields)
        spec = self.fields[names[0]]
        if len(names) > 1 or spec.kind != "array" or spec.dtype.kind == "c" or not spec.step_bytes:
            found = ", ".join(f"{name} ({self.fields[name]})" for name in names)
            raise UsageError(f"stats takes one field of real numbers, and {field!r} is {found}.")
        if not len(self):
            raise UsageError("there are no statistics of a view without episodes.")
        shape = spec.shape[-1:] if is_frames(names[0]) else spec.shape
        dimensions = math.prod(shape)
        per_step = math.prod(spec.shape) // dimensions

        def blocks(chosen: slice) -> Iterator[Array]:
            is_partial = per_step == 1 and chosen != slice(0, dimensions)
            for _, values, valid in self._stored.scan(names[0], chosen if is_partial else None):
                yield (
                    values[valid]
                    if is_partial
                    else values[valid].reshape(-1, dimensions)[:, chosen]
                )

        stats = statistics(blocks, int(self._lengths.sum()) * per_step, dimensions, spec.dtype)
        return {name: values.reshape(shape) for name, values in stats.items()}

    def _position(self, idx: int) -> int:
        position = as_positions(idx, len(self), "episode")
        if position.ndim:
            raise UsageError("one episode is read at a time. For several, use select or windows.")
        return int(position)

    def _at(self, positions: Array) -> Self:
        return type(self)(self._stored.only(positions))


def episodes_of(view: View) -> StoredEpisodes:
    """The episodes behind a Store, for use within the package. A method would be public."""
    if not isinstance(view, View):
        raise UsageError(
            f"expected a store, not a {type(view).__name__}. Call epistore.open first."
        )
    return view._stored  # noqa: SLF001


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
