"""What a field's name and type say about it, so that a check knows what is normal for it."""

import re
from collections.abc import Mapping

from epistore.core.fields import Field, in_group, is_bfloat16, is_frames, without_next

_IDENTIFIER = re.compile(r"(^|[/_.])(ids?|uid|idx|index|time|timestamps?)$", re.I)
# RLDS and LeRobot keep many flags as floats.
_FLAG = re.compile(r"(^|[/_.])(is|has|terminate|done|success|valid|mask|flag)s?($|_)", re.I)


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
