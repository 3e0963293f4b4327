"""A sensor that is faster than the steps, as a fixed number of its latest samples at each step."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import MASKS, Field
from epistore.core.indices import select_fields
from epistore.core.rows import Array
from epistore.core.slots import Slots, take
from epistore.sampling.anchors import Anchors, StepLocations
from epistore.sampling.episodes import Episodes
from epistore.sampling.window_spec import FieldWindow

_PROBED_STEPS = 2**10


def with_latest(
    episodes: Episodes,
    latest: Mapping[str, int],
    resolve: Callable[[Mapping[str, Field]], dict[str, FieldWindow]],
) -> dict[str, FieldWindow]:
    """Call `resolve` with each field of `latest` typed as an array of so many samples.

    Returns the windows that it makes, with those fields marked as `is_latest`.
    """
    if not isinstance(latest, Mapping):
        raise UsageError(f'latest takes a dict, such as {{"force": 100}}, not {latest!r}.')
    counts = {
        n: count for key, count in latest.items() for n in select_fields(key, episodes.fields)
    }
    arrays = {name: _latest_field(episodes, name, count) for name, count in counts.items()}
    windows = resolve({**episodes.fields, **arrays})
    for name in arrays:
        if name not in windows or f"next/{name}" in windows:
            raise UsageError(f"latest needs {name!r} among the windows' fields, and not as next/.")
        windows[name] = replace(windows[name], is_latest=True)
    return windows


def _latest_field(episodes: Episodes, name: str, count: int) -> Field:
    """The type of one served step. A ragged field's samples take the shape of its first sample."""
    field = episodes.fields[name]
    if field.kind not in ("array", "ragged") or not field.shape:
        raise UsageError(f"latest needs a field with an axis of samples, and {name!r} is {field}.")
    if not isinstance(count, int | np.integer) or count < 1:
        raise UsageError(f"latest takes a number of samples from 1, not {count!r} for {name!r}.")
    if field.kind == "array" or len(field.shape) == 1:
        return Field(field.dtype, (int(count), *field.shape[1:]))
    steps = Anchors(episodes, slice(None))
    for start in range(0, steps.count, _PROBED_STEPS):
        slots = steps.locate(np.arange(start, min(start + _PROBED_STEPS, steps.count))).slots()
        for cell in filter(len, take(episodes.values(name), slots)[:, 0]):
            return Field(field.dtype, (int(count), *cell.shape[1:]))
    raise UsageError(f"{name!r} has no sample in any step of these episodes. Leave it out.")


def latest_samples(
    episodes: Episodes, name: str, served: Field, places: StepLocations, fill: object
) -> tuple[Array, Array]:
    """For each of these steps, its own samples and those of the steps before, and their masks.

    The latest comes last. An episode's first steps have too few, and are padded in front.
    """
    count, size = served.shape[0], len(places.step)
    samples = np.full((size, *served.shape), fill, served.dtype)
    masks, missing = np.zeros((size, count), bool), np.full(size, count)
    waiting, looked_back = np.arange(size), 0
    while len(waiting):
        back = np.arange(looked_back, looked_back := 2 * looked_back + 2)
        steps = places.step[waiting, None] - back
        slots = Slots(places.part[waiting], places.first_row[waiting, None] + steps, steps >= 0)
        cells, valid = take(episodes.values(name), slots), take(episodes.values(MASKS), slots)
        for row, column in np.argwhere(steps >= 0).tolist():
            at, cell = waiting[row], cells[row, column]
            if taken := min(missing[at], len(cell)):
                if cell.shape[1:] != served.shape[1:]:
                    raise UsageError(
                        f"{name!r} of episode {places.episode[at]}, step {steps[row, column]} has "
                        f"samples of shape {cell.shape[1:]}, and others {served.shape[1:]}. Only "
                        "the first axis may vary with `latest`."
                    )
                own = slice(missing[at] - taken, missing[at])
                samples[at, own], masks[at, own] = cell[-taken:], valid[row, column]
                missing[at] -= taken
        waiting = waiting[(missing[waiting] > 0) & (steps[:, -1] > 0)]
    return samples, masks
