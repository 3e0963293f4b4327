"""Samples as a user's function changes them, a batch at a time."""

import dataclasses
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import Field
from epistore.core.indices import select_fields
from epistore.core.rows import Array, object_rows
from epistore.core.slots import all_or
from epistore.sampling import identity
from epistore.sampling.keys import GOAL_KEYS, camera_keys, field_of, goal_names, without_mask
from epistore.sampling.normalizer import Normalizer
from epistore.sampling.relative import Relative
from epistore.sampling.sampler import Batch, Draw, PartialBatch, Sampler, Wrapper, empty_batch

BatchFunction = Callable[[dict[str, Any]], Mapping[str, Any]]

# More than one, so that a result without an axis of samples cannot pass for one with it.
_TRIAL_SAMPLES = 3


class MappedSampler(Wrapper):
    """The function is first tried on a few samples, to learn the keys and shapes that it gives."""

    def __init__(
        self, source: Sampler, function: BatchFunction, fields: str | Iterable[str] | None
    ) -> None:
        if not callable(function):
            raise UsageError(f"map takes a function of a batch, not a {type(function).__name__}.")
        self.source, self.function = source, function
        self._fields = fields if fields is None or isinstance(fields, str) else list(fields)
        self._given = _given_keys(source.layout, self._fields)
        self._passed = [key for key in source.layout if key not in self._given]
        if isinstance(function, Relative):
            _refuse_after_normalizer(function, source)
            self.function = function.for_fields({key: source.layout[key] for key in self._given})
        self._made = self._try_function()
        self._types = {key: (field.dtype, field.shape) for key, field in self._made.items()}
        self._previous: MappedSampler | None = None
        """A map whose result needs no copy, since our own functions never change their input."""
        is_own = isinstance(function, Relative | Normalizer)
        if is_own and isinstance(source, MappedSampler) and source._made.keys() == set(self._given):  # noqa: SLF001
            self._previous = source
        both = source.layout | self._made
        self.layout = {k: f for k, f in both.items() if k in self._made or k in self._passed}

    def fill(self, draw: Draw, out: Batch, at: Array | None = None) -> None:
        passed = {key: out[key] for key in self._passed if key in out}
        if wanted := [key for key in self._made if key in out]:
            made, target = self._make(draw, passed, len(out[wanted[0]]), at), all_or(at)
            for key in wanted:
                out[key][target] = made[key]
        elif passed:
            self.source.fill(draw, PartialBatch(self.source.layout, passed), at)

    def _make(self, draw: Draw, passed: Batch, rows: int, at: Array | None) -> Batch:
        """Fill the arrays in `passed`, of so many rows, and return the function's result."""
        if self._previous is not None:
            given = self._previous._make(draw, passed, rows, at)
        else:
            given = empty_batch(self.source.layout, self._given, rows)
            self.source.fill(draw, PartialBatch(self.source.layout, passed | given), at)
            if at is not None:
                given = {key: values.take(at, axis=0) for key, values in given.items()}
        made = self._call(given)
        found = {key: (values.dtype, values.shape[1:]) for key, values in made.items()}
        if found != self._types:
            key = next(k for k in found | self._types if found.get(k) != self._types.get(k))
            now = Field(*found[key]) if key in found else None
            raise UsageError(
                f"the function of map gave {key!r} as {now}, after {self._made.get(key)} at "
                "first. Keys, dtypes and shapes must not vary by batch."
            )
        return made

    def around(self, source: Sampler) -> Sampler:
        return MappedSampler(source, self.function, self._fields)

    def identity(self) -> bytes:
        return self.source.identity() + identity.of_keys(self.layout)

    def __getstate__(self) -> dict[str, Any]:
        """By cloudpickle, so that a lambda reaches workers that are not forked."""
        return vars(self) | {"function": cloudpickle.dumps(self.function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=pickle.loads(state["function"]))

    def _try_function(self) -> dict[str, Field]:
        count = _TRIAL_SAMPLES if len(self.source) else 0
        draw = Draw(np.arange(count) * len(self.source) // _TRIAL_SAMPLES)
        given = self.source.gather_only(draw, self._given)
        keeps_order, made = isinstance(self.function, Relative | Normalizer), {}
        for key, values in self._call(dict(given)).items():
            if key in self._passed:
                raise UsageError(
                    f"the function of map returned {key!r}, which it was not given. "
                    "Name it in `fields`, or return it under another key."
                )
            made[key] = Field(values.dtype, values.shape[1:])
            # Any other function may have moved dimensions, and their names would then mislead.
            if key in given and (keeps_order or values is given[key]):
                made[key] = dataclasses.replace(made[key], names=self.source.layout[key].names)
        return made

    def _call(self, given: Batch) -> Batch:
        count, result = len(given[self._given[0]]), self.function(given)
        if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
            raise UsageError(
                f"the function of map must return a dict of arrays, not a {type(result).__name__}."
            )
        made = {key: _as_array(values) for key, values in result.items()}
        for key, values in made.items():
            if values.shape[:1] != (count,):
                raise UsageError(
                    f"the function of map gave {key!r} the shape {values.shape} for a batch of "
                    f"{count}. It must return one row for each sample."
                )
        return made


def _given_keys(layout: Mapping[str, Field], fields: str | list[str] | None) -> list[str]:
    """A field comes under all of its keys. Else a normaliser would scale it but not its goal."""
    if fields is None:
        cameras = camera_keys(layout)
        given = [key for key in layout if key not in cameras]
    else:
        goals, named = goal_names(layout), set(select_fields(fields, layout))
        named |= {key for key in layout if field_of(key, goals) in named}
        used = {key.partition("/")[0] for key in named}.intersection(goals)
        named |= {f"{goal}/{own}" for goal in used for own in GOAL_KEYS}
        given = [key for key in layout if key in named or without_mask(key) in named]
    if not given:
        raise UsageError("the function of map would be given no field. Name some in `fields`.")
    return given


def _as_array(values: Any) -> Array:
    """Text becomes objects, since NumPy's own strings have a width that varies by batch."""
    try:
        array = np.asarray(values)
    except ValueError:  # rows of several lengths
        return object_rows(list(values))
    return np.array(values, object) if array.dtype.kind in "SUT" else array


def _refuse_after_normalizer(relative: Relative, source: Sampler) -> None:
    while isinstance(source, MappedSampler):
        if isinstance(source.function, Normalizer):
            for name in (name for name in relative if name in source.function):
                raise UsageError(
                    f"{name!r} is normalised already, so a difference would mix two scales. "
                    "Map the Relative first, and fit the normaliser on its result."
                )
        source = source.source
