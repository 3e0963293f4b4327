"""The store's names for LeRobot's features."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from epistore.core.fields import Field
from epistore.core.lerobot_keys import SOURCE_KEYS, usual_key
from epistore.sources.conventions.observations import classify
from epistore.sources.formats.lerobot.metadata import Feature

_CAMERA_PREFIX = re.compile(r"^(observations?\.)?((images?|videos?)\.)?")
_ACTION = re.compile(r"actions?(?:\.(.+))?")
_OBSERVATION = re.compile(r"(observations?|states?)(\..+)?")
_OUTCOMES = {
    "next.reward": "rewards",
    "reward": "rewards",
    "next.terminated": "terminated",
    "next.truncated": "truncated",
}


def camera_names(features: Mapping[str, Feature], others: Collection[str] = ()) -> dict[str, str]:
    """The field of each declared camera, and of `others` that turned out to be cameras."""
    keys = [key for key, feature in features.items() if feature.dtype in ("image", "video")]
    short = {key: _CAMERA_PREFIX.sub("", key) for key in (*keys, *others)}
    uses = Counter(short.values())
    return {key: f"frames/{name if uses[name] == 1 else key}" for key, name in short.items()}


def observation_name(key: str) -> str | None:
    """An observation's name without its prefix, or None if the column is not one."""
    if key in ("observation", "observations"):
        return ""
    return _CAMERA_PREFIX.sub("", key) if _OBSERVATION.fullmatch(key) else None


def other_name(key: str, keys: Collection[str]) -> str:
    """The field of a column that is neither a camera nor an observation."""
    if action := _ACTION.fullmatch(key):
        return f"actions/{action[1]}" if action[1] else "actions"
    return key if key == "reward" and "next.reward" in keys else _OUTCOMES.get(key, key)


def declared_name(key: str, field: Field, keys: Collection[str]) -> str:
    """The field of a column that is not a declared camera, if its steps are of this type."""
    if (observed := observation_name(key)) is None:
        return other_name(key, keys)
    return classify(observed, field, lambda line: None).name


def remember_key(attrs: dict[str, Any], name: str, key: str) -> None:
    """Records a field's key in the attrs if it is not the usual one, so that an export gives it
    back that key."""
    if key != usual_key(name):
        attrs.setdefault(SOURCE_KEYS, {})[name] = key
