"""Keeping a small dataset on the device. Only row numbers and masks travel with each batch.

Each key that is kept has a table on the device. Row 0 of a table is padding.
"""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, Field
from epistore.core.rows import Array
from epistore.core.slots import all_or
from epistore.loading.devices import move
from epistore.loading.tensors import to_tensor
from epistore.sampling.computed import StepNumbers
from epistore.sampling.sampler import Batch, Draw, Need, Sampler
from epistore.sampling.transitions import TransitionSampler
from epistore.sampling.window_spec import FieldWindow
from epistore.sampling.windows import WindowSampler

# torch cannot index tensors of these types, so their bits are looked up as signed integers.
_AS_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def check_resident(sampler: Sampler | None) -> None:
    if not isinstance(sampler, WindowSampler | TransitionSampler):
        raise UsageError(
            "resident=True takes the plain windows or transitions of one store: no mix, goals, "
            "map or rename. Change batches on the device with transform= instead."
        )
    has_text = any(field.dtype.hasobject for field in sampler.layout.values())
    if has_text and isinstance(sampler, TransitionSampler):
        raise UsageError("text cannot be kept on a device. Leave it out of `fields`.")


class Resident:
    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        self.sampler: Sampler
        """The same samples, with row numbers in place of the values that are on the device."""
        if isinstance(sampler, WindowSampler):
            self.sampler, tables = _number_steps(sampler)
        else:
            self.sampler, tables = _SampleNumbers(sampler), _all_samples(sampler)
        self._tables = {key: move(key, to_tensor(table), device) for key, table in tables.items()}

    def look_up(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {
            key: _rows(self._tables[key], value) if key in self._tables else value
            for key, value in batch.items()
        }


def _rows(table: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    # A filler batch has -1 for "episode" and "step", and row 0 of their tables holds just that.
    index = numbers.reshape(-1).clamp(0)
    rows = table.view(_AS_SIGNED.get(table.dtype, table.dtype)).index_select(0, index)
    return rows.view(table.dtype).reshape(numbers.shape + table.shape[1:])


def _number_steps(windows: WindowSampler) -> tuple[Sampler, Batch]:
    """Windows overlap, so their tables hold each step of the view once."""
    numbers, numbered = StepNumbers(windows.episodes), copy.copy(windows)
    kept = {name: w for name, w in windows.windows.items() if w.field.kind == "array"}
    numbered.windows = {
        name: dataclasses.replace(w, field=COUNT, fill=None) if name in kept else w
        for name, w in windows.windows.items()
    }
    numbered.layout = windows.layout | {n: Field(COUNT.dtype, kept[n].offsets.shape) for n in kept}
    numbered.values = windows.values | dict.fromkeys(kept, numbers)
    single = {n: FieldWindow(w.field, np.zeros(1, int), False, None) for n, w in kept.items()}
    steps = _all_samples(WindowSampler(numbers.episodes, single, slice(None), True, "left", ()))
    for name, window in kept.items():
        steps[name][0] = 0 if window.fill is None else window.fill
    return numbered, {name: steps[name][:, 0] for name in kept}


def _all_samples(sampler: Sampler) -> Batch:
    count = len(sampler)
    tables = {key: np.zeros((1 + count, *f.shape), f.dtype) for key, f in sampler.layout.items()}
    tables["episode"][0] = tables["step"][0] = -1
    if count:
        sampler.fill(Draw(np.arange(count)), {key: table[1:] for key, table in tables.items()})
    return tables


class _SampleNumbers(Sampler):
    """Under every key, the sample's own row of the tables."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.layout = dict.fromkeys(sampler.layout, COUNT)

    def __len__(self) -> int:
        return len(self._sampler)

    def fill(self, draw: Draw, out: Batch, at: Array | None = None) -> None:
        for numbers in out.values():
            numbers[all_or(at)] = draw.indices + 1

    def needs(self, draw: Draw) -> Iterator[Need]:
        return iter(())

    def episode_ends(self) -> Array:
        return self._sampler.episode_ends()

    def identity(self) -> bytes:
        return self._sampler.identity()
