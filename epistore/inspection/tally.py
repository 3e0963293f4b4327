"""What `epistore info` learns by reading the episodes of a store or a source."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from epistore.core.fields import FINAL, Field
from epistore.core.rows import Array
from epistore.inspection.checks.cohort import CohortFields, Setup
from epistore.inspection.checks.duplicates import Copies, Splits
from epistore.inspection.checks.footage import Footage
from epistore.inspection.checks.tasks import task_faults
from epistore.inspection.checks.values import ValueCheck
from epistore.inspection.finding import Finding, severity, summed_up, warning, worst_first
from epistore.inspection.roles import has_returns, is_floats, is_identifier, is_numbers, is_observed
from epistore.reading.selection import REJECTED


class Tally:
    """Keeps a few numbers per episode and per dimension. Memory does not grow with the steps."""

    def __init__(self, fields: Mapping[str, Field], ids: Sequence[str] | None = None) -> None:
        self.fields = fields
        self.layout = layout = CohortFields(fields)
        self.numbers = [
            name
            for name, field in fields.items()
            if name not in layout.cameras
            if name in layout.signals or _is_worth_reading(name, field)
        ]
        """The fields to read, apart from the cameras."""
        self.lengths: list[int] = []
        self.setups: list[Setup] = []
        self.splits: list[Splits] = []
        """The splits that each episode is in."""
        self.unreadable: list[str] = []
        self.findings: list[Finding] = []
        checked = [*(name for name in layout.cameras if is_floats(fields[name])), *self.numbers]
        self._values = {name: ValueCheck(name, fields[name]) for name in checked}
        self.finals = {
            name: ValueCheck(f"{FINAL}/{name}", fields[name])
            for name in self.numbers
            if is_floats(fields[name])
        }
        self._ids = ids
        self._frames = dict.fromkeys(layout.cameras, 0)
        self._copies = Copies({}, ())
        self._incomplete: list[int] = []
        self._rejected: set[int] = set()
        self._shared: dict[Any, Any] = {}
        """Each setup and set of splits once, however many episodes have it."""
        self._returns: dict[int, float] = {}

    def add_episode(self, attrs: Mapping[str, Any], length: int) -> None:
        """Called for each episode, in order."""
        names = attrs.get("splits")
        names = [] if names is None else names if isinstance(names, list) else [names]
        splits, setup = frozenset(map(str, names)), Setup.of(attrs)
        if attrs.get("incomplete") is True:
            self._incomplete.append(len(self.lengths))
        if attrs.get(REJECTED):
            self._rejected.add(len(self.lengths))
        self.splits.append(self._shared.setdefault(splits, splits))
        self.setups.append(self._shared.setdefault(setup, setup))
        self.lengths.append(length)

    @np.errstate(all="ignore")
    def add_steps(
        self, name: str, episodes: Array, steps: Array, values: Array, valid: Array
    ) -> None:
        """Check some steps of a field in `self.numbers`. Each array has one entry per step."""
        if name == "rewards" and has_returns(self.fields):
            starts = np.flatnonzero(np.diff(episodes, prepend=-1))
            rewards = np.where(valid, values.reshape(-1).astype(np.float64), 0)
            sums = np.add.reduceat(rewards, starts)
            for episode, total in zip(episodes[starts].tolist(), sums.tolist(), strict=True):
                self._returns[episode] = self._returns.get(episode, 0) + total
        if not valid.all():
            episodes, steps, values = episodes[valid], steps[valid], values[valid]
        self._values[name].add(episodes, steps, values)

    @np.errstate(all="ignore")
    def add_frames(self, name: str, episode: int, steps: Array, blocks: Iterable[Array]) -> Footage:
        """`blocks` hold a camera's frames at those steps of an episode."""

        def checked() -> Iterable[Array]:
            done = 0
            for block in blocks:
                for frame in block if name in self._values else ():
                    step = steps[done : (done := done + 1)]
                    self._values[name].add(np.array([episode]), step, frame[None])
                yield block

        self._frames[name] += len(steps)
        return Footage(self.fields[name], steps, checked())

    def note(self, findings: Iterable[Finding]) -> list[Finding]:
        """Keep these and any new ones of single values, and return them with their ids."""
        checks = (*self._values.values(), *self.finals.values())
        new = list(chain(findings, *(check.new_findings() for check in checks)))
        if self._ids is not None:
            new = [replace(found, id=self._ids[found.episode]) for found in new]
        self.findings += new
        return new

    def check_attrs(self) -> list[Finding]:
        """Check the attrs and the task texts, once all episodes have been added."""
        message = "Its recording starts or ends mid-way."
        incomplete = (
            Finding(
                "incomplete", episode, 0, self.lengths[episode], message, severity("incomplete")
            )
            for episode in self._incomplete
        )
        return self.note([*incomplete, *task_faults(self.setups, self.lengths)])

    def check_copies(self, digests: Mapping[int, bytes]) -> list[Finding]:
        """Find the duplicates and the leaks between splits.

        `digests` are of the values of episodes. Only possible duplicates need to have one.
        """
        self._copies = Copies(digests, self.splits)
        return self.note(self._copies.findings(self.lengths, self._rejected))

    @np.errstate(all="ignore")
    def report(
        self, description: dict[str, Any], masked: int, unconfirmed: int, with_list: bool
    ) -> dict[str, Any]:
        """The document of `epistore info --json`.

        `masked` counts the steps that are not valid, and `unconfirmed` the episodes whose checksum
        has a match that was not followed up.
        """
        valid = sum(self.lengths) - masked
        counts = {name: self._values[name].steps for name in self.numbers} | self._frames
        steps = {name: counts[name] for name in self.fields if name in counts}
        is_whole = description["steps"] is not None and set(steps.values()) <= {valid}
        splits: Counter[str] = Counter()
        for names, count in Counter(self.splits).items():
            splits.update(dict.fromkeys(sorted(names), count))
        for name, field in description["fields"].items():
            field["range"] = self._values[name].range if name in self.numbers else None
        tasks = Counter(setup.task for setup in self.setups if setup.task is not None)
        warnings = [
            *(warning("unreadable", line) for line in self.unreadable),
            *self._copies.warnings(),
            *summed_up(self.findings),
            *chain(
                *(check.warnings() for check in (*self._values.values(), *self.finals.values()))
            ),
        ]
        report = description | {
            "masked_steps": masked,
            "lengths": _spread(np.array(self.lengths)),
            "returns": _spread(np.fromiter(self._returns.values(), np.float64)),
            "splits": dict(splits),
            "tasks": dict(tasks.most_common()),
            "checked": {
                "everything": is_whole and not (unconfirmed or self.unreadable),
                "episodes": len(self.lengths),
                "steps": valid,
                "fields": steps,
                "unconfirmed": unconfirmed,
            },
            "warnings": warnings,
            "findings": [found.as_json() for found in worst_first(self.findings)],
        }
        return report | ({"episode_list": self._episode_list(warnings)} if with_list else {})

    def _episode_list(self, warnings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """An entry for each episode that was seen. A return that is not finite is None."""
        returns = {e: total for e, total in self._returns.items() if math.isfinite(total)}
        entries: list[dict[str, Any]] = [
            {
                "episode": episode,
                "length": length,
                "return": returns.get(episode),
                "task": self.setups[episode].task,
                "warnings": [],
            }
            for episode, length in enumerate(self.lengths)
        ]
        for each in warnings:
            for episode in each["episodes"]:
                entries[episode]["warnings"].append({"kind": each["kind"], "field": each["field"]})
        return entries


def _is_worth_reading(name: str, field: Field) -> bool:
    """Whether to read a field.

    Floats may be NaN, and other numbers are read for their range only if they are trained on.
    """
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
