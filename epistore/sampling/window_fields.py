"""The kinds of field that a window can hold. Each adds its values and its mask to a plan."""

from typing import NamedTuple, Protocol

import numpy as np

from epistore.core.agents import TRUNCATED
from epistore.core.fields import FINAL, MASKS, without_next
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.sampling.anchors import Places
from epistore.sampling.computed import Computed
from epistore.sampling.episodes import Episodes
from epistore.sampling.latest_samples import latest_samples
from epistore.sampling.plan import Batch, Call, Entry, Plan, Result, StoredRows
from epistore.sampling.window_spec import FieldWindow


class SampleRows(Protocol):
    """The steps that the samples of a batch hold. Arrays have a row for each sample."""

    parts: Array
    inside: Array
    """Which slots are steps, and not padding."""

    def slots(self, edge: bool) -> Slots:
        """Padding reads as zeros, or with `edge` as the nearest step of the episode."""

    def places(self) -> Places:
        """Of each slot, or of the nearest step for padding. They broadcast to `inside`."""


class Wanted(NamedTuple):
    """One field of the samples of a batch."""

    episodes: Episodes
    name: str
    window: FieldWindow
    rows: SampleRows
    valid: Array
    """Which slots hold a valid step."""
    is_present: Array | None
    """For an agent's own field, the slots at which that has not left."""

    def mask(self, is_real: Array) -> Entry:
        if self.is_present is not None:
            is_real = (is_real.T & self.is_present.T).T
        return self.write(f"{MASKS}/{self.name}", is_real)

    def write(self, key: str, values: Array) -> Entry:
        """From a row of slots to the shape of the offsets."""
        shape = (len(values), *self.window.offsets.shape, *values.shape[2:])
        return Entry(key, values.reshape(shape))


def add_stored(plan: Plan, wanted: Wanted) -> None:
    episodes, name, window, rows, valid, _ = wanted
    plan.reads.append(Entry(name, StoredRows(episodes, name, rows.slots(window.edge), window.fill)))
    plan.writes.append(wanted.mask(valid))


def add_computed(plan: Plan, wanted: Wanted, computed: Computed) -> None:
    _, name, window, rows, valid, _ = wanted
    values = np.array(computed.at(name, rows.places()), window.field.dtype)
    if not window.edge:
        values[~rows.inside] = 0 if window.fill is None else window.fill
    plan.writes.extend([wanted.write(name, values), wanted.mask(valid)])


def add_next(plan: Plan, wanted: Wanted, stride: int, has_final: Array | None) -> None:
    """The value `stride` steps on. After an episode's last step, that is its final observation."""
    episodes, key, window, rows, _, _ = wanted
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
    plan.reads.append(Entry(key, StoredRows(episodes, name, slots, window.fill)))
    plan.writes.append(wanted.mask((is_valid | is_final) & rows.inside))
    if has_final is not None:
        is_final &= window.edge | rows.inside
        ending = np.flatnonzero(is_final.any(axis=1))
        positions = np.broadcast_to(at.episode, is_final.shape)[ending]
        found = episodes.final_slots(positions.ravel())
        parts, numbers = (each.reshape(positions.shape) for each in (found.parts, found.rows))
        finals = Slots(parts, numbers, is_final[ending])
        final = StoredRows(episodes, f"{FINAL}/{name}", finals, is_near_anchor=False)
        plan.writes.append(Entry(key, final, ending))


def add_latest(plan: Plan, wanted: Wanted) -> None:
    """A call, since which rows it takes is known only once they have been read."""
    episodes, name, window, rows, _, _ = wanted

    def read(_: Batch) -> Batch:
        shape, is_read = rows.inside.shape, rows.inside | window.edge
        places = Places(*(np.broadcast_to(each, shape)[is_read] for each in rows.places()))
        fill = 0 if window.fill is None else window.fill
        samples = np.full(shape + window.field.shape, fill, window.field.dtype)
        masks = np.zeros(shape + window.field.shape[:1], bool)
        samples[is_read], masks[is_read] = latest_samples(
            episodes, name, window.field, places, fill
        )
        masks &= rows.inside[..., None]
        entries = wanted.write(name, samples), wanted.mask(masks)
        return {entry.key: entry.source for entry in entries}

    call = Call(read, Plan(plan.size, {}, [], []))
    plan.writes.extend(Entry(key, Result(call, key)) for key in (name, f"{MASKS}/{name}"))
