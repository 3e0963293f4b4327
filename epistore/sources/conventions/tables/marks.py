"""Marks: the arrays that tell episodes apart, such as ids, lengths and end flags. They are known by
their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.conventions.series import json_value
from epistore.sources.conventions.step_table import as_flags, unless_dropped
from epistore.sources.conventions.tables.roles import EPISODE_WORD
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Note, Wants

END_FLAG_KINDS = ("terminated", "truncated", "done")

_INDEX = "(?:idxs?|index|indices)"
_NUMBER = "(?:_?(?:ids?|idx|index|num|number|no))?"
# The usual names of each kind of mark.
_NAMES = {
    "terminated": "(?:is_)?termin(?:als?|ateds?|ations?)",
    "truncated": "(?:is_)?(?:truncat(?:eds?|ions?)|time_?outs?)",
    "done": "(?:is_)?dones?(?:_float)?|is_last|not_dones?|next_done",
    "ids": EPISODE_WORD + _NUMBER,
    "environment": "env(?:ironment)?" + _NUMBER,
    "lengths": f"(?:{EPISODE_WORD}_?)?lengths|{EPISODE_WORD}_?(?:lens?|length)",
    "ends": f"{EPISODE_WORD}_?ends?(?:_{_INDEX})?|end_{_INDEX}|indices",
    "starts": f"{EPISODE_WORD}_?(?:starts?|offsets?)(?:_{_INDEX})?|start_{_INDEX}|is_first",
    "counter": f"t|(?:time_?)?steps?|step{_NUMBER}|frame_(?:id|idx|index)",
}


class _MarkKey(NamedTuple):
    kind: str
    key: str
    agent: str
    """For a flag in a group, what follows the group's name: "/red" in `dones/red`."""


def find_marks(keys: Collection[str]) -> dict[str, str]:
    """For each kind of mark among these keys, the first key of that kind. Flags of single agents
    are left out."""
    return {mark.kind: mark.key for mark in reversed(_marks(tuple(keys))) if not mark.agent}


def mark_name(key: str) -> str:
    """A key as it is compared with the usual names: `not_done` for `meta/Not Done/red`."""
    return re.sub("[ .-]", "_", key.removeprefix("meta/").partition("/")[0].lower())


def is_negated(key: str) -> bool:
    """Whether a flag is set while its episode goes on, as `not_done` is."""
    return mark_name(key).startswith("not_")


def _read_flags(key: str, array: SourceArray, place: str) -> Array:
    """An end flag as bools of shape (rows, agents). A shared flag has a single column."""
    values = array[:] if array.shape else np.ravel(json_value(array))
    place = f"{place}, {key}"
    if values.ndim > 1 and values.shape[1] > 1:
        flags = np.column_stack([as_flags(agent, place) for agent in values.swapaxes(0, 1)])
    else:
        flags = as_flags(values, place)[:, None]
    return ~flags if is_negated(key) else flags


