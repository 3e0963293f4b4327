"""Windows of steps: vectorised index arithmetic, then one gather per field."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Literal

import numpy as np

from epistore.errors import UsageError
from epistore.fields import COUNT, FLAG, RESERVED, Field
from epistore.format.part import MASKS
from epistore.reading.column import Column
from epistore.reading.view import View
from epistore.rows import Array
from epistore.training.anchors import Anchors, Places
from epistore.training.computed import ComputedColumn, RowNumbers, attr_values, computed_fields
from epistore.training.items import Batch
from epistore.training.samples import Samples, rows_of
from epistore.training.window_spec import Offsets, Pad, resolve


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
        places = self._anchors.locate(indices)
        target = rows_of(at)
        for offsets, edge, names in self._groups:
            rows, inside = self._rows(places, offsets, edge)
            valid = inside
            if self._view._snapshot.has_masked_steps:
                valid = self._view._snapshot.take(MASKS, places.part, rows, inside)
            for name in names:
                self._fill_field(name, places.part, rows, None if edge else inside, out[name], at)
                out[f"{MASKS}/{name}"][target] = valid.reshape(-1, *offsets.shape)
        out["episode"][target] = places.position
        out["step"][target] = places.step
        for key, values in self._attrs.items():
            out[key][target] = values[places.position]

    def _rows(self, places: Places, offsets: Array, edge: bool) -> tuple[Array, Array]:
        """The row of each step within its part, and whether the step is inside its episode."""
        steps = places.step[:, None] + offsets.reshape(-1)
        # Seen as unsigned, a negative step is huge, so one comparison tests both ends.
        inside = steps.view(np.uint64) < places.length.view(np.uint64)[:, None]
        if self._align == "right":
            order = np.argsort(inside, axis=1, kind="stable")
            steps, inside = (np.take_along_axis(a, order, axis=1) for a in (steps, inside))
            first_real = np.take_along_axis(steps, inside.argmax(axis=1)[:, None], axis=1)
            steps = np.where(inside, steps, first_real)
        if edge:
            np.clip(steps, 0, places.length[:, None] - 1, out=steps)
        steps += places.first_row[:, None]
        return steps, inside

    def _fill_field(
        self, name: str, parts: Array, rows: Array, real: Array | None, out: Array, at: Array | None
    ) -> None:
        window, column = self._windows[name], self._columns[name]
        if window.offsets.ndim > 1:
            out = out.reshape(len(out), rows.shape[1], *out.shape[1 + window.offsets.ndim :])
        if isinstance(column, Column) and column.field != window.field:
            out[rows_of(at)] = self._view._snapshot.take(name, parts, rows, real)
        else:
            column.gather(parts, rows, real, out, at)
        if window.fill is not None and real is not None:
            windows, slots = np.nonzero(~real)
            out[windows if at is None else at[windows], slots] = window.fill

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
    def _groups(self) -> list[tuple[Array, bool, list[str]]]:
        """Fields with the same offsets and kind of padding share their index arithmetic."""
        groups: dict[object, tuple[Array, bool, list[str]]] = {}
        for name, window in self._windows.items():
            key = window.offsets.shape, window.offsets.tobytes(), window.edge
            groups.setdefault(key, (window.offsets, window.edge, []))[2].append(name)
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
