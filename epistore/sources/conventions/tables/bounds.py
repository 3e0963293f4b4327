"""Where the episodes of a table start and end, by all of its marks, and how each of them ended."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np

from epistore.core.rows import Array
from epistore.sources.containers.arrays import BadArray
from epistore.sources.conventions.step_table import (
    as_flags,
    edges_from_ends,
    edges_from_starts,
    squeezed,
    with_step_limit,
)
from epistore.sources.conventions.tables.marks import EndFlags, find_marks, mark_name
from epistore.sources.conventions.tables.options import AmbiguousError
from epistore.sources.conventions.tables.order import (
    compare_with_previous,
    counter_key,
    has_whole_numbers,
    id_keys,
    rows_that_change,
)
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Request

_CUT_OPTIONS = "-o ends=KEY, starts=KEY, lengths=KEY, ids=KEY or max_steps=N"
_STEP_NUMBERS = ("step", "timestep", "time_step")

EdgesByOption = dict[str, Array]
"""Ways to cut a table into episodes. Each is an array of edges, under the option that would choose
it, such as "ids=episode"."""


@dataclass
class Bounds:
    """Where a table's episodes lie, and how each of them ended."""

    edges: Array
    """Episode i is the rows `edges[i]:edges[i + 1]`."""
    endings: dict[str, Array]
    """`terminated` and `truncated` for every row, as far as the table has them."""
    is_incomplete: Array
    """For each episode, whether the table lacks its start or its end."""
    consumed_keys: set[str]
    """The arrays that only mark episodes, and so are not stored as fields."""


