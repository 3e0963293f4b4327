"""Finding the tables in a file. Each may be a group, a list's item, the arrays with one number, or
a row of stacked arrays."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.rows import BLOCK_BYTES, Array
from epistore.io.limits import MAX_NESTING
from epistore.io.listing import natural_key
from epistore.sources.containers.arrays import BadArray, DerivedArray, SourceArray, described
from epistore.sources.containers.hdf5 import Hdf5Group
from epistore.sources.conventions.numbering import without_numbers
from epistore.sources.conventions.tables.marks import END_FLAG_KINDS, find_marks, is_negated
from epistore.sources.conventions.tables.options import AmbiguousError, TableLayout, TableOptions
from epistore.sources.conventions.tables.plain_group import AnyGroup, PlainGroup
from epistore.sources.conventions.tables.roles import (
    EPISODE_WORD,
    has_role,
    keys_of,
    leading_role,
    no_actions_message,
)
from epistore.sources.conventions.tables.steps import Arrays, StepArrays
from epistore.sources.source import Note

GroupPath = tuple[str, ...]
"""The names that lead from a file's root to a group. The root's own is empty."""

_MAX_GROUP_DEPTH = 4
_MAX_ACTION_SIZE = 64
# `actions_3`, `actions/episode_3` and `episode_3_actions`.
_NUMBER_LAST = re.compile(f"([^/]+?)(?:[_./-]|[_/]{EPISODE_WORD}_?)?([0-9]+)(/.*)?", re.I)
_NUMBER_FIRST = re.compile(f"(?:{EPISODE_WORD}_?)?([0-9]+)_(.+)", re.I)
_RETURNS = re.compile(f"(?:{EPISODE_WORD}_)?ret(?:urn)?s?", re.I)
# A shorter second axis is more likely a few agents, or a chunk of actions, than time.
_MIN_STACKED_STEPS = 10


def table_paths(
    group: AnyGroup, options: TableOptions, note: Note, depth: int = 0
) -> list[GroupPath]:
    """The paths of the groups that hold tables, in order."""
    names = group.names()
    if isinstance(group, PlainGroup) and group.is_list:
        if not group.holds_trajectories and _items_are_steps(group, options):
            return [()]
    elif has_role(
        leading_role(options), [*names, *(n[1] for n in map(_split_number, names) if n)], options
    ):
        return [()]
    found: dict[str, list[GroupPath]] = {}
    for name in names if depth < _MAX_GROUP_DEPTH else ():
        with suppress(SourceError):
            member = group.member(name)
            if isinstance(member, Hdf5Group | PlainGroup):
                found[name] = table_paths(member, options, note, depth + 1)
    # A member without a table that is named like those with one is damaged. Its path is given too,
    # so that reading it reports that.
    usual = {without_numbers(name): paths[0] for name, paths in found.items() if paths}
    if usual and (strays := [name for name in names if without_numbers(name) not in usual]):
        note(f"left out, for lying beside the episodes and not in them: {some_of(strays)}")
    return [
        (name, *path)
        for name in names
        if without_numbers(name) in usual
        for path in found.get(name) or [usual[without_numbers(name)]]
    ]


def no_table_message(group: AnyGroup) -> str:
    """The message for a group in which `table_paths` finds nothing."""
    return no_actions_message(group.place, _first_arrays(group))


def split_by_layout(steps: StepArrays, note: Note) -> Iterator[StepArrays]:
    """The tables in one group's arrays: just one, or one for each episode if the arrays are
    numbered or stacked."""
    layout = steps.options.layout or _layout_of(steps, note)
    if layout == "steps":
        yield steps
    elif layout == "numbered":
        note("the number in an array's name is its episode. If not, use -o layout=steps")
        shared = {key: array for key, array in steps.arrays.items() if not array.shape}
        numbered = _by_number(steps.arrays)
        if not numbered:
            raise SourceError(f"{steps.place}: no name has a number: {described(steps.arrays)}.")
        if rest := [k for k in steps.arrays if k not in shared and not _split_number(k)]:
            note(f"left out, for having no episode's number: {some_of(rest)}")
        shared = {key: array for key, array in shared.items() if not _split_number(key)}
        for number, arrays in numbered.items():
            yield StepArrays(
                f"{steps.place}, episode {number}", shared | arrays, steps.options, True
            )
    else:
        yield from _split_along_axis(steps, layout, note)


def _layout_of(steps: StepArrays, note: Note) -> TableLayout:
    """Tells the layout from the arrays' names, shapes and values. Raises `AmbiguousError` if two
    are plausible."""
    options = steps.options
    arrays = {k: a for k, a in steps.arrays.items() if a.shape and not isinstance(a, BadArray)}
    actions, obs, rewards = (
        [arrays[key] for key in keys_of(role, arrays, options)]
        for role in (leading_role(options), "observations", "rewards")
    )
    if _is_numbered(arrays, options):
        return "numbered"
    if not actions or not actions[0].shape[0]:
        return "steps"
    if actions[0].dtype == object and all(map(_is_ragged, (actions[0], *obs[:1], *rewards))):
        return "steps" if steps.is_episode else "episodes_first"
    if _may_be_one_step(actions[0], arrays):
        raise AmbiguousError(
            f"{steps.place}: it holds {described(steps.arrays)}, which looks like a single step. "
            "Save an episode's steps together, or if the actions have a row for each step, use "
            "-o layout=steps."
        )
    if not _may_be_stacked(actions[0], obs, rewards):
        return "steps"
    count, width = actions[0].shape[:2]
    marks = find_marks(arrays)
    flags = _end_flags(arrays, (count, width))
    along_first, along_second = _mean_changes((obs or actions)[0])
    has_lengths = "lengths" in marks and arrays[marks["lengths"]].shape == (count,)
    if has_lengths or (flags[:, -1].any() and not flags[:, :-1].any()):
        return "episodes_first"
    is_longer = bool(obs) and obs[0].shape[1] == width + 1
    has_returns = any(_RETURNS.fullmatch(k) and a.shape == (count,) for k, a in arrays.items())
    if (is_longer or has_returns or 2 * along_second < along_first) and not steps.is_episode:
        if not flags[:, :-1].any() or options.cuts_episodes:
            return "episodes_first"
    elif (
        steps.is_episode or width < min(count, _MIN_STACKED_STEPS) or 2 * along_first < along_second
    ):
        note(
            "the first axis is taken as time. If the second is episodes that ran side by side, "
            "use -o layout=steps_first, and if it is time, -o layout=episodes_first"
        )
        return "steps"
    raise AmbiguousError(
        f"{steps.place}: it holds {described(steps.arrays)}, which can be read in several ways. "
        f"For {count} episodes of {width} steps use -o layout=episodes_first, and add -o ends=KEY "
        "if each holds several; if they are padded after their end flag, -o layout=padded; for "
        f"{width} episodes of {count} steps, -o layout=steps_first; if each of the {count} rows is "
        "one step, -o layout=steps."
    )


def _first_arrays(group: AnyGroup) -> Arrays:
    """The arrays to list in a message. If the group has a member for each episode, only the first
    one's, under the keys that an option would use."""
    names = group.names()
    first = group.member(names[0]) if names else None
    if not isinstance(first, Hdf5Group | PlainGroup):
        return group.arrays()
    if isinstance(group, PlainGroup) and group.is_list:
        arrays = group.arrays()
        return first.arrays() if all(each.dtype == object for each in arrays.values()) else arrays
    is_above = len(names) == 1 or all(name[-1].isdigit() for name in names)
    return (
        _first_arrays(first)
        if is_above and first.place.count("/") < MAX_NESTING
        else group.arrays()
    )


