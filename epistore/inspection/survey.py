"""All that is learnt by reading episodes, be they a store's or a source's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from epistore.core.fields import FINAL, Field
from epistore.core.rows import Array
from epistore.inspection.cameras import CameraCheck
from epistore.inspection.duplicates import Splits, duplicate_faults
from epistore.inspection.fault import Fault
from epistore.inspection.roles import (
    has_returns,
    is_camera,
    is_floats,
    is_identifier,
    is_numbers,
    is_observed,
)
from epistore.inspection.values import ValueCheck


class Survey:
    """It keeps a few numbers per episode and per dimension, and nothing per step."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = fields
        self.cameras = {n: CameraCheck(n, f) for n, f in fields.items() if is_camera(n, f)}
        self.values = {
            name: ValueCheck(name, field)
            for name, field in fields.items()
            if name not in self.cameras and _is_worth_reading(name, field)
        }
        self.finals = {
            name: ValueCheck(f"{FINAL}/{name}", fields[name])
            for name in self.values
            if is_floats(fields[name])
        }
        self.splits: list[Splits] = []
        """Per episode."""
        self.digests: dict[int, bytes] = {}
        """Of the episodes that may equal another."""
        self.unreadable: list[str] = []
        self._tasks: Counter[str] = Counter()
        self._known_splits: dict[Splits, Splits] = {}
        self._returns: dict[int, float] = {}

    def add_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Called for each episode, in order."""
        names = attrs.get("splits")
        names = [] if names is None else names if isinstance(names, list) else [names]
        splits = frozenset(map(str, names))
        self.splits.append(self._known_splits.setdefault(splits, splits))
        if attrs.get("task") is not None:
            self._tasks[str(attrs["task"])] += 1

    def add_steps(self, name: str, episodes: Array, values: Array, valid: Array) -> None:
        """Some steps of one of `self.values`: each one's episode, its value and its mask."""
        if name == "rewards" and has_returns(self.fields):
            starts = np.flatnonzero(np.diff(episodes, prepend=-1))
            rewards = np.where(valid, values.reshape(-1).astype(np.float64), 0)
            sums = np.add.reduceat(rewards, starts)
            for episode, total in zip(episodes[starts].tolist(), sums.tolist(), strict=True):
                self._returns[episode] = self._returns.get(episode, 0) + total
        if not valid.all():
            episodes, values = episodes[valid], values[valid]
        self.values[name].add(episodes, values)

    def report(
        self, description: dict[str, Any], lengths: Array, masked: int, unconfirmed: int
    ) -> dict[str, Any]:
        """The document of `epistore info --json`.

        `lengths` are those of the episodes that were seen, `masked` counts their steps that are not
        valid, and `unconfirmed` the episodes whose checksum has a match that was not followed up.
        """
        valid = int(lengths.sum()) - masked
        checks: dict[str, CameraCheck | ValueCheck] = {**self.cameras, **self.values}
        steps = {name: checks[name].steps for name in self.fields if name in checks}
        is_whole = description["steps"] is not None and set(steps.values()) <= {valid}
        splits: Counter[str] = Counter()
        for names, count in Counter(self.splits).items():
            splits.update(dict.fromkeys(sorted(names), count))
        for name, field in description["fields"].items():
            field["range"] = self.values[name].range if name in self.values else None
        return description | {
            "masked_steps": masked,
            "lengths": _spread(lengths),
            "returns": _spread(np.fromiter(self._returns.values(), np.float64)),
            "splits": dict(splits),
            "tasks": dict(self._tasks.most_common()),
            "checked": {
                "everything": is_whole and not (unconfirmed or self.unreadable),
                "episodes": len(lengths),
                "steps": valid,
                "fields": steps,
                "unconfirmed": unconfirmed,
            },
            "warnings": [vars(fault) for fault in self._all_faults()],
        }

    def _all_faults(self) -> Iterator[Fault]:
        yield from (Fault("unreadable", line) for line in self.unreadable)
        yield from duplicate_faults(self.digests, self.splits)
        for camera in self.cameras.values():
            yield from camera.faults()
        for check in (*self.values.values(), *self.finals.values()):
            yield from check.faults()


def _is_worth_reading(name: str, field: Field) -> bool:
    """Flags and counters cannot be NaN, and may be constant."""
    is_trained_on = is_observed(name) or name.partition("/")[0] in ("actions", "rewards")
    return is_floats(field) or (is_numbers(field) and is_trained_on and not is_identifier(name))


def _spread(values: Array) -> dict[str, float] | None:
    # A return that is NaN or overflows would spoil the others, and JSON has no word for it.
    values = values[np.abs(values) < 1e290]
    if not len(values):
        return None
    q10, median, q90 = np.quantile(values, [0.1, 0.5, 0.9]).tolist()
    return {
        "episodes": len(values),
        "mean": float(values.mean()),
        "min": values.min().item(),
        "q10": q10,
        "median": median,
        "q90": q90,
        "max": values.max().item(),
    }
