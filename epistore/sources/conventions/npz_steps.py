"""The arrays of an `.npz` file as the fields of episodes, by the names that its producers use."""

from collections import Counter
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.sources.containers.arrays import BadArray, SourceArray
from epistore.sources.containers.json_lines import plain
from epistore.sources.containers.npz import Member
from epistore.sources.conventions.observations import classify, names_a_camera
from epistore.sources.conventions.series import Series, Transitions
from epistore.sources.conventions.step_table import Note
from epistore.sources.source import Request

OBSERVATION_KEYS = ("observation", "observations", "obs", "states")
ACTION_KEYS = ("action", "actions")
REWARD_KEYS = ("reward", "rewards")
MAX_ATTR_BYTES = 2**13

_PER_EPISODE = "episode_returns"  # IL-Datasets


def first_of(candidates: Collection[str], keys: Collection[str]) -> str | None:
    return next((key for key in candidates if key in keys), None)


def name_fields(
    arrays: Mapping[str, SourceArray], observed: Collection[str], note: Note
) -> dict[str, Series]:
    """The arrays under the store's names. The `observed` ones are observations by their own."""
    main, action, reward = (
        first_of(candidates, arrays) for candidates in (OBSERVATION_KEYS, ACTION_KEYS, REWARD_KEYS)
    )
    series = {}
    for key, array in arrays.items():
        if key in (action, reward):
            series[key] = Series("actions" if key == action else "rewards", array)
            continue
        # The source's own observation has no name, unless `image` would then be taken twice.
        name = "" if key == main and "image" not in arrays else key
        found = classify(name, Field(array.dtype, array.shape[1:]), note)
        if isinstance(array, BadArray) and len(array.shape) == 1 and names_a_camera(key):
            series[key] = Series(f"frames/{key}", array)
        elif key == main or key in observed or (found.layout and not key.startswith("next_")):
            series[key] = Series(found.name, array, found.layout)
        else:
            series[key] = Series(key, array, is_scalar=key == "discount")
    if renamed := [
        f"{k} as {series[k].name}" for k in (main, action, reward) if k and k != series[k].name
    ]:
        note(f"stored under other names: {', '.join(renamed)}")
    return series


def next_key(keys: Collection[str]) -> str | None:
    """The key of the observations that follow the actions, if there is one."""
    return first_of([f"next_{first_of(OBSERVATION_KEYS, keys)}"], keys)


def transitions(
    arrays: Mapping[str, SourceArray], observed: Collection[str], note: Note
) -> Transitions:
    after = next_key(arrays)
    series = name_fields({key: a for key, a in arrays.items() if key != after}, observed, note)
    return Transitions(series, {after.removeprefix("next_"): arrays[after]} if after else {})


def count_rows(members: Mapping[str, Member], request: Request) -> int | None:
    """The length that the observations, or else the actions or the rewards, share with another
    array. If none does, that of the first of them that is kept. None if there are none."""
    sound = {key: member for key, member in members.items() if member.shape and not member.error}
    keys = [key for key in (*OBSERVATION_KEYS, *ACTION_KEYS, *REWARD_KEYS) if key in sound]
    if not keys:
        for member in filter(attrgetter("error"), members.values()):
            raise SourceError(member.error)
        return None
    counts = Counter(member.shape[0] for member in sound.values())
    first = sound[keys[0]].shape[0]
    if "actions" in sound and _is_flattened(sound["actions"], first):
        return first
    if not (agreed := [key for key in keys if counts[sound[key].shape[0]] > 1]):
        series = name_fields({key: sound[key].streamed() for key in sound}, (), request.note)
        agreed = [key for key in keys if request.wants(series[key].name)] or keys
    return sound[agreed[0]].shape[0]


def step_arrays(
    members: Mapping[str, Member], length: int, note: Note, required: Collection[str] = ()
) -> dict[str, SourceArray]:
    """The arrays that are fields: those with `length` rows, and those that ought to have."""
    arrays: dict[str, SourceArray] = {}
    for key, member in members.items():
        if member.error is None and key != _PER_EPISODE and member.shape[:1] == (length,):
            arrays[key] = member.streamed()
        elif key in ("actions", "episode_starts") and _is_flattened(member, length):
            note(f"{key} is flattened in the source; it is given one row per step again")
            arrays[key] = member.whole().reshape(length, -1)
        elif member.error or key in (*OBSERVATION_KEYS, *ACTION_KEYS, *REWARD_KEYS, *required):
            message = member.error or (
                f"{member.place}: its shape is {list(member.shape)}, but the other arrays have "
                f"{length} rows. Mend the file, or go on without it with --skip-bad."
            )
            arrays[key] = BadArray(message, (length, *member.shape[1:]), member.dtype)
    return arrays


def as_attr(member: Member) -> Any:
    values = member.whole()
    return plain(values.item() if values.size == 1 else values)


def _is_flattened(member: Member, length: int) -> bool:
    size = member.shape[0] if len(member.shape) == 1 and member.error is None else 0
    return size > length > 0 and size % length == 0
