"""The arguments of `store.windows`, checked and resolved to one entry per field."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, Field, in_group, is_bfloat16, matches, without_next
from epistore.core.indices import as_integers, select_fields
from epistore.core.rows import Array
from epistore.sampling.keys import is_observation

Offsets = int | Iterable[Any]
Pad = str | float


@dataclass(frozen=True)
class FieldWindow:
    """How one field is served in a window."""

    field: Field
    """The type of one step as it is served."""
    offsets: Array
    edge: bool
    """Whether padding repeats the episode's nearest step."""
    fill: Any
    """The value of padding, or None for zeros and for edge padding."""
    is_implied: bool = False
    """Whether it is text or ragged, and served without having been named."""
    is_latest: bool = False
    """Whether a step holds the latest samples of a fast sensor, as many as `field` says."""


def resolve(
    stored: Mapping[str, Field],
    computed: Mapping[str, Field],
    offsets: Offsets | Mapping[str, Offsets],
    fields: str | Iterable[str] | None,
    pad: Pad | Mapping[str, Pad] | None,
) -> dict[str, FieldWindow]:
    """The window of each field that the arguments name, among the stored and computed ones."""
    known = {**_next_fields(stored), **stored, **computed}
    implied: list[str] = []
    if isinstance(offsets, Mapping):
        if fields is not None:
            raise UsageError("a dict of offsets already names the fields. Leave `fields` out.")
        wanted = _by_field(offsets, stored, computed)
    elif fields is None:
        implied = [n for n, field in stored.items() if field.kind != "array" and _is_essential(n)]
        wanted = {
            n: offsets for n, field in stored.items() if field.kind == "array" or n in implied
        }
    else:
        patterns = [fields] if isinstance(fields, str) else fields
        wanted = _by_field(dict.fromkeys(patterns, offsets), stored, computed)
    if not wanted:
        raise UsageError("these windows would hold no field. Name some in `fields`.")
    if isinstance(pad, Mapping):
        if any(value is None for value in pad.values()):
            raise UsageError("pad=None chooses which windows exist, so it cannot be per field.")
        pads = _by_field(pad, stored, computed)
        known = {name: _widened(known[name], pads.get(name)) for name in wanted}
    else:  # a number is for the fields that can hold one
        pads = {name: pad for name in wanted if name not in implied or isinstance(pad, str)}
    windows = {n: _field_window(n, known[n], o, pads.get(n)) for n, o in wanted.items()}
    return windows | {name: replace(windows[name], is_implied=True) for name in implied}


def _next_fields(stored: Mapping[str, Field]) -> dict[str, Field]:
    return {f"next/{name}": field for name, field in stored.items() if name == without_next(name)}


def _is_essential(name: str) -> bool:
    """Whether a default window needs this field, of whatever kind it is."""
    return is_observation(without_next(name)) or in_group(name, "actions")


def _by_field(
    values: Mapping[str, Any], stored: Mapping[str, Field], computed: Mapping[str, Field]
) -> dict[str, Any]:
    """From a dict by name, group or glob to a dict by field.

    A glob stands for stored fields only, and a field's own name overrules it. "next/<field>" is
    computed only where the store has nothing of that name.
    """
    by_field = {}
    for pattern, value in values.items():
        is_glob = any(letter in str(pattern) for letter in "*?[")
        known = stored if is_glob else {**stored, **computed}
        if str(pattern).startswith("next/") and not any(matches(n, pattern) for n in stored):
            known = _next_fields(stored)
        names = select_fields([pattern], known)
        by_field.update({name: values.get(name, value) for name in names})
    return by_field


def _field_window(name: str, field: Field, offsets: Offsets, pad: Pad | None) -> FieldWindow:
    # A copy, since the caller may go on to change its own array.
    steps = as_integers(offsets, f"the offsets of {name!r}").copy()
    if steps.ndim == 0:
        steps = np.arange(int(steps))
    if not steps.size:
        raise UsageError(f"{name!r} has no offsets. Give a length from 1, or a list such as [0].")
    if pad is None or (isinstance(pad, str) and pad in ("zeros", "edge")):
        return FieldWindow(field, steps, pad == "edge", None)
    if not isinstance(pad, numbers.Real):
        raise UsageError(f'pad takes "zeros", "edge", a number, a dict or None, not {pad!r}.')
    return FieldWindow(field, steps, False, _fill(name, field, pad) if pad else None)


def _widened(field: Field, pad: Pad | None) -> Field:
    """A bool field becomes int64 if its pad needs that, as Decision Transformer's 2 for dones."""
    is_wider = field.dtype == bool and isinstance(pad, int) and pad not in (0, 1)
    return Field(COUNT.dtype, field.shape) if is_wider and field.kind == "array" else field


def _fill(name: str, field: Field, pad: Any) -> Any:
    """The pad in the field's dtype. Raises if that cannot hold it."""
    if field.kind == "array":
        with np.errstate(all="ignore"):
            fill = np.array(pad).astype(field.dtype)
        if field.dtype.kind in "fc" or is_bfloat16(field.dtype):
            if np.isfinite(fill) == np.isfinite(pad):
                return fill
        elif fill.item() == pad:
            return fill
    raise UsageError(
        f"{name!r} is {field}, which cannot hold the pad {pad!r}. Give a pad per field, "
        f'as in pad={{"actions": {pad!r}}}.'
    )
