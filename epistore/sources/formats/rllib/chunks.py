"""The new API stack's episodes, and chunks of them, each one msgpack map."""

from typing import Any

import msgspec
import numpy as np

from epistore.core.errors import SourceError
from epistore.io.limits import MAX_NESTING
from epistore.sources.containers.json_lines import json_compatible
from epistore.sources.containers.pickled_values import array_from, dtype_from
from epistore.sources.containers.pickles import unpickle
from epistore.sources.conventions.columns import FieldArrays, is_core, merged, stacked_columns
from epistore.sources.formats.rllib.batch import (
    REMEDY,
    Batch,
    ReadState,
    by_position,
    checked_batch,
)
from epistore.sources.source import Wants

_MALFORMED = (msgspec.DecodeError, RecursionError, ValueError, TypeError, KeyError, AttributeError)


def batches_of_chunk(cell: bytes, place: str, reading: ReadState) -> list[Batch]:
    try:
        state = _with_arrays(msgspec.msgpack.decode(cell), place, depth=0)
        return _batches(state, place, reading)
    except SourceError:
        raise
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SourceError(f"{place}: not an RLlib episode ({cause}). {REMEDY}") from error


def _batches(state: dict[str, Any], place: str, reading: ReadState) -> list[Batch]:
    first, steps = int(state["t_started"]), int(state["t"] - state["t_started"])
    if not steps or not reading.wants_policy(state.get("module_id")):
        return []
    buffers = {key: state[key] for key in ("observations", "actions", "rewards")}
    buffers |= {"infos": state.get("infos"), **(state.get("extra_model_outputs") or {})}
    groups, wants = [], reading.request.wants
    for name, buffer in buffers.items():
        if buffer is not None and len(buffer["data"]):
            columns = _buffer_columns(name, buffer, place, wants)
            if name in ("observations", "infos"):  # these also have one after the last action
                groups.append({f"next/{leaf}": rows[1:] for leaf, rows in columns.items()})
                columns = {leaf: rows[:-1] for leaf, rows in columns.items()}
            groups.append(columns)
        elif is_core(name):
            raise ValueError(f"it has no {name}")
    columns = merged(groups, place)
    if wants("rewards") and len(columns["rewards"]) != steps:
        raise ValueError(f"it runs for {steps} steps, but has {len(columns['rewards'])} rewards")
    for name in ("terminated", "truncated"):
        columns[name] = (np.arange(steps) == steps - 1) & bool(state[f"is_{name}"])
    labels = {"eps_id": state["id_"]} | {key: state.get(key) for key in ("agent_id", "module_id")}
    batch = checked_batch(
        lambda step: place, columns, {k: [v] * steps for k, v in labels.items()}, steps, wants
    )
    batch.first_step = first
    for key in ("multi_agent_episode_id", "custom_data"):
        if state.get(key):
            batch.attrs[key] = json_compatible(state[key])
    reading.request.note("the episodes' spaces and clock times are left out")
    return [batch]


def _buffer_columns(name: str, buffer: dict[str, Any], place: str, wants: Wants) -> FieldArrays:
    """A buffer's arrays without its lookback, which repeats the end of the chunk before."""
    # Finalized data has arrays for leaves, so a list in it is a Tuple space.
    data = by_position(buffer["data"], list if buffer.get("finalized") else tuple)
    columns = stacked_columns(name, data, place, False, wants)
    return {leaf: rows[buffer["lookback"] :] for leaf, rows in columns.items()}


def _with_arrays(value: Any, place: str, depth: int) -> Any:
    """The value with msgpack-numpy's maps as the arrays and scalars that they stand for."""
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested over {MAX_NESTING} levels deep")
    if isinstance(value, list):
        return [_with_arrays(item, place, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if b"nd" not in value:
        return {key: _with_arrays(item, place, depth + 1) for key, item in value.items()}
    if value.get(b"kind") == b"O":
        return unpickle(value[b"data"], place)
    if value.get(b"kind") == b"V":
        raise ValueError("it holds a structured array")
    dtype = dtype_from(value[b"type"])
    if dtype.hasobject:
        raise ValueError("an array of objects is not marked as one")
    return array_from(value[b"data"], dtype, tuple(value[b"shape"]) if value[b"nd"] else ())[()]
