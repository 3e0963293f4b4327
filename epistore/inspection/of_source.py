"""Inspecting a source: its episodes as an ingest would read them, by default only the first."""

import json
import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.episode import NamingField, ValidEpisode
from epistore.core.errors import SourceError, some_of
from epistore.core.fields import check_same_fields, named_like
from epistore.core.progress import Progress
from epistore.core.rows import Array, EncodedImages, Rows, blocks_of, to_array
from epistore.ingesting.plan import IngestPlan, Source, UnitSpan, make_plan
from epistore.ingesting.settings import Settings
from epistore.ingesting.task import EpisodeReader
from epistore.inspection.checks.cohort import Cohort
from epistore.inspection.checks.compare import Comparison
from epistore.inspection.checks.duplicates import EpisodeDigest, identifying_fields, min_length
from epistore.inspection.checks.footage import Footage, steps_to_check
from epistore.inspection.description import describe_field
from epistore.inspection.tally import Tally

# By default, no further episode is read after so many, or after so many bytes of values.
BUDGET_EPISODES = 20_000
BUDGET_BYTES = 2**31


@np.errstate(all="ignore")
def inspect_source(
    source: Source,
    settings: Settings,
    everything: bool,
    progress: Progress,
    with_list: bool = False,
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
        plan = make_plan(source, settings, Path(scratch), skip_bad=True)
        reader, seen = EpisodeReader(plan, skip_bad=True), None
        is_whole = True
        with closing(_episodes(plan, reader)) as episodes:
            for share, span, place, episode in episodes:
                seen = seen or _SourceInspection(episode, everything)
                if seen.spent >= 1:
                    is_whole = False
                    break
                with reader.guard(span, place):
                    seen.add(place, episode)
                progress(min(1, max(share, seen.spent)), len(seen.tally.lengths))
    files = plan.receipt().files
    if seen is None or not seen.has_whole_episode:
        empty = f"{some_of(files, 1) or 'the source'}: it holds no episodes. Check the options."
        raise SourceError(next(iter(reader.skipped), empty))
    tally = seen.finish()
    tally.unreadable = reader.skipped
    counts = [span.unit.episodes for span in plan.spans]
    listed = None if None in counts else sum(filter(None, counts))
    description = {
        "path": _shared_folder(list(files)),
        "format": plan.settings.format,
        "format_version": None,
        "written_by": None,
        "unfinished": False,
        "episodes": len(tally.lengths) if is_whole else listed,
        "steps": sum(tally.lengths) if is_whole else None,
        "parts": None,
        "bytes": sum(size for size, _ in files.values()),
        "fields": {n: describe_field(f, n in seen.finals) for n, f in tally.fields.items()},
        "notes": list(dict.fromkeys([*plan.notes, *reader.notes])),
    }
    report = tally.report(description, seen.masked, 0, with_list)
    for warning in report["warnings"]:
        for first in warning["episodes"][:1]:  # a source's episodes have no numbers of their own
            warning["message"] += f" Episode {first} is {seen.places[first]}."
    return report


def _episodes(
    plan: IngestPlan, reader: EpisodeReader
) -> Generator[tuple[float, UnitSpan, str, ValidEpisode], None, None]:
    """Each episode, with the share of the source that is done once it has been read."""
    done, total = 0, max(1, plan.size)
    for span in plan.spans:
        for count, (place, episode) in enumerate(reader.read(span), 1):
            share = count / span.unit.episodes if span.unit.episodes else 0
            yield (done + span.unit.size * share) / total, span, place, episode
        done += span.unit.size


def _shared_folder(addresses: list[str]) -> str:
    """Where a source's files are. Unlike the URL that was typed, an address holds no secret."""
    shared = os.path.commonprefix(addresses)  # noqa: RUF071 (commonpath would mangle a URL)
    return shared if len(addresses) == 1 else shared.rpartition("/")[0]


@dataclass(frozen=True)
class _WaitingEpisode:
    """What is kept of an episode until enough of its peers have been read."""

    masks: Array
    signals: dict[str, Array]
    footage: dict[str, Footage]


class _SourceInspection:
    """Gathers all that the checks need in one pass, since a source's rows can be read only once."""

    def __init__(self, first: ValidEpisode, everything: bool) -> None:
        self.tally = Tally(first.fields)
        self.places: list[str] = []
        self.finals: set[str] = set()
        self.masked = 0
        self.has_whole_episode = False
        self._everything = everything
        self._identifying = identifying_fields(first.fields)
        self._digests: dict[int, bytes] = {}
        self._waiting: dict[int, _WaitingEpisode] = {}
        self._waiting_steps = 0
        self._bytes = 0

    @property
    def spent(self) -> float:
        """How much of the budget has been used, from 0 to 1."""
        shares = len(self.places) / BUDGET_EPISODES, self._bytes / BUDGET_BYTES
        return 0 if self._everything else max(shares)

    def add(self, place: str, episode: ValidEpisode) -> None:
        tally, number = self.tally, len(self.places)
        self.places.append(place)
        self.masked += episode.length - int(np.count_nonzero(episode.masks))
        self.finals.update(episode.final)
        tally.add_episode(json.loads(episode.attrs_json), episode.length)
        check_same_fields(episode.fields, tally.fields)
        tally.fields = named_like(tally.fields, episode.fields)
        digest, kept = EpisodeDigest(episode.masks), _WaitingEpisode(episode.masks, {}, {})
        for name, rows in episode.rows.items():
            with NamingField(name):
                if name in tally.layout.cameras:
                    is_skimmed = isinstance(rows, EncodedImages) and not self._everything
                    steps = steps_to_check(episode.masks, not is_skimmed)
                    frames = self._frames(name, rows, steps, digest)
                    kept.footage[name] = tally.add_frames(name, number, steps, frames)
                elif name in tally.numbers or name in self._identifying:
                    self._add_values(name, number, rows, digest, kept)
        for name, rows in episode.final.items():
            if name in tally.finals and episode.masks[-1]:
                last = np.array([episode.length - 1])
                tally.finals[name].add(np.array([number]), last, to_array(rows))
        if self._identifying and episode.length >= min_length(self._identifying):
            self._digests[number] = digest.digest()
        self.has_whole_episode = True
        self._waiting[number] = kept
        self._waiting_steps += episode.length
        # Half of them stay, so that the source's last episodes have peers too.
        if tally.layout.load(len(self._waiting), self._waiting_steps) >= 2:
            self._compare(list(self._waiting)[: -(-len(self._waiting) // 2)])

    def finish(self) -> Tally:
        self._compare(list(self._waiting))
        self.tally.check_attrs()
        self.tally.check_copies(self._digests)
        return self.tally

    def _compare(self, episodes: list[int]) -> None:
        tally, layout, lengths = self.tally, self.tally.layout, np.array(self.tally.lengths)
        for setup, numbers in layout.cohorts(np.array(episodes, int), tally.setups, lengths):
            kept = {number: self._waiting.pop(number) for number in numbers.tolist()}
            masks = np.concatenate([each.masks for each in kept.values()])
            self._waiting_steps -= len(masks)
            signals = {
                name: np.concatenate([each.signals[name] for each in kept.values()])
                for name in layout.signals
            }
            footage = {
                name: {number: each.footage[name] for number, each in kept.items()}
                for name in layout.cameras
            }
            comparison = Comparison(
                Cohort(layout, setup, numbers, lengths[numbers], masks, signals)
            )
            tally.note([*comparison.of_numbers(), *comparison.of_cameras(footage)])

    def _add_values(
        self, name: str, number: int, rows: Rows, digest: EpisodeDigest, kept: _WaitingEpisode
    ) -> None:
        blocks = []
        for start, block in self._blocks(name, rows, digest):
            if name in self.tally.numbers:
                steps = np.arange(start, start + len(block))
                episodes = np.full(len(block), number)
                self.tally.add_steps(name, episodes, steps, block, kept.masks[steps])
            if name in self.tally.layout.signals:
                blocks.append(block)
        if blocks:
            kept.signals[name] = np.concatenate(blocks)

    def _blocks(self, name: str, rows: Rows, digest: EpisodeDigest) -> Iterator[tuple[int, Array]]:
        """The number of each block's first step, and the block."""
        start = 0
        for block in blocks_of(rows):
            self._bytes += block.nbytes
            if name in self._identifying:
                digest.add(name, block)
            if len(block):
                yield start, block
            start += len(block)

    def _frames(
        self, name: str, rows: Rows, steps: Array, digest: EpisodeDigest
    ) -> Iterator[Array]:
        if isinstance(rows, EncodedImages) and not self._everything:
            # Files can be compared as they are, so only the sample has to be decoded.
            for file in rows.files if name in self._identifying else ():
                digest.add(name, file)
            self._bytes += len(steps) * rows.field.step_bytes + sum(map(len, rows.files))
            yield from (rows.decode(step)[None] for step in steps.tolist())
            return
        for start, block in self._blocks(name, rows, digest):
            first, last = np.searchsorted(steps, [start, start + len(block)])
            if first < last:
                yield block if last - first == len(block) else block[steps[first:last] - start]
