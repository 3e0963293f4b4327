"""Which rows the windows of a batch hold, and how each kind of field adds those to a plan."""

from typing import NamedTuple, Protocol

import numpy as np

from epistore.core.agents import TRUNCATED
from epistore.core.fields import FINAL, MASKS, without_next
from epistore.core.rows import Array
from epistore.core.slots import ConsecutiveRows, Slots, take
from epistore.sampling.anchors import StepLocations
from epistore.sampling.computed import ComputedFields
from epistore.sampling.episodes import Episodes
from epistore.sampling.latest_samples import latest_samples
from epistore.sampling.plan import Assignment, Batch, CallResult, FunctionCall, Plan, StoredRows
from epistore.sampling.window_spec import FieldWindow


class SampleRows(Protocol):
    """The steps that the samples of a batch hold. Arrays have a row for each sample."""

    parts: Array
    inside: Array
    """Which slots are steps, and not padding."""

    def slots(self, edge: bool) -> Slots:
        """The rows to read. Padding reads as zeros, or with `edge` as the nearest real step."""

    def places(self) -> StepLocations:
        """Each slot's step, or the nearest one for padding. The arrays broadcast to `inside`."""


class OffsetPattern:
    """The offsets of a window from its anchor."""

    def __init__(self, offsets: Array, align_right: bool, row_of: Array | None = None) -> None:
        """If episodes differ in their offsets, `offsets` is 2-D and `row_of` has each one's row."""
        self.offsets = offsets
        self.align_right = align_right
        self.row_of = row_of
        self.low, self.high = int(offsets.min()), int(offsets.max())
        is_one_row = row_of is None and len(offsets) > 1
        self.is_consecutive = is_one_row and bool((np.diff(offsets) == 1).all())


class WindowRows:
    """The `SampleRows` of windows: a pattern of offsets laid over the anchors of a batch.

    Few windows reach past their episode, so only those are looked at slot by slot.
    """

    def __init__(self, places: StepLocations, pattern: OffsetPattern) -> None:
        self.parts = places.part
        self._anchors, self._pattern = places, pattern
        self._offsets = pattern.offsets
        if pattern.row_of is not None:
            self._offsets = pattern.offsets[pattern.row_of[places.episode]]
        self._anchor_rows = places.first_row + places.step
        self._rows: Array | None = None
        self.inside = np.ones((len(places.step), pattern.offsets.shape[-1]), bool)
        """Which slots lie within their episode."""
        reaches_out = (places.step < -pattern.low) | (places.length - places.step <= pattern.high)
        (self._padded,) = reaches_out.nonzero()
        self.has_padding = bool(len(self._padded))
        self._padded_rows, self._padded_inside = self._padded[:, None], self.inside[:0]
        if self.has_padding:
            self._pad(places)

    def places(self) -> StepLocations:
        anchors = StepLocations(*(each[:, None] for each in self._anchors))
        return anchors._replace(step=self.rows() - anchors.first_row)

    def slots(self, edge: bool) -> Slots:
        return _WindowSlots(self, self.has_padding and not edge)

    def rows(self) -> Array:
        if self._rows is None:
            self._rows = self._anchor_rows[:, None] + self._offsets
            if self.has_padding:
                self._rows[self._padded] = self._padded_rows
        return self._rows

    def consecutive(self, is_zero_padded: bool) -> ConsecutiveRows | None:
        if not self._pattern.is_consecutive:
            return None
        real = self._padded_inside if is_zero_padded else None
        padded = Slots(self.parts[self._padded], self._padded_rows, real)
        return ConsecutiveRows(self._anchor_rows + self._pattern.offsets[0], self._padded, padded)

    def _pad(self, places: StepLocations) -> None:
        """Work out the rows and masks of the windows that reach past their episode."""
        offsets = self._offsets if self._offsets.ndim == 1 else self._offsets[self._padded]
        steps = places.step[self._padded, None] + offsets
        length = places.length[self._padded, None]
        inside = (steps >= 0) & (steps < length)
        if self._pattern.align_right:
            order = np.argsort(inside, axis=1, kind="stable")
            steps, inside = (np.take_along_axis(a, order, axis=1) for a in (steps, inside))
            first_real = np.take_along_axis(steps, inside.argmax(axis=1)[:, None], axis=1)
            steps = np.where(inside, steps, first_real)
        nearest = np.minimum(np.maximum(steps, 0), length - 1)
        self._padded_rows = nearest + places.first_row[self._padded, None]
        self.inside[self._padded] = self._padded_inside = inside


