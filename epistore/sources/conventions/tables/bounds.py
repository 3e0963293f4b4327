"""Where the episodes of a table start and end, and how each of them ended."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from epistore.core.errors import SourceError, UsageError, suggest
from epistore.core.rows import Array
from epistore.sources.containers.arrays import SourceArray, described
from epistore.sources.conventions.series import whole
from epistore.sources.conventions.step_table import (
    Note,
    as_flags,
    bounds_from_starts,
    episode_bounds,
    squeezed,
)
from epistore.sources.conventions.tables.options import AmbiguousError, TableOptions
from epistore.sources.conventions.tables.roles import EPISODE

_INDEX = "(?:idxs?|index|indices)"
USUAL_MARKS = {
    "terminated": "(?:is_)?termin(?:als?|ateds?|ations?)",
    "truncated": "(?:is_)?(?:truncat(?:eds?|ions?)|time_?outs?)",
    "done": "(?:is_)?dones?(?:_float)?|is_last|not_dones?|next_done",
    "ids": f"{EPISODE}(?:_?(?:ids?|idx|index|num|number|no))?",
    "lengths": f"(?:{EPISODE}_?)?lengths|{EPISODE}_?(?:lens?|length)",
    "ends": f"{EPISODE}_?ends?(?:_{_INDEX})?|end_{_INDEX}|indices",
    "starts": f"{EPISODE}_?(?:starts?|offsets?)(?:_{_INDEX})?|start_{_INDEX}|is_first",
    "counter": "t|(?:time_?)?steps?|(?:step|frame)_(?:id|idx|index)",
}
"""The names of the arrays that tell episodes apart, by what they hold."""

_FLAGS = ("terminated", "truncated", "done")
_OPTIONS = "-o ends=KEY, starts=KEY, lengths=KEY, ids=KEY or max_steps=N"


def find_marks(keys: Collection[str], patterns: Mapping[str, str] = USUAL_MARKS) -> dict[str, str]:
    """The array for each kind of mark that the table has."""
    return dict(_marks(tuple(keys), tuple(patterns.items())))


@dataclass
class Bounds:
    """Episode i is the rows `edges[i]:edges[i + 1]`."""

    edges: Array
    endings: dict[str, Array] = field(default_factory=dict)
    """`terminated` and `truncated` for every row, as far as the table has them."""
    used: set[str] = field(default_factory=set)
    """The arrays of which this says all, so that they are no fields."""
    cut_off: int | None = None
    """The episode that the table starts or ends within."""


class BoundsFinder:
    def __init__(
        self,
        place: str,
        arrays: Mapping[str, SourceArray],
        length: int,
        marks: Mapping[str, str],
        note: Note,
    ) -> None:
        self._place, self._arrays, self._length = place, arrays, length
        self._marks, self._note = marks, note

    def find(self, options: TableOptions, is_episode: bool) -> Bounds:
        """`is_episode` says that the layout, such as a group for each, makes it one episode."""
        flags = [key for kind in _FLAGS if self._is_per_step(key := self._marks.get(kind, ""))]
        if options.says_bounds:
            bounds = self._as_told(options, flags)
        elif is_episode:
            bounds = Bounds(np.array([0, self._length]))
        else:
            bounds = self._by_usual_marks(flags)
        for key in () if options.says_bounds else flags:
            if not np.isin(np.flatnonzero(self._flags(key)) + 1, bounds.edges).all():
                self._note(f"{key} is also set within episodes. To cut there, use -o ends={key}")
        self._add_endings(bounds)
        return bounds

    def _as_told(self, options: TableOptions, flags: list[str]) -> Bounds:
        told = {"ids": options.ids, "lengths": options.lengths, "starts": options.starts}
        if len(options.ends) == 1 and not self._is_per_step(options.ends[0]):
            told["ends"] = options.ends[0] if options.ends[0] in self._arrays else None
        told = {kind: keys for kind, keys in told.items() if keys}
        if not told:
            ends = [] if options.ends == ("none",) else list(options.ends) or flags
            return self._at_flags(ends, options.max_steps)
        if len(told) + bool(options.ends and "ends" not in told) + bool(options.max_steps) > 1:
            raise UsageError("ids, lengths, starts and ends each say where episodes are. Give one.")
        ((kind, keys),) = told.items()
        keys = (keys,) if isinstance(keys, str) else keys or ()
        self._require(kind, keys)
        self._note(f"episodes are cut by {' and '.join(keys)}")
        bounds = [self._by(kind, key) for key in keys]
        bounds[0].edges = np.unique(np.concatenate([each.edges for each in bounds]))
        return bounds[0]

    def _by_usual_marks(self, flags: list[str]) -> Bounds:
        kinds = [kind for kind in ("ids", "lengths", "ends", "starts") if self._is_usable(kind)]
        if not kinds and not flags and self._is_usable("counter"):
            kinds = ["counter"]
        readings = {kind: self._by(kind, self._marks[kind]) for kind in kinds}
        if "ids" in readings and len(readings["ids"].edges) == 2:
            del readings[kinds.pop(0)]  # one id throughout names the file
        if len({each.edges.tobytes() for each in readings.values()}) > 1:
            choices = (f"-o {k}={self._marks[k]} ({len(readings[k].edges) - 1})" for k in kinds)
            raise self._unsure(f"they disagree on the episodes. Choose {' or '.join(choices)}")
        if readings:
            key, bounds = self._marks[kinds[0]], readings[kinds[0]]
            if kinds[0] == "ids":
                self._refuse_scattered(key, bounds.edges)
            bounds.used = set().union(*(each.used for each in readings.values()))
            verb = "start where {} is set" if key in bounds.used and self._is_per_step(key) else ""
            self._note(
                f"episodes {(verb or 'are cut by {}').format(key)}. Cut otherwise with {_OPTIONS}"
            )
            return bounds
        is_end = np.logical_or.reduce([np.zeros(self._length, bool), *map(self._flags, flags)])
        # Some environments stay done for their last few steps.
        if (is_end[:-1] & ~is_end[1:]).any() or (len(is_end) > 1 and is_end.all()):
            return self._at_flags(flags, None)
        self._note(
            f"a file or group that marks no second episode is one episode. Cut it with {_OPTIONS}"
        )
        return Bounds(np.array([0, self._length]))

    def _at_flags(self, keys: list[str], max_steps: int | None) -> Bounds:
        self._require("ends", keys)
        flags = {key: self._flags(key) for key in keys}
        bounds = Bounds(episode_bounds(self._length, flags, max_steps, self._note))
        lengths = np.diff(bounds.edges)
        at_limit = np.zeros(self._length, bool)
        if max_steps is not None:
            at_limit[bounds.edges[1:] - 1] = lengths == max_steps
            bounds.endings["truncated"] = at_limit
        if not any(each[-1:].any() for each in (at_limit, *flags.values())):
            bounds.cut_off = len(lengths) - 1
        if np.count_nonzero(lengths[:-1] == 1) > 1:
            has_limit = "truncated" in self._marks
            remedy = self._marks["truncated"] if has_limit else "none -o max_steps=N"
            self._note(
                "some episodes have one step. In maze data an end flag can mean 'goal reached' "
                f"without a reset: if so, use -o ends={remedy}"
            )
        for key in set(keys) - set(self._marks.values()):
            self._note(
                f"{key} ends episodes but is not taken as termination, so values are bootstrapped "
                f"past it. If it is one, add --rename {key}=terminated"
            )
        return bounds

    def _by(self, kind: str, key: str) -> Bounds:
        array, length = self._arrays[key], self._length
        values = squeezed(array[:]) if array.shape else np.empty((0, 0))
        is_per_step = self._is_per_step(key)
        if values.ndim == 1 and is_per_step and kind == "ids":
            return Bounds(bounds_from_starts(np.r_[True, values[1:] != values[:-1]][:length]))
        if values.ndim != 1 or values.dtype.kind not in "biuf" or kind == "ids":
            raise self._unsure(f"{key} is no list of {kind}. Name another with {_OPTIONS}")
        if is_per_step and kind != "lengths" and values.max(initial=0) <= 1 and kind != "counter":
            if kind == "ends":
                return self._at_flags([key], None)
            starts = self._flags(key)
            return Bounds(bounds_from_starts(starts), {}, {key}, None if starts[:1].all() else 0)
        if is_per_step and kind in ("starts", "counter"):
            return Bounds(bounds_from_starts(np.r_[True, values[1:] < values[:-1]][:length]))
        rows = values.astype(np.int64)
        rows = rows.cumsum() if kind == "lengths" else rows
        # `imitation` leaves out the last end. Others give an episode's last row, not the next.
        if kind == "ends" and key != "indices" and rows[-1:].tolist() == [length - 1]:
            rows = rows + 1
        is_whole = rows[:1].tolist() == [0] if kind == "starts" else rows[-1:].tolist() == [length]
        is_ordered = (np.diff(rows, prepend=0, append=length) >= 0).all()
        if not (is_ordered and (is_whole or key == "indices") and (values % 1 == 0).all()):
            raise self._unsure(
                f"{key} does not divide {length} rows into episodes, as their {kind} would. "
                f"Mend it, or use {_OPTIONS}"
            )
        return Bounds(np.union1d(rows, [0, length]), used={key})

    def _add_endings(self, bounds: Bounds) -> None:
        found = {}
        for kind, key in ((kind, self._marks[kind]) for kind in _FLAGS if kind in self._marks):
            if self._is_per_step(key):
                found[kind] = self._flags(key)
            elif self._arrays[key].shape in ((), (len(bounds.edges) - 1,)):
                found[kind] = np.zeros(self._length, bool)
                values = np.ravel(whole(self._arrays[key]))
                found[kind][bounds.edges[1:] - 1] = as_flags(values, f"{self._place}, {key}")
            else:
                raise SourceError(
                    f"{self._place}, {key}: it has a row neither per step nor per episode. Mend it."
                )
            bounds.used.add(key)
            if key != kind and kind != "done":
                self._note(f"{key} is stored as {kind}")
        if (done := found.pop("done", None)) is not None:
            key = self._marks["done"]
            if "terminated" in found:
                found.setdefault("truncated", done & ~found["terminated"])
                self._note(f"{key} is stored as terminated or truncated, by the other flags")
            elif "truncated" in found:
                found["terminated"] = done & ~found["truncated"]
                self._note(f"{key} is taken as termination, except where a step is truncated")
            else:
                found["terminated"] = done
                self._note(
                    f"{key} is taken as termination, though it may also mark a time limit. "
                    "If that is all it marks, add --rename terminated=truncated"
                )
        if "truncated" in bounds.endings:
            found["truncated"] = bounds.endings["truncated"] | found.get("truncated", False)
        bounds.endings = found

    def _refuse_scattered(self, key: str, edges: Array) -> None:
        ids = squeezed(self._arrays[key][:])[edges[:-1]].tolist()
        if len(set(ids)) < len(ids):
            raise self._unsure(
                f"rows with the same {key} lie apart. If episodes are interleaved, sort the rows "
                f"by it. If an id is used again for a new episode, use -o ids={key}"
            )

    def _require(self, option: str, keys: Collection[str]) -> None:
        for key in (key for key in keys if key not in self._arrays):
            hint = suggest(key, self._arrays)
            raise UsageError(f"{option}: {self._place} has no array {key!r}. {hint}")

    def _is_usable(self, kind: str) -> bool:
        """Whether an array of such a name has the form for it. Some names have other uses."""
        key = self._marks.get(kind, "")
        array = self._arrays.get(key)
        if array is None or not array.shape or array.shape[1:] not in ((), (1,)):
            return False
        if kind == "ids" or array.dtype.kind not in "biuf":
            return kind == "ids" and self._is_per_step(key)
        if kind == "counter":
            steps = squeezed(array[:])
            return self._is_per_step(key) and bool((steps[1:][steps[1:] < steps[:-1]] <= 1).all())
        if key == "indices":
            return "acts" in self._arrays  # as `imitation` writes it
        if key == "lengths":
            return bool(array[:].sum() == self._length)
        if self._is_per_step(key):
            return kind != "lengths"
        return array.shape[0] > 1

    def _is_per_step(self, key: str) -> bool:
        return key in self._arrays and self._arrays[key].shape[:1] == (self._length,)

    def _flags(self, key: str) -> Array:
        if not self._is_per_step(key):
            raise SourceError(
                f"{self._place}, {key}: a flag takes {self._length} rows here. Name another."
            )
        flags = as_flags(self._arrays[key][:], f"{self._place}, {key}")
        return ~flags if key.lower().startswith("not_") else flags

    def _unsure(self, cause: str) -> SourceError:
        return AmbiguousError(f"{self._place}: it holds {described(self._arrays)}, and {cause}.")


@lru_cache(maxsize=64)
def _marks(keys: tuple[str, ...], patterns: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    words = {key: re.sub("[ .-]", "_", key).removeprefix("meta/") for key in reversed(keys)}
    return [
        (kind, key)
        for kind, pattern in patterns
        for key, word in words.items()
        if re.fullmatch(pattern, word, re.I)
    ]
