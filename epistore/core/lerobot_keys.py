"""What LeRobot calls a field. Its source format and the way back to it must agree on this."""

from collections.abc import Mapping
from typing import Any

from epistore.core.fields import Field

SOURCE_KEYS = "lerobot_keys"
"""The attr that holds a source's keys by field, where they are not the usual ones."""
DEPTH_UNITS = "depth_units"
"""The attr that holds the unit of depth cameras by field, where it is not the usual one."""
IS_MASKS = "is_step_mask"
"""In a feature's `info`, marks the column in which an export says which steps are valid."""
TOOLS = "lerobot_tools"
"""The attr that holds the schemas of the tools which a dataset's messages call."""

SCORES = "scores"
"""The folder of score files, the group of their fields, and the attr that describes them."""
IS_SCORED = "is_scored"
"""The field beside a score's columns that says which steps have a row."""
SCORE_KEYS = ("index", "episode_index", "frame_index")
SCORE_FORMAT = {"lerobot.scores.format": "lerobot.scores", "lerobot.scores.schema_version": "1"}

_KEYS = {
    "frames": "observation.image",
    "observations": "observation.state",
    "actions/value": "action",
    "rewards": "next.reward",
    "terminated": "next.terminated",
    "truncated": "next.truncated",
}
_PREFIXES = {"frames": "observation.images", "observations": "observation", "actions": "action"}


def usual_key(name: str) -> str:
    group, *rest = name.split("/")
    return _KEYS.get(name) or ".".join([_PREFIXES.get(group, group), *rest])


def usual_depth_unit(field: Field) -> str:
    """The unit that LeRobot assumes when it records depth frames of this type."""
    return "m" if field.dtype.kind == "f" else "mm"


def renamed_attrs(attrs: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """The attrs that are keyed by field, if they change when fields are renamed or dropped.

    `names` maps each field that is kept to its new name.
    """
    return {
        key: {names[old]: value for old, value in by_field.items() if old in names}
        for key in (SOURCE_KEYS, DEPTH_UNITS)
        if isinstance(by_field := attrs.get(key), dict)
        if any(names.get(old) != old for old in by_field)
    }
