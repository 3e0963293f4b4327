"""Planning an ingest: which episodes of which units, in which tasks."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

from msgspec import UNSET

from epistore.core.errors import (
    SourceError,
    UsageError,
    some_of,
    suggest,
)
from epistore.format.receipt import Receipt
from epistore.ingesting import store_source
from epistore.ingesting.on_ray.source import is_ray_dataset, units_of_dataset
from epistore.ingesting.settings import KEEPS_VIDEO, Settings, parse_shard
from epistore.ingesting.shaping import Shaper
from epistore.ingesting.units import Source as Source
from epistore.ingesting.units import blaming, classify, count_episodes, sound_episodes
from epistore.ingesting.video_choice import reason_in_source
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.io.transfer import RefusedError
from epistore.reading.view import View
from epistore.sources import registry
from epistore.sources.iterable import IterableUnit
from epistore.sources.source import Request, Unit

# A task is at least one part, so its size trades parallelism against the number of files.
# It does not depend on the number of workers: any number of them makes the same store.
_TASKS_WANTED = 16
MIN_TASK_BYTES = 2**25
_MAX_TASK_BYTES = 2**30

_EPISODES_TO_FIND_DROPPED = 200


@dataclass(frozen=True)
class UnitSpan:
    """The episodes `start:stop` of a unit."""

    unit: Unit
    start: int = 0
    stop: int | None = None

    @property
    def share(self) -> float:
        """How much of the unit it is, if that is known without reading, or else 1."""
        count = self.unit.episodes
        return ((self.stop or count) - self.start) / count if count else 1


@dataclass(frozen=True)
class IngestPlan:
    settings: Settings
    """The user's settings, with the detected format and all of its options filled in."""
    spans: list[UnitSpan]
    notes: list[str]
    offered: tuple[str, ...]
    """The names of fields that planning met. Reading may never meet those that are dropped."""
    whole: str = ""
    """For a shard, a digest of the plan that it was cut from."""
    keeps_video: str = ""
    """Why the codec "auto" stands for "keep", if it does."""

    @property
    def codec(self) -> str:
        return "keep" if self.keeps_video else self.settings.codec

    @property
    def is_repeatable(self) -> bool:
        """Whether the source is files, which can be recognised and read again."""
        return self.settings.format is not None

    @property
    def size(self) -> int:
        return sum(span.unit.size for span in self.spans)

    def file_sizes(self) -> dict[str, int]:
        return {name: size for span in self.spans for name, size in span.unit.file_sizes().items()}

    def tasks(self) -> list["IngestPlan"]:
        times = self._shrinkage()
        target = min(
            max(self.size // _TASKS_WANTED, times * MIN_TASK_BYTES), times * _MAX_TASK_BYTES
        )
        tasks: list[list[UnitSpan]] = []
        size = target
        for span in self.spans:
            if size >= target:
                tasks.append([])
                size = 0
            tasks[-1].append(span)
            size += span.unit.size
        return [dataclasses.replace(self, spans=spans) for spans in tasks]

    def _shrinkage(self) -> int:
        """How many times smaller kept video is than decoded.

        A unit's size counts video as decoded, so without this, tasks of kept video would make tiny
        parts.
        """
        if self.codec != "keep" or self.settings.resize or self.settings.transform:
            return 1
        return max(1, self.size // max(1, sum(self.file_sizes().values())))

    def receipt(self) -> Receipt:
        found = {KEEPS_VIDEO: self.keeps_video} if self.keeps_video else {}
        return Receipt(
            settings=self.settings.to_json() | found,
            files=stamps_of(file for span in self.spans for file in span.unit.files),
            units={span.unit.name: (span.start, span.stop) for span in self.spans},
            tasks=tuple(len(task.spans) for task in self.tasks()),
            whole=self.whole,
            metadata=stamps_of(file for span in self.spans for file in span.unit.metadata_files),
            earlier_resizes=store_source.resizes_in(span.unit for span in self.spans) or UNSET,
        )

    def sliced(self, shard: str, skip_bad: bool) -> "IngestPlan":
        """The I-th of N consecutive runs of about equal size. Every job computes the same runs."""
        if not self.is_repeatable:
            raise UsageError(
                "shard is about files, and this source is episodes. Slice it yourself."
            )
        number, count = parse_shard(shard)
        request = Request(split=self.settings.split, skip_bad=skip_bad)
        sizes = [max(1, span.unit.size) * count for span in self.spans]
        low, high = (sum(sizes) // count * edge for edge in (number, number + 1))
        spans: list[UnitSpan] = []
        for span, size, end in zip(self.spans, sizes, accumulate(sizes), strict=True):
            first, last = (Fraction(edge - end + size, size) for edge in (low, high))
            if first < 1 and last > 0:
                # Counting may mean reading the unit, so only one larger than a shard is counted.
                spans += _share_of(span, first, last, request if size > high - low else None)
        settings = dataclasses.replace(self.settings, shard=shard)
        return dataclasses.replace(self, settings=settings, spans=spans, whole=self._digest())

    def _digest(self) -> str:
        """A digest of the settings and the files.

        Folders and times are left out, since each job may read a copy of its own.
        """
        files = [[(file.name, file.size) for file in span.unit.files] for span in self.spans]
        return hashlib.sha256(repr((self.settings.to_json(), files)).encode()).hexdigest()[:16]


def make_plan(
    source: Source,
    settings: Settings,
    scratch: Path,
    skip_bad: bool = False,
    taken: frozenset[str] = frozenset(),
) -> IngestPlan:
    shard, settings = settings.shard, dataclasses.replace(settings, shard=None)
    notes: list[str] = []
    shaper = Shaper(settings, notes.append)
    request = Request(shaper.wants, notes.append, settings.split, skip_bad, taken, settings.drop)
    if is_ray_dataset(source):
        units = units_of_dataset(source, settings, scratch, request)
        settings = dataclasses.replace(settings, format=None)  # it cannot be recognised again
    else:
        settings, units = _units_of_source(source, settings, scratch, request)
    _find_dropped(units, shaper, request)
    limit = settings.episode_limit(lambda: sum(count_episodes(unit, request) for unit in units))
    spans = list(_limited(units, limit, request))
    size = round(sum(span.unit.size * span.share for span in spans))
    with closing(sound_episodes(units, request)) as episodes:
        keeps_video = reason_in_source(settings, size, episodes)
    plan = IngestPlan(settings, spans, notes, tuple(shaper.offered), "", keeps_video)
    return plan if shard is None or not plan.spans else plan.sliced(shard, skip_bad)


def stamps_of(files: Iterable[File]) -> dict[str, tuple[int, int]]:
    return {str(file): (file.size, file.stamp) for file in files}


def _find_dropped(units: list[Unit], shaper: Shaper, request: Request) -> None:
    """Read until each pattern of `drop` has met a field, so a misspelt one fails before any work.

    Most often the first episode settles it. An iterable is read once, so it is checked at its end.
    """
    if not shaper.unmatched_drops() or not all(unit.is_foreign for unit in units):
        return
    count = 0
    for count, episode in enumerate(sound_episodes(units, request), 1):
        for name in episode.fields:
            shaper.wants(name)
        if count == _EPISODES_TO_FIND_DROPPED or not shaper.unmatched_drops():
            break
    if count:
        shaper.check_dropped(has_seen_all=count < _EPISODES_TO_FIND_DROPPED)


def _units_of_source(
    source: Source, settings: Settings, scratch: Path, request: Request
) -> tuple[Settings, list[Unit]]:
    locations, episodes = classify(source)
    if stores := store_source.opened_stores(locations):
        return _units_of_stores(stores, settings, request)
    if episodes is None:
        try:
            listing = Listing.of(list(map(os.fspath, locations)), scratch)
            return _units_of(listing, settings, request)
        except (SourceError, RefusedError):
            if not (stores := store_source.opened_stores(locations, ask_any_url=True)):
                raise
        return _units_of_stores(stores, settings, request)
    if settings.format is not None or settings.options:
        raise UsageError("format and options are about files, and this source is episodes.")
    count = len(source) if isinstance(source, Sized) and settings.split is None else None
    unit = IterableUnit(name="episodes", files=(), size=1, episodes=count, items=episodes)
    return settings, [unit]


def _units_of_stores(
    stores: list[View], settings: Settings, request: Request
) -> tuple[Settings, list[Unit]]:
    if settings.format not in (None, store_source.FORMAT) or settings.options:
        raise UsageError("format and options are about files, and this source is a store.")
    units = store_source.units_of_stores(stores, request)
    return dataclasses.replace(settings, format=store_source.FORMAT), units


def _units_of(
    listing: Listing, settings: Settings, request: Request
) -> tuple[Settings, list[Unit]]:
    found = registry.detect(listing, settings.format, request.note)
    # A format that resamples has an option for the rate, which is the ingest's own.
    rate = {"fps": settings.fps} if settings.fps and hasattr(found.format, "fps") else {}
    format = registry.configure(found.format, {**settings.options, **rate})
    with blaming(some_of(found.files, 1)):
        units = format.plan(found.files, found.listing, request)
    if settings.split is not None:
        splits = list(dict.fromkeys(split for unit in units for split in unit.splits))
        if settings.split not in splits:
            hint = suggest(settings.split, splits)
            raise UsageError(f"{found.files[0]}: there is no split {settings.split!r}. {hint}")
        units = [unit for unit in units if settings.split in unit.splits]
    options = dataclasses.asdict(format)
    return dataclasses.replace(settings, format=format.name, options=options), units


def _limited(units: Sequence[Unit], limit: int | None, request: Request) -> Iterator[UnitSpan]:
    for unit in units:
        if limit is None:
            yield UnitSpan(unit)
        elif limit > 0:
            count = count_episodes(unit, request) if unit.is_foreign else limit + 1
            yield UnitSpan(unit, 0, limit if count > limit else None)
            limit -= count


def _share_of(
    span: UnitSpan, low: Fraction, high: Fraction, request: Request | None
) -> list[UnitSpan]:
    """The episodes of a span from the fraction `low` to `high`, each placed by its middle.

    If their number is unknown and there is no request to count them with, it is all or none.
    """
    count = span.stop or span.unit.episodes
    if count is None and request is not None:
        count = count_episodes(span.unit, request)
    if not count:
        return [span] if low <= Fraction(1, 2) < high else []
    start, stop = (min(max(math.ceil(s * count - Fraction(1, 2)), 0), count) for s in (low, high))
    return [UnitSpan(span.unit, start, stop if stop < count else span.stop)] if start < stop else []
