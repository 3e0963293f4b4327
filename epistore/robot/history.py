"""The robot's latest steps, which stand in for a store."""

from collections import deque
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from epistore.core.fields import FLAG, MASKS, Field
from epistore.core.rows import Array
from epistore.core.slots import Read
from epistore.robot.inputs import RobotInput
from epistore.sampling.anchors import StepLocations
from epistore.sampling.episodes import Episodes
from epistore.sampling.plan import Assignment, Plan
from epistore.sampling.sampler import Draw
from epistore.sampling.windows import WindowSampler


class RecentValues:
    """As many of a field's latest steps as its offsets reach back.

    Row 0 is the latest step, and row -1 the one before.
    """

    def __init__(self, field: Field, reach: int) -> None:
        self.field = field
        self.steps: deque[Any] = deque(maxlen=reach + 1)
        self._padding = field.padding

    def gather(self, *reads: Read) -> None:
        """Carry out reads of one sample. A field that the robot does not give is all padding."""
        for slots, out, _ in reads:
            for slot, row in enumerate(slots.rows[0].tolist()):
                is_real = self.steps and (slots.real is None or slots.real[0, slot])
                out[0, slot] = self.steps[row - 1] if is_real else self._padding


class History:
    """The steps of the robot's episode, with as much of `Episodes` as a `WindowSampler` needs.

    It lists no episodes. `LatestWindow` takes its one anchor from `places` instead.
    """

    lengths = np.zeros(0, np.int64)

    def __init__(self, inputs: Mapping[str, RobotInput]) -> None:
        self.fields = {name: each.window.field for name, each in inputs.items()}
        reaches = {name: max(0, -int(each.window.offsets.min())) for name, each in inputs.items()}
        self._values = {name: RecentValues(self.fields[name], n) for name, n in reaches.items()}
        self._reach = max(reaches.values())
        self._values[MASKS] = RecentValues(FLAG, self._reach)
        self._step = np.zeros(1, np.int64)
        """The latest step's number. It is changed in place, so that a plan can serve again."""
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self.has_masked_steps = False
        for values in self._values.values():
            values.steps.clear()

    def add(self, step: Mapping[str, Any], is_valid: bool) -> None:
        for name, value in {**step, MASKS: is_valid}.items():
            self._values[name].steps.append(value)
        self._step[0] = self.count
        self.count += 1
        self.has_masked_steps |= not is_valid

    def correct_latest(self, step: Mapping[str, Any]) -> None:
        for name, value in step.items():
            self._values[name].steps[-1] = value

    def places(self) -> StepLocations:
        """The latest step as an anchor. The episode ends there, so later offsets are padding."""
        first = np.zeros(1, np.int64)
        return StepLocations(first, self._step, self._step + 1, first, -self._step)

    def needs_new_plan(self) -> bool:
        """Whether the last plan is out of date. Past the episode's start, all plans are equal."""
        return self.count <= self._reach + 1 or self.has_masked_steps

    def values(self, name: str) -> RecentValues:
        return self._values[name]

    def locations(self, positions: Array | slice) -> tuple[Array, Array]:
        return self.lengths, self.lengths


class LatestWindow(WindowSampler):
    """Whatever is drawn, this gives the window at the history's latest step.

    A transition, a goal and an attr are each a window of one step, without an axis for it.
    """

    def __init__(self, history: History, inputs: Mapping[str, RobotInput], align: str) -> None:
        windows = {name: each.window for name, each in inputs.items()}
        super().__init__(cast("Episodes", history), windows, slice(None), True, align, ())
        self._history = history
        for name in (name for name, each in inputs.items() if not each.has_mask):
            del self.layout[f"{MASKS}/{name}"]

    def plan(self, draw: Draw) -> Plan:
        plan = self.plan_at(self._history.places())
        absent = (name for name in self.windows if not self._history.values(name).steps)
        plan.writes.extend(Assignment(f"{MASKS}/{name}", False) for name in absent)
        return plan.only(self.layout)

    def _agent_of(self, name: str) -> None:
        """On the robot no agent counts as gone: one that has left asks for no action anyway."""
