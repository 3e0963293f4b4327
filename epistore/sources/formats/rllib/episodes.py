"""The second pass: joining fragments into episodes, each as soon as it is over."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from epistore.core.errors import SourceError
from epistore.sources.conventions.columns import Schema
from epistore.sources.formats.rllib.batch import ReadState, TupleColumns
from epistore.sources.formats.rllib.fragments import EpisodeKey, Fragment, FragmentCutter, Track
from epistore.sources.formats.rllib.survey import FileFindings
from epistore.sources.source import Request, SourceEpisode, Unit


@dataclass(slots=True)
class _FilledTrack(Track):
    fragments: list[Fragment] = field(default_factory=list)
    lacks_start: bool = False


@dataclass(frozen=True, kw_only=True)
class FileGroup(Unit):
    """A run of files that holds the whole of each of its episodes."""

    findings: list[FileFindings]
    schema: Schema
    policy: str | None
    tuples: TupleColumns
    is_multi_agent: bool
    has_flags: bool
    time_limit: int | None

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        cutter = FragmentCutter(ReadState(self.policy, request, set(self.tuples)))
        tracks: dict[EpisodeKey, _FilledTrack] = {}
        cut_ids = set()
        for findings in self.findings:
            number = -1
            for item in cutter.fragments_of(findings.file):
                if isinstance(item, SourceError):
                    yield item
                    continue
                number += 1
                if (fragment := item.without_first(findings.repeats.get(number, 0))) is None:
                    continue
                track = tracks.setdefault(fragment.key, _FilledTrack())
                track.fragments.insert(track.add(fragment.span), fragment)
                if track.is_whole or number in findings.last_fragments:
                    first = track.fragments[0]
                    if not first.may_be_first:
                        cut_ids.add(first.key.eps_id)
                    # The agents of a cut episode did not enter it late: they are cut too.
                    is_late = (first.span.start or 0) > 0 and first.key.eps_id in cut_ids
                    track.lacks_start = is_late or not first.may_be_first
                    ends_file = number == findings.fragments - 1
                    yield from self._episodes(tracks.pop(fragment.key), ends_file, request)

    def _episodes(
        self, track: _FilledTrack, ends_file: bool, request: Request
    ) -> Iterator[SourceEpisode | SourceError]:
        runs = track.runs()
        if runs is None:
            yield SourceError(
                f"{_place(track.fragments[0])}: a bad row held some of this episode's steps."
            )
            return
        if len(runs) > 1:
            request.note("episodes with missing steps are cut at each gap")
        for run in runs:
            fragments = track.fragments[run]
            try:
                episode = self._episode_of(fragments, request)
            except SourceError as error:
                yield error
                continue
            has_end = fragments[-1].span.is_last or self._ends_unflagged(track, ends_file)
            if len(runs) > 1 or track.lacks_start or not has_end:
                episode.attrs["incomplete"] = True
                request.note("episodes that lack their start or end are kept, marked incomplete")
            yield episode

    def _ends_unflagged(self, track: _FilledTrack, ends_file: bool) -> bool:
        """Whether an episode without a done flag is likely to have run to its end."""
        if self.has_flags or track.fragments[0].is_chunk:
            return False
        return not ends_file if self.time_limit is None else track.stop == self.time_limit

    def _episode_of(self, fragments: list[Fragment], request: Request) -> SourceEpisode:
        episode = self.schema.episode([(each.place, each.columns) for each in fragments], request)
        episode.place = _place(fragments[0])
        key = fragments[0].key
        labels = {"eps_id": key.eps_id}
        if self.is_multi_agent:
            labels |= {"policy": key.policy, "agent": key.agent}
        episode.attrs |= {name: value for name, value in labels.items() if value is not None}
        episode.attrs |= fragments[-1].attrs
        if key.eps_id is not None:
            request.note("eps_id is the same all episode, so it is kept in attrs")
        return episode


def _place(fragment: Fragment) -> str:
    """Where a fragment starts, for messages. A row may hold many episodes, so the policy and the
    step are named too."""
    policy = "" if fragment.key.policy is None else f", policy {fragment.key.policy}"
    return f"{fragment.place}{policy}" + (f", step {fragment.offset}" if fragment.offset else "")
