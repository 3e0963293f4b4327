"""The keys of a batch. One field may come under several: as next/<field>, as a goal, as a mask."""

from collections.abc import Collection

from epistore.core.fields import MASKS, in_group, is_frames

DIMS = f"{MASKS}/dims"
"""The group of the masks by which a mix marks the real dimensions of a padded vector."""
GOAL_KEYS = ("episode", "step", "reached")
"""What each goal has under its name, besides observations and frames."""


def is_observation(name: str) -> bool:
    return is_frames(name) or in_group(name, "observations")


def goal_names(keys: Collection[str]) -> list[str]:
    """The goals among a batch's keys: the groups that have all of `GOAL_KEYS`."""
    names = (str(key).partition("/")[0] for key in keys if str(key).endswith("/reached"))
    return [name for name in names if all(f"{name}/{own}" in keys for own in GOAL_KEYS)]


def without_mask(key: str) -> str:
    """The key that a mask belongs to. Any other key is left as it is."""
    return key.removeprefix(f"{DIMS}/" if key.startswith(f"{DIMS}/") else f"{MASKS}/")


def field_of(key: str, goals: Collection[str]) -> str:
    """The field behind a key: `frames/top` for its next value, its goals and all their masks."""
    key = without_mask(key)
    first, _, rest = key.partition("/")
    return rest if rest and (first == "next" or (first in goals and rest not in GOAL_KEYS)) else key


def camera_keys(keys: Collection[str]) -> set[str]:
    """The keys of frames, and of their masks."""
    goals = goal_names(keys)
    return {key for key in keys if is_frames(field_of(key, goals))}
