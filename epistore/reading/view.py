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
    """The part of `Store` that needs only NumPy."""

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
        """For a store at a URL, a pure path that holds its address, without any credentials."""
        return self._snapshot.root

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field's name, and the `shape`, `dtype` and `kind` of one step."""
        return MappingProxyType(self._snapshot.fields)

    @property
    def seq_lengths(self) -> Array:
        """The number of steps of each episode."""
        return _read_only(self._lengths)

    @property
    def indices(self) -> Array:
        """The store's own number of each episode of this view."""
        return _read_only(self._stored.indices)

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """For each episode, a name that it keeps when the store is edited, merged or copied."""
        return tuple(ids_of(self._snapshot).texts(self._stored.indices))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with this view's episodes, their order, their values and their attrs."""
        return fingerprint_of(self._stored)

    @cached_property
    def returns(self) -> Array:
        """The sum of each episode's rewards over its valid steps.

        With rewards per agent it has a column for each, in the order of their axis or fields.
        """
        select_fields(REWARDS, self.fields)
        agents = agents_in(REWARDS, self.fields)
        returns = np.zeros((len(self), agents.count if agents else 1))
        for episodes, rewards in counted_rewards(self._stored):
            firsts = np.flatnonzero(np.diff(episodes, prepend=-1))
            returns[episodes[firsts]] += np.add.reduceat(rewards, firsts)
        return _read_only(returns if agents else returns[:, 0])

    def attrs(self, idx: int) -> Attrs:
        """What is known about the episode as a whole, such as `task`, `splits` and `source`."""
        return self._stored.attrs(self._position(idx))

    def final(self, idx: int) -> dict[str, Any]:
        """The observations after the episode's last action. Empty if there are none."""
        return self._stored.final(self._position(idx))

    def read(
        self,
        idx: int,
        frames: Iterable[int] | slice | None = None,
        fields: str | Iterable[str] | None = None,
    ) -> dict[str, Array]:
        """The given steps of an episode (default: all), as stored, and their `masks`.

        A step outside 0..T-1 is padding: zeros, with a false mask. So -1 is the step before the
        first, not the last.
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
        """A view of some episodes.

        `which` is indices or ids, a slice, one bool per episode, or a function of an episode's
        attrs. `split` and other keywords keep the episodes whose attrs have those values. A list
        means any of its values, and a task or a text label counts if it holds at any step.
        `rejected=False` also keeps the episodes that lack that attr.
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
        """Training and validation views that share no episode. `val` is a share or a count.

        Episodes are ranked by a hash of the seed and their id, so dropping or adding k of them
        moves k others at most. Copies of an episode fall on the same side.
        """
        is_held_out = held_out(self._stored, val, seed)
        return self._at(np.flatnonzero(~is_held_out)), self._at(np.flatnonzero(is_held_out))

    def shard(self, i: int, n: int) -> Self:
        """The i-th of n views that hold every episode once and about equally many steps."""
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
        """Statistics over the valid steps of this view, per dimension; for frames, per channel.

        The keys are "mean", "std" (of the population), "min", "max", and the exact quantiles
        "q01", "q10", "q50", "q90" and "q99". NaN values are left out.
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
    """What the package itself reads a store by. As a method it would be public for ever."""
    if not isinstance(view, View):
        raise UsageError(
            f"expected a store, not a {type(view).__name__}. Call epistore.open first."
        )
    return view._stored  # noqa: SLF001


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
