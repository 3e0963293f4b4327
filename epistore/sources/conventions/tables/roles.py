"""Which arrays are the observations, the actions and the rewards.

These three are called roles. An array has one by its usual name, or because an option names it.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np

from epistore.core.errors import SourceError, UsageError, some_of
from epistore.core.fields import in_group, is_frames, matches
from epistore.core.rows import Array, object_rows
from epistore.sources.containers.arrays import (
    BadArray,
    DerivedArray,
    JoinedArray,
    SourceArray,
    described,
)
from epistore.sources.conventions.series import Series, TransitionArrays
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.steps import Arrays, StepArrays
from epistore.sources.source import Note

EPISODE_WORD = "(?:episode|ep|eps|traj|trajectory|demo|rollout|path|seq)s?"
EPISODE_NAME = re.compile(f"(?:{EPISODE_WORD}|run|trial)?[_ -]?[0-9]+", re.I)

# The usual names, best first. So beside `obs`, `states` is the simulator's state and keeps its
# name.
_ROLE_NAMES = {
    "actions": ("actions?", "acts?|acs?"),
    "observations": ("observations?", "obs(?:es)?|ob", "states?"),
    "rewards": ("rewards?", "rews?|next[.]reward"),
}
_OBSERVATION_WORD = re.compile(f"^(?:{'|'.join(_ROLE_NAMES['observations'])})(?![a-z])", re.I)
_COLUMN_SELECTOR = re.compile(
    r"(?P<key>.+)\[(?P<start>-?[0-9]+)?(?P<colon>:(?P<stop>-?[0-9]+)?)?\]"
)
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
_NEXT = re.compile(r"^(?:next|new)[_. /]?|[_. ](?:next|tp1)(?![a-z])", re.I)
# `action_mask` and `obs_mean` are about the actions and observations, and no part of them.
_NOT_A_PART = re.compile(
    r"(?:log_?)?probs?|logp|logits|masks?|mean|std|min|max|dims?|space|names?|type|is_pad|next|tp1"
    r"|dist.*|.*time(?:stamp)?s?",
    re.I,
)


def keys_of(role: str, keys: Collection[str], options: TableOptions) -> dict[str, str]:
    """The keys that have a role. Each maps to the rest of its name, such as "rgb" for `obs_rgb`, or
    "" for `obs`."""
    usual = _usual_keys(role, tuple(keys))
    if not (patterns := getattr(options, role)):
        return usual
    found = {}
    for pattern in patterns:
        is_alone = len(patterns) == 1 or _OBSERVATION_WORD.fullmatch(pattern)
        for key in keys:
            if matches(key, pattern):
                found[key] = key[len(pattern) + 1 :] if is_alone and in_group(key, pattern) else key
    # Naming the arrays that would be taken anyway changes none of their names.
    return {key: usual[key] for key in found} if found.keys() == usual.keys() else found


def has_role(role: str, names: Collection[str], options: TableOptions) -> bool:
    """Whether one of a group's members has the role, or is a subgroup in which an option looks for
    it."""
    firsts = [re.split(r"/|\[[-:0-9]+\]$", pattern)[0] for pattern in getattr(options, role)]
    is_above = any(fnmatchcase(name, first) for first in firsts for name in names)
    return is_above or bool(keys_of(role, names, options))


def leading_role(options: TableOptions) -> str:
    """The role by which a table is recognised: the actions, unless `-o actions=none` says that
    there are none."""
    return "observations" if options.actions == ("none",) else "actions"


def has_role_name(key: str, options: TableOptions) -> bool:
    """Whether a key is named like an array with a role, or like a next observation."""
    return bool(_NEXT.search(key)) or any(has_role(role, [key], options) for role in _ROLE_NAMES)


def no_actions_message(place: str, arrays: Arrays) -> str:
    faults = [array.message for array in arrays.values() if isinstance(array, BadArray)]
    return (
        f"{place}: not in any known format, and no array is named like actions. It holds "
        f"{described(arrays)}. Say what they are with -o actions=NAME (or none) and "
        "-o observations=NAME, each with names, globs, or columns such as NAME[0:3]."
        + "".join(f" {fault}" for fault in faults[:1])
    )


def with_columns_picked(steps: StepArrays) -> StepArrays:
    """Adds an array for each selection in the options, such as `both[2]` or `both[:2]`, with that
    text as its key. An array is removed if all of its columns are selected."""
    arrays = dict(steps.arrays)
    unpicked: dict[str, set[int]] = {}
    for pattern in (pattern for role in _ROLE_NAMES for pattern in getattr(steps.options, role)):
        pick = _COLUMN_SELECTOR.fullmatch(pattern)
        if pattern in arrays or not pick or (array := arrays.get(pick["key"])) is None:
            continue
        # Episodes of several lengths are an array of arrays.
        shape = np.shape(array[:1][0]) if array.dtype == object else array.shape[1:]
        start, stop = (None if each is None else int(each) for each in pick.group("start", "stop"))
        columns = range(shape[-1] if shape else 0)
        if pick["colon"] or start is None:
            index: int | slice = slice(start, stop)
            picked = columns[start:stop]
        else:
            index, picked = start, columns[start:][:1] if start >= -len(columns) else range(0)
        if not picked:
            found = described({pick["key"]: array})
            raise UsageError(f"{steps.place}: {pattern} selects no column of {found}.")
        arrays[pattern] = _columns(array, index)
        unpicked[pick["key"]] = unpicked.get(pick["key"], set(columns)) - set(picked)
    return replace(steps, arrays={k: a for k, a in arrays.items() if unpicked.get(k, True)})


def name_fields(steps: StepArrays, arrays: Arrays, note: Note) -> TransitionArrays:
    """Gives each of a table's per-step arrays its name in the store, and joins the columns that
    make one vector."""
    place, options, rest = steps.place, steps.options, dict(arrays)
    series: dict[str, Series] = {}
    nexts: dict[str, SourceArray] = {}
    renamed: list[str] = []
    for role in _ROLE_NAMES:
        keys = keys_of(role, rest, options)
        patterns = [each for each in getattr(options, role) if each != "none"]
        steps.require_arrays(
            role, (p for p in patterns if not any(matches(key, p) for key in arrays))
        )
        of_role = {key: rest.pop(key) for key in keys}
        next_of = (
            _next_keys(of_role, rest) if role == "observations" and not steps.has_final_row else {}
        )
        if len(joined := _keys_to_join(of_role, patterns)) > 1:
            name = (
                role
                if len(joined) == len(of_role) or _only_frames(of_role, joined)
                else f"{role}/vector"
            )
            parts = {key: of_role.pop(key) for key in joined}
            series[joined[0]] = Series(name, _joined(place, parts), names=_dimension_names(parts))
            if all(key in next_of for key in joined):
                nexts[joined[0]] = _joined(
                    place, {next_of[k]: rest.pop(next_of[k]) for k in joined}
                )
            note(f"{name} is joined from {some_of(joined, 8)}. Choose others with -o {role}=")
        for key in of_role:
            array = _refuse_text_among_numbers(f"{place}, {key}", of_role[key])
            suffix = keys[key] if len(keys) > 1 or not keys[key].isdigit() else ""
            if role == "observations":
                # Without a name of its own, it and the table's array `image` would both be
                # `frames/image`.
                suffix = (
                    key if not suffix and "image" in rest and _is_camera(key, array) else suffix
                )
                series[key] = Series.of_observation(suffix, array, note)
            else:
                series[key] = Series(
                    f"{role}/{suffix}" if suffix and len(keys) > 1 else role, array
                )
            if key in next_of:
                nexts[key] = rest.pop(next_of[key])
        renamed += [f"{key} as {series[key].name}" for key in of_role if key != series[key].name]
        if not keys and role == "observations":
            note("no array is named like observations. Say which are with -o observations=NAME")
    if renamed:
        note(
            f"stored under other names: {some_of(renamed, 12)}. Choose other arrays with "
            "-o actions=, observations= or rewards="
        )
    taken = tuple({each.name.partition("/")[0] for each in series.values()} - {"observations"})
    tasks = [] if "task" in rest else [key for key in rest if key.lower() == "task"][:1]
    for key, array in rest.items():
        if not key.lower().startswith("next") and _is_camera(key, array):
            series[key] = Series.of_observation(key.removeprefix("frames/"), array, note)
        else:
            own_series = Series.under_own_name("task" if key in tasks else key, array, note, taken)
            series[key] = replace(own_series, is_scalar=key == "discount")
    return TransitionArrays(series, nexts)


@lru_cache(maxsize=64)  # a source may have a million tables, all with the same names
def _usual_keys(role: str, keys: tuple[str, ...]) -> dict[str, str]:
    """`keys_of` for a role that no option names."""
    # `obs/rgb` is tried before `obs_rgb`. The latter form does not count for rewards, where
    # `reward_ctrl` is only a term of the sum.
    for ending in ("(?:/(.+))?", r"(?:[_. \[-]|(?=[0-9]))(.+?)\]?")[: 1 + (role != "rewards")]:
        for word in _ROLE_NAMES[role]:
            pattern = re.compile(f"(?:expert_)?(?:{word}){ending}", re.I)
            found = {key: match[1] or "" for key in keys if (match := pattern.fullmatch(key))}
            if found := {
                k: v for k, v in found.items() if "/" in k or not _NOT_A_PART.fullmatch(v)
            }:
                return found
    return {}


def _columns(array: SourceArray, index: int | slice) -> SourceArray:
    def read(rows: slice) -> Array:
        values = array[rows]
        if values.dtype == object:
            return object_rows([cell[..., index] for cell in values])
        return np.ascontiguousarray(values[..., index])

    return DerivedArray(array.dtype, (array.shape[0], *read(slice(0, 1)).shape[1:]), read)


def _next_keys(observed: Collection[str], others: Collection[str]) -> dict[str, str]:
    """For each observation's key, the key of its next observation, if any: `next_obs` for
    `observation`."""
    plain = {_NEXT.sub("", key).lower(): key for key in others if _NEXT.search(key)}
    if not (found := {key: plain[key.lower()] for key in observed if key.lower() in plain}):
        loose = {
            _OBSERVATION_WORD.sub("", name): key
            for name, key in plain.items()
            if _OBSERVATION_WORD.match(name)
        }
        pairs = ((key, loose.get(_OBSERVATION_WORD.sub("", key.lower()))) for key in observed)
        found = {key: next_of for key, next_of in pairs if next_of}
    return found


def _keys_to_join(arrays: Mapping[str, SourceArray], patterns: Sequence[str]) -> list[str]:
    """The keys of a role that become one vector: the numbers and vectors that an option names, or
    else only single numbers. Cameras and the members of a group stay apart."""
    if patterns:
        keys = [key for key in arrays if not any(key.startswith(f"{p}/") for p in patterns)]
    else:
        keys = [key for key in arrays if "/" not in key and len(arrays[key].shape) == 1]
    return [key for key in keys if len(arrays[key].shape) <= 2 and not _is_camera(key, arrays[key])]


def _only_frames(arrays: Mapping[str, SourceArray], joined: Collection[str]) -> bool:
    """Whether all arrays other than the `joined` ones are cameras."""
    return all(_is_camera(key, array) for key, array in arrays.items() if key not in joined)


def _is_camera(key: str, array: SourceArray) -> bool:
    return is_frames(Series.of_observation(key, array, lambda line: None).name)


def _joined(place: str, parts: Mapping[str, SourceArray]) -> SourceArray:
    """The parts side by side, or a `BadArray` that says which of them does not fit."""
    length = next(iter(parts.values())).shape[0]
    for key, part in parts.items():
        if isinstance(part, BadArray):
            return part
        if part.dtype.kind in "OSU" or part.shape[0] != length:
            found = f"has {part.shape[0]} rows"
            with suppress(SourceError):
                found = f"holds {_first_text(part)!r:.40}" if part.shape[0] == length else found
            return BadArray(
                f"{place}, {key}: it {found}, and a part of a vector takes {length} rows of "
                "numbers. Mend it, or name the parts with -o actions= or -o observations=.",
                (length,),
            )
    return JoinedArray(list(parts.values()))


def _refuse_text_among_numbers(place: str, array: SourceArray) -> SourceArray:
    """The array, or a `BadArray` if it is text only because of a stray word among its numbers. A
    column of real text is fine."""
    if array.dtype == object and len(array.shape) == 1 and not isinstance(array, BadArray):
        cells = array[:1].tolist() + array[max(1, array.shape[0] - 1) :].tolist()
        if any(isinstance(cell, str) and _is_numbers(cell) for cell in cells):
            message = f"{place}: it holds {_first_text(array)!r:.40} as text, among numbers."
            return BadArray(f"{message} Save numbers only.", array.shape)
    return array


def _first_text(array: SourceArray) -> object:
    """The first cell that is not numbers, for a message."""
    cells = array[:].tolist()
    return next((cell for cell in cells if not _is_numbers(str(cell))), cells[0])


def _is_numbers(text: str) -> bool:
    return all(map(_NUMBER.fullmatch, text.strip("[]").split(", ")))


def _dimension_names(parts: Mapping[str, SourceArray]) -> tuple[str, ...]:
    widths = {key: part.shape[1] if part.shape[1:] else 1 for key, part in parts.items()}
    return tuple(
        f"{k}[{n}]" if width > 1 else k for k, width in widths.items() for n in range(width)
    )
