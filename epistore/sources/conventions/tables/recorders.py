"""The conventions of some recorders, each with the evidence by which it is recognised.

The evidence lies in the arrays and in the file's name, so it holds in any container and under any
option. A table that shows none is read plainly: every row is a step, and nothing is shifted.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from epistore.core.errors import SourceError
from epistore.sources.containers.arrays import BadArray
from epistore.sources.conventions.step_table import Note, squeezed
from epistore.sources.conventions.tables.marks import find_marks
from epistore.sources.conventions.tables.options import AmbiguousError
from epistore.sources.conventions.tables.steps import Steps

# The fields that an environment returns along with an observation, about the action before it.
OUTCOMES = r"(?:rewards|terminated|truncated)(?:/.*)?|discount|success|log[_/].*"
# Those that a policy returns for an observation. The final observation has none.
CHOICES = r"actions(?:/.*)?|logprob"

_OGBENCH_NAME = re.compile(r".*-v[0-9]+(-[0-9]+)?(-val)?\.npz")
_STAMPED_NAME = re.compile(r"[0-9]{8}T[0-9]{6}[_-].*[0-9]\.npz")
_NOT_OBSERVED = re.compile(
    rf"{OUTCOMES}|{CHOICES}|action|reward|physics|id|stepid|consec|reset|.*/.*"
)
OBSERVATIONS = {"observation", "observations", "obs", "states"}


def as_recorded(steps: Steps, file_name: str, note: Note) -> Steps:
    """The table with the conventions of its recorder, if it is evidently one of these."""
    if steps.late is not None:
        return steps
    found = _v_d4rl(steps, note) or _ogbench(steps, file_name, note)
    if found := found or _drq_or_dreamer(steps, file_name, note):
        return found
    if steps.options.reset_row is None and {"is_first", "step_type"} & steps.arrays.keys():
        note(
            "a row's action is taken to follow its observation. Recorders that write is_first or "
            "step_type often store the one that led to it: if so, use -o reset_row=true"
        )
    return steps


def is_ogbench(keys: Collection[str], file_name: str) -> bool:
    """It has no rewards, and either the simulator's state or a name that ends in a version."""
    usual, simulator = {"observations", "actions", "terminals"}, {"qpos", "qvel", "button_states"}
    has_keys = usual <= set(keys) <= usual | simulator
    return has_keys and ("qpos" in keys or bool(_OGBENCH_NAME.fullmatch(file_name)))


def unflattened(steps: Steps, note: Note) -> Steps:
    """IL-Datasets flattens actions of several dimensions, and repeats each start flag as often."""
    arrays = dict(steps.arrays)
    is_its = arrays.keys() == {"states", "actions"} or {"episode_returns", "episode_starts"} & {
        *arrays
    }
    seen = arrays.get("obs", arrays.get("states"))
    if not is_its or seen is None or len(seen.shape) < 2:
        return steps
    length = seen.shape[0]
    for key in filter(arrays.__contains__, ("actions", "episode_starts")):
        size = arrays[key].shape[0] if len(arrays[key].shape) == 1 else 0
        if size > length > 0 and size % length == 0 and not isinstance(arrays[key], BadArray):
            note(f"{key} is flattened in the source; it is given one row per step again")
            rows = arrays[key][:].reshape(length, -1)
            arrays[key] = rows if key == "actions" else rows[:, 0]
    return replace(steps, arrays=arrays)


def with_dreamer_names(steps: Steps) -> Steps:
    """Dreamer has no one key for its observation: every entry of it is an array of its own."""
    if steps.options.observations or OBSERVATIONS & steps.arrays.keys():
        return steps
    marks = find_marks(steps.arrays).values()
    is_seen = (k for k, a in steps.arrays.items() if a.shape and k not in marks)
    names = {key: f"observations/{key}" for key in is_seen if not _NOT_OBSERVED.fullmatch(key)}
    return replace(steps, arrays={names.get(k, k): a for k, a in steps.arrays.items()})


