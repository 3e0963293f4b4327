"""The samples of one source in the layout of its mix: padded, and with its dimensions lined up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.sampling.keys import DIMS
from epistore.sampling.plan import Assignment, Batch, CallResult, FunctionCall, Plan
from epistore.sampling.sampler import Draw, Sampler, SamplerWrapper


class Placement(NamedTuple):
    """Where a source's values lie in a key of the mix, if that is larger or in another order."""

    first_step: int = 0
    dims: Sequence[int] | None = None
    """For each of the source's dimensions, which of the mix's it is. None if they stay put."""


class PlacedSampler(SamplerWrapper):
    def __init__(
        self,
        source: Sampler,
        layout: dict[str, Field],
        placements: Mapping[str, Placement],
        number: int,
    ) -> None:
        """`layout` is the mix's, and `number` is what the key "source" holds."""
        self.source, self.layout, self.placements, self.number = source, layout, placements, number
        self._within = {key: self._box(key) for key in placements}
        self.moved = [key for key, placement in placements.items() if placement.dims is not None]
        """The keys whose dimensions change their places."""
        added = (key for key in layout if key not in source.layout)
        self._constants = [Assignment(key, self._constant(key)) for key in added]
        self._constants += [entry for key in placements for entry in self._padding(key)]

    def plan(self, draw: Draw) -> Plan:
        own = self.source.plan(draw)
        size, _, *entries = own.only([key for key in own.layout if key not in self.moved])
        reads, writes = (
            [Assignment(key, source, at, self._within.get(key, ())) for key, source, at, _ in some]
            for some in entries
        )
        for key in self.moved:
            result = CallResult(FunctionCall(self._lined_up, own.only([key])), key)
            writes.append(Assignment(key, result, within=self._within[key]))
        return Plan(size, self.layout, reads, writes + self._constants)

    def own_values(self, key: str, values: Array) -> Array:
        """Cut a batch of one key in the mix's layout back to the source's shape and order."""
        values = values[:, *self._within.get(key, ())]
        return values[..., self._dims(key)] if key in self.moved else values

    def with_source(self, source: Sampler) -> Sampler:
        return PlacedSampler(source, self.layout, self.placements, self.number)

    def identity(self) -> bytes:
        return self.source.identity()

    def _lined_up(self, batch: Batch) -> Batch:
        ((key, values),) = batch.items()
        shape = (*values.shape[:-1], self.layout[key].shape[-1])
        lined_up = np.full(shape, _zero_of(self.layout[key]), values.dtype)
        lined_up[..., self._dims(key)] = values
        return {key: lined_up}

    def _dims(self, key: str) -> list[int]:
        dims = self.placements.get(key, Placement()).dims
        return list(range(self.source.layout[key].shape[-1]) if dims is None else dims)

    def _box(self, key: str) -> tuple[slice, ...]:
        """The slices of the mix's sample that the source fills. Moved dimensions take its width."""
        first_step, dims = self.placements[key]
        shape = self.source.layout[key].shape
        if dims is not None:
            shape = (*shape[:-1], self.layout[key].shape[-1])
        return slice(first_step, first_step + shape[0]), *(slice(0, size) for size in shape[1:])

    def _padding(self, key: str) -> list[Assignment]:
        """The writes that put zeros around the source's values."""
        field = self.layout[key]
        return [
            Assignment(key, _zero_of(field), within=(*[slice(None)] * axis, side))
            for axis, (own, size) in enumerate(zip(self._within[key], field.shape, strict=True))
            for side in (slice(0, own.start), slice(own.stop, size))
            if side.start < side.stop
        ]

    def _constant(self, key: str) -> Array | int:
        """The value of a key that the source lacks: its number, a mask of dimensions, or zeros."""
        if key.startswith(f"{DIMS}/"):
            dims = self._dims(key.removeprefix(f"{DIMS}/"))
            return np.isin(np.arange(self.layout[key].shape[-1]), dims)
        return self.number if key == "source" else 0


def _zero_of(field: Field) -> str | int:
    return "" if field.dtype.hasobject else 0
