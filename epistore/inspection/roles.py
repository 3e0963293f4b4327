"""What a field's name and type say about it, so that a check knows what is normal for it."""

import math
import re
from collections.abc import Mapping

from epistore.core.fields import Field, in_group, is_bfloat16, is_frames, without_next

_IDENTIFIER = re.compile(r"(^|[/_.])(ids?|uid|idx|index|time|timestamps?)$", re.I)
# RLDS and LeRobot keep many flags as floats.
_FLAG = re.compile(r"(^|[/_.])(is|has|terminate|done|success|valid|mask|flag)s?($|_)", re.I)
_CLOCK = re.compile(r"(^|[/_.])(time|timestamps?)(_[mun]?s)?$", re.I)
_STATE = re.compile(r"state|qpos|proprio|joint|pos(e|ition)?($|[/_.])|gripper|^obs$", re.I)
_GRIPPER = re.compile(r"grip|finger|jaw|claw", re.I)
# These leap at every contact or every new goal, and rightly so.
_NOT_POSITION = re.compile(
    r"vel|accel|effort|torque|force|wrench|contact|current|tactile|goal|embedding", re.I
)
# Wider vectors are embeddings or scans.
_MAX_SIGNAL_DIMENSIONS = 128


def is_camera(name: str, field: Field) -> bool:
    return is_frames(without_next(name)) and field.kind == "array" and len(field.shape) == 3


def is_numbers(field: Field) -> bool:
    """Whether each step is a fixed number of real numbers or flags."""
    return field.kind == "array" and field.dtype.kind != "c" and field.step_bytes > 0


def is_floats(field: Field) -> bool:
    return is_numbers(field) and (field.dtype.kind == "f" or is_bfloat16(field.dtype))


def is_identifier(name: str) -> bool:
    """Whether a field says which step or episode this is, and not what happened in it."""
    return _IDENTIFIER.search(name) is not None


def is_flag(name: str) -> bool:
    return _FLAG.search(name) is not None


def has_returns(fields: Mapping[str, Field]) -> bool:
    rewards = fields.get("rewards")
    return rewards is not None and is_numbers(rewards) and rewards.shape in ((), (1,))


def is_observed(name: str) -> bool:
    return is_frames(name) or in_group(name, "observations")


def is_clock(name: str, field: Field) -> bool:
    return is_numbers(field) and field.shape in ((), (1,)) and _CLOCK.search(name) is not None


def is_gripper(name: str, field: Field, dimension: int) -> bool:
    own = field.names[dimension % len(field.names)] if field.names else ""
    return _GRIPPER.search(f"{name} {own}") is not None


def motion_fields(fields: Mapping[str, Field]) -> tuple[list[str], list[str]]:
    """The fields that tell how the robot moves: its actions, and its state."""
    names = [
        name
        for name, field in fields.items()
        if is_floats(field) and math.prod(field.shape) <= _MAX_SIGNAL_DIMENSIONS
        if not (is_frames(name) or is_identifier(name) or is_flag(name) or is_clock(name, field))
    ]
    actions = [name for name in names if in_group(name, "actions")]
    positions = [name for name in names if not _NOT_POSITION.search(name)]
    state = [name for name in positions if in_group(name, "observations")]
    return actions, state or [n for n in positions if "/" not in n and _STATE.search(n)]
