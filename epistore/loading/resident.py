"""Keeping a small store on the device. Only row numbers and masks travel with each batch."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, Field
from epistore.core.rows import Array
from epistore.loading.buffers import fresh
from epistore.loading.items import Batch, blank
from epistore.loading.tensors import to_tensor
from epistore.sampling.computed import ComputedColumn, RowNumbers
from epistore.sampling.samples import Samples, rows_of
from epistore.sampling.transitions import Transitions
from epistore.sampling.windows import Windows


class Resident:
    def __init__(self, samples: Samples, device: Any) -> None:
        if not isinstance(samples, Windows | Transitions) or samples._is_customised:
            raise UsageError("resident=True takes the windows or transitions of one store.")
        self.numbers: Samples
        """The same samples, with row numbers in place of the fields that are on the device."""
        if isinstance(samples, Windows):
            self.numbers, tables = _number_windows(samples)
        else:
            self.numbers, tables = _number_transitions(samples)
        self._tables = {key: to_tensor(table).to(device) for key, table in tables.items()}

    def look_up(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {
            key: _rows(self._tables[key], value) if key in self._tables else value
            for key, value in batch.items()
        }


def _rows(table: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    # Filler holds -1 under some keys, and stands for row 0 under all.
    return table.index_select(0, numbers.reshape(-1).clamp(0)).reshape(
        numbers.shape + table.shape[1:]
    )


def _number_windows(windows: Windows) -> tuple[Samples, Batch]:
    """Each table is a field's every step, after a row 0 that holds its padding."""
    snapshot = windows._view._snapshot
    numbered = copy.copy(windows)
    numbered._windows, numbered._layout = dict(windows._windows), dict(windows._layout)
    columns, tables = dict(windows._columns), {}
    for name, window in windows._windows.items():
        if window.field.kind != "array":
            continue
        if isinstance(column := columns[name], ComputedColumn):
            table = column.values.astype(window.field.dtype)
        else:
            padding = np.zeros((1, *window.field.shape), window.field.dtype)
            table = np.concatenate(
                [padding, *(part.column(name).read() for part in snapshot.parts)]
            )
        table[0] = 0 if window.fill is None else window.fill
        tables[name], columns[name] = table, RowNumbers(snapshot)
        numbered._windows[name] = dataclasses.replace(window, field=COUNT, fill=None)
        numbered._layout[name] = Field(COUNT.dtype, window.offsets.shape)
    numbered._columns = columns
    return numbered, tables


def _number_transitions(transitions: Transitions) -> tuple[Samples, Batch]:
    """Transitions do not overlap as windows do, so all of them are simply kept."""
    if any(field.dtype.hasobject for field in transitions._layout.values()):
        raise UsageError("text cannot be kept on a device. Leave it out of `fields`.")
    tables = transitions._gather(np.arange(-1, len(transitions)).clip(0), fresh)
    blank({key: table[:1] for key, table in tables.items()})
    return _Numbers(transitions), tables


class _Numbers(Samples):
    """Under every key, the sample's own number counted from 1."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._layout = dict.fromkeys(samples._layout, COUNT)

    def __len__(self) -> int:
        return len(self._samples)

    def _fill(self, indices: Array, out: Batch, at: Array | None = None) -> None:
        for numbers in out.values():
            numbers[rows_of(at)] = indices + 1

    def _identity(self) -> bytes:
        return self._samples._identity()
