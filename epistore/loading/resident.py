"""Keeping a small dataset on the device. Only row numbers and masks travel with each batch.

The stored fields lie there in tables, one for each type of step. Whatever a function of `map` is
given is gathered on the host as usual, since that is where the function runs.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from epistore.core.fields import COUNT, FINAL, Field
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.core.slots import Read, Slots, positions_or_all
from epistore.loading.devices import move
from epistore.loading.tensors import to_tensor
from epistore.reading.row_table import RowTable
from epistore.sampling.episodes import Episodes
from epistore.sampling.plan import Allocate, Assignment, Plan, StoredRows
from epistore.sampling.sampler import NO_SAMPLES, Sampler

# torch cannot index tensors of these types, so their bits are looked up as signed integers.
_AS_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(eq=False)
class _FieldRange:
    """The range of a resident table that holds one field of a view.

    It is also the `FieldValues` that stand in for that field in a plan, and give row numbers.
    """

    rows: StoredRows
    first_keys: Array
    """The key (see `Slots.keys`) of each episode's first row, in ascending order."""
    bounds: Array
    """Where each of those episodes starts in the table, and where the last one ends."""

    field = COUNT

    def gather(self, *reads: Read) -> None:
        """Write each row's number in the table, in place of its value."""
        for slots, out, at in reads:
            keys = slots.keys()
            episodes = self.first_keys.searchsorted(keys, side="right") - 1
            numbers = self.bounds[episodes] + keys - self.first_keys[episodes]
            out[positions_or_all(at)] = np.where(keys < 0, 0, numbers)

    def read_into(self, table: RowTable) -> None:
        """Read the whole field from the store into its range of the table."""
        values, (first, end) = self.rows.values, self.bounds[[0, -1]].tolist()
        own = table.rows[:, None, *map(slice, values.field.shape)]
        stride = max(1, BLOCK_BYTES // max(32, values.field.step_bytes))
        for start in range(first, end, stride):
            numbers = np.arange(start, min(start + stride, end))
            episodes = self.bounds.searchsorted(numbers, side="right") - 1
            keys = self.first_keys[episodes] + numbers - self.bounds[episodes]
            values.gather(Read(Slots.of_keys(keys, are_kept=True), own[start : start + len(keys)]))


class ResidentTables:
    """The tables on the device. `numbered` turns a plan into row numbers, `look_up` into values."""

    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        plan = sampler.plan(NO_SAMPLES)
        # In a mix, one source may store what another computes. Such a key is made on the host.
        made = {key for key, source, _, _ in plan.writes if not _is_in_table(source)}
        self._step_types: dict[str, Field] = {}
        """For each key that is kept, the type of one step as it is served."""
        self._ranges: dict[tuple[Field, Episodes, str], _FieldRange] = {}
        self._fill_rows: dict[tuple[str, Episodes, int], int] = {}
        """For a pad other than zero, the row that holds it: by key, view and the pad's `id`."""
        counts: defaultdict[Field, int] = defaultdict(lambda: 1)
        fills = []
        for key, rows, _, _ in (*plan.reads, *plan.writes):
            if (
                isinstance(rows, StoredRows)
                and rows.values.field.kind == "array"
                and key not in made
            ):
                whole, axes = plan.layout[key], len(rows.values.field.shape)
                step = self._step_types[key] = Field(
                    whole.dtype, whole.shape[len(whole.shape) - axes :]
                )
                if (which := (step, rows.episodes, rows.name)) not in self._ranges:
                    self._ranges[which] = _range_of(rows, counts[step])
                    counts[step] = int(self._ranges[which].bounds[-1])
                if rows.fill is not None:
                    self._fill_rows[key, rows.episodes, id(rows.fill)] = counts[step]
                    fills.append((step, counts[step], rows))
                    counts[step] += 1
        tables = {step: RowTable(step, count) for step, count in counts.items()}
        for (step, _, _), field_range in self._ranges.items():
            field_range.read_into(tables[step])
        for step, number, rows in fills:
            own = tuple(map(slice, rows.values.field.shape))
            tables[step].rows[number : number + 1][:, *own] = rows.fill
        names = {step: key for key, step in self._step_types.items()}
        self._tables = {s: move(names[s], to_tensor(t.rows), device) for s, t in tables.items()}
        self._layout = dict(plan.layout)
        for key, step in self._step_types.items():
            shape = plan.layout[key].shape
            self._layout[key] = Field(COUNT.dtype, shape[: len(shape) - len(step.shape)])

    def numbered(self, plan: Plan) -> Plan:
        """The same plan, with row numbers in place of the values that are on the device."""
        reads, writes = (
            [
                self._numbered(entry) if entry.key in self._step_types else entry
                for entry in entries
                if entry.key not in self._step_types or isinstance(entry.source, StoredRows)
            ]
            for entries in (plan.reads, plan.writes)
        )
        return Plan(plan.size, self._layout, reads, writes)

    def allocate(self, allocate: Allocate, key: str, shape: tuple[int, ...], dtype: Any) -> Array:
        """Row numbers start as 0, the row of zeros, since nothing is written where a mix pads."""
        return np.zeros(shape, dtype) if key in self._step_types else allocate(key, shape, dtype)

    def look_up(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Replace a delivered batch's row numbers by the rows, on the device."""
        for key, step in self._step_types.items():
            table, numbers = self._tables[step], batch[key]
            signed = table.view(_AS_SIGNED.get(table.dtype, table.dtype))
            rows = signed.index_select(0, numbers.reshape(-1)).view(table.dtype)
            batch[key] = rows.reshape(numbers.shape + table.shape[1:])
        return batch

    def _numbered(self, entry: Assignment) -> Assignment:
        key, rows, at, within = entry
        field_range = self._ranges[self._step_types[key], rows.episodes, rows.name]
        fill = self._fill_rows.get((key, rows.episodes, id(rows.fill)))
        numbers = rows._replace(fill=fill, replacement=field_range)
        return Assignment(key, numbers, at, within[: len(self._layout[key].shape)])


def _is_in_table(source: object) -> bool:
    """Whether a table can serve this source: stored rows, or the zeros that a mix pads with."""
    return isinstance(source, StoredRows) or (type(source) is int and source == 0)


def _range_of(rows: StoredRows, start: int) -> _FieldRange:
    """A field's range from row `start` on. An episode that the view repeats is in it once."""
    episodes, field = rows.episodes, rows.name.removeprefix(f"{FINAL}/")
    if field == rows.name:
        parts, first_rows = episodes.locations(slice(None))
        firsts, lengths = Slots(parts, first_rows[:, None]), episodes.lengths
    else:
        firsts = episodes.final_slots(np.flatnonzero(episodes.has_final(field)))
        lengths = np.ones(len(firsts), np.int64)
    first_keys, distinct = np.unique(firsts.keys(), return_index=True)
    return _FieldRange(rows, first_keys, np.cumsum([start, *lengths[distinct].tolist()]))