def _items_are_steps(group: PlainGroup, options: TableOptions) -> bool:
    """Whether each item of a list is one step, and not an episode, going by the first few.

    An episode's actions and observations have about the same length, which is its number of steps.
    Those of a step rarely do, and have the same lengths in every item.
    """
    if not (items := list(filter(None, map(group.member, group.names()[:8])))):
        return has_role(leading_role(options), group.arrays(), options)
    lengths = set()
    for item in items:
        if item.is_list or not has_role(leading_role(options), item.names(), options):
            continue
        arrays = item.arrays()
        actions, obs, rewards = (
            [arrays[key].shape for key in keys_of(role, arrays, options)]
            for role in (leading_role(options), "observations", "rewards")
        )
        if not actions:
            continue
        if not actions[0] or not any(
            shape and shape[0] - actions[0][0] in (0, 1) for shape in obs or actions
        ):
            return True
        has_rewards = bool(rewards) and rewards[0][:1] == actions[0][:1]
        if actions[0][0] > 1 and (has_rewards or len(actions[0]) > 1):
            return False
        is_discrete = (
            arrays[next(iter(keys_of(leading_role(options), arrays, options)))].dtype.kind in "iu"
        )
        if actions[0][0] > 1 and is_discrete and not rewards and obs and len(obs[0]) > 1:
            return False
        lengths.add(actions[0][0])
    return len(lengths) == 1


