"""Sequences for recurrent world models: windows that run on into the next episode."""

from collections.abc import Iterable

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import FLAG, Field
from epistore.core.rows import Array
from epistore.core.slots import Slots
from epistore.sampling.anchors import Anchors, StepLocations
from epistore.sampling.computed import computed_fields
from epistore.sampling.episodes import Episodes
from epistore.sampling.plan import Assignment, Plan
from epistore.sampling.window_spec import resolve
from epistore.sampling.windows import WindowSampler

_IS_FIRST, _IS_LAST = "is_first", "is_last"


class SequenceRows:
    """The `SampleRows` of sequences: the view's steps from each anchor on, wrapping at its end."""

    def __init__(self, anchors: StepLocations, steps: Anchors, length: int) -> None:
        starts = steps.ends[anchors.episode] - anchors.length + anchors.step
        numbers = (starts[:, None] + np.arange(length)) % max(1, steps.count)
        self._places = StepLocations(
            *(each.reshape(numbers.shape) for each in steps.locate(numbers.ravel()))
        )
        self.parts: Array = self._places.part
        self.inside = np.ones(numbers.shape, bool)

    def places(self) -> StepLocations:
        return self._places

    def slots(self, edge: bool) -> Slots:
        return Slots(self.parts, self._places.first_row + self._places.step)


class SequenceSampler(WindowSampler):
    """One sequence per step. Its own flags take the place of stored ones of their names."""

    def __init__(self, episodes: Episodes, length: int, fields: str | Iterable[str] | None) -> None:
        if not isinstance(length, int | np.integer) or length < 1:
            raise UsageError(f"a sequence's length is a number of steps from 1, not {length!r}.")
        self._length = int(length)
        windows = resolve(
            episodes.fields, computed_fields(episodes.fields), length, fields, "zeros"
        )
        kept = {name: each for name, each in windows.items() if name not in (_IS_FIRST, _IS_LAST)}
        super().__init__(episodes, kept, slice(None), True, "left", ())

    def plan_at(self, places: StepLocations) -> Plan:
        rows = SequenceRows(places, self.anchors, self._length)
        plan, at = self._plan_rows(places, lambda _: rows), rows.places()
        plan.writes.append(Assignment(_IS_FIRST, at.step == 0))
        plan.writes.append(Assignment(_IS_LAST, at.step == at.length - 1))
        return plan

    def identity(self) -> bytes:
        return super().identity() + b"sequences"

    def _lay_out(self) -> None:
        super()._lay_out()
        self.layout |= dict.fromkeys((_IS_FIRST, _IS_LAST), Field(FLAG.dtype, (self._length,)))
