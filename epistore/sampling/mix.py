"""Windows of several stores as one dataset, each source at its weight."""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, Field, in_group, is_frames, without_next
from epistore.core.rows import Array
from epistore.format.part import MASKS
from epistore.loading.items import Batch
from epistore.sampling.samples import Samples, rows_of


def mix(sources: Mapping[str, Samples], weights: Mapping[str, float] | None = None) -> "Mix":
    """Windows or transitions of several stores, in the proportions of `weights`.

    An epoch is the shortest one that holds every window of every source, so smaller sources
    repeat. Without weights each window comes once. `"source"` is the index of a window's source.
    An absent camera is zeros with a false mask. Narrower actions are padded with zeros, and
    `"masks/dims/actions"` then tells which dimensions are real.
    """
    return Mix(sources, weights)


class Mix(Samples):
    def __init__(self, sources: Mapping[str, Samples], weights: Mapping[str, float] | None) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError('mix takes a dict of windows, such as {"a": store.windows(16)}.')
        for name, source in sources.items():
            if not isinstance(source, Samples) or isinstance(source, Mix) or source._is_customised:
                raise UsageError(f"the source {name!r} is not plain windows or transitions.")
        self._sources = list(sources.values())
        self._quotas = _quotas({name: len(source) for name, source in sources.items()}, weights)
        self._ends = np.cumsum(self._quotas)
        layout = _joint_layout({name: source._layout for name, source in sources.items()})
        self._padded = [
            key
            for key, field in layout.items()
            if any(source._layout.get(key, field) != field for source in self._sources)
        ]
        dims = {
            f"{MASKS}/dims/{key}": Field(FLAG.dtype, layout[key].shape[-1:]) for key in self._padded
        }
        self._absent = [[key for key in layout if key not in s._layout] for s in self._sources]
        self._layout = layout | dims | {"source": COUNT}

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _fill(self, indices: Array, out: Batch, at: Array | None = None) -> None:
        owners = self._ends.searchsorted(indices, side="right")
        out["source"][rows_of(at)] = owners
        for number, source in enumerate(self._sources):
            mine = np.flatnonzero(owners == number)
            if not len(mine):
                continue
            target = mine if at is None else at[mine]
            narrowed = dict(out)
            for key in self._absent[number]:
                out[key][target] = 0
            for key in self._padded:
                width = source._layout[key].shape[-1]
                narrowed[key] = out[key][..., :width]
                out[key][target, ..., width:] = 0
                out[f"{MASKS}/dims/{key}"][target] = np.arange(out[key].shape[-1]) < width
            source._fill(self._windows_of(number, indices[mine]), narrowed, target)

    def _windows_of(self, number: int, indices: Array, epochs: Array | int = 0) -> Array:
        """Whole rounds of the source, then the rest of its quota spread evenly over it."""
        count, quota = len(self._sources[number]), self._quotas[number]
        slots: Array = indices - (self._ends[number] - quota)
        if quota == count:
            return slots
        rest = quota % count
        extra = slots - (quota - rest)
        return np.where(extra < 0, slots, extra * count // max(1, rest) + epochs) % count

    def _in_epochs(self, indices: Array, epochs: Array) -> Array:
        """The rest of a quota moves on each epoch, so that no window is favoured for good."""
        moved = indices
        for number, (source, quota) in enumerate(zip(self._sources, self._quotas, strict=True)):
            if quota and quota % len(source) and np.any(epochs):
                start = self._ends[number] - quota
                is_own = (start <= indices) & (indices < self._ends[number])
                moved = np.where(is_own, start + self._windows_of(number, indices, epochs), moved)
        return moved

    def _identity(self) -> bytes:
        return repr((self._quotas, [source._identity() for source in self._sources])).encode()


def _quotas(counts: Mapping[str, int], weights: Mapping[str, float] | None) -> list[int]:
    if weights is None:
        return list(counts.values())
    if not isinstance(weights, Mapping) or weights.keys() != counts.keys():
        raise UsageError(f"weights must be a dict with exactly the keys {list(counts)}.")
    is_valid = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in weights.values())
    if not is_valid or not any(weights.values()):
        raise UsageError(f"weights must be finite, not negative and not all zero, not {weights}.")
    # By way of the decimal, so that 0.3 and 0.7 of 1,000 are exactly 300 and 700.
    shares = {name: Fraction(str(float(weights[name]))) for name in counts}
    for name, count in counts.items():
        if shares[name] and not count:
            raise UsageError(f"the source {name!r} has a weight but no windows. Leave it out.")
    scale = max(counts[name] / share for name, share in shares.items() if share)
    return [round(share * scale) for share in shares.values()]


def _joint_layout(layouts: Mapping[str, Mapping[str, Field]]) -> dict[str, Field]:
    joint: dict[str, Field] = {}
    for key in dict.fromkeys(key for layout in layouts.values() for key in layout):
        having = {name: layout[key] for name, layout in layouts.items() if key in layout}
        lacking = [name for name in layouts if name not in having]
        if lacking and not is_frames(without_next(key.removeprefix(f"{MASKS}/"))):
            raise UsageError(
                f"{key!r} is in the source {next(iter(having))!r} but not in {lacking[0]!r}, and "
                "only cameras may be absent. Choose the same `fields` for each source."
            )
        fields = list(having.values())
        joint[key] = max(fields, key=lambda field: field.shape[-1:])
        steps = {layouts[name].get(f"{MASKS}/{key}") for name in having}
        if len(set(fields)) > 1 and not (
            in_group(key, "actions") and _differ_in_width(fields, steps)
        ):
            found = ", ".join(f"{field} in {name!r}" for name, field in having.items())
            raise UsageError(
                f"{key!r} is {found}, and only the width of actions may differ. Give the "
                "sources the same offsets, leave the field out, or ingest it alike (--resize)."
            )
    return joint


def _differ_in_width(fields: list[Field], masks: set[Field | None]) -> bool:
    """Whether they differ only in a last axis that is not an axis of steps."""
    has_width = all(m is not None and len(m.shape) < len(fields[0].shape) for m in masks)
    return has_width and len({(f.dtype, len(f.shape), f.shape[:-1]) for f in fields}) == 1
