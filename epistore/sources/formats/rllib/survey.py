"""A first pass over all files, for what no single row can tell.

That is each column's type, whether `new_obs` adds anything, which rows are repeats, and where an
episode without a done flag ends. Knowing that, the second pass holds only unfinished episodes.
"""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from epistore.core.errors import SourceError, UsageError, some_of
from epistore.core.rows import field_of
from epistore.io.file import File
from epistore.sources.conventions.columns import SchemaSurvey, fields_with_next, is_core
from epistore.sources.formats.rllib.batch import ReadState
from epistore.sources.formats.rllib.fragments import (
    EpisodeKey,
    Fragment,
    FragmentCutter,
    FragmentSpan,
    Track,
)
from epistore.sources.source import Request

# Without done flags, an episode is over once this many others have had a step since its last.
_MAX_UNFLAGGED = 2**14


@dataclass
class FileFindings:
    """What the survey found in one file. Its fragments are numbered from 0."""

    file: File
    last_file_needed: int
    """The index of the last file that an episode begun in this one goes on in."""
    fragments: int = 0
    items: int = 0
    """The episodes begun in it, and its bad rows."""
    last_fragments: set[int] = field(default_factory=set)
    """The fragments that end an episode which has a gap, or lacks its start or its done flag."""
    repeats: dict[int, int] = field(default_factory=dict)
    """How many of a fragment's first steps were seen before."""


@dataclass(slots=True)
class _OpenTrack(Track):
    first_file: int = 0
    last_file: int = 0
    last_fragment: int = 0


