"""What an episode shows on its time axis: bands of text and flags, and curves of numbers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import FLAG, MASKS, TEXT, Field, in_group
from epistore.inspection.bins import MAX_LINES, read_bins
from epistore.inspection.roles import is_camera, is_identifier, is_numbers
from epistore.reading.timeline import Span, Timeline, spans_of
from epistore.reading.view import episodes_of
from epistore.store import Store


def camera_names(fields: Mapping[str, Field]) -> list[str]:
    cameras = [name for name, field in fields.items() if is_camera(name, field)]
    return [name for name in cameras if is_numbers(fields[name])]


def curve_names(fields: Mapping[str, Field]) -> list[str]:
    """What the robot did comes first, and the counters of steps and episodes last."""

    def rank(name: str) -> list[bool]:
        groups = ("actions", "observations", "rewards")
        return [is_identifier(name), *(not in_group(name, group) for group in groups)]

    numbers = [name for name, field in fields.items() if is_numbers(field) and field != FLAG]
    return sorted((name for name in numbers if not is_camera(name, fields[name])), key=rank)


def bands(store: Store, episode: int) -> dict[str, list[Span]]:
    """An episode's bands, by name.

    There is always a subtask, to label, and the task is left out if it is only the attr.
    """
    others = [name for name, field in store.fields.items() if field in (TEXT, FLAG)]
    found = {name: band(store, episode, name) for name in (MASKS, "task", "subtask", *others)}
    if [span.value for span in found["task"]] == [_text(store.attrs(episode).get("task"))]:
        del found["task"]
    return found


def band(store: Store, episode: int, name: str) -> list[Span]:
    """Spans of text or flags that cover the episode."""
    if name == MASKS or store.fields.get(name) == FLAG:
        return spans_of(store.read(episode, fields=[name])[name].astype(object))
    spans = Timeline(episodes_of(store), name).spans(episode)
    return [Span(start, stop, _text(value)) for start, stop, value in spans]


@np.errstate(all="ignore")
def curves(store: Store, episode: int, name: str, steps: slice, chosen: slice) -> dict[str, Any]:
    """Some dimensions of a field, which is flattened, over some steps."""
    if name not in curve_names(store.fields):
        raise UsageError(f"the store has no field of numbers called {name!r}.")
    field = store.fields[name]
    shown = np.arange(store.seq_lengths[episode])[steps]
    dimensions = range(math.prod(field.shape))[chosen][:MAX_LINES]
    if not len(shown) or not dimensions:
        raise UsageError(f"{name} has no such steps or dimensions.")
    bins = read_bins(store, episode, name, shown, slice(dimensions.start, dimensions.stop))
    points, values = bins.lines()
    return {
        "names": [_dimension_name(field, dimension) for dimension in dimensions],
        "width": bins.width,
        "steps": points.tolist(),
        "lines": np.where(np.isnan(values), None, values).T.tolist(),  # type: ignore[call-overload]
        "notFinite": shown[:: bins.width][bins.non_finite].tolist(),
    }


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def _dimension_name(field: Field, dimension: int) -> str:
    """A curve's name, such as "2, x" for the entry [2, 0] where the last axis is x, y and z."""
    *outer, last = map(int, np.unravel_index(dimension, field.shape or (1,)))
    if field.names:
        return ", ".join(map(str, [*outer, field.names[last]]))
    return ", ".join(map(str, [*outer, last])) if field.shape else "value"
