"""Cutting batches into fragments of one episode each, and finding those that belong together."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.sources.conventions.columns import FieldArrays, fields_with_next
from epistore.sources.formats.rllib.batch import Batch, ReadState
from epistore.sources.formats.rllib.files import batches_of, worker_of

_SINGLE_AGENT_POLICIES = (None, "default_policy")


class EpisodeKey(NamedTuple):
    """Which episode, and which agent in it, some steps belong to."""

    eps_id: Any
    policy: Any
    agent: Any
    writer: str | None
    """The worker that wrote them, if there is no id: an episode stays in one worker's files."""


@dataclass(slots=True)
class FragmentSpan:
    """What is needed of a fragment to join it to others, without its arrays."""

    start: int | None
    """The number of the first step, if the source numbers them."""
    steps: int
    is_last: bool
    """Whether it ends on a done flag."""
    first_observations: tuple[int, ...]
    last_nexts: tuple[int, ...]
    """Hashes of its first observation and last next observation, by sorted field name."""
    bad_rows: int
    """How many bad rows came before it."""
    may_skip: bool
    """Whether step numbers may be missing, as when several agents take turns."""

    @property
    def stop(self) -> int:
        return (self.start or 0) + self.steps

    def next_matches(self, other: "FragmentSpan") -> bool:
        """Whether its last next observation is the other's first observation."""
        return bool(self.last_nexts) and self.last_nexts == other.first_observations

    def leads_to(self, other: "FragmentSpan") -> bool:
        """Whether no step is missing between the two."""
        if self.is_last:
            return False
        is_unbroken, is_followed = self.bad_rows == other.bad_rows, self.next_matches(other)
        if other.start is None or self.start is None:
            return is_unbroken or is_followed  # a bad row may have been another episode's
        if other.start == self.stop:
            return True
        may_skip = self.may_skip or other.may_skip
        return may_skip and (is_followed or (is_unbroken and not self.last_nexts))


@dataclass(slots=True)
class Fragment:
    """Consecutive steps of one episode, from one batch."""

    key: EpisodeKey
    span: FragmentSpan
    place: str
    offset: int
    """How many steps of its row come before it."""
    columns: FieldArrays
    attrs: dict[str, Any]
    is_chunk: bool
    may_be_first: bool
    """False if steps of its episode are known, or likely, to come before it."""

    def without_first(self, steps: int) -> "Fragment | None":
        if steps >= self.span.steps:
            return None
        if steps:
            self.columns = {name: rows[steps:] for name, rows in self.columns.items()}
            old = self.span
            start = None if old.start is None else old.start + steps
            self.span = _span(self.columns, start, old.bad_rows, old.may_skip)
        return self


class FragmentCutter:
    """Reads files, one after another, as fragments."""

    def __init__(self, reading: ReadState) -> None:
        self._reading = reading
        self._bad_rows = 0
        self._follows_bad_row = False

    def fragments_of(self, file: File) -> Iterator[Fragment | SourceError]:
        writer = f"{file.path.parent}/{worker_of(file)}"
        for batch in batches_of(file, self._reading):
            if isinstance(batch, SourceError):
                self._bad_rows += 1
                self._follows_bad_row = True
                yield batch
            else:
                yield from self._cut(batch, writer)

    def _cut(self, batch: Batch, writer: str) -> Iterator[Fragment]:
        keys, times = _keys(batch, writer), _integers(batch.columns.get("t"))
        ends = np.array([left != right for left, right in pairwise(keys)], bool)
        ends |= _done(batch.columns)[:-1]
        if times is not None:
            ends |= np.diff(times) != 1
        is_chunk = batch.first_step is not None
        may_skip = not is_chunk and any(
            agent or policy not in _SINGLE_AGENT_POLICIES for _, policy, agent, _ in keys
        )
        for start, stop in pairwise([0, *(np.flatnonzero(ends) + 1).tolist(), len(keys)]):
            key = EpisodeKey(*keys[start])
            if not self._reading.wants_policy(key.policy):
                continue
            columns = {name: rows[start:stop] for name, rows in batch.columns.items()}
            first = batch.first_step if times is None else int(times[start])
            # An agent may enter an episode late, so its first number says nothing.
            is_first = not self._follows_bad_row if first is None else first <= 0 or bool(key.agent)
            self._follows_bad_row = False
            span = _span(columns, first, self._bad_rows, may_skip)
            place = batch.place(start)
            offset = start if place == batch.place(0) else 0
            yield Fragment(key, span, place, offset, columns, batch.attrs, is_chunk, is_first)