class RllibSurvey:
    def __init__(self, files: list[File], reading: ReadState, request: Request) -> None:
        self.findings = [FileFindings(file, index) for index, file in enumerate(files)]
        self.schema_survey = SchemaSurvey()
        self.has_flags = False
        self.is_multi_agent = False
        self._unflagged_stops: Counter[int] = Counter()
        self._request = request
        self._tracks: OrderedDict[EpisodeKey, _OpenTrack] = OrderedDict()
        self._forms: dict[str, dict[str, str]] = {}
        self._with_next: list[str] = []
        self._previous: FragmentSpan | None = None
        self._finals_that_begin_the_next: Counter[bool] = Counter()
        for index, number, fragment in self._new_fragments(reading):
            self._observe(fragment)
            self._track(index, number, fragment)
        self._close_all()

    def conclude(self) -> None:
        """Refuse what one store cannot hold, and say what looks doubtful."""
        self._refuse_unlike_policies()
        if self._finals_that_begin_the_next[True] > self._finals_that_begin_the_next[False]:
            self._request.note(
                "most episodes' last new_obs equals the next episode's first obs, so their final "
                "observation is probably the one after the reset"
            )

    @property
    def time_limit(self) -> int | None:
        """If no episode has a done flag: the greatest length, provided that several have it."""
        longest = max(self._unflagged_stops, default=0)
        return longest if not self.has_flags and self._unflagged_stops[longest] > 1 else None

    def groups(self) -> Iterator[list[FileFindings]]:
        """The files in runs, as short as they can be without splitting an episode."""
        start = last_file_needed = 0
        for index, findings in enumerate(self.findings):
            last_file_needed = max(last_file_needed, findings.last_file_needed)
            if last_file_needed == index:
                yield self.findings[start : index + 1]
                start = index + 1

    def _new_fragments(self, reading: ReadState) -> Iterator[tuple[int, int, Fragment]]:
        cutter = FragmentCutter(reading)
        files = [findings.file for findings in self.findings]
        is_taken = [str(file) in self._request.taken for file in files]
        repeated_steps = _steps_repeated_by_folder(files, reading)
        chunk_steps: Counter[object] = Counter()
        for index, findings in enumerate(self.findings):
            if index and is_taken[index - 1] != is_taken[index]:
                self._close_all()  # episodes that the store already holds cannot be continued
            folder = findings.file.path.parent
            for item in cutter.fragments_of(findings.file):
                if isinstance(item, SourceError):
                    self._count_bad(item, index, is_taken)
                    continue
                number, steps = findings.fragments, item.span.steps
                findings.fragments += 1
                if item.is_chunk:
                    identity = (item.key.eps_id, item.span.start)
                    repeats = min(steps, chunk_steps[identity])
                    chunk_steps[identity] += steps - repeats
                else:
                    repeats = min(steps, repeated_steps[folder])
                    repeated_steps[folder] -= repeats
                if repeats:
                    findings.repeats[number] = repeats
                    self._request.note("rows that the recorder wrote again are taken once")
                if (fragment := item.without_first(repeats)) is not None:
                    yield index, number, fragment

    def _count_bad(self, error: SourceError, index: int, is_taken: list[bool]) -> None:
        if not self._request.skip_bad and not is_taken[index]:
            raise error
        findings = self.findings[index]
        findings.items += 1
        if is_taken[index + 1 : index + 2] == [is_taken[index]]:
            findings.last_file_needed = max(
                findings.last_file_needed, index + 1
            )  # what follows may lack its start

    def _observe(self, fragment: Fragment) -> None:
        key, columns, span = fragment.key, fragment.columns, fragment.span
        self.schema_survey.observe(columns)
        if span.steps > 1:
            self.schema_survey.observe_succession(columns)
        self.has_flags |= span.is_last
        self.is_multi_agent |= key.policy is not None or bool(key.agent)
        self._with_next = self._with_next or sorted(fields_with_next(columns))
        if key.policy not in self._forms:
            self._forms[key.policy] = {
                name: str(list(field_of(rows).shape))
                for name, rows in columns.items()
                if not name.startswith("next/") and (is_core(name) or self._request.wants(name))
            }
        previous, self._previous = self._previous, span
        if previous is not None and previous.is_last and previous.last_nexts:
            self._finals_that_begin_the_next[previous.next_matches(span)] += 1

    def _track(self, index: int, number: int, fragment: Fragment) -> None:
        key = fragment.key
        if key in self._tracks and not self._tracks[key].admits(fragment):
            self._close(self._tracks.pop(key))
        track = self._tracks.setdefault(key, _OpenTrack(first_file=index))
        self._tracks.move_to_end(key)
        track.add(fragment.span)
        track.last_file, track.last_fragment = index, number
        if track.is_whole:
            self._close(self._tracks.pop(key))
        elif len(track.spans) > 1:
            self._merge_last_two(track.spans)
        if len(self._tracks) > _MAX_UNFLAGGED and not self.has_flags:
            self._close(self._tracks.popitem(last=False)[1])

    def _merge_last_two(self, spans: list[FragmentSpan]) -> None:
        """Keep one span for a run of them, so that memory does not grow with the steps."""
        left, right = spans[-2:]
        if (
            left.leads_to(right)
            and left.bad_rows == right.bad_rows
            and right.start in (None, left.stop)
        ):
            self._observe_seam(left, right)
            spans[-2:] = [
                replace(
                    right,
                    start=left.start,
                    steps=left.steps + right.steps,
                    first_observations=left.first_observations,
                )
            ]

    def _observe_seam(self, left: FragmentSpan, right: FragmentSpan) -> None:
        hashes = zip(self._with_next, left.last_nexts, right.first_observations, strict=False)
        for name, promised, found in hashes:
            if promised != found:
                self.schema_survey.observe_break(name)

    def _close_all(self) -> None:
        while self._tracks:
            self._close(self._tracks.popitem()[1])

    def _close(self, track: _OpenTrack) -> None:
        first = self.findings[track.first_file]
        first.last_file_needed = max(first.last_file_needed, track.last_file)
        runs = track.runs()
        first.items += 1 if runs is None else len(runs)
        for run in runs or ():
            for left, right in pairwise(track.spans[run]):
                self._observe_seam(left, right)
        if not track.is_whole:
            self.findings[track.last_file].last_fragments.add(track.last_fragment)
            self._unflagged_stops[track.stop] += 1

    def _refuse_unlike_policies(self) -> None:
        for (policy, form), (other, other_form) in pairwise(self._forms.items()):
            if form != other_form:
                name = next(n for n in form | other_form if form.get(n) != other_form.get(n))
                raise UsageError(
                    f"{self.findings[0].file}: the policies differ in shape, so one store cannot "
                    f"hold them all: {name} is {form.get(name, 'absent')} for {policy!r} and "
                    f"{other_form.get(name, 'absent')} for {other!r}. "
                    f"Choose one with -o policy=NAME: {some_of(self._forms, 20)}."
                )


def _steps_repeated_by_folder(files: list[File], reading: ReadState) -> Counter[object]:
    """How many steps at the start of each folder repeat the folder before. Without a cap on rows
    per file, the recorder writes all of them again."""
    repeated: Counter[object] = Counter()
    folders = [(path, list(group)) for path, group in groupby(files, lambda f: f.path.parent)]
    for (_, before), (folder, after) in pairwise(folders):
        later = _recorded_steps(after, reading)
        for steps, step in enumerate(_recorded_steps(before, reading), 1):
            repeated[folder] = steps if step == next(later, None) else 0
            if not repeated[folder]:
                break
    return repeated


def _recorded_steps(files: list[File], reading: ReadState) -> Iterator[object]:
    """The content of each of the recorder's rows of one step. Any other row equals nothing."""
    cutter = FragmentCutter(reading)
    for file in files:
        for item in cutter.fragments_of(file):
            if (
                isinstance(item, SourceError)
                or item.is_chunk
                or not re.fullmatch("[0-9a-f]{32}", str(item.key.eps_id))
            ):
                yield object()
                continue
            arrays = [rows for rows in item.columns.values() if rows.dtype != object]
            for step in range(item.span.steps):
                yield item.key, [rows[step].tobytes() for rows in arrays]
