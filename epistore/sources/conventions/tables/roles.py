"""Which arrays are the observations, actions and rewards: by their usual names, or as told."""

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
from epistore.sources.conventions.series import Series, Transitions
from epistore.sources.conventions.step_table import Note
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.steps import Arrays, Steps

EPISODE = "(?:episode|ep|eps|traj|trajectory|demo|rollout|path|seq)s?"
EPISODE_NAME = re.compile(f"(?:{EPISODE}|run|trial)?[_ -]?[0-9]+", re.I)

# In order of preference: beside `obs`, `states` is the simulator's and keeps its name.
_WORDS = {
    "actions": ("actions?", "acts?|acs?"),
    "observations": ("observations?", "obs(?:es)?|ob", "states?"),
    "rewards": ("rewards?", "rews?|next[.]reward"),
}
_OBSERVED = re.compile(f"^(?:{'|'.join(_WORDS['observations'])})(?![a-z])", re.I)
_COLUMNS = re.compile(r"(?P<key>.+)\[(?P<start>-?[0-9]+)?(?P<colon>:(?P<stop>-?[0-9]+)?)?\]")
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
_NEXT = re.compile(r"^(?:next|new)[_. /]?|[_. ](?:next|tp1)(?![a-z])", re.I)
# `action_mask` and `obs_mean` are about the actions and observations, and no part of them.
_ABOUT = re.compile(
    r"(?:log_?)?probs?|logp|logits|masks?|mean|std|min|max|dims?|space|names?|type|is_pad|next|tp1"
    r"|dist.*|.*time(?:stamp)?s?",
    re.I,
)


def keys_of(role: str, keys: Collection[str], options: TableOptions) -> dict[str, str]:
    """The arrays of a role, each with what its name adds to the role's: "rgb" for `obs_rgb`."""
    usual = _usual_keys(role, tuple(keys))
    if not (patterns := getattr(options, role)):
        return usual
    found = {}
    for pattern in patterns:
        is_alone = len(patterns) == 1 or _OBSERVED.fullmatch(pattern)
        for key in keys:
            if matches(key, pattern):
                found[key] = key[len(pattern) + 1 :] if is_alone and in_group(key, pattern) else key
    # Naming the arrays that would be taken anyway changes none of their names.
    return {key: usual[key] for key in found} if found.keys() == usual.keys() else found


def has_role(role: str, names: Collection[str], options: TableOptions) -> bool:
    """Whether a group with members of these names has it, without looking into its subgroups."""
    firsts = [re.split(r"/|\[[-:0-9]+\]$", pattern)[0] for pattern in getattr(options, role)]
    is_above = any(fnmatchcase(name, first) for first in firsts for name in names)
    return is_above or bool(keys_of(role, names, options))


def leading_role(options: TableOptions) -> str:
    """The role that marks a table of steps and gives its length."""
    return "observations" if options.actions == ("none",) else "actions"


def is_known(key: str, options: TableOptions) -> bool:
    """Whether an array of this name could have a role, or be what follows an observation."""
    return bool(_NEXT.search(key)) or any(has_role(role, [key], options) for role in _WORDS)


def without_actions(place: str, arrays: Arrays) -> str:
    faults = [array.message for array in arrays.values() if isinstance(array, BadArray)]
    return (
        f"{place}: not in any known format, and no array is named like actions. It holds "
        f"{described(arrays)}. Say what they are with -o actions=NAME (or none) and "
        "-o observations=NAME, each with names, globs, or columns such as NAME[0:3]."
        + "".join(f" {fault}" for fault in faults[:1])
    )


def with_columns_picked(steps: Steps) -> Steps:
    """With an array for each role's `array[2]` or `array[:2]`. Those select along the last axis."""
    arrays = dict(steps.arrays)
    unpicked: dict[str, set[int]] = {}
    for pattern in (pattern for role in _WORDS for pattern in getattr(steps.options, role)):
        pick = _COLUMNS.fullmatch(pattern)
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