def _split_number(key: str) -> tuple[str, str] | None:
    """`("3", "actions")` for `actions_3`. None for a key without a number."""
    if name := _NUMBER_FIRST.fullmatch(key):
        return name[1], name[2]
    name = _NUMBER_LAST.fullmatch(key)
    return name and (name[2], name[1] + (name[3] or ""))


def _by_number(arrays: Arrays) -> dict[str, dict[str, SourceArray]]:
    found: dict[str, dict[str, SourceArray]] = defaultdict(dict)
    for key, array in arrays.items():
        if name := _split_number(key):
            found[name[0]][name[1]] = array
    return {number: found[number] for number in sorted(found, key=natural_key)}


def _is_numbered(arrays: Arrays, options: TableOptions) -> bool:
    """Whether the numbers in keys such as `action_0` and `action_1` count episodes, and not the
    columns of one table."""
    role = leading_role(options)
    if not all(map(_split_number, keys_of(role, arrays, options))):
        return False
    episodes = [each for each in _by_number(arrays).values() if keys_of(role, each, options)]
    lengths = {each[key].shape[0] for each in episodes for key in keys_of(role, each, options)}
    has_vectors = any(len(array.shape) > 1 for each in episodes for array in each.values())
    shared = {a.shape[0] for key, a in arrays.items() if not _split_number(key)}
    each_has_several = all(len(each) > 1 for each in episodes)
    return len(lengths) > 1 or (has_vectors and each_has_several and not lengths & shared)


def _is_ragged(array: SourceArray) -> bool:
    return array.dtype == object and isinstance(array[:1][0], np.ndarray)


def _may_be_one_step(actions: SourceArray, arrays: Arrays) -> bool:
    """Whether a file looks like a single step: the actions are one short vector, and most other
    arrays have other lengths."""
    if len(actions.shape) > 1 or actions.dtype.kind != "f" or actions.shape[0] > _MAX_ACTION_SIZE:
        return False
    others = [each for each in arrays.values() if each is not actions]
    fitting = [each for each in others if each.shape[0] - actions.shape[0] in (0, 1)]
    return 2 * len(fitting) < len(others) and all(len(each.shape) == 1 for each in fitting)


def _may_be_stacked(
    actions: SourceArray, obs: list[SourceArray], rewards: list[SourceArray]
) -> bool:
    """Whether the arrays share their second axis as well as their first, as `(episodes, steps,
    ...)` would."""
    if len(actions.shape) < 2 or (width := actions.shape[1]) < 2:
        return False
    if any(each.shape[1:2] != (width,) for each in rewards):
        return False
    if obs and obs[0].shape[1:2] not in ((width,), (width + 1,)):
        return False
    has_more_axes = bool(obs) and len(obs[0].shape) > 2
    return (
        bool(rewards) or len(actions.shape) > 2 or (has_more_axes and width >= _MIN_STACKED_STEPS)
    )