class BoundsFinder:
    """Cuts a table, whose rows are already in order, into episodes.

    If an option names the marks to go by, those decide. Otherwise all marks with a usual name are
    used, and it is an error if they disagree.
    """

    def __init__(self, steps: StepArrays, length: int, request: Request) -> None:
        self._steps, self._length, self._note = steps, length, request.note
        self._arrays, self._options = steps.arrays, steps.options
        self._marks = find_marks(steps.arrays)
        self._flags = EndFlags(steps, length, request.wants)
        self._consumed_keys = set(self._flags.keys)
        self._ids, environments = id_keys(steps, length)
        # No episode goes on from one environment's rows into the next one's.
        self._environment_edges = edges_from_starts(rows_that_change(steps, environments, length))
        if len(self._environment_edges) > 2:
            self._note(f"each {environments[0]} has episodes of its own. If not, use -o ids=none")
        self._counter = counter_key(steps, length)
        self._lacks_first_start = False

    def find(self) -> Bounds:
        options = self._options
        named_keys = [key for key in options.ends if key != "none"]
        self._steps.require_arrays("ends", named_keys)
        # `-o ends=` names either flags, or one array of the row numbers at which episodes end.
        names_rows = len(named_keys) == 1 and not self._is_per_step(named_keys[0])
        end_rows = named_keys.pop() if names_rows else None
        keys = named_keys if options.ends and not end_rows else self._flags.per_step_keys
        is_end = self._flags.ended(keys)
        cuts = self._cuts_from_options(end_rows)
        if not cuts and not self._steps.is_episode and (cuts := self._cuts_from_names()):
            self._refuse_contradictions(cuts, [] if named_keys else keys, is_end)
        edges = reduce(np.union1d, cuts.values(), self._environment_edges)
        if cuts:
            names = " and ".join(name.partition("=")[2] for name in cuts)
            self._note(f"episodes are cut by {names}. Cut otherwise with {_CUT_OPTIONS}")
        # Some environments stay done for their last few steps. So flags start another episode only
        # where they are cleared again, or if every row has one.
        flags_cut_more = len(_rows_after_flags(is_end, edges)) or (len(is_end) > 1 and is_end.all())
        is_settled = bool(cuts) or (self._steps.is_episode and not options.max_steps)
        if named_keys or (not is_settled and (flags_cut_more or options.max_steps)):
            edges = self._cut_at_flags(keys, is_end, edges)
        elif len(np.setdiff1d(np.flatnonzero(is_end) + 1, edges)):
            names = ",".join(keys)
            self._note(f"{names} is also set within episodes. To cut there, use -o ends={names}")
        if len(edges) == 2 and not (is_settled or options.max_steps or is_end[-1:].any()):
            self._note(
                f"each {'file' if self._steps.is_whole_file else 'table'} is one episode, as no "
                "array in it marks another. To cut it, use -o ends=KEY or -o max_steps=N"
            )
        has_only_flags = not self._steps.is_episode and set(cuts) <= {f"starts={self._counter}"}
        if options.max_steps:
            self._note(f"episodes end after {options.max_steps} steps at the latest")
            edges = with_step_limit(edges, options.max_steps)
        return self._with_endings(edges, is_end, has_only_flags)

    def _cuts_from_options(self, end_rows: str | None) -> EdgesByOption:
        """The cuts by the lengths, end rows, starts and ids that the options name."""
        options = self._options
        named = {"lengths": options.lengths, "ends": end_rows, "starts": options.starts}
        cuts = {}
        for kind, key in named.items():
            if key is not None and key != "none":
                self._steps.require_arrays(kind, [key])
                cuts[f"{kind}={key}"] = self._edges_by(kind, key)
        # The ids count even if they are not named, where a step number only cuts further within
        # them, and where rows were gathered by them.
        needs_ids = self._steps.is_gathered or f"starts={self._counter}" in cuts
        is_named = set(self._ids) & set(options.ids) or (cuts and needs_ids)
        return cuts | (self._cuts_by_ids() if is_named else {})

    def _cuts_from_names(self) -> EdgesByOption:
        """The cuts by each mark that has a usual name."""
        # One id throughout names the file, and says nothing of its episodes.
        cuts = {name: edges for name, edges in self._cuts_by_ids().items() if len(edges) > 2}
        for kind in ("lengths", "ends", "starts"):
            if self._is_usable(kind, key := self._marks.get(kind, "")):
                # A mark that does not fit the rows is an error, unless the options say how to cut.
                with suppress(AmbiguousError) if self._options.cuts_episodes else nullcontext():
                    cuts[f"{kind}={key}"] = self._edges_by(kind, key)
        if self._counter and len(edges := self._edges_by_counter(self._counter)) > 2:
            others = next(iter(cuts.values()), self._environment_edges)
            # A counter may run on through some episodes, so it only adds to the other cuts.
            if len(np.setdiff1d(edges, np.union1d(others, self._environment_edges))):
                cuts[f"starts={self._counter}"] = np.union1d(edges, others)
        return cuts

    def _refuse_contradictions(self, cuts: EdgesByOption, keys: list[str], is_end: Array) -> None:
        """Raises unless all cuts, and the end flags `keys`, give the same episodes."""
        cuts = {name: np.union1d(edges, self._environment_edges) for name, edges in cuts.items()}
        first = next(iter(cuts.values()))
        if keys and len(_rows_after_flags(is_end, first)):
            cuts[f"ends={','.join(keys)}"] = np.union1d(first, edges_from_ends(is_end))
        if len({edges.tobytes() for edges in cuts.values()}) > 1:
            choices = " or ".join(f"-o {name} ({len(e) - 1})" for name, e in cuts.items())
            raise self._steps.ambiguity(
                f"they disagree on the number of episodes. Choose {choices}"
            )

    def _cuts_by_ids(self) -> EdgesByOption:
        edges = edges_from_starts(rows_that_change(self._steps, self._ids, self._length))
        return {f"ids={','.join(self._ids)}": edges} if self._ids else {}

    def _edges_by_counter(self, key: str) -> Array:
        """Cuts where a step number or a time falls back to its start. A column that falls in any
        other way only has a counter's name, and cuts nothing."""
        column = self._arrays[key]
        tests = np.less, np.equal, lambda now, _: now > 1
        falls, repeats, is_past_start = (compare_with_previous(column, test) for test in tests)
        known = reduce(np.union1d, self._cuts_by_ids().values(), self._environment_edges)[:-1]
        falls[known] = repeats[known] = False
        is_irregular, repeated = (falls & is_past_start).any(), (repeats & is_past_start).sum()
        is_steps = has_whole_numbers(column) and mark_name(key) in _STEP_NUMBERS
        if (
            is_steps
            and not self._options.ids
            and (is_irregular or 3 * repeated > is_past_start.sum())
        ):
            raise self._steps.ambiguity(
                f"{key} neither counts up nor starts anew from row to row, as if several episodes "
                "were interleaved. Name the columns that tell them apart with -o ids=KEY,KEY, or "
                "take the rows as they lie with -o starts=none"
            )
        if is_irregular or not falls.any():
            return np.array([0, self._length])
        if has_whole_numbers(column) and repeats.any() and not repeated:
            # Only the first number repeats, as it does after an episode of one step.
            row = int(falls.argmax())
            first = column[row : row + 1].item()
            falls |= repeats & compare_with_previous(column, lambda now, _: now == first)
        return edges_from_starts(falls)

    def _edges_by(self, kind: str, key: str) -> Array:
        """The edges that an array gives, read as `kind`: "lengths", "starts" or "ends". Starts and
        ends may be flags or row numbers."""
        array, length = self._arrays[key], self._length
        if (
            kind == "starts"
            and key == self._counter
            and len(edges := self._edges_by_counter(key)) > 2
        ):
            return edges
        values = squeezed(array[:]) if array.shape else np.empty((0, 0))
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise self._steps.ambiguity(
                f"{key} is no list of {kind}. Name another with {_CUT_OPTIONS}"
            )
        if kind == "starts" and self._is_per_step(key):
            if values.max(initial=0) > 1 or key == self._counter:
                return edges_from_starts(compare_with_previous(values, np.less))
            self._consumed_keys.add(key)
            self._lacks_first_start = not values[:1].all()
            return edges_from_starts(as_flags(values, f"{self._steps.place}, {key}"))
        if kind == "ends" and self._is_per_step(key) and values.max(initial=0) <= 1:
            return edges_from_ends(as_flags(values, f"{self._steps.place}, {key}"))
        rows = values.astype(np.int64)
        rows = rows.cumsum() if kind == "lengths" else rows
        # Ends are usually the row after an episode, but some files give its last row. The `indices`
        # of the library `imitation` are the former, without the last one.
        if kind == "ends" and key != "indices" and rows[-1:].tolist() == [length - 1]:
            rows = rows + 1
        is_covered = (
            rows[:1].tolist() == [0] if kind == "starts" else rows[-1:].tolist() == [length]
        )
        is_ordered = (np.diff(rows, prepend=0, append=length) >= 0).all()
        if not (is_ordered and (is_covered or key == "indices") and (values % 1 == 0).all()):
            raise self._steps.ambiguity(
                f"{key} does not divide {length} rows into episodes, as their {kind} would. "
                f"Mend it, or use {_CUT_OPTIONS}"
            )
        self._consumed_keys.add(key)
        return np.union1d(rows, [0, length])

    def _cut_at_flags(self, keys: list[str], is_end: Array, edges: Array) -> Array:
        """Adds an edge after each row of `is_end`, and notes what may be wrong with that."""
        edges = np.union1d(edges, edges_from_ends(is_end))
        if keys:
            self._note(
                f"episodes end where {' or '.join(keys)} is set. Choose other flags with "
                "-o ends=KEY,KEY and a step limit with -o max_steps=N"
            )
        if np.count_nonzero(np.diff(edges)[:-1] == 1) > 1:
            remedy = self._marks.get("truncated", "none -o max_steps=N")
            self._note(
                "some episodes have one step. In maze data an end flag can mean 'goal reached' "
                f"without a reset: if so, use -o ends={remedy}"
            )
        for key in set(keys) - self._consumed_keys:
            self._note(
                f"{key} ends episodes but is not taken as termination, so values are bootstrapped "
                f"past it. If it is one, add --rename {key}=terminated"
            )
        return edges

    def _with_endings(self, edges: Array, is_end: Array, has_only_flags: bool) -> Bounds:
        """The result, with the end flags and the incomplete episodes. `has_only_flags` says that no
        lengths, ids or the like show where the last episode ends."""
        endings, last = self._flags.endings(edges, self._note), edges[1:] - 1
        is_incomplete = ~is_end[last]
        truncated = None
        if self._options.max_steps:
            truncated = np.diff(edges) == self._options.max_steps
        if self._steps.unflagged_end == "truncated" and endings.keys() == {"terminated"}:
            terminated = endings["terminated"][last]
            truncated = ~(terminated.all(axis=1) if terminated.ndim > 1 else terminated)
            self._note("an episode that does not end terminated is truncated on its last step")
        if truncated is not None:
            rows = endings["truncated"] = endings.get("truncated", np.zeros_like(is_end)).copy()
            rows[last[truncated]] = True
            is_incomplete &= ~truncated
        if self._steps.unflagged_end != "incomplete":
            # If all other episodes end with a flag, one without is where the recording stopped.
            is_last = np.isin(edges[1:], self._environment_edges)
            has_flags = self._options.max_steps or (has_only_flags and not is_incomplete.all())
            is_incomplete &= bool(has_flags and (is_last | ~is_incomplete).all())
        is_incomplete[:1] |= self._lacks_first_start
        return Bounds(edges, endings, is_incomplete, self._consumed_keys)

    def _is_usable(self, kind: str, key: str) -> bool:
        """Whether an array that is named like a mark of this kind also has its shape and dtype. A
        name such as `lengths` has other uses too."""
        array = self._arrays.get(key)
        if array is None or (kind == "starts" and self._options.starts == "none"):
            return False
        if not array.shape or array.shape[1:] not in ((), (1,)) or array.dtype.kind not in "biuf":
            return False
        if key == "indices":
            return "acts" in self._arrays  # as `imitation` writes it
        if key == "lengths":
            return not isinstance(array, BadArray) and bool(array[:].sum() == self._length)
        return kind != "lengths" if self._is_per_step(key) else array.shape[0] > 1

    def _is_per_step(self, key: str) -> bool:
        return self._steps.has_rows(key, self._length)


def _rows_after_flags(is_end: Array, edges: Array) -> Array:
    """The rows that follow a run of end flags, other than those that are edges already."""
    return np.setdiff1d(np.flatnonzero(is_end[:-1] & ~is_end[1:]) + 1, edges)
