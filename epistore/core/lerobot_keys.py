"""What LeRobot calls a field. Its source format and the way back to it must agree on this."""

SOURCE_KEYS = "lerobot_keys"
"""The attr that holds a source's keys by field, where they are not the usual ones."""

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