def _v_d4rl(steps: Steps, note: Note) -> Steps | None:
    """dm_env's time steps, with the action that led to each. TF-Agents has `next_step_type` too."""
    arrays = dict(steps.arrays)
    keys = {"observation", "action", "reward", "discount", "step_type"}
    if not keys <= arrays.keys() or "next_step_type" in arrays or steps.options.reset_row is False:
        return None
    kinds = squeezed(arrays.pop("step_type")[:])
    if kinds.ndim != 1 or not np.isin(kinds, (0, 1, 2)).all():
        raise SourceError(f"{steps.place}, step_type: a step's type is 0, 1 or 2. Correct it.")
    note(
        "episodes are given by step_type. Action, reward and discount move one row earlier, to "
        "the observation that was acted on; the last observation is the final one"
    )
    is_absorbing = (kinds == 2) & (squeezed(arrays["discount"][:]) == 0)
    arrays |= {"is_first": kinds == 0, "terminated": is_absorbing}
    arrays["truncated"] = (kinds == 2) & ~is_absorbing
    return replace(steps, arrays=arrays, late=f"{OUTCOMES}|{CHOICES}", unflagged_end="incomplete")


def _ogbench(steps: Steps, file_name: str, note: Note) -> Steps | None:
    """`terminals` marks a row that is only an observation."""
    arrays, options = dict(steps.arrays), steps.options
    if not is_ogbench(arrays, file_name) or options.reset_row is not None:
        return None
    note(
        "as in OGBench, an episode's last row is its final observation, and terminals only ends "
        "the recording, so it is stored as truncated. If each row is a step, use -o reset_row=false"
    )
    arrays["truncated"] = ends = arrays.pop("terminals")
    arrays["terminated"] = np.zeros(ends.shape, bool)
    told = tuple("truncated" if key == "terminals" else key for key in options.ends)
    options = replace(options, ends=told)
    return replace(steps, arrays=arrays, options=options, late="", unflagged_end="incomplete")


def _drq_or_dreamer(steps: Steps, file_name: str, note: Note) -> Steps | None:
    """DrQ-v2, ExORL and Dreamer start with the reset, whose action and reward are zeros."""
    keys, has_reset = steps.arrays.keys(), steps.options.reset_row
    is_named = bool(_STAMPED_NAME.fullmatch(file_name))
    # RLDS has the same flags beside `observation`, and there an action follows its observation.
    has_keys = "observation" not in keys if "is_first" in keys else "discount" in keys
    is_like = {"action", "reward"} <= keys and (is_named or has_keys)
    if has_reset is None and is_like:
        action = steps.arrays["action"]
        odd = [key for key in ("action", "reward") if not _starts_with_zeros(steps, key)]
        if action.shape[:1] != steps.arrays["reward"].shape[:1]:
            odd = []  # one of them has lost rows, and is reported for that
        if odd and is_named:
            raise AmbiguousError(
                f"{steps.place}: the {odd[0]} in row 0 is not zero, so that row may not be the "
                "reset that it is in DrQ-v2's and Dreamer's files. Pass -o reset_row=false if a "
                "row's action was taken on its observation, or -o reset_row=true if it led to it."
            )
        is_choice = len(action.shape) == 1 and action.dtype.kind != "f"  # of which 0 is just one
        has_reset = not odd and (is_named or not is_choice or isinstance(action, BadArray))
    if has_reset or (is_like and steps.options.reset_row is not None):
        steps = with_dreamer_names(steps)
    if not has_reset:
        return None
    note(
        "row 0 is the reset, so actions and rewards are moved one row up. If a row's action was "
        "taken on its observation, use -o reset_row=false"
    )
    return with_endings(replace(steps, late=f"{OUTCOMES}|{CHOICES}"))


def with_endings(steps: Steps) -> Steps:
    """Without Dreamer's flags, a `discount` of 0 is termination and any other end a time limit."""
    arrays, marks = dict(steps.arrays), find_marks(steps.arrays)
    if "terminated" not in marks and "discount" in arrays:
        with suppress(SourceError):  # reading the field reports it
            arrays["terminated"] = squeezed(arrays["discount"][:]) == 0
    return replace(
        steps,
        arrays=arrays,
        is_episode=steps.is_episode or marks.keys() <= {"counter"},
        unflagged_end="incomplete" if "done" in marks else "truncated",
    )


def _starts_with_zeros(steps: Steps, key: str) -> bool:
    with suppress(SourceError):  # reading the field reports it
        array = steps.arrays[key]
        is_numbers = bool(array.shape) and array.dtype.kind in "biuf"
        return is_numbers and not np.nan_to_num(array[:1]).any()
    return True
