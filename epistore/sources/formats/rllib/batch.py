"""RLlib's columns under the store's names: the one form that all four row layouts are put in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.sources.conventions.columns import (
    FieldArrays,
    checked,
    columns_from,
    is_core,
    merged,
    stacked_columns,
    unless_field_dropped,
)
from epistore.sources.formats.rllib.packing import is_packed, unpacked, unpacked_alike
from epistore.sources.source import Request, Wants

REMEDY = "Mend it, or go on without the row with --skip-bad."

_NAMES = {
    "obs": "observations",
    "new_obs": "next/observations",
    "terminateds": "terminated",
    "truncateds": "truncated",
}
OWNER_KEYS = ("eps_id", "agent_id", "module_id")
"""The keys that say whose step it is. They never pass through an array, which could round them."""

BOUNDARY_COLUMNS = ("dones", "terminateds", "truncateds", "t", "agent_index", *OWNER_KEYS)
"""The columns that episodes are told apart by, which are needed even if they are dropped."""

TupleColumns = set[tuple[str, int]]
"""The columns known to hold a Tuple space, each with its number of parts."""


@dataclass
class ReadState:
    """What reading a row depends on, and what the rows so far have shown."""

    policy: str | None
    request: Request
    tuples: TupleColumns = field(default_factory=set)
    """The Tuple spaces that have been found so far."""
    policies: dict[str, None] = field(default_factory=dict)
    """Every policy met, wanted or not."""

    def wants_policy(self, policy: str | None) -> bool:
        if policy is not None:
            self.policies[policy] = None
        return self.policy in (None, policy or "default_policy")


@dataclass
class Batch:
    """Steps of any number of episodes."""

    place: Callable[[int], str]
    """Gives the file and the row that a step is in."""
    columns: FieldArrays
    labels: dict[str, list[Any]]
    """The columns of `OWNER_KEYS`, with a value for each step."""
    first_step: int | None = None
    """The number of its first step. It is set only for a chunk of one episode, which has no column
    `t`."""
    attrs: dict[str, Any] = field(default_factory=dict)


def batches_of_row(
    row: Mapping[str, Any], place: str, is_json: bool, reading: ReadState
) -> list[Batch]:
    """A SampleBatch, or one for each wanted policy of a MultiAgentBatch."""
    kind = row.get("type", "SampleBatch")
    if kind == "SampleBatch":
        return _sample_batch(row, None, place, is_json, reading)
    policies = row.get("policy_batches")
    if kind != "MultiAgentBatch" or not isinstance(policies, dict):
        raise SourceError(
            f"{place}: type is {kind!r:.40}, but this is neither a SampleBatch nor a "
            f"MultiAgentBatch with policy_batches. {REMEDY}"
        )
    return [
        batch
        for policy, columns in policies.items()
        if columns is not None  # Parquet's way to say that a policy is not in this row
        for batch in _sample_batch(columns, policy, place, is_json, reading)
    ]


def batch_of_steps(
    cells: Mapping[str, Any], place: Callable[[int], str], is_json: bool, reading: ReadState
) -> Batch:
    """Rows of one step each, given by column. A dict stands for the parts of a struct."""
    _require_columns(cells, place(0))

    wants = reading.request.wants

    def convert(name: str, values: Any) -> FieldArrays:
        if isinstance(values, dict):
            return merged((convert(f"{name}/{k}", v) for k, v in values.items()), place(0))
        if not is_packed(values[0]):
            return columns_from(name, values, place(0), is_json, wants)
        if (stacked := unpacked_alike(values)) is not None:
            return {name: stacked}
        with unless_field_dropped(name, (), wants):
            values = [unpacked(value, f"{place(at)}, {name}") for at, value in enumerate(values)]
        return {} if is_packed(values[0]) else columns_from(name, values, place(0), False, wants)

    names = _names(cells, reading)
    columns = merged((convert(name, cells[key]) for key, name in names.items()), place(0))
    labels = {key: cells[key] for key in OWNER_KEYS if key in cells}
    steps = max(map(len, [*columns.values(), *labels.values()]), default=0)
    return checked_batch(place, columns, labels, steps, wants)


def cells_of_short_batches(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """SampleBatches of one step each, as `batch_of_steps` takes them. None unless they are plain:
    a list with one item or a packed array with one row, for every key."""
    cells: dict[str, Any] = {}
    for key in (key for key in rows[0] if key != "type"):
        values = [row[key] for row in rows]
        if is_packed(values[0]):
            stacked = unpacked_alike(values)
            if stacked is None or stacked.shape[1:2] != (1,):
                return None
            cells[key] = stacked[:, 0]
        elif set(map(type, values)) == {list} and set(map(len, values)) == {1}:
            cells[key] = [value[0] for value in values]
        else:
            return None
    return cells


def checked_batch(
    place: Callable[[int], str],
    columns: FieldArrays,
    labels: Mapping[str, Sequence[Any]],
    steps: int,
    wants: Wants,
) -> Batch:
    plain = {k: v.tolist() if isinstance(v, np.ndarray) else list(v) for k, v in labels.items()}
    for key, values in plain.items():
        if len(values) != steps:
            raise SourceError(
                f"{place(0)}: there are {steps} steps, but {key} has {len(values)}. {REMEDY}"
            )
        if not all(isinstance(value, int | float | str | None) for value in values):
            raise SourceError(f"{place(0)}: {key} is not a number or text at each step. {REMEDY}")
    return Batch(place, checked(columns, steps, place(0), wants), plain)


def each_or_error(
    convert: Callable[[int, int], list[Batch]], stop: int, start: int = 0
) -> Iterator[Batch | SourceError]:
    """The batches of rows `start:stop`, converted together, and an error for each bad row."""
    try:
        batches = convert(start, stop)
    except SourceError as error:
        if stop - start == 1:
            yield error
        else:
            middle = (start + stop) // 2
            yield from each_or_error(convert, middle, start)
            yield from each_or_error(convert, stop, middle)
    else:
        yield from batches


def by_position(value: Any, kind: type[Any] = tuple) -> Any:
    """The value with each Tuple space in it, which has the type `kind`, as a dict by position."""
    if isinstance(value, (dict, kind)):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: by_position(part, kind) for key, part in parts}
    return value


def _sample_batch(
    row: Any, policy: str | None, place: str, is_json: bool, reading: ReadState
) -> list[Batch]:
    if not reading.wants_policy(policy):
        return []
    _require_columns(row if isinstance(row, dict) else {}, place)
    wants = reading.request.wants
    values = {}
    for key in (key for key in row if key != "type" and row[key] is not None):
        with (
            nullcontext()
            if key in BOUNDARY_COLUMNS
            else unless_field_dropped(_NAMES.get(key, key), (), wants)
        ):
            values[key] = unpacked(row[key], f"{place}, {key}")
    # Dropped rewards may have any length.
    measures = ["rewards"] if wants("rewards") else [*BOUNDARY_COLUMNS, "rewards"]
    steps = next((n for key in measures if (n := _length(values.get(key))) is not None), None)
    if steps is None:
        raise SourceError(f"{place}: rewards is not a list with one per step. {REMEDY}")
    if not steps and not _length(values.get("actions")):
        return []
    groups = []
    for key, name in _names(values, reading).items():
        value = values[key]
        is_per_sequence = "seq_lens" in values and key.startswith(("seq_lens", "state_in"))
        if not is_core(name) and (is_per_sequence or not _has_steps(value, steps)):
            reading.request.note(f"{key} is left out, because it does not have one value per step")
            continue
        if is_core(name) or _length(value) != steps or key == "prev_actions":
            value = _with_tuples(name.removeprefix("next/"), value, steps, reading.tuples)
        groups.append(
            stacked_columns(
                name, by_position(value), place, is_json and not is_packed(row[key]), wants
            )
        )
    labels = {key: _for_each_step(values[key], steps) for key in OWNER_KEYS if key in values}
    if policy is not None:
        labels["module_id"] = [policy] * steps
    return [checked_batch(lambda step: place, merged(groups, place), labels, steps, wants)]


def _require_columns(row: Mapping[str, Any], place: str) -> None:
    if missing := [key for key in ("obs", "actions", "rewards") if row.get(key) is None]:
        raise SourceError(f"{place}: it has no {' and no '.join(missing)}. {REMEDY}")


def _names(row: Mapping[str, Any], reading: ReadState) -> dict[str, str]:
    names = {key: _NAMES.get(key, key) for key in row if key not in OWNER_KEYS}
    if "dones" in row and "terminateds" not in row:
        names["dones"] = "terminated"
        reading.request.note(
            "dones is stored as terminated; it does not tell a time limit from a real end"
        )
    return names


def _length(value: object) -> int | None:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value)
    return None


def _for_each_step(label: Any, steps: int) -> Any:
    return [label] * steps if _length(label) is None else label


def _with_tuples(name: str, value: Any, steps: int, known: TupleColumns) -> Any:
    """The value with each Tuple space as a tuple. JSON writes one as a list of its parts, which
    looks like a list of steps.

    Where there are as many parts as steps, and they are alike, only other rows can tell. Those must
    have as many parts, or one row with too few steps would have all others transposed.
    """
    if isinstance(value, dict):
        return {k: _with_tuples(f"{name}/{k}", v, steps, known) for k, v in value.items()}
    if not (isinstance(value, list) and value and all(_has_steps(part, steps) for part in value)):
        return value
    if len(value) == steps and (name, steps) not in known and len(set(map(_form, value))) == 1:
        return value
    known.add((name, len(value)))
    return tuple(_with_tuples(f"{name}/{at}", part, steps, known) for at, part in enumerate(value))


def _form(value: Any) -> object:
    """The keys or the shape of nested values, going by the first item of each list."""
    if isinstance(value, dict):
        return frozenset(value)
    length = _length(value)
    return (length, _form(value[0])) if length else length


def _has_steps(value: object, steps: int) -> bool:
    if _length(value) == steps:
        return True
    parts = list(value.values()) if isinstance(value, dict) else value
    return (
        isinstance(parts, list | tuple) and bool(parts) and all(_has_steps(p, steps) for p in parts)
    )
