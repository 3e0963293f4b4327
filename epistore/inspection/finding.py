"""A finding is one fault in some steps of one episode. A warning sums up those of a kind."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from epistore.core.rows import Array
from epistore.inspection.wording import numbered


class KindInfo(NamedTuple):
    weight: float
    """The severity of a gross case: how much it would spoil a policy."""
    maskable: bool
    """Whether it can concern a part of an episode, so that masking those steps is a remedy."""
    summary: str
    """The sentence of its warning."""


KINDS = {
    "incomplete": KindInfo(0.4, False, "the recording of {episodes} is incomplete."),
    "split_leak": KindInfo(0.7, False, ""),
    "duplicate": KindInfo(0.4, False, ""),
    "non_finite": KindInfo(1, True, ""),
    "black": KindInfo(0.9, True, "{field} is black in {episodes}."),
    "frozen": KindInfo(0.9, True, "{field} is frozen in {episodes}."),
    "covered": KindInfo(0.9, True, "{field} is covered in {episodes}."),
    "camera_moved": KindInfo(0.6, True, "{field} was moved or partly covered in {episodes}."),
    "cameras_swapped": KindInfo(1, False, "{field} shows another camera's view in {episodes}."),
    "colours_swapped": KindInfo(0.9, False, "{field} has red and blue swapped in {episodes}."),
    "camera_lag": KindInfo(0.8, False, "{field} is out of step with the robot in {episodes}."),
    "action_lag": KindInfo(
        0.8, False, "the state follows its actions with another lag in {episodes}."
    ),
    "not_following": KindInfo(0.9, True, "{field} does not follow the actions in {episodes}."),
    "spike": KindInfo(0.7, True, "{field} has a spike in {episodes}."),
    "jump": KindInfo(0.7, True, "{field} jumps in {episodes}."),
    "stuck": KindInfo(0.8, True, "{field} is stuck at a limit in {episodes}."),
    "never_moves": KindInfo(0.7, False, "a dimension of {field} never moves in {episodes}."),
    "idle": KindInfo(0.5, True, "nothing moves for a long time in {episodes}."),
    "time_gap": KindInfo(0.6, True, "{field} has a gap in {episodes}."),
    "time_reversal": KindInfo(0.7, True, "{field} stands still or runs backwards in {episodes}."),
    "short": KindInfo(0.7, False, "there are far fewer steps than usual in {episodes}."),
    "long": KindInfo(0.5, False, "there are far more steps than usual in {episodes}."),
    "missing_task": KindInfo(0.7, False, "the task text is missing in {episodes}."),
    "odd_task": KindInfo(0.5, False, "the task text is odd in {episodes}."),
}
"""A kind without a summary is summed up by its own check, which has more to say."""

CAMERA_KINDS = {
    "camera_moved",
    "cameras_swapped",
    "camera_lag",
    "black",
    "frozen",
    "covered",
    "colours_swapped",
}


@dataclass(frozen=True, slots=True)
class Finding:
    """One entry of "findings" in `epistore info --json`, so these names are a promise."""

    kind: str
    episode: int
    start: int
    stop: int
    message: str
    severity: float
    field: str | None = None
    dimensions: Sequence[int] = ()
    """Indices into one step, flattened."""
    names: Sequence[str] = ()
    """What those dimensions are called, if the field says."""
    id: str | None = None

    def as_json(self) -> dict[str, Any]:
        entry = {key: getattr(self, key) for key in self.__slots__}
        return entry | {"dimensions": list(self.dimensions), "names": list(self.names)}


def severity(kind: str, excess: float = np.inf) -> float:
    """Half of the kind's weight at its threshold, and more as `excess`, a multiple of it, grows."""
    return round(KINDS[kind].weight * (1 - 0.5 / max(1.0, float(excess))), 3)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: (-found.severity, found.episode, found.start))


def spans(steps: Array, gap: int = 0) -> list[tuple[int, int]]:
    """Ascending steps as (start, stop), with gaps of up to `gap` steps closed.

    Where that would give a great many, the narrowest gaps are closed too.
    """
    if not len(steps):
        return []
    gaps = np.diff(steps) - 1
    breaks = np.flatnonzero(gaps > gap)
    limit = 16 + int(steps[-1] - steps[0]) // 100
    breaks = np.sort(breaks[np.argsort(gaps[breaks], kind="stable")[-limit:]])
    starts, stops = steps[np.r_[0, breaks + 1]], steps[np.r_[breaks, -1]] + 1
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def warning(
    kind: str,
    message: str,
    field: str | None = None,
    dimensions: Iterable[int] = (),
    episodes: Iterable[int] = (),
    groups: Iterable[list[int]] = (),
) -> dict[str, Any]:
    """One entry of "warnings" in `epistore info --json`."""
    return {
        "kind": kind,
        "message": message,
        "field": field,
        "dimensions": sorted(set(dimensions)),
        "episodes": sorted(set(episodes)),
        "groups": list(groups),
    }


def summed_up(findings: Iterable[Finding]) -> Iterator[dict[str, Any]]:
    """A warning for each kind and field."""
    alike: dict[str, dict[str | None, list[Finding]]] = {kind: defaultdict(list) for kind in KINDS}
    for found in findings:
        alike[found.kind][found.field].append(found)
    for kind, by_field in alike.items():
        for field in sorted(by_field, key=str) if KINDS[kind].summary else ():
            episodes = sorted({found.episode for found in by_field[field]})
            dimensions = (number for found in by_field[field] for number in found.dimensions)
            message = KINDS[kind].summary.format(
                field=field, episodes=numbered("episode", episodes)
            )
            yield warning(kind, message, field, dimensions, episodes)
