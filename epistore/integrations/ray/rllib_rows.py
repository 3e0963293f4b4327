"""Transitions under the column names of RLlib's offline data.

RLlib knows no masks and would learn from the zeros behind a false one. So a step that is not valid
is left out, and so is one that lacks its next observation, unless it terminates the episode: then
nothing is bootstrapped from `new_obs`, and "masks/new_obs" says that it is zeros.
"""

from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import in_group
from epistore.core.rows import Array, object_rows
from epistore.sampling.keys import DIMS
from epistore.sampling.mix import MixSampler
from epistore.sampling.plan import Batch
from epistore.sampling.sampler import Draw, Sampler
from epistore.sampling.transitions import TransitionSampler

_SCAN_STEPS = 2**18


class _Outcomes(NamedTuple):
    """What the flags and masks say of some steps. No observation is read for it."""

    terminated: Array
    truncated: Array
    is_valid: Array
    has_next: Array

    @property
    def is_usable(self) -> Array:
        usable: Array = self.is_valid & (self.has_next | self.terminated)
        return usable


def holds_transitions(sampler: Sampler) -> bool:
    """Whether the samples are plain transitions.

    RLlib has no columns for agents, goals, next actions or what `map` may make.
    """
    return all(
        isinstance(source, TransitionSampler)
        and source.with_next == source.observed
        and not source.agents
        for source in _sources_of(sampler)
    )


class RllibRows:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._sources: list[TransitionSampler] = _sources_of(sampler)
        if any(source.n_step > 1 for source in self._sources):
            raise UsageError(
                "RLlib would discount a row of several steps as if it were one. "
                "Use n_step=1, or windows."
            )
        is_padded = any(in_group(key, DIMS) for key in sampler.layout)
        if is_padded or any(source.layout != self._sources[0].layout for source in self._sources):
            raise UsageError(
                "RLlib would take an absent camera or padded actions for real. "
                "Mix transitions that have the same fields."
            )
        if not self._sources[0].observed:
            raise UsageError("these transitions have no observations. Name them with `fields`.")

    def left_out(self) -> Array:
        """The indices of the transitions that get no row."""
        found, count = [np.zeros(0, np.int64)], len(self._sampler)
        for start in range(0, count, _SCAN_STEPS):
            indices = np.arange(start, min(start + _SCAN_STEPS, count))
            found.append(indices[~self._outcomes(indices).is_usable])
        return np.concatenate(found)

    def gather(self, start: int, stop: int) -> dict[str, Any]:
        outcomes = self._outcomes(np.arange(start, stop))
        kept = np.flatnonzero(outcomes.is_usable)
        batch, first = self._sampler.gather(Draw(start + kept)), self._sources[0]
        columns = {
            "obs": _space(batch, first.observed),
            "new_obs": _space(batch, first.observed, "next/"),
            "masks/new_obs": outcomes.has_next[kept],
            "actions": _space(batch, first.actions),
            "rewards": batch.get("rewards"),
            "terminateds": outcomes.terminated[kept],
            "truncateds": outcomes.truncated[kept],
            "eps_id": batch["episode"] * len(self._sources) + batch.get("source", 0),
            "t": batch["step"],
            "source": batch.get("source"),
        }
        return {name: values for name, values in columns.items() if values is not None}

    def _outcomes(self, indices: Array) -> _Outcomes:
        if not isinstance(self._sampler, MixSampler):
            return _outcomes_of(self._sources[0], indices)
        flags = np.empty((len(_Outcomes._fields), len(indices)), bool)
        for number, chosen, own in self._sampler.by_source(Draw(indices)):
            flags[:, chosen] = _outcomes_of(self._sources[number], own.indices)
        return _Outcomes(*flags)


def _sources_of(sampler: Sampler) -> list[Any]:
    return sampler.sources if isinstance(sampler, MixSampler) else [sampler]


def _outcomes_of(transitions: TransitionSampler, indices: Array) -> _Outcomes:
    rows = transitions.rows(indices)
    has_next = np.logical_and.reduce([transitions.has_next(n, rows) for n in transitions.observed])
    return _Outcomes(rows.terminated, rows.truncated, rows.valid(rows.first)[:, 0], has_next)


def _space(batch: Batch, names: list[str], prefix: str = "") -> Any:
    """One field as it is, and several as a dict in each row, as for a Dict space."""
    if len(names) < 2:
        return batch[prefix + names[0]] if names else None
    keys = [name.partition("/")[2] or name for name in names]
    keys = keys if len(set(keys)) == len(keys) else names
    steps = zip(*(batch[prefix + name] for name in names), strict=True)
    return object_rows([dict(zip(keys, values, strict=True)) for values in steps])