def _mean_changes(array: SourceArray) -> tuple[float, float]:
    """How much neighbouring values differ along the first axis, and along the second. They differ
    less along time than between episodes."""
    if array.dtype.kind not in "biuf" or array.shape[0] < 2:
        return 0, 0
    rows = BLOCK_BYTES // max(1, int(np.prod(array.shape[1:])))
    sample = array[: max(2, min(64, rows))][:, :256]
    values = np.nan_to_num(sample.reshape(*sample.shape[:2], -1)[..., :4096].astype(np.float32))
    first, second = (float(np.abs(np.diff(values, axis=axis)).mean()) for axis in (0, 1))
    return first, second


def _end_flags(arrays: Arrays, shape: tuple[int, int]) -> Array:
    """For stacked arrays of this shape, where any end flag is set."""
    flags = np.zeros(shape, bool)
    for kind, key in find_marks(arrays).items():
        if kind in END_FLAG_KINDS and arrays[key].shape in (shape, (*shape, 1)):
            flags |= (arrays[key][:].reshape(shape) != 0) ^ is_negated(key)
    return flags


def _split_along_axis(steps: StepArrays, layout: TableLayout, note: Note) -> Iterator[StepArrays]:
    """A table for each episode, or each environment, of stacked arrays."""
    arrays, options = dict(steps.arrays), steps.options
    # A source array can be sliced only along its first axis, so these are loaded whole.
    if layout == "steps_first":
        arrays = {k: np.swapaxes(a[:], 0, 1) if a.shape[1:] else a for k, a in arrays.items()}
    if not (keys := keys_of(leading_role(options), arrays, options)):
        raise SourceError(no_actions_message(steps.place, arrays))
    leading = arrays[next(iter(keys))]
    if len(leading.shape) < 2 and leading.dtype != object:
        raise SourceError(f"{steps.place}: it has no axis of episodes: {described(arrays)}.")
    count, width = (*leading.shape, 0)[:2]
    axis = "second" if layout == "steps_first" else "first"
    note(f"the {axis} axis of the arrays is episodes. If not, choose another -o layout=")
    lengths = np.full(count, width)
    key = options.lengths or find_marks(arrays).get("lengths")
    if key in arrays and arrays[str(key)].shape == (count,) and width:
        lengths = arrays.pop(str(key))[:].astype(np.int64)
        if not ((lengths >= 0) & (lengths <= width)).all():
            raise SourceError(f"{steps.place}, {key}: a length is not in 0..{width}. Mend it.")
        note(f"rows past an episode's length in {key} are padding, and are left out")
    elif layout == "padded":
        flags = _end_flags(arrays, (count, width))
        lengths = np.where(flags.any(axis=1), flags.argmax(axis=1) + 1, width) if width else lengths
        note("rows past an episode's first end flag are padding, and are left out")
    if rest := [key for key, array in arrays.items() if array.shape[:1] not in ((), (count,))]:
        note(f"left out, for not having a row per episode: {some_of(rest)}")
    # The lengths are used up here, and must not cut each episode again.
    options = replace(options, lengths=None)
    for number, length in enumerate(lengths.tolist()):
        rows = {
            k: _episode_of(a, number, width, length) for k, a in arrays.items() if k not in rest
        }
        yield StepArrays(f"{steps.place}, episode {number}", rows, options, layout != "steps_first")


def _episode_of(array: SourceArray, number: int, width: int, length: int) -> SourceArray:
    """One episode of a stacked array, without its padding: `length` of its `width` steps. An array
    with a final row keeps that."""
    if not array.shape or isinstance(array, BadArray):
        return array
    if len(array.shape) == 1:
        return np.asarray(array[number : number + 1][0])
    rows = array.shape[1] - (width - length) * (array.shape[1] - width in (0, 1))
    shape = (rows, *array.shape[2:])
    return DerivedArray(array.dtype, shape, lambda steps: array[number : number + 1][0][steps])