class _WindowSlots(Slots):
    """Slots that compute their rows only on request. Narrow fields need only `consecutive`."""

    def __init__(self, windows: WindowRows, is_zero_padded: bool) -> None:
        self.parts = windows.parts
        self.real = windows.inside if is_zero_padded else None
        self._windows = windows

    @property
    def rows(self) -> Array:
        return self._windows.rows()

    @property
    def width(self) -> int:
        return int(self._windows.inside.shape[1])

    def consecutive(self) -> ConsecutiveRows | None:
        return self._windows.consecutive(self.real is not None)


class FieldRequest(NamedTuple):
    """What the `add_...` functions below need to add one field of a batch to its plan."""

    episodes: Episodes
    name: str
    window: FieldWindow
    rows: SampleRows
    valid: Array
    """Which slots hold a valid step."""
    is_present: Array | None
    """For a field of one agent, the slots at which that agent has not left yet."""

    def mask(self, is_real: Array) -> Assignment:
        """The write of the field's mask."""
        if self.is_present is not None:
            is_real = (is_real.T & self.is_present.T).T
        return self.write(f"{MASKS}/{self.name}", is_real)

    def write(self, key: str, values: Array) -> Assignment:
        """The write of a value per slot, reshaped if the offsets are a nested list."""
        if self.window.offsets.ndim == 1:
            return Assignment(key, values)
        shape = (len(values), *self.window.offsets.shape, *values.shape[2:])
        return Assignment(key, values.reshape(shape))


def add_stored(plan: Plan, request: FieldRequest) -> None:
    episodes, name, window, rows, valid, _ = request
    plan.reads.append(
        Assignment(name, StoredRows(episodes, name, rows.slots(window.edge), window.fill))
    )
    plan.writes.append(request.mask(valid))


def add_computed(plan: Plan, request: FieldRequest, computed: ComputedFields) -> None:
    _, name, window, rows, valid, _ = request
    values = np.array(computed.at(name, rows.places()), window.field.dtype)
    if not window.edge:
        values[~rows.inside] = 0 if window.fill is None else window.fill
    plan.writes.extend([request.write(name, values), request.mask(valid)])


def add_next(plan: Plan, request: FieldRequest, stride: int, has_final: Array | None) -> None:
    """Add "next/<field>": the value `stride` steps on, or past the end the final observation."""
    episodes, key, window, rows, _, _ = request
    name, at = without_next(key), rows.places()
    following = at.step + stride
    has_row = following < at.length
    if (flag := episodes.fields.get(TRUNCATED)) and flag.shape in ((), (1,)):
        # After a time limit comes a reset, also where the recording went on.
        is_cut = take(episodes.values(TRUNCATED), rows.slots(edge=True)).reshape(has_row.shape)
        has_row &= ~is_cut.astype(bool)
    is_final = (following == at.length) & (has_final is not None and has_final[at.episode])
    next_rows = at.first_row + np.where(has_row, following, at.step)
    slots, is_valid = Slots(rows.parts, next_rows, has_row & rows.inside), has_row
    if episodes.has_masked_steps:
        is_valid = take(episodes.values(MASKS), slots)
    slots = Slots(rows.parts, next_rows) if window.edge else slots
    plan.reads.append(Assignment(key, StoredRows(episodes, name, slots, window.fill)))
    plan.writes.append(request.mask((is_valid | is_final) & rows.inside))
    if has_final is not None:
        is_final &= window.edge | rows.inside
        ending = np.flatnonzero(is_final.any(axis=1))
        positions = np.broadcast_to(at.episode, is_final.shape)[ending]
        found = episodes.final_slots(positions.ravel())
        parts, numbers = (each.reshape(positions.shape) for each in (found.parts, found.rows))
        finals = Slots(parts, numbers, is_final[ending])
        final = StoredRows(episodes, f"{FINAL}/{name}", finals, is_near_anchor=False)
        plan.writes.append(Assignment(key, final, ending))


def add_latest(plan: Plan, request: FieldRequest) -> None:
    """Add a field of `latest=`. It is a call, since only reading shows how far back it goes."""
    episodes, name, window, rows, _, _ = request

    def read(_: Batch) -> Batch:
        shape, is_read = rows.inside.shape, rows.inside | window.edge
        places = StepLocations(*(np.broadcast_to(each, shape)[is_read] for each in rows.places()))
        fill = 0 if window.fill is None else window.fill
        samples = np.full(shape + window.field.shape, fill, window.field.dtype)
        masks = np.zeros(shape + window.field.shape[:1], bool)
        samples[is_read], masks[is_read] = latest_samples(
            episodes, name, window.field, places, fill
        )
        masks &= rows.inside[..., None]
        entries = request.write(name, samples), request.mask(masks)
        return {entry.key: entry.source for entry in entries}

    call = FunctionCall(read, Plan(plan.size, {}, [], []))
    plan.writes.extend(Assignment(key, CallResult(call, key)) for key in (name, f"{MASKS}/{name}"))
