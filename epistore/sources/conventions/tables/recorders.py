"""The conventions of some well-known recorders, and the evidence by which each is recognised.

The evidence is in the arrays and the file's name, so it holds in any container. In a table that
shows none, every row is a step and nothing is shifted.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from epistore.core.errors import SourceError
from epistore.sources.containers.arrays import BadArray
from epistore.sources.conventions.step_table import squeezed
from epistore.sources.conventions.tables.marks import find_marks
from epistore.sources.conventions.tables.options import AmbiguousError
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Note

# The fields that an environment returns with an observation, and that are about the action before
# it.
OUTCOME_FIELDS = r"(?:rewards|terminated|truncated)(?:/.*)?|discount|success|log[_/].*"
# The fields that a policy returns for an observation. The final observation has none of them.
POLICY_FIELDS = r"actions(?:/.*)?|logprob"
# Where row 0 is the reset, a row holds the action that led to it and what came of that.
_AFTER_THE_RESET = f"{OUTCOME_FIELDS}|{POLICY_FIELDS}"

_OGBENCH_NAME = re.compile(r".*-v[0-9]+(-[0-9]+)?(-val)?\.npz")
_TIMESTAMPED_NAME = re.compile(r"[0-9]{8}T[0-9]{6}[_-].*[0-9]\.npz")
_NOT_OBSERVED = re.compile(
    rf"{OUTCOME_FIELDS}|{POLICY_FIELDS}|action|reward|physics|id|stepid|consec|reset|.*/.*"
)
OBSERVATION_KEYS = {"observation", "observations", "obs", "states"}


def with_recorder_conventions(steps: StepArrays, file_name: str, note: Note) -> StepArrays:
    """The table, set up to be read as its recorder means it if that is V-D4RL, OGBench, DrQ-v2 or
    Dreamer."""
    if steps.has_final_row:
        return steps
    found = _as_v_d4rl(steps, note) or _as_ogbench(steps, file_name, note)
    if found := found or _as_drq_or_dreamer(steps, file_name, note):
        return found
    if steps.options.reset_row is None and {"is_first", "step_type"} & steps.arrays.keys():
        note(
            "a row's action is taken to follow its observation. Recorders that write is_first or "
            "step_type often store the one that led to it: if so, use -o reset_row=true"
        )
    return steps


def is_ogbench(keys: Collection[str], file_name: str) -> bool:
    """Whether a file is OGBench's: it has no rewards, and has the simulator's state or a name that
    ends in a version."""
    usual, simulator = {"observations", "actions", "terminals"}, {"qpos", "qvel", "button_states"}
    has_telling_key = usual <= set(keys) <= usual | simulator
    return has_telling_key and ("qpos" in keys or bool(_OGBENCH_NAME.fullmatch(file_name)))


def with_actions_unflattened(steps: StepArrays, note: Note) -> StepArrays:
    """Gives the actions and start flags of IL-Datasets one row per step. It saves all action
    vectors as one long vector, and repeats each flag to match."""
    arrays = dict(steps.arrays)
    keys = set(arrays)
    is_il_datasets = keys == {"states", "actions"} or keys & {"episode_returns", "episode_starts"}
    observed = arrays.get("obs", arrays.get("states"))
    if not is_il_datasets or observed is None or len(observed.shape) < 2:
        return steps
    length = observed.shape[0]
    for key in filter(arrays.__contains__, ("actions", "episode_starts")):
        size = arrays[key].shape[0] if len(arrays[key].shape) == 1 else 0
        if size > length > 0 and size % length == 0 and not isinstance(arrays[key], BadArray):
            note(f"{key} is flattened in the source; it is given one row per step again")
            rows = arrays[key][:].reshape(length, -1)
            arrays[key] = rows if key == "actions" else rows[:, 0]
    return replace(steps, arrays=arrays)


def with_dreamer_names(steps: StepArrays) -> StepArrays:
    """Moves Dreamer's observations into the group `observations`. It saves each as an array of its
    own, such as `image`."""
    if steps.options.observations or OBSERVATION_KEYS & steps.arrays.keys():
        return steps
    marks = find_marks(steps.arrays).values()
    candidates = (k for k, a in steps.arrays.items() if a.shape and k not in marks)
    names = {key: f"observations/{key}" for key in candidates if not _NOT_OBSERVED.fullmatch(key)}
    return replace(steps, arrays={names.get(k, k): a for k, a in steps.arrays.items()})


def _as_v_d4rl(steps: StepArrays, note: Note) -> StepArrays | None:
    """The table as V-D4RL means it, or None if it is not V-D4RL's. A row is one of dm_env's time
    steps, with the action that led to it."""
    arrays = dict(steps.arrays)
    keys = {"observation", "action", "reward", "discount", "step_type"}
    # TF-Agents has the same keys and `next_step_type`, and there an action follows its observation.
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
    steps = replace(steps, arrays=arrays, unflagged_end="incomplete")
    return replace(steps, has_final_row=True, late_fields=_AFTER_THE_RESET)


def _as_ogbench(steps: StepArrays, file_name: str, note: Note) -> StepArrays | None:
    """The table as OGBench means it, or None if it is not OGBench's. `terminals` marks a row that
    is only a final observation."""
    arrays, options = dict(steps.arrays), steps.options
    if not is_ogbench(arrays, file_name) or options.reset_row is not None:
        return None
    note(
        "as in OGBench, an episode's last row is its final observation, and terminals only ends "
        "the recording, so it is stored as truncated. If each row is a step, use -o reset_row=false"
    )
    arrays["truncated"] = ends = arrays.pop("terminals")
    arrays["terminated"] = np.zeros(ends.shape, bool)
    named_keys = tuple("truncated" if key == "terminals" else key for key in options.ends)
    options = replace(options, ends=named_keys)
    return replace(
        steps, arrays=arrays, options=options, has_final_row=True, unflagged_end="incomplete"
    )


def _as_drq_or_dreamer(steps: StepArrays, file_name: str, note: Note) -> StepArrays | None:
    """The table as DrQ-v2, ExORL and Dreamer mean it, or None if it is not theirs. Row 0 is the
    reset, whose action and reward are zeros."""
    keys, has_reset = steps.arrays.keys(), steps.options.reset_row
    has_their_name = bool(_TIMESTAMPED_NAME.fullmatch(file_name))
    # RLDS has the same flags beside `observation`, and there an action follows its observation.
    has_telling_key = "observation" not in keys if "is_first" in keys else "discount" in keys
    has_their_keys = {"action", "reward"} <= keys and (has_their_name or has_telling_key)
    if has_reset is None and has_their_keys:
        action = steps.arrays["action"]
        nonzero = [key for key in ("action", "reward") if not _starts_with_zeros(steps, key)]
        if action.shape[:1] != steps.arrays["reward"].shape[:1]:
            nonzero = []  # one of them has lost rows, and is reported for that
        if nonzero and has_their_name:
            raise AmbiguousError(
                f"{steps.place}: the {nonzero[0]} in row 0 is not zero, so that row may not be the "
                "reset that it is in DrQ-v2's and Dreamer's files. Pass -o reset_row=false if a "
                "row's action was taken on its observation, or -o reset_row=true if it led to it."
            )
        # A discrete action is often 0 by chance, so that is no evidence of a reset.
        is_discrete = len(action.shape) == 1 and action.dtype.kind != "f"
        has_reset = not nonzero and (
            has_their_name or not is_discrete or isinstance(action, BadArray)
        )
    if has_reset or (has_their_keys and steps.options.reset_row is not None):
        steps = with_dreamer_names(steps)
    if not has_reset:
        return None
    note(
        "row 0 is the reset, so actions and rewards are moved one row up. If a row's action was "
        "taken on its observation, use -o reset_row=false"
    )
    return with_discount_endings(replace(steps, has_final_row=True, late_fields=_AFTER_THE_RESET))


def with_discount_endings(steps: StepArrays) -> StepArrays:
    """Says how a DrQ-v2 or Dreamer episode ended. If the table has no flag for it, a `discount` of
    0 is termination and any other end is a time limit."""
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


def _starts_with_zeros(steps: StepArrays, key: str) -> bool:
    with suppress(SourceError):  # reading the field reports it
        array = steps.arrays[key]
        is_numbers = bool(array.shape) and array.dtype.kind in "biuf"
        return is_numbers and not np.nan_to_num(array[:1]).any()
    return True
