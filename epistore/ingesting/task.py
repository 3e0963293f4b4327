"""One task of an ingest: read some units and write their episodes to parts of its own."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from epistore.core.episode import ValidEpisode
from epistore.core.errors import EpisodeError, SourceError
from epistore.core.fields import Field
from epistore.core.video import EncodedVideo
from epistore.format.record import TaskResult, to_entries
from epistore.format.widening import check_joinable
from epistore.ingesting.plan import IngestPlan, UnitSpan
from epistore.ingesting.shaping import Shaper
from epistore.ingesting.transforming import TransformError
from epistore.ingesting.units import blaming
from epistore.ingesting.video_check import VideoCheck
from epistore.sources.source import Request, SourceEpisode
from epistore.writing.pipeline import EpisodePipeline, OtherFieldsError

Report = Callable[[int, int], None]
"""Is told how many bytes and episodes are done, by one task or by all of them together."""
Results = Generator[tuple[int, TaskResult], None, None]
"""Each task's number and result, in the order that they finish."""


class EpisodeReader:
    """The valid episodes of spans. Bad ones raise, or with `skip_bad` are listed and passed."""

    def __init__(self, plan: IngestPlan, skip_bad: bool) -> None:
        self.notes: dict[str, None] = {}
        self.skipped: list[str] = []
        self.has_met_video = False
        self._skip_bad = skip_bad
        self._shaper = Shaper(replace(plan.settings, codec=plan.codec), self.note)
        self._request = Request(self._shaper.wants, self.note, plan.settings.split, skip_bad)
        for name in plan.offered:
            self._shaper.wants(name)

    def note(self, line: str) -> None:
        self.notes[line] = None

    def read(self, span: UnitSpan) -> Iterator[tuple[str, ValidEpisode]]:
        """Each episode with its place. Read its rows inside `guard`."""
        for item in self._items(span):
            if isinstance(item, SourceError):
                self._fail(item)
                continue
            episode = None
            self.has_met_video |= any(isinstance(r, EncodedVideo) for r in item.fields.values())
            try:
                with self.guard(span, item.place):
                    episode = self._shaper.shape(item, span.unit.splits)
            except TransformError as failure:
                failure.original.add_note(f"raised by the transform on {item.place}")
                raise failure.original from None
            if episode is not None:
                yield item.place, episode
        if not span.unit.is_foreign and self._shaper.offered:
            self._shaper.check_dropped()

    @contextmanager
    def guard(self, span: UnitSpan, place: str) -> Iterator[None]:
        """Add the episode's place to an error in the block. `skip_bad` lists it and goes on."""
        try:
            with _blaming_files(span, place):
                yield
        except SourceError as error:
            self._fail(error)
        except OtherFieldsError as error:
            # Never skipped: if the first episode is the odd one, all the others would be.
            raise EpisodeError(f"{place}: {error}") from None
        except EpisodeError as error:
            self._fail(EpisodeError(f"{place}: {error}"))

    def _items(self, span: UnitSpan) -> Iterator[SourceEpisode | SourceError]:
        try:
            with _blaming_files(span, span.unit.name):
                yield from islice(span.unit.read(self._request), span.start, span.stop)
        except (SourceError, EpisodeError) as error:
            named = isinstance(error, SourceError)
            message = str(error) if named else f"{span.unit.name}: {error}"
            if not self._skip_bad:
                raise SourceError(message) from error
            yield SourceError(f"{message} (Nothing after this in {span.unit.name} was read.)")

    def _fail(self, error: SourceError | EpisodeError) -> None:
        if not self._skip_bad:
            raise error
        self.skipped.append(str(error))


def _blaming_files(span: UnitSpan, place: str) -> AbstractContextManager[None]:
    return blaming(place) if span.unit.is_foreign else nullcontext()


@dataclass(frozen=True)
class Task:
    root: Path
    owner: str
    plan: IngestPlan
    """The ingest's plan, cut down to this task's spans."""
    skip_bad: bool
    fields: dict[str, Field]
    """What the store already holds, if anything."""
    trusts_video: bool = False
    threads: int = 1
    """How many may decode the video that is kept, to check it."""

    @property
    def size(self) -> int:
        return self.plan.size

    def run(self, report: Report) -> TaskResult:
        """`report` is called before each write, so it can stop the task by raising."""
        reader = EpisodeReader(self.plan, self.skip_bad)
        pipeline = EpisodePipeline(self.root, self.owner, self.plan.codec, self.fields, reader.note)
        check = VideoCheck(self.threads, waits_for_each=self.skip_bad)
        first, size_done, failed_units = "", 0, []
        try:
            for span in self.plan.spans:
                episodes_before, skipped_before = pipeline.episodes, len(reader.skipped)
                for count, (place, episode) in enumerate(reader.read(span)):
                    share = count / span.unit.episodes if span.unit.episodes else 0
                    report(size_done + int(span.unit.size * share), pipeline.episodes)
                    with reader.guard(span, place):
                        is_checked = reader.has_met_video and not self.trusts_video
                        pipeline.add(check.watch(episode, place) if is_checked else episode)
                        first = first or place
                if pipeline.episodes == episodes_before and len(reader.skipped) > skipped_before:
                    failed_units.append(span.unit.name)
                size_done += span.unit.size
                report(size_done, pipeline.episodes)
            if not self.skip_bad:
                check.wait()
            return TaskResult(
                first=first,
                fields=to_entries(pipeline.fields) if first else (),
                parts=pipeline.parts.finish(),
                notes=tuple(reader.notes),
                skipped=tuple(reader.skipped),
                failed_units=tuple(failed_units),
            )
        finally:
            check.close()
            pipeline.parts.abandon()


def check_fits(place: str, found: dict[str, Field], expected: dict[str, Field]) -> None:
    try:
        check_joinable(found, expected)
    except EpisodeError as error:
        raise EpisodeError(f"{place}: {error}") from None