class EndFlags:
    """Every flag of a table that says that an episode has ended, or that an agent in it has."""

    def __init__(self, steps: StepArrays, length: int, wants: Wants) -> None:
        self._steps, self._length = steps, length
        self._flags: dict[_MarkKey, Array] = {}
        marks = [mark for mark in _marks(tuple(steps.arrays)) if mark.kind in END_FLAG_KINDS]
        # `done` and `next_done` lie a row apart, so using both would end each episode twice.
        if sum(mark.kind == "done" for mark in marks) > 1:
            marks = [mark for mark in marks if mark.key.lower() != "next_done"]
        faults = {}
        for mark in marks:
            try:
                self._flags[mark] = _read_flags(mark.key, steps.arrays[mark.key], steps.place)
            except SourceError as error:
                faults[mark] = error
        self.keys = {mark.key for mark in self._flags}
        """The keys of the flags. They are stored as `endings` gives them, and not under these keys.
        """
        for mark, fault in faults.items():
            # Beside a sound flag of its kind, it is an ordinary field that has a flag's name.
            if mark.agent or all(mark.kind != sound.kind for sound in self._flags):
                with unless_dropped(mark.kind.replace("done", "terminated") + mark.agent, wants):
                    raise fault
                self.keys.add(mark.key)
        self.per_step_keys = [
            mark.key for mark, flags in self._flags.items() if len(flags) == length
        ]

    def ended(self, keys: Iterable[str]) -> Array:
        """For each row, whether the flags of these keys end an episode there."""
        known = {mark.key: (mark.agent, flags) for mark, flags in self._flags.items()}
        shared, agents = np.zeros(self._length, bool), defaultdict(list)
        for key in keys:
            if not self._steps.has_rows(key, self._length):
                cause = f"{key} is no flag for each of its {self._length} steps. Name another"
                raise self._steps.ambiguity(cause)
            array = self._steps.arrays[key]
            agent, flags = known.get(key) or ("", _read_flags(key, array, self._steps.place))
            if flags.shape[1] == 1 and agent in ("", "/__all__"):
                shared |= flags[:, 0]
            else:
                agents[agent].append(flags)
        if not agents:
            return shared
        are_agents = "" not in agents or self._steps.options.layout is not None
        return self._when_all_agents_ended(
            np.hstack([_any(each) for each in agents.values()]), shared, are_agents
        )

    def endings(self, edges: Array, note: Note) -> dict[str, Array]:
        """The fields `terminated` and `truncated` for every row, as far as the table has them."""
        found: dict[str, dict[str, Array]] = defaultdict(dict)
        for (kind, key, agent), flags in self._flags.items():
            rows = flags if len(flags) == self._length else self._on_last_rows(key, flags, edges)
            found[agent][kind] = _any([rows, found[agent][kind]]) if kind in found[agent] else rows
            if kind != "done" and key != kind + agent:
                note(f"{key} is stored as {kind}{agent}")
        for kind, key, agent in self._flags:
            if kind == "done" and "done" in found[agent]:
                note(f"{key} {_resolve_done(found[agent])}")
        return {
            kind + agent: flags[:, 0] if flags.shape[1] == 1 else flags
            for agent, kinds in found.items()
            for kind, flags in kinds.items()
        }

    def _when_all_agents_ended(self, agents: Array, shared: Array, are_agents: bool) -> Array:
        """For each row, whether an episode ends there: at a `shared` flag, or once every agent has
        ended.

        `agents` has a column of flags for each. A column that is set and then cleared looks more
        like an environment that was reset, so that is an error unless `are_agents`.
        """
        is_end, has_ended = shared.copy(), np.zeros(agents.shape[1], bool)
        for row in np.flatnonzero(agents.any(axis=1) | shared).tolist():
            if not are_agents and (has_ended & ~(agents[row] & agents[row - 1])).any():
                raise self._steps.ambiguity(
                    "some columns of its end flags go on after they have ended. If they are "
                    "environments that ran side by side, use -o layout=steps_first; if they are "
                    "agents, -o layout=steps"
                )
            has_ended |= agents[row]
            if shared[row] or has_ended.all():
                is_end[row], has_ended[:] = True, False
        return is_end

    def _on_last_rows(self, key: str, flags: Array, edges: Array) -> Array:
        """Flags that are given once per episode, or once for all, as a flag for every row."""
        if self._steps.arrays[key].shape and len(flags) != len(edges) - 1:
            raise self._steps.ambiguity(
                f"{key} has a row neither per step nor per episode. Mend it"
            )
        rows = np.zeros((self._length, flags.shape[1]), bool)
        rows[edges[1:] - 1] = flags
        return rows


def _resolve_done(flags: dict[str, Array]) -> str:
    """Replaces `flags["done"]` by "terminated" and "truncated". Returns the end of a note that says
    how."""
    done = flags.pop("done")
    if "terminated" in flags:
        flags.setdefault("truncated", done & ~flags["terminated"])
        return "is stored as terminated or truncated, by the other flags"
    if "truncated" in flags:
        flags["terminated"] = done & ~flags["truncated"]
        return "is taken as termination, except where a step is truncated"
    flags["terminated"] = done
    return (
        "is taken as termination, though it may also mark a time limit. If that is all it marks, "
        "add --rename terminated=truncated"
    )


def _any(flags: Iterable[Array]) -> Array:
    return reduce(np.logical_or, flags)


@lru_cache(maxsize=64)  # a source may have a million tables, all with the same names
def _marks(keys: tuple[str, ...]) -> list[_MarkKey]:
    found = []
    for key in keys:
        _, slash, agent = key.removeprefix("meta/").partition("/")
        for kind, pattern in _NAMES.items():
            if re.fullmatch(pattern, mark_name(key)) and (kind in END_FLAG_KINDS or not slash):
                found.append(_MarkKey(kind, key, slash + agent))
    return found
