"""Some episodes of a snapshot, in some order: reading them, and choosing among them."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from epistore.core.errors import UsageError, suggest
from epistore.core.fields import Field, is_frames
from epistore.core.hashing import shuffled
from epistore.core.rows import Array
from epistore.format.part import FINAL, MASKS
from epistore.reading.indices import (
    as_integers,
    as_positions,
    pack_indices,
    select_fields,
    unpack_indices,
)
from epistore.reading.snapshot import Snapshot
from epistore.reading.stats import statistics

Attrs = dict[str, Any]

_SCAN_BYTES = 2**22


class View:
    """The part of `Store` that needs only NumPy."""

    def __init__(self, snapshot: Snapshot, episodes: Array | None = None) -> None:
        self._snapshot = snapshot
        self._episodes = np.arange(len(snapshot.lengths)) if episodes is None else episodes
        self._lengths: Array = snapshot.lengths[self._episodes]

    def __len__(self) -> int:
        return len(self._episodes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self._snapshot, pack_indices(self._episodes))

    @property
    def path(self) -> Path:
        return self._snapshot.root

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field's name, and the `shape`, `dtype` and `kind` of one step."""
        return MappingProxyType(self._snapshot.fields)

    @property
    def seq_lengths(self) -> Array:
        """The number of steps of each episode."""
        return _read_only(self._lengths)

    @cached_property
    def returns(self) -> Array:
        """The sum of each episode's rewards over its valid steps."""
        name = self._scalar_field("rewards")
        returns = np.zeros(len(self))
        for episodes, rewards, valid in self._scan(name):
            values = np.where(valid, rewards.reshape(-1).astype(np.float64), 0)
            returns[episodes[0] : episodes[-1] + 1] += np.bincount(episodes - episodes[0], values)
        return _read_only(returns)

    def attrs(self, idx: int) -> Attrs:
        """What is known about the episode as a whole, such as `task`, `splits` and `source`."""
        part, number = self._snapshot.locate(self._episode(idx))
        return next(part.attrs(number, number + 1))

    def final(self, idx: int) -> dict[str, Any]:
        """The observations after the episode's last action. Empty if there are none."""
        part, number = self._snapshot.locate(self._episode(idx))
        return {
            name: part.column(f"{FINAL}/{name}").read(number, number + 1)[0]
            for name, present in part.has_final.items()
            if present[number]
        }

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
        episode = self._episode(idx)
        length = int(self._snapshot.lengths[episode])
        if frames is None or isinstance(frames, slice):
            frames = range(length)[frames or slice(None)]
        steps = as_integers(frames, "frames")
        if steps.ndim != 1:
            raise UsageError("frames must be a flat sequence of step numbers, such as [0, 1].")
        names = self.fields if fields is None else select_fields(fields, [*self.fields, MASKS])
        inside = ((steps >= 0) & (steps < length))[None]
        parts = self._snapshot.part_of[episode : episode + 1]
        rows = steps[None] + self._snapshot.first_rows[episode]
        return {name: self._snapshot.take(name, parts, rows, inside)[0] for name in (*names, MASKS)}

    def select(self, which: Any = None, /, *, split: str | None = None, **attrs: Any) -> Self:
        """A view of some episodes.

        `which` is indices, a slice, one bool per episode, or a function of an episode's attrs.
        `split` and other keywords keep the episodes whose attrs have those values.
        """
        view = self if which is None else self._at(self._positions(which))
        if split is not None:
            view = view._in_split(split)
        for key, wanted in attrs.items():
            view = view._at(np.flatnonzero([value == wanted for value in view._attr_values(key)]))
        return view

    def split(self, val: float | int = 0.05, seed: int = 0) -> tuple[Self, Self]:
        """Training and validation views that share no episode. `val` is a share or a count."""
        count = round(val * len(self)) if isinstance(val, float | np.floating) else val
        if 0 < val < 1:
            count = max(1, min(count, len(self) - 1))
        if not (val >= 0 and count < len(self)):
            raise UsageError(
                f"val={val} of {len(self)} episodes leaves nothing to train on. "
                "Give a share below 1, or a smaller count."
            )
        order = shuffled(len(self), seed)
        return self._at(np.sort(order[count:])), self._at(np.sort(order[:count]))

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

        def blocks() -> Iterator[Array]:
            return (v[valid].reshape(-1, dimensions) for _, v, valid in self._scan(names[0]))

        rows = int(self._lengths.sum()) * math.prod(spec.shape) // dimensions
        stats = statistics(blocks, rows, dimensions, spec.dtype)
        return {name: values.reshape(shape) for name, values in stats.items()}

    def _episode(self, idx: int) -> int:
        position = as_positions(idx, len(self), "episode")
        if position.ndim:
            raise UsageError("one episode is read at a time. For several, use select or windows.")
        return int(self._episodes[position])

    def _at(self, positions: Array) -> Self:
        return type(self)(self._snapshot, self._episodes[positions])

    def _positions(self, which: Any) -> Array:
        if callable(which):
            return np.flatnonzero([bool(which(attrs)) for attrs in self._all_attrs()])
        if isinstance(which, slice):
            return np.arange(len(self))[which]
        if hasattr(which, "__getitem__") and (flags := np.asarray(which)).dtype == bool:
            if flags.shape != (len(self),):
                raise UsageError(f"select needs one bool for each of {len(self)} episodes.")
            return np.flatnonzero(flags)
        return as_positions(which, len(self), "episode").reshape(-1)

    def _in_split(self, split: str) -> Self:
        splits = [
            names if isinstance(names, list) else [names] for names in self._attr_values("splits")
        ]
        positions = np.flatnonzero([split in names for names in splits])
        if splits and not len(positions):
            known = sorted({str(name) for names in splits for name in names if name is not None})
            raise UsageError(f"there is no split {split!r}. {suggest(str(split), known)}")
        return self._at(positions)

    def _attr_values(self, key: str) -> list[Any]:
        """None where an episode lacks the key. If all do, it is taken for a misspelling."""
        values: list[Any] = []
        keys: set[str] = set()
        for attrs in self._all_attrs():
            values.append(attrs.get(key))
            keys.update(attrs)
        if values and key not in keys:
            raise UsageError(f"no episode has {key!r} in its attrs. {suggest(key, sorted(keys))}")
        return values

    def _all_attrs(self) -> Iterator[Attrs]:
        """Runs of neighbouring episodes are read together."""
        parts = self._snapshot.part_of[self._episodes]
        breaks = np.flatnonzero((np.diff(self._episodes) != 1) | (np.diff(parts) != 0)) + 1
        for run in np.split(self._episodes, breaks) if len(self) else ():
            part, number = self._snapshot.locate(int(run[0]))
            yield from part.attrs(number, number + len(run))

    def _scalar_field(self, name: str) -> str:
        found = select_fields(name, self.fields)
        if found != [name] or self.fields[name].shape not in ((), (1,)):
            raise UsageError(f"this needs one number per step in {name!r}, and the store has more.")
        return name

    def _scan(self, name: str) -> Iterator[tuple[Array, Array, Array]]:
        """Every step of a field in blocks: its episode's index, its value and its mask."""
        ends = np.cumsum(self._lengths)
        total = int(ends[-1]) if len(self) else 0
        stride = max(1, _SCAN_BYTES // max(32, self.fields[name].step_bytes))
        for start in range(0, total, stride):
            steps = np.arange(start, min(start + stride, total))
            positions = np.searchsorted(ends, steps, side="right")
            episodes = self._episodes[positions]
            steps -= ends[positions] - self._lengths[positions]
            rows = (self._snapshot.first_rows[episodes] + steps)[:, None]
            parts = self._snapshot.part_of[episodes]
            values, valid = (self._snapshot.take(n, parts, rows)[:, 0] for n in (name, MASKS))
            yield positions, values, valid


def _restore(kind: type[View], snapshot: Snapshot, episodes: bytes) -> View:
    return kind(snapshot, unpack_indices(episodes))


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
