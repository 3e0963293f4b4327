"""RLlib's columns under the store's names: the one form that all four row layouts are put in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.sources.conventions.columns import Columns, columns_from, is_core, merged
from epistore.sources.conventions.step_table import as_flags, squeezed
from epistore.sources.formats.rllib.packing import is_packed, unpacked

REMEDY = "Mend it, or go on without the row with --skip-bad."

_NAMES = {
    "obs": "observations",
    "new_obs": "next/observations",
    "terminateds": "terminated",
    "truncateds": "truncated",
}
LABELS = ("eps_id", "agent_id", "module_id")
"""Columns that say whose step it is. They never pass through an array, which could round them."""

Tuples = set[tuple[str, int]]
"""The columns known to hold a Tuple space, each with its number of parts."""


@dataclass
class Reading:
    """What reading a row depends on."""

    policy: str | None
    note: Callable[[str], None]
    tuples: Tuples = field(default_factory=set)
    """Added to as rows show them."""
    policies: dict[str, None] = field(default_factory=dict)
    """Every policy met, wanted or not."""

    def wants(self, policy: str | None) -> bool:
        if policy is not None:
            self.policies[policy] = None
        return self.policy in (None, policy or "default_policy")


@dataclass
class Batch:
    """Steps of any number of episodes."""

    place: Callable[[int], str]
    """Of a step."""
    columns: Columns
    labels: dict[str, list[Any]]
    first_step: int | None = None
    """Only for a chunk of one episode, which has no column `t`."""
    attrs: dict[str, Any] = field(default_factory=dict)


def batches_of_row(
    row: Mapping[str, Any], place: str, is_json: bool, reading: Reading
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
    cells: Mapping[str, Any], place: Callable[[int], str], is_json: bool, reading: Reading
) -> Batch:
    """Rows of one step each, given by column. A dict stands for the parts of a struct."""
    _require_columns(cells, place(0))

    def convert(name: str, values: Any) -> Columns:
        if isinstance(values, dict):
            return merged((convert(f"{name}/{k}", v) for k, v in values.items()), place(0))
        if not is_packed(values[0]):
            return columns_from(name, values, place(0), is_json)
        values = [unpacked(value, f"{place(at)}, {name}") for at, value in enumerate(values)]
        return columns_from(name, values, place(0), is_json=False)

    names = _names(cells, reading)
    columns = merged((convert(name, cells[key]) for key, name in names.items()), place(0))
    return checked_batch(place, columns, {key: cells[key] for key in LABELS if key in cells})


def checked_batch(
    place: Callable[[int], str], columns: Columns, labels: Mapping[str, Sequence[Any]]
) -> Batch:
    lengths = {name: len(rows) for name, rows in columns.items()}
    lengths |= {key: len(values) for key, values in labels.items()}
    steps = lengths.get("rewards", max(lengths.values()))
    if odd := [f"{name} has {length}" for name, length in lengths.items() if length != steps]:
        raise SourceError(f"{place(0)}: there are {steps} steps, but {some_of(odd)}. {REMEDY}")
    if "rewards" in columns:
        columns["rewards"] = squeezed(columns["rewards"])
    for name in ("terminated", "truncated"):
        if name in columns:
            columns[name] = as_flags(columns[name], f"{place(0)}, {name}")
    plain = {k: v.tolist() if isinstance(v, np.ndarray) else list(v) for k, v in labels.items()}
    for key, values in plain.items():
        if not all(isinstance(value, int | float | str | None) for value in values):
            raise SourceError(f"{place(0)}: {key} is not a number or text at each step. {REMEDY}")
    return Batch(place, columns, plain)


def stacked_columns(name: str, value: Any, place: str, is_json: bool) -> Columns:
    """A value with time inside each leaf: an array, or a dict or tuple of them."""
    if isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return merged((stacked_columns(f"{name}/{k}", v, place, is_json) for k, v in parts), place)
    if not _length(value):
        raise SourceError(f"{place}: {name} does not have a value for each step. {REMEDY}")
    return columns_from(name, value, place, is_json)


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


def _sample_batch(
    row: Any, policy: str | None, place: str, is_json: bool, reading: Reading
) -> list[Batch]:
    if not reading.wants(policy):
        return []
    _require_columns(row if isinstance(row, dict) else {}, place)
    values = {k: unpacked(v, f"{place}, {k}") for k, v in row.items() if v is not None}
    values.pop("type", None)
    steps = _length(values.get("rewards"))
    if steps is None:
        raise SourceError(f"{place}: rewards is not a list with one per step. {REMEDY}")
    if not steps and not _length(values.get("actions")):
        return []
    groups = []
    for key, name in _names(values, reading).items():
        value = values[key]
        is_per_sequence = "seq_lens" in values and key.startswith(("seq_lens", "state_in"))
        if not is_core(name) and (is_per_sequence or not _has_steps(value, steps)):
            reading.note(f"{key} is left out, because it does not have one value per step")
            continue
        if is_core(name) or _length(value) != steps or key == "prev_actions":
            value = _with_tuples(name.removeprefix("next/"), value, steps, reading.tuples)
        groups.append(stacked_columns(name, value, place, is_json and not is_packed(row[key])))
    labels = {key: _spread(values[key], steps) for key in LABELS if key in values}
    if policy is not None:
        labels["module_id"] = [policy] * steps
    return [checked_batch(lambda step: place, merged(groups, place), labels)]


def _require_columns(row: Mapping[str, Any], place: str) -> None:
    if missing := [key for key in ("obs", "actions", "rewards") if row.get(key) is None]:
        raise SourceError(f"{place}: it has no {' and no '.join(missing)}. {REMEDY}")


def _names(row: Mapping[str, Any], reading: Reading) -> dict[str, str]:
    names = {key: _NAMES.get(key, key) for key in row if key not in LABELS}
    if "dones" in row and "terminateds" not in row:
        names["dones"] = "terminated"
        reading.note("dones is stored as terminated; it does not tell a time limit from a real end")
    return names


def _length(value: object) -> int | None:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value)
    return None


def _spread(label: Any, steps: int) -> Any:
    return [label] * steps if _length(label) is None else label


def _with_tuples(name: str, value: Any, steps: int, known: Tuples) -> Any:
    """JSON writes a Tuple space as a list of its parts, which looks like a list of steps.

    Where there are as many parts as steps, and they are alike, only other rows can tell. Those
    must have as many parts, or one row with too few steps would have all others transposed.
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
