"""What `epistore info` learns by reading the episodes of a store or a source."""

import math
import sys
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
from epistore.inspection.wording import numbered


class Findings:
    """Keeps a few numbers per episode and per dimension. Memory does not grow with the steps."""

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
        """The splits that each episode is in."""
        self.digests: dict[int, bytes] = {}
        """By episode, a digest of its values. Only possible duplicates need to have one."""
        self.unreadable: list[str] = []
        self._tasks: list[str | None] = []
        self._incomplete: list[int] = []
        self._known_splits: dict[Splits, Splits] = {}
        self._returns: dict[int, float] = {}

    def add_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Called for each episode, in order."""
        names = attrs.get("splits")
        names = [] if names is None else names if isinstance(names, list) else [names]
        splits = frozenset(map(str, names))
        self.splits.append(self._known_splits.setdefault(splits, splits))
        if attrs.get("incomplete") is True:
            self._incomplete.append(len(self._tasks))
        self._tasks.append(None if attrs.get("task") is None else sys.intern(str(attrs["task"])))

    def add_steps(self, name: str, episodes: Array, values: Array, valid: Array) -> None:
        """Check some steps of a field in `self.values`. Each array has one entry per step."""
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
            "tasks": dict(Counter(t for t in self._tasks if t is not None).most_common()),
            "checked": {
                "everything": is_whole and not (unconfirmed or self.unreadable),
                "episodes": len(lengths),
                "steps": valid,
                "fields": steps,
                "unconfirmed": unconfirmed,
            },
            "warnings": [vars(fault) for fault in self._all_faults()],
        }

    def episode_list(self, lengths: Array) -> list[dict[str, Any]]:
        """An entry for each episode that was seen. A return that is not finite is None."""
        warnings: list[list[dict[str, str | None]]] = [[] for _ in lengths]
        for fault in self._all_faults():
            for episode in fault.episodes:
                warnings[episode].append({"kind": fault.kind, "field": fault.field})
        returns = {
            episode: total for episode, total in self._returns.items() if math.isfinite(total)
        }
        return [
            {
                "episode": episode,
                "length": length,
                "return": returns.get(episode),
                "task": self._tasks[episode],
                "warnings": warnings[episode],
            }
            for episode, length in enumerate(lengths.tolist())
        ]

    def _all_faults(self) -> Iterator[Fault]:
        yield from (Fault("unreadable", line) for line in self.unreadable)
        if self._incomplete:
            message = f"the recording of {numbered('episode', self._incomplete)} is incomplete."
            yield Fault("incomplete", message, episodes=self._incomplete)
        yield from duplicate_faults(self.digests, self.splits)
        for camera in self.cameras.values():
            yield from camera.faults()
        for check in (*self.values.values(), *self.finals.values()):
            yield from check.faults()


def _is_worth_reading(name: str, field: Field) -> bool:
    """Floats may be NaN. Other numbers are read only if they are trained on, for their range."""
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
