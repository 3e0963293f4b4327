"""Scaling fields by their statistics, in training and on the robot."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from epistore.core.errors import UnknownFieldError, UsageError, suggest
from epistore.core.fields import RESERVED, Field, is_bfloat16
from epistore.core.indices import select_fields
from epistore.core.rows import Array, to_numpy
from epistore.sampling.keys import DIMS, field_of, goal_names, without_mask
from epistore.sampling.saving import JsonSavable

# The statistics that each method maps to -1 and 1.
_RANGES = {"minmax": ("min", "max"), "quantile": ("q01", "q99")}
_METHODS = ("zscore", *_RANGES)
# float64 values may have been float32 once, and carry its rounding. A wider range never is that.
_MAX_ROUNDING = 1e-4


class StoreWithStats(Protocol):
    """A store or a view."""

    @property
    def fields(self) -> Mapping[str, Field]: ...

    def stats(self, field: str) -> dict[str, Array]: ...


@runtime_checkable
class DatasetWithStats(Protocol):
    """Windows, sequences, transitions or a mix. `rename` is here to tell them from a store."""

    def __getitem__(self, index: Any) -> dict[str, Any]: ...

    def rename(self, names: Mapping[str, str]) -> "DatasetWithStats": ...

    def stats(self, field: str, per_offset: bool = False) -> dict[str, Array]: ...


class Normalizer(JsonSavable):
    """Scales fields by their statistics: each value becomes `(value - center) / scale`.

    `Normalizer.fit` and `Normalizer.load` make one. Call it with a dict of NumPy arrays or of
    tensors on any device, or give it to `Windows.map`. It also scales a field's `next/` values and
    goals. Padding is scaled like any value, so use the masks. `field in normalizer` says whether it
    knows a field.

    Examples:
        >>> normalize = epistore.Normalizer.fit(store, {"actions": "minmax"})
        >>> stats = store.windows({"actions": 1}).map(normalize).stats("actions")
        >>> stats["min"].round(3).tolist(), stats["max"].round(3).tolist()
        ([-1.0, -1.0], [1.0, 1.0])
    """

    def __init__(self, fields: Mapping[str, Mapping[str, Any]]) -> None:
        """`fields` has each field's "center", "scale" and, if it is clipped, "clip"."""
        self._fields: dict[str, tuple[Array, Array]] = {}
        self._clipped = {name for name, entry in fields.items() if entry.get("clip")}
        self._tensors: dict[object, Any] = {}
        for name, entry in fields.items():
            center, scale = (np.array(entry[key], np.float64) for key in ("center", "scale"))
            if center.shape != scale.shape or not np.isfinite([center, scale]).all() or 0 in scale:
                raise UsageError(
                    f"{name!r} needs a finite center and a scale other than 0 in each dimension. "
                    "Look for infinite values in the data."
                )
            self._fields[name] = center, scale

    @classmethod
    def fit(
        cls,
        store: StoreWithStats | DatasetWithStats,
        methods: Mapping[str, str],
        *,
        clip: bool = False,
        per_offset: bool = False,
    ) -> Self:
        """A normaliser from the statistics of a store, a view or a dataset.

        A dimension that is constant, or varies only by rounding, is shifted and not scaled.

        Args:
            store: A store or a view. Or windows, transitions or a mix, whose values count as they
                are served, so after `map`.
            methods: By field, `"zscore"` for a mean of 0 and a standard deviation of 1, `"minmax"`
                to map the range to -1..1, or `"quantile"` to map the 1st and 99th percentile there.
            clip: Cut off what `"minmax"` and `"quantile"` map beyond -1 and 1.
            per_offset: Give each step of a window a scale of its own.

        Examples:
            >>> normalize = epistore.Normalizer.fit(store, {"actions": "quantile"}, clip=True)
            >>> float(normalize(store.read(7))["actions"].max()) <= 1
            True
        """
        if clip and not any(method in _RANGES for method in methods.values()):
            raise UsageError('clip cuts at -1 and 1, so it needs "minmax" or "quantile".')
        if isinstance(store, DatasetWithStats):
            empty = store[:0]
            dtypes = {k: v.dtype for k, v in empty.items() if k.partition("/")[0] not in RESERVED}
        elif per_offset:
            raise UsageError("a store has no offsets. Fit on its windows, or leave per_offset out.")
        else:
            dtypes = {name: field.dtype for name, field in store.fields.items()}
        fields = {}
        for pattern, method in methods.items():
            if method not in _METHODS:
                raise UsageError(f"there is no method {method!r}. {suggest(str(method), _METHODS)}")
            for name in select_fields(pattern, dtypes):
                if isinstance(store, DatasetWithStats):
                    stats = store.stats(name, per_offset)
                    # An offset or a dimension that is padding in every window is left as it is.
                    stats = {k: np.where(np.isnan(stats["min"]), 0, v) for k, v in stats.items()}
                else:
                    stats = store.stats(name)
                fields[name] = _center_and_scale(stats, method, dtypes[name])
                fields[name]["clip"] = clip and method in _RANGES
        # A robot's goal comes without the keys that mark it as one, so it is saved by name.
        for goal in () if per_offset else goal_names(dtypes):
            fields = {
                f"{goal}/{n}": e for n, e in fields.items() if f"{goal}/{n}" in dtypes
            } | fields
        return cls(fields)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A new dict, in which the known fields, their `next/` fields and goals are normalised."""
        return self._apply(batch, inverse=False)

    def invert(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A new dict in which the known fields are in their own units again.

        Args:
            batch: Normalised arrays or tensors by field, such as a policy's actions.

        Examples:
            >>> normalize = epistore.Normalizer.fit(store, {"actions": "zscore"})
            >>> steps = store.read(0, fields="actions")
            >>> np.allclose(normalize.invert(normalize(steps))["actions"], steps["actions"])
            True
        """
        return self._apply(batch, inverse=True)

    def __contains__(self, field: str) -> bool:
        return field in self._fields

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tensors": {}}

    @classmethod
    def _from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(saved["fields"])

    def _to_json(self) -> dict[str, Any]:
        fields = {
            name: {"center": center.tolist(), "scale": scale.tolist()}
            | ({"clip": True} if name in self._clipped else {})
            for name, (center, scale) in self._fields.items()
        }
        return {"fields": fields}

    def _apply(self, batch: Mapping[str, Any], inverse: bool) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise UsageError('a normalizer takes a dict, such as {"actions": actions}.')
        goals, keys = goal_names(batch), (key for key in batch if key == without_mask(key))
        names = {key: key if key in self._fields else field_of(key, goals) for key in keys}
        known = {key: name for key, name in names.items() if name in self._fields}
        if not known:
            raise UnknownFieldError(f"{list(batch)} has none of the fields {list(self._fields)}.")
        mapped = dict(batch)
        for key, name in known.items():
            values, center, scale = self._operands(name, batch[key], batch.get(f"{DIMS}/{key}"))
            mapped[key] = values * scale + center if inverse else (values - center) / scale
            if name in self._clipped and not inverse:
                mapped[key] = mapped[key].clip(-1, 1)
        return mapped

    def _operands(self, name: str, values: Any, real_dims: Any) -> tuple[Any, Any, Any]:
        """The values, center and scale on one device, as float32 unless the values are float64."""
        center, scale = self._fields[name]
        shape = tuple(np.shape(values))
        if center.ndim and real_dims is not None and shape[-1:] > center.shape[-1:]:
            center, scale = _padded(name, center, scale, to_numpy(real_dims))
        if center.ndim and shape[-center.ndim :] != center.shape:
            # Broadcasting would quietly scale the wrong axis.
            raise UsageError(
                f"{name!r} has the shape {shape}, not (..., {center.shape}). If a mix padded it, "
                "`mixed.preprocessing(source).act` undoes the padding and the scaling."
            )
        if not hasattr(values, "new_tensor"):
            values = np.asarray(values)
            dtype = np.float64 if values.dtype == np.float64 else np.float32
            return values.astype(dtype, copy=False), center.astype(dtype), scale.astype(dtype)
        values = values if str(values.dtype) == "torch.float64" else values.float()
        key = name, center.shape, values.device, values.dtype
        if key not in self._tensors:
            self._tensors[key] = values.new_tensor(center), values.new_tensor(scale)
        return values, *self._tensors[key]


