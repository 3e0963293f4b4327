"""Transitions under the column names of RLlib's offline data.

RLlib knows no masks and would learn from the zeros behind a false one. So a step that is not valid
is left out, and so is one that lacks its next observation, unless it terminates the episode: then
nothing is bootstrapped from `new_obs`, and "masks/new_obs" says that it is zeros.
"""

from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.rows import Array, object_rows
from epistore.loading.buffers import fresh
from epistore.loading.items import Batch
from epistore.sampling.mix import Mix
from epistore.sampling.samples import Samples
from epistore.sampling.transitions import Transitions

_SCAN_STEPS = 2**18


class _Outcomes(NamedTuple):
    """Of each of some steps. They come from flags and masks alone."""

    terminated: Array
    truncated: Array
    is_valid: Array
    has_next: Array

    @property
    def is_usable(self) -> Array:
        usable: Array = self.is_valid & (self.has_next | self.terminated)
        return usable


def holds_transitions(samples: Samples) -> bool:
    return all(isinstance(source, Transitions) for source in _sources_of(samples))


class RllibRows:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._sources: list[Transitions] = _sources_of(samples)
        if any(len(source._offsets) > 1 for source in self._sources):
            raise UsageError(
                "RLlib would discount a row of several steps as if it were one. "
                "Use n_step=1, or windows."
            )
        if isinstance(samples, Mix) and (samples._padded or any(samples._absent)):
            raise UsageError(
                "RLlib would take an absent camera or padded actions for real. "
                "Mix transitions that have the same fields."
            )
        if not self._sources[0]._observed:
            raise UsageError("these transitions have no observations. Name them with `fields`.")

    def left_out(self) -> Array:
        """The indices of the transitions that get no row."""
        found, count = [np.zeros(0, np.int64)], len(self._samples)
        for start in range(0, count, _SCAN_STEPS):
            indices = np.arange(start, min(start + _SCAN_STEPS, count))
            found.append(indices[~self._outcomes(indices).is_usable])
        return np.concatenate(found)

    def gather(self, start: int, stop: int) -> dict[str, Any]:
        outcomes = self._outcomes(np.arange(start, stop))
        kept = np.flatnonzero(outcomes.is_usable)
        batch, first = self._samples._gather(start + kept, fresh), self._sources[0]
        columns = {
            "obs": _space(batch, first._observed),
            "new_obs": _space(batch, first._observed, "next/"),
            "masks/new_obs": outcomes.has_next[kept],
            "actions": _space(batch, first._actions),
            "rewards": batch.get("rewards"),
            "terminateds": outcomes.terminated[kept],
            "truncateds": outcomes.truncated[kept],
            "eps_id": batch["episode"] * len(self._sources) + batch.get("source", 0),
            "t": batch["step"],
            "source": batch.get("source"),
        }
        return {name: values for name, values in columns.items() if values is not None}

    def _outcomes(self, indices: Array) -> _Outcomes:
        mix = self._samples
        if not isinstance(mix, Mix):
            return _outcomes_of(self._sources[0], indices)
        owners = mix._ends.searchsorted(indices, side="right")
        flags = np.empty((len(_Outcomes._fields), len(indices)), bool)
        for number in np.unique(owners).tolist():
            own = mix._windows_of(number, indices[owners == number])
            flags[:, owners == number] = _outcomes_of(self._sources[number], own)
        return _Outcomes(*flags)


def _sources_of(samples: Samples) -> list[Any]:
    return samples._sources if isinstance(samples, Mix) else [samples]


def _outcomes_of(transitions: Transitions, indices: Array) -> _Outcomes:
    view, places = transitions._view, transitions._anchors.locate(indices)
    rows = (places.first_row + places.step)[:, None]
    every = np.ones(rows.shape, bool)
    terminated, truncated = (
        transitions._flags(name, places, rows, every)[:, 0] for name in ("terminated", "truncated")
    )
    is_last = places.step + 1 == places.length
    goes_on = transitions._valid(places, rows + 1, ~(is_last | truncated)[:, None])[:, 0]
    has_next = np.ones(len(indices), bool)
    for name in transitions._observed:
        if f"next/{name}" not in view.fields:
            has_final = transitions._has_final[name][view._episodes[places.position]]
            has_next &= goes_on | (is_last & has_final)
    is_valid = transitions._valid(places, rows, every)[:, 0]
    return _Outcomes(terminated, truncated, is_valid, has_next)


def _space(batch: Batch, names: list[str], prefix: str = "") -> Any:
    """One field as it is, and several as a dict in each row, as for a Dict space."""
    if len(names) < 2:
        return batch[prefix + names[0]] if names else None
    keys = [name.partition("/")[2] or name for name in names]
    keys = keys if len(set(keys)) == len(keys) else names
    steps = zip(*(batch[prefix + name] for name in names), strict=True)
    return object_rows([dict(zip(keys, values, strict=True)) for values in steps])
