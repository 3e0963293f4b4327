"""A plan says what a batch will hold. It is plain data, and has none of the batch's memory.

So a loader can plan far ahead, to learn which rows it will need, and carry the same plan out later.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.core.slots import FieldValues, Read, Slots, positions_in
from epistore.sampling.episodes import Episodes

Batch = dict[str, Array]
Allocate = Callable[[str, tuple[int, ...], np.dtype[Any]], Array]
"""Gives an uninitialised array for a key of the batch."""


def fresh(key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The `Allocate` that reuses no memory."""
    return np.empty(shape, dtype)


class StoredRows(NamedTuple):
    """Some rows of the field `name`, still to be read."""

    episodes: Episodes
    name: str
    slots: Slots
    fill: Any = None
    """The value of padding, if it is not zero."""
    is_near_anchor: bool = True
    """Whether neighbouring samples want much the same rows, so that a shuffle buffer helps.
    False for goals and final observations."""
    replacement: FieldValues | None = None
    """What to read in place of the field. `resident=True` reads row numbers this way."""

    @property
    def values(self) -> FieldValues:
        return self.replacement or self.episodes.values(self.name)


@dataclass(frozen=True, eq=False)
class FunctionCall:
    """A function of a batch, such as that of `map`, and the plan of the batch that it gets."""

    function: Callable[[Batch], Batch]
    plan: "Plan"


class CallResult(NamedTuple):
    """One key of the dict that a `FunctionCall` will return."""

    call: FunctionCall
    key: str


class Assignment(NamedTuple):
    """`batch[key][:, *within][at] = source`: `at` picks samples, and `within` a part of each."""

    key: str
    source: Any
    at: Array | None = None
    within: tuple[slice, ...] = ()


class Plan(NamedTuple):
    """How to fill each key of a batch of `size` samples.

    A plan of no samples still has every assignment, so it shows which fields a sampler reads.
    """

    size: int
    layout: Mapping[str, Field]
    reads: list[Assignment]
    """Their sources are `StoredRows`. No two overlap, so they can be done in any order."""
    writes: list[Assignment]
    """Done in order, after the reads. A source is a value, a `CallResult`, or `StoredRows`, whose
    padding leaves the batch as it is."""

    def only(self, keys: Collection[str]) -> "Plan":
        reads, writes = ([e for e in some if e.key in keys] for some in (self.reads, self.writes))
        return Plan(self.size, {key: self.layout[key] for key in keys}, reads, writes)

    def rows(self, at: Array | None = None) -> Iterator[tuple[StoredRows, Array | None]]:
        """All rows that it or its calls read, each with the samples they are for (None for all)."""
        calls = {}
        for _, source, own, _ in (*self.reads, *self.writes):
            if isinstance(source, StoredRows):
                yield source, at if own is None else positions_in(at, own)
            elif isinstance(source, CallResult):
                calls[source.call] = at if own is None else positions_in(at, own)
        for call, samples in calls.items():
            yield from call.plan.rows(samples)


class PendingBatch:
    """A batch whose arrays are allocated, and whose plan is still to be carried out.

    The shuffle buffer and the decoding processes remove from `reads` what they do themselves. Once
    they are done, `finish` does all that is left.
    """

    def __init__(self, plan: Plan, allocate: Allocate = fresh) -> None:
        self.reads: dict[FieldValues, list[Read]] = {}
        self._writes: list[tuple[Array, Any, Any]] = []
        self._call_inputs: dict[FunctionCall, Batch] = {}
        self._batch = self._lay_out(plan, allocate, "")

    def finish(self) -> Batch:
        for values, reads in self.reads.items():
            values.gather(*reads)
        results: dict[FunctionCall, Batch] = {}
        for out, index, source in self._writes:
            if type(source) is CallResult:
                if source.call not in results:
                    results[source.call] = source.call.function(self._call_inputs[source.call])
                source = results[source.call][source.key]
            out[index] = source
        return self._batch

    def _lay_out(self, plan: Plan, allocate: Allocate, prefix: str) -> Batch:
        """Allocate a plan's arrays, and queue its reads and writes.

        The inputs of a call are allocated under a `prefix`, to tell them from the batch's own keys.
        """
        batch = {
            key: allocate(prefix + key, (plan.size, *field.shape), field.dtype)
            for key, field in plan.layout.items()
        }
        for key, rows, at, within in plan.reads:
            self._add_read(rows, batch[key][:, *within] if within else batch[key], at)
        for key, source, at, within in plan.writes:
            out = batch[key][:, *within] if within else batch[key]
            if type(source) is StoredRows:
                self._add_overwrite(source, out, at)
                continue
            if type(source) is CallResult and source.call not in self._call_inputs:
                given = self._lay_out(source.call.plan, allocate, f"{prefix}{key}:")
                self._call_inputs[source.call] = given
            self._writes.append((out, ... if at is None else at, source))
        return batch

    def _add_read(self, rows: StoredRows, out: Array, at: Array | None) -> None:
        slots, values = rows.slots, rows.values
        if len(slots):
            if out.ndim != 2 + len(shape := values.field.array_shape):  # not one axis of slots
                out = out.reshape(len(out), slots.width, *shape)
            self.reads.setdefault(values, []).append(Read(slots, out, at))
            if rows.fill is not None and slots.real is not None:
                samples, padded = np.nonzero(~slots.real)
                self._writes.append((out, (positions_in(at, samples), padded), rows.fill))

    def _add_overwrite(self, rows: StoredRows, out: Array, at: Array | None) -> None:
        """Queue a read of the real slots alone, and a write of them over what `out` will hold."""
        if len(rows.slots):
            keys, shape = rows.slots.keys(), rows.values.field.array_shape
            samples, slots = np.nonzero(keys >= 0)
            found = np.empty((len(samples), *shape), out.dtype)
            self._add_read(rows._replace(slots=Slots.of_keys(keys[samples, slots])), found, None)
            out = out.reshape(len(out), rows.slots.width, *shape)
            self._writes.append((out, (positions_in(at, samples), slots), found))