def _padded(name: str, center: Array, scale: Array, real_dims: Array) -> tuple[Array, Array]:
    """The center and scale for a vector that a mix has padded. They leave the padding as it is."""
    width, full = center.shape[-1], real_dims.shape[-1]
    if (real_dims != (np.arange(full) < width)).any():
        raise UsageError(
            f"this normalizer has {width} dimensions of {name!r}, and in some of these samples the "
            'real ones are not the first so many. Take one "source" at a time, and undo the mix '
            "with `mixed.preprocessing(source).act`."
        )
    sides = [(0, 0)] * (center.ndim - 1) + [(0, full - width)]
    return np.pad(center, sides), np.pad(scale, sides, constant_values=1)


def _center_and_scale(
    stats: Mapping[str, Array], method: str, dtype: np.dtype[Any]
) -> dict[str, Any]:
    low, high = (stats[key] for key in _RANGES.get(method, _RANGES["minmax"]))
    center, scale = (low + high) / 2, (high - low) / 2
    if method == "zscore":
        center, scale = stats["mean"], stats["std"]
    is_constant = high - low <= _rounding(stats, dtype)
    return {"center": center, "scale": np.where(is_constant, 1, scale)}


def _rounding(stats: Mapping[str, Array], dtype: np.dtype[Any]) -> Array | float:
    """The range within which a dimension counts as constant, since it varies only by rounding.

    If a still joint were scaled by its jitter, its real moves would become millions.
    """
    if dtype.kind in "biu":
        return 0
    largest = np.maximum(abs(stats["min"]), abs(stats["max"]))
    as_float32 = np.minimum(4 * np.finfo(np.float32).eps * largest, _MAX_ROUNDING)
    last_digit = (2**-7 if is_bfloat16(dtype) else np.finfo(dtype).eps) * abs(stats["q50"])
    rounding: Array = np.maximum(as_float32, 2 * last_digit)
    return rounding
