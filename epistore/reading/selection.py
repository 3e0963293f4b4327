"""Which episodes the arguments of `select` mean. Each function gives their positions."""

from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from epistore.core.errors import UsageError, suggest
from epistore.core.fields import TASKS, TEXT
from epistore.core.indices import as_positions
from epistore.core.rows import Array
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.ids import ids_of, unknown_id
from epistore.reading.timeline import Timeline

REJECTED = "rejected"

_STEPS_PER_READ = 2**16


def chosen_by(episodes: StoredEpisodes, which: Any) -> Array:
    """The episodes that `select(which)` means."""
    if callable(which):
        return np.flatnonzero([bool(which(attrs)) for attrs in episodes.all_attrs()])
    if isinstance(which, slice):
        return np.arange(len(episodes))[which]
    if hasattr(which, "__getitem__") and (flags := np.asarray(which)).dtype == bool:
        if flags.shape != (len(episodes),):
            raise UsageError(f"select needs one bool for each of {len(episodes)} episodes.")
        return np.flatnonzero(flags)
    return named(episodes, numbers_and_ids(which))


def numbers_and_ids(which: Any) -> list[Any]:
    """One or several episodes' numbers or ids, also in an array or a tensor, as a list."""
    items = which.tolist() if hasattr(which, "tolist") else which
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def named(episodes: StoredEpisodes, items: list[Any]) -> Array:
    """The episodes with these numbers or ids, in the same order."""
    if ids := [item for item in items if isinstance(item, str)]:
        position_of = np.full(len(episodes.snapshot.lengths), -1)
        position_of[episodes.indices] = np.arange(len(episodes))
        found = position_of[ids_of(episodes.snapshot).find(ids)]
        if found.min() < 0:
            raise unknown_id(ids[found.argmin()])
        positions = iter(found.tolist())
        items = [next(positions) if isinstance(item, str) else item for item in items]
    return as_positions(items, len(episodes), "episode").reshape(-1)


def in_split(episodes: StoredEpisodes, split: Any) -> Array:
    splits = [each if isinstance(each, list) else [each] for each in episodes.attr_values("splits")]
    is_in = np.zeros(len(splits), bool)
    for wanted in _options(split):
        found = [wanted in names for names in splits]
        if splits and not any(found):
            known = sorted({str(name) for names in splits for name in names if name is not None})
            raise UsageError(f"there is no split {wanted!r}. {suggest(str(wanted), known)}")
        is_in |= np.array(found, bool)
    return np.flatnonzero(is_in)


def with_value(episodes: StoredEpisodes, key: str, wanted: Any) -> Array:
    """The episodes in which an attr has the wanted value, or one of several, at any step."""
    options = _options(wanted)
    if key == REJECTED and all(isinstance(option, bool | np.bool_) for option in options):
        return np.flatnonzero([bool(each.get(key)) in options for each in episodes.all_attrs()])
    scalars = {option for option in options if not isinstance(option, list | dict)}

    def is_wanted(value: Any) -> bool:
        if isinstance(value, list | dict):  # an attr that is a list may be meant as a whole
            return value == options or value in options
        return value in scalars

    timeline = Timeline(episodes, key)
    if not (episodes.fields.get(key) == TEXT or (key in TASKS and timeline.changes)):
        return np.flatnonzero([is_wanted(value) for value in episodes.attr_values(key)])
    is_found = np.zeros(len(episodes), bool)
    for positions, steps in episodes.step_blocks(_STEPS_PER_READ):
        is_found[positions[[is_wanted(value) for value in timeline.at(positions, steps)]]] = True
    return np.flatnonzero(is_found)


def _options(wanted: Any) -> list[Any]:
    """The wanted value, or each of several, as a list."""
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    return list(wanted) if isinstance(wanted, list | tuple | range | Set) else [wanted]
