"""Windows of steps: vectorised index arithmetic, then one gather per field."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Literal

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, RESERVED, Field
from epistore.core.rows import Array
from epistore.format.part import MASKS
from epistore.loading.items import Batch
from epistore.reading.column import Column
from epistore.reading.view import View
from epistore.sampling.anchors import Anchors
from epistore.sampling.computed import ComputedColumn, RowNumbers, attr_values, computed_fields
from epistore.sampling.samples import Samples, rows_of
from epistore.sampling.steps import Pattern, Steps
from epistore.sampling.window_spec import Offsets, Pad, resolve


class Windows(Samples):
    """One window per anchor step, ordered by episode and then by step. See `Store.windows`."""

    def __init__(
        self,
        store: View,
        offsets: Offsets | Mapping[str, Offsets],
        fields: str | Iterable[str] | None = None,
        pad: Pad | Mapping[str, Pad] | None = "zeros",
        anchors: slice = slice(None),
        align: Literal["left", "right"] = "left",
        attrs: str | Iterable[str] = (),
    ) -> None:
        if align not in ("left", "right"):
            raise UsageError(f'align takes "left" or "right", not {align!r}.')
        self._view = store
        self._windows = resolve(
            store.fields, computed_fields(store._snapshot), offsets, fields, pad
        )
        self._chosen = anchors
        self._is_padded = pad is not None
        self._align = align
        self._attr_keys = (attrs,) if isinstance(attrs, str) else tuple(attrs)
        self._layout = {}
        for name, window in self._windows.items():
            field, shape = window.field, window.offsets.shape
            self._layout[name] = Field(field.array_dtype, shape + field.array_shape)
            self._layout[f"{MASKS}/{name}"] = Field(FLAG.dtype, shape)
        self._layout |= {"episode": COUNT, "step": COUNT}
        for key, values in self._attrs.items():
            if key in self._layout or key in RESERVED:
                raise UsageError(f"the attr {key!r} cannot be served: a batch has its own {key!r}.")
            self._layout[key] = Field(values.dtype)
        self._count = self._anchors.count

    def __len__(self) -> int:
        return self._count

    def _fill(self, indices: Array, out: Batch, at: Array | None = None) -> None:
        places, snapshot, target = self._anchors.locate(indices), self._view._snapshot, rows_of(at)
        for pattern, names in self._groups:
            steps = Steps(places, pattern, at)
            valid = steps.inside
            if snapshot.has_masked_steps:
                valid = snapshot.take(MASKS, places.part, steps.rows, valid)
            for name in names:
                self._fill_field(name, steps, out[name], at)
                masks = out[f"{MASKS}/{name}"]
                masks[target] = valid.reshape(-1, *masks.shape[1:])
        out["episode"][target] = places.position
        out["step"][target] = places.step
        for key, values in self._attrs.items():
            out[key][target] = values[places.position]

    def _fill_field(self, name: str, steps: Steps, out: Array, at: Array | None) -> None:
        window, column, parts = self._windows[name], self._columns[name], steps.places.part
        if window.offsets.ndim > 1:
            out = out.reshape(len(out), window.offsets.size, *out.shape[1 + window.offsets.ndim :])
        real = steps.inside if steps.has_padding and not window.edge else None
        fill = window.fill
        if not isinstance(column, Column):
            column.gather(parts, steps.rows, real, out, at)
        elif column.field != window.field:
            out[rows_of(at)] = self._view._snapshot.take(name, parts, steps.rows, real)
        elif not (steps.pattern.is_run and column.gather_runs(parts, steps.starts, out, at)):
            column.gather(parts, steps.rows, real, out, at)
        elif window.edge and steps.has_padding:
            fill = self._view._snapshot.take(name, *steps.edges)[:, 0]
        elif fill is None:
            fill = 0
        if fill is not None and steps.has_padding:
            out[steps.padding] = fill

    def _identity(self) -> bytes:
        spec = [
            (name, w.offsets.tolist(), w.edge, str(w.fill)) for name, w in self._windows.items()
        ]
        return repr((spec, self._align)).encode() + self._anchors.identity(self._windows)

    @cached_property
    def _anchors(self) -> Anchors:
        if self._is_padded:
            return Anchors(self._view, self._chosen)
        offsets = np.concatenate([window.offsets.reshape(-1) for window in self._windows.values()])
        return Anchors(self._view, self._chosen, -int(offsets.min()), int(offsets.max()))

    @cached_property
    def _groups(self) -> list[tuple[Pattern, list[str]]]:
        """Fields with the same offsets share their index arithmetic."""
        groups: dict[object, tuple[Pattern, list[str]]] = {}
        for name, window in self._windows.items():
            pattern = Pattern(window.offsets.reshape(-1), self._align == "right")
            groups.setdefault(window.offsets.tobytes(), (pattern, []))[1].append(name)
        return list(groups.values())

    @cached_property
    def _columns(self) -> dict[str, Column | RowNumbers]:
        snapshot = self._view._snapshot
        return {
            name: snapshot.column(name)
            if name in snapshot.fields
            else ComputedColumn(name, snapshot)
            for name in self._windows
        }

    @cached_property
    def _attrs(self) -> dict[str, Array]:
        return {key: attr_values(self._view, key) for key in self._attr_keys}