def _keys(batch: Batch, writer: str) -> list[tuple[Any, Any, Any, str | None]]:
    nothing = [None] * len(next(iter(batch.columns.values())))
    ids, policies, agents = (
        batch.labels.get(label, nothing) for label in ("eps_id", "module_id", "agent_id")
    )
    if agents[0] is None and (index := _integers(batch.columns.get("agent_index"))) is not None:
        agents = index.tolist()
    writers = [writer if eps_id is None else None for eps_id in ids]
    return list(zip(ids, policies, agents, writers, strict=True))


def _integers(column: Array | None) -> Array | None:
    if column is None or column.ndim != 1 or column.dtype.kind not in "iuf":
        return None
    return column.astype(np.int64) if np.isfinite(column).all() else None


def _done(columns: FieldArrays) -> Array:
    done = np.zeros(len(next(iter(columns.values()))), bool)
    for name in ("terminated", "truncated"):
        done |= columns.get(name, False)
    return done


def _span(columns: FieldArrays, start: int | None, bad_rows: int, may_skip: bool) -> FragmentSpan:
    names = sorted(fields_with_next(columns))
    done = _done(columns)
    first = tuple(_hash(columns[name][0]) for name in names)
    last = tuple(_hash(columns[f"next/{name}"][-1]) for name in names)
    return FragmentSpan(start, len(done), bool(done[-1]), first, last, bad_rows, may_skip)


def _hash(value: Any) -> int:
    """A hash of an observation that is the same for 1 and 1.0, as JSON may give either."""
    if isinstance(value, str | bytes):
        return hash(value)
    return hash((value if value.dtype.kind == "c" else value.astype(np.float64)).tobytes())


@dataclass(slots=True)
class Track:
    """The fragments seen so far of one episode, in the order of their steps."""

    spans: list[FragmentSpan] = field(default_factory=list)

    def admits(self, fragment: Fragment) -> bool:
        """Whether a fragment belongs to this episode, and not to another that has the same id."""
        new, last = fragment.span, self.spans[-1]
        if new.start is None or last.start is None or new.start >= last.stop:
            return not last.is_last
        first = self.spans[0]
        if new.stop == first.start and new.next_matches(first) and not new.is_last:
            return True
        # A small id may be used again; a random one is the same episode's, out of order.
        is_random = fragment.is_chunk or len(str(fragment.key.eps_id)) > 6
        return is_random and not any(
            new.start < old.stop and (old.start or 0) < new.stop for old in self.spans
        )

    def add(self, span: FragmentSpan) -> int:
        """Inserts a span in the order of steps, and returns its position."""
        at = len(self.spans)
        if span.start is not None:
            at = bisect(self.spans, span.start, key=lambda each: each.start or 0)
        self.spans.insert(at, span)
        return at

    @property
    def is_whole(self) -> bool:
        """Whether it is over, with no step missing that a later row could bring."""
        spans = self.spans
        return (
            spans[-1].is_last
            and (spans[0].start or 0) <= 0
            and all(a.start is None or a.leads_to(b) for a, b in pairwise(spans))
        )

    @property
    def stop(self) -> int:
        """The number of the step after its last."""
        last = self.spans[-1]
        return sum(each.steps for each in self.spans) if last.start is None else last.stop

    def runs(self) -> list[slice] | None:
        """The stretches of spans without a gap, or None if a bad row made one."""
        cuts = [0]
        for at, (left, right) in enumerate(pairwise(self.spans), 1):
            if not left.leads_to(right):
                if left.bad_rows != right.bad_rows:
                    return None
                cuts.append(at)
        return [slice(*bounds) for bounds in pairwise([*cuts, len(self.spans)])]
