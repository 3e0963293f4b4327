"""Samples as a user's function changes them, a batch at a time."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import Field
from epistore.core.indices import select_fields
from epistore.core.rows import Array, object_rows
from epistore.sampling import identity
from epistore.sampling.keys import GOAL_KEYS, camera_keys, field_of, goal_names, without_mask
from epistore.sampling.normalizer import Normalizer
from epistore.sampling.plan import Assignment, Batch, CallResult, FunctionCall, Plan
from epistore.sampling.relative import Relative
from epistore.sampling.sampler import Draw, Sampler, SamplerWrapper

BatchFunction = Callable[[dict[str, Any]], Mapping[str, Any]]

# More than one, so that a result without an axis of samples cannot pass for one with it.
_TRIAL_SAMPLES = 3


class MappedSampler(SamplerWrapper):
    """The sampler of `map`. `given` lists the keys that the function gets, `made` what it returns.

    The function is first tried on a few samples, to learn the keys and shapes that it gives.
    """

    def __init__(
        self,
        source: Sampler,
        function: BatchFunction,
        fields: str | Iterable[str] | None,
        made: dict[str, Field] | None = None,
    ) -> None:
        """`made` is what the function returns, if that is known from an earlier trial."""
        if not callable(function):
            raise UsageError(f"map takes a function of a batch, not a {type(function).__name__}.")
        self.source, self.function = source, function
        self._fields = fields if fields is None or isinstance(fields, str) else list(fields)
        self.given = _given_keys(source.layout, self._fields)
        self._untouched = [key for key in source.layout if key not in self.given]
        if isinstance(function, Relative):
            _refuse_after_normalizer(function, source)
            self.function = function.for_fields({key: source.layout[key] for key in self.given})
        self.made = self._try_function() if made is None else made
        self._types = {key: (field.dtype, field.shape) for key, field in self.made.items()}
        is_built_in = isinstance(function, Relative | Normalizer)
        follows_map = isinstance(source, MappedSampler) and source.made.keys() == set(self.given)
        self._is_chained = is_built_in and follows_map
        """Whether the function gets the previous map's result without a copy. That is safe for
        `Relative` and `Normalizer`, which never change their input."""
        both = source.layout | self.made
        self.layout = {k: f for k, f in both.items() if k in self.made or k in self._untouched}

    def plan(self, draw: Draw) -> Plan:
        whole = self.source.plan(draw)
        given = whole.only(self.given)
        if self._is_chained:
            before: FunctionCall = given.writes[0].source.call
            call = FunctionCall(
                lambda batch: self._checked_call(before.function(batch)), before.plan
            )
        else:
            call = FunctionCall(self._checked_call, given)
        size, _, reads, writes = whole.only(self._untouched)
        writes += [Assignment(key, CallResult(call, key)) for key in self.made]
        return Plan(size, self.layout, reads, writes)

    def _checked_call(self, given: Batch) -> Batch:
        """Call the function, and check that it gives what it gave in the trial."""
        if not len(given[self.given[0]]):
            return {key: np.empty((0, *f.shape), f.dtype) for key, f in self.made.items()}
        made = self.call(given)
        found = {key: (values.dtype, values.shape[1:]) for key, values in made.items()}
        if found != self._types:
            key = next(k for k in found | self._types if found.get(k) != self._types.get(k))
            now = Field(*found[key]) if key in found else None
            raise UsageError(
                f"the function of map gave {key!r} as {now}, after {self.made.get(key)} at "
                "first. Keys, dtypes and shapes must not vary by batch."
            )
        return made

    def with_source(self, source: Sampler) -> Sampler:
        return MappedSampler(source, self.function, self._fields)

    def identity(self) -> bytes:
        return self.source.identity() + identity.of_keys(self.layout.keys() - self.implied_keys())

    def __getstate__(self) -> dict[str, Any]:
        """The function goes by cloudpickle, so that a lambda reaches workers that are spawned."""
        import cloudpickle  # type: ignore[import-untyped]

        return vars(self) | {"function": cloudpickle.dumps(self.function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=pickle.loads(state["function"]))

    def trial_batch(self, count: int) -> Batch:
        """What the function is given, for samples from all over the source."""
        indices = np.arange(count if len(self.source) else 0) * len(self.source) // count
        return self.source.gather_only(Draw(indices), self.given)

    def _try_function(self) -> dict[str, Field]:
        given = self.trial_batch(_TRIAL_SAMPLES)
        keeps_order, made = isinstance(self.function, Relative | Normalizer), {}
        for key, values in self.call(dict(given)).items():
            if key in self._untouched:
                raise UsageError(
                    f"the function of map returned {key!r}, which it was not given. "
                    "Name it in `fields`, or return it under another key."
                )
            # Any other function may have moved dimensions, and their names would then mislead.
            keeps_names = key in given and (keeps_order or values is given[key])
            names = self.source.layout[key].names if keeps_names else None
            shape = values.shape[1:]
            made[key] = Field(values.dtype, shape, names=names, offsets=self._offsets(key, shape))
        return made

    def _offsets(self, key: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The offsets of a returned key: those it had, or if it is new, those of keys as long."""
        is_new = key not in self.given
        fields = (self.source.layout[name] for name in (self.given if is_new else [key]))
        offsets = {f.offsets for f in fields if f.offsets and f.shape[:1] == shape[:1]}
        return offsets.pop() if len(offsets) == 1 and (len(shape) > 1 or not is_new) else None

    def call(self, given: Batch) -> Batch:
        """The function's result as arrays, each with one row per sample."""
        count, result = len(given[self.given[0]]), self.function(given)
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
    """The keys that a function of `map` gets.

    A named field comes with its masks, next values and goals. Otherwise a normaliser would scale a
    field and not its goal.
    """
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
