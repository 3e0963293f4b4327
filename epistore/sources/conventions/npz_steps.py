"""The arrays of an `.npz` file as the fields of episodes, by the names that its producers use."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import Field, is_frames
from epistore.core.rows import Array
from epistore.sources.containers.chunked import ChunkedArray, rows_between
from epistore.sources.containers.npz import Member
from epistore.sources.conventions.observations import Observation, classify
from epistore.sources.conventions.step_table import (
    add_next_observations,
    repeats_following_row,
    squeezed,
)
from epistore.sources.source import Request, SourceEpisode

Column = ChunkedArray | Array

OBSERVATION_KEYS = ("observation", "observations", "obs", "states")
ACTION_KEYS = ("action", "actions")
REWARD_KEYS = ("reward", "rewards")
RETURNS_KEY = "episode_returns"
"""IL-Datasets' one value per episode."""

_MAX_ATTR_BYTES = 2**13


def first_of(candidates: Collection[str], keys: Collection[str]) -> str | None:
    return next((key for key in candidates if key in keys), None)


def name_fields(
    columns: Mapping[str, Column], observed: Collection[str], request: Request
) -> dict[str, Observation]:
    """Where each wanted column goes. The `observed` ones are observations under their own names."""
    main, action, reward = (
        first_of(candidates, columns) for candidates in (OBSERVATION_KEYS, ACTION_KEYS, REWARD_KEYS)
    )
    targets = {}
    for key, column in columns.items():
        if key in (action, reward):
            targets[key] = Observation("actions" if key == action else "rewards")
        elif key == main:
            targets[key] = _main_target(key, columns, request)
        else:
            target = classify(key, Field(column.dtype, column.shape[1:]), request.note)
            is_camera = target.layout is not None and not key.startswith("next_")
            targets[key] = target if is_camera or key in observed else Observation(key)
    return {key: target for key, target in targets.items() if request.wants(target.name)}


def cut_episode(
    place: str,
    columns: Mapping[str, Column],
    targets: Mapping[str, Observation],
    steps: range,
    late: Collection[str] = (),
    with_final: Collection[str] = (),
) -> SourceEpisode:
    """The episode at rows `steps`.

    The `late` columns hold a step's value in the row after it. Those `with_final` hold the final
    observation in the row after the last step.
    """
    episode = SourceEpisode(place, {})
    for key, target in targets.items():
        column, shift = columns[key], int(key in late)
        start, stop = steps.start + shift, steps.stop + shift
        if target.name in ("rewards", "discount"):
            episode.fields[target.name] = squeezed(column[start:stop])
        else:
            episode.fields[target.name] = target.rows(rows_between(column, start, stop))
        if key in with_final:
            last = target.rows(rows_between(column, stop, stop + 1))
            episode.final[target.name] = last[0] if isinstance(last, np.ndarray) else last
    return episode


def next_key(keys: Collection[str]) -> str | None:
    """The key of the observations that follow the actions, if there is one."""
    return first_of([f"next_{first_of(OBSERVATION_KEYS, keys)}"], keys)


def next_repeats(columns: Mapping[str, Column], bounds: Array | None, request: Request) -> bool:
    """Whether nothing is lost by keeping only each episode's last next observation."""
    if (key := next_key(columns)) is None:
        return True
    main = key.removeprefix("next_")
    name = _main_target(main, columns, request).name
    if is_frames(name) and not request.wants(name):
        return True  # so that it is dropped along with its camera, unread
    return repeats_following_row(columns[main], columns[key], bounds)


def transitions(
    columns: Mapping[str, Column], observed: Collection[str], repeats: bool, request: Request
) -> Callable[[str, range], SourceEpisode]:
    """What cuts an episode, given its place, from columns in which every row is a step."""
    key = next_key(columns)
    targets = name_fields({k: c for k, c in columns.items() if k != key}, observed, request)

    def cut(place: str, steps: range) -> SourceEpisode:
        episode = cut_episode(place, columns, targets, steps)
        if key is not None and steps:
            target = _main_target(key, columns, request)
            if request.wants(target.name if repeats else f"next/{target.name}"):
                rows = rows_between(columns[key], steps[-1 if repeats else 0], steps.stop)
                nexts = {target.name: target.rows(rows)}
                add_next_observations(episode, nexts, nexts if repeats else (), request.note)
        return episode

    return cut


def step_columns(members: Mapping[str, Member], length: int, request: Request) -> dict[str, Column]:
    """The arrays that have `length` rows, which those that an episode cannot lack must have."""
    columns: dict[str, Column] = {}
    for key, member in members.items():
        if key != RETURNS_KEY and member.shape[:1] == (length,):
            columns[key] = member.streamed()
        elif key in ("actions", "episode_starts") and _is_flattened(member, length):
            request.note(f"{key} is flattened in the source; it is given one row per step again")
            columns[key] = member.whole().reshape(length, -1)
        elif key in (*OBSERVATION_KEYS, *ACTION_KEYS, *REWARD_KEYS):
            raise _wrong_length(member, length)
    return columns


def as_attr(member: Member, length: int) -> Any:
    """The value of an array that has no row per step, unless it is so large that it should."""
    if member.nbytes > _MAX_ATTR_BYTES:
        raise _wrong_length(member, length)
    values = member.whole()
    values = np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values
    return values.item() if values.size == 1 else values.tolist()


def _main_target(key: str, columns: Mapping[str, Column], request: Request) -> Observation:
    """The source's own observation has no name, unless `image` would then be taken twice."""
    name = key.removeprefix("next_") if "image" in columns else ""
    return classify(name, Field(columns[key].dtype, columns[key].shape[1:]), request.note)


def _is_flattened(member: Member, length: int) -> bool:
    size = member.shape[0] if len(member.shape) == 1 else 0
    return size > length > 0 and size % length == 0


def _wrong_length(member: Member, length: int) -> SourceError:
    return SourceError(
        f"{member.place}: its shape is {list(member.shape)}, but the other arrays have {length} "
        "rows. Mend the file, or go on without it with --skip-bad."
    )