def name_fields(steps: Steps, arrays: Arrays, note: Note) -> Transitions:
    """Those of a table's arrays that are fields, under the store's names."""
    place, options, rest = steps.place, steps.options, dict(arrays)
    series: dict[str, Series] = {}
    nexts: dict[str, SourceArray] = {}
    renamed: list[str] = []
    for role in _WORDS:
        keys = keys_of(role, rest, options)
        patterns = [each for each in getattr(options, role) if each != "none"]
        steps.require(role, (p for p in patterns if not any(matches(key, p) for key in arrays)))
        own = {key: rest.pop(key) for key in keys}
        after = _next_keys(own, rest) if role == "observations" and steps.late is None else {}
        if len(joined := _to_join(own, patterns)) > 1:
            name = (
                role if len(joined) == len(own) or _only_frames(own, joined) else f"{role}/vector"
            )
            parts = {key: own.pop(key) for key in joined}
            series[joined[0]] = Series(name, _joined(place, parts), names=_dimensions(parts))
            if all(key in after for key in joined):
                nexts[joined[0]] = _joined(place, {after[k]: rest.pop(after[k]) for k in joined})
            note(f"{name} is joined from {some_of(joined, 8)}. Choose others with -o {role}=")
        for key in own:
            array = _unless_mistyped(f"{place}, {key}", own[key])
            below = keys[key] if len(keys) > 1 or not keys[key].isdigit() else ""
            if role == "observations":
                # Or it and the table's own `image` would both be `frames/image`.
                below = key if not below and "image" in rest and _is_camera(key, array) else below
                series[key] = Series.observed(below, array, note)
            else:
                series[key] = Series(f"{role}/{below}" if below and len(keys) > 1 else role, array)
            if key in after:
                nexts[key] = rest.pop(after[key])
        renamed += [f"{key} as {series[key].name}" for key in own if key != series[key].name]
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
            series[key] = Series.observed(key.removeprefix("frames/"), array, note)
        else:
            own_series = Series.own("task" if key in tasks else key, array, note, taken)
            series[key] = replace(own_series, is_scalar=key == "discount")
    return Transitions(series, nexts)


@lru_cache(maxsize=64)  # a source may have a million tables, all with the same names
def _usual_keys(role: str, keys: tuple[str, ...]) -> dict[str, str]:
    # A reward is one number, so `reward_ctrl` is one of its terms.
    for ending in ("(?:/(.+))?", r"(?:[_. \[-]|(?=[0-9]))(.+?)\]?")[: 1 + (role != "rewards")]:
        for word in _WORDS[role]:
            pattern = re.compile(f"(?:expert_)?(?:{word}){ending}", re.I)
            found = {key: match[1] or "" for key in keys if (match := pattern.fullmatch(key))}
            if found := {k: v for k, v in found.items() if "/" in k or not _ABOUT.fullmatch(v)}:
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
    """For each observation, the array that holds what followed it: `next_obs` for `observation`."""
    plain = {_NEXT.sub("", key).lower(): key for key in others if _NEXT.search(key)}
    if not (found := {key: plain[key.lower()] for key in observed if key.lower() in plain}):
        loose = {
            _OBSERVED.sub("", name): key for name, key in plain.items() if _OBSERVED.match(name)
        }
        pairs = ((key, loose.get(_OBSERVED.sub("", key.lower()))) for key in observed)
        found = {key: after for key, after in pairs if after}
    return found


def _to_join(arrays: Mapping[str, SourceArray], patterns: Sequence[str]) -> list[str]:
    """Unasked, only single numbers are joined. The members of a group stay apart."""
    if patterns:
        keys = [key for key in arrays if not any(key.startswith(f"{p}/") for p in patterns)]
    else:
        keys = [key for key in arrays if "/" not in key and len(arrays[key].shape) == 1]
    return [key for key in keys if len(arrays[key].shape) <= 2 and not _is_camera(key, arrays[key])]


def _only_frames(arrays: Mapping[str, SourceArray], but: Collection[str]) -> bool:
    return all(_is_camera(key, array) for key, array in arrays.items() if key not in but)


def _is_camera(key: str, array: SourceArray) -> bool:
    return is_frames(Series.observed(key, array, lambda line: None).name)


def _joined(place: str, parts: Mapping[str, SourceArray]) -> SourceArray:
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


def _unless_mistyped(place: str, array: SourceArray) -> SourceArray:
    """One word among numbers makes text of a whole column. Text throughout is an honest field."""
    if array.dtype == object and len(array.shape) == 1 and not isinstance(array, BadArray):
        cells = array[:1].tolist() + array[max(1, array.shape[0] - 1) :].tolist()
        if any(isinstance(cell, str) and _is_numbers(cell) for cell in cells):
            message = f"{place}: it holds {_first_text(array)!r:.40} as text, among numbers."
            return BadArray(f"{message} Save numbers only.", array.shape)
    return array


def _first_text(array: SourceArray) -> object:
    cells = array[:].tolist()
    return next((cell for cell in cells if not _is_numbers(str(cell))), cells[0])


def _is_numbers(text: str) -> bool:
    return all(map(_NUMBER.fullmatch, text.strip("[]").split(", ")))


def _dimensions(parts: Mapping[str, SourceArray]) -> tuple[str, ...]:
    widths = {key: part.shape[1] if part.shape[1:] else 1 for key, part in parts.items()}
    return tuple(
        f"{k}[{n}]" if width > 1 else k for k, width in widths.items() for n in range(width)
    )
