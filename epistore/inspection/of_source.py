"""Inspecting a source: its episodes as an ingest would read them, by default only the first."""

import json
import os
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.episode import NamingField, ValidEpisode
from epistore.core.errors import SourceError, some_of
from epistore.core.fields import check_same_fields
from epistore.core.progress import Progress
from epistore.core.rows import Array, EncodedImages, Rows, blocks_of, to_array
from epistore.ingesting.plan import Plan, Span, make_plan
from epistore.ingesting.settings import Settings
from epistore.ingesting.task import EpisodeReader
from epistore.inspection.cameras import steps_to_check
from epistore.inspection.description import describe_field
from epistore.inspection.duplicates import Fingerprint, identifying_fields, min_length
from epistore.inspection.findings import Findings

# By default, no further episode is read after so many, or after so many bytes of values.
BUDGET_EPISODES = 20_000
BUDGET_BYTES = 2**31


@np.errstate(all="ignore")
def inspect_source(
    locations: Sequence[str],
    settings: Settings,
    everything: bool,
    progress: Progress,
    with_list: bool = False,
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
        plan = make_plan(locations, settings, Path(scratch), skip_bad=True)
        reader, tally = EpisodeReader(plan, skip_bad=True), None
        is_whole = True
        with closing(_episodes(plan, reader)) as episodes:
            for share, span, place, episode in episodes:
                tally = tally or _Tally(episode, everything)
                if tally.spent >= 1:
                    is_whole = False
                    break
                with reader.guard(span, place):
                    tally.add(place, episode)
                progress(min(1, max(share, tally.spent)), len(tally.lengths))
    files = plan.receipt().files
    if tally is None or not tally.has_whole_episode:
        empty = f"{some_of(files, 1) or 'the source'}: it holds no episodes. Check the options."
        raise SourceError(next(iter(reader.skipped), empty))
    findings = tally.findings
    findings.unreadable = reader.skipped
    counts = [span.unit.episodes for span in plan.spans]
    listed = None if None in counts else sum(filter(None, counts))
    description = {
        "path": _shared_folder(list(files)),
        "format": plan.settings.format,
        "format_version": None,
        "unfinished": False,
        "episodes": len(tally.lengths) if is_whole else listed,
        "steps": sum(tally.lengths) if is_whole else None,
        "parts": None,
        "bytes": sum(size for size, _ in files.values()),
        "fields": {n: describe_field(f, n in tally.finals) for n, f in findings.fields.items()},
        "notes": list(dict.fromkeys([*plan.notes, *reader.notes])),
    }
    report = findings.report(description, np.array(tally.lengths), tally.masked, unconfirmed=0)
    for warning in report["warnings"]:
        for first in warning["episodes"][:1]:  # a source's episodes have no numbers of their own
            warning["message"] += f" Episode {first} is {tally.places[first]}."
    if with_list:
        report["episode_list"] = findings.episode_list(np.array(tally.lengths))
    return report


def _episodes(
    plan: Plan, reader: EpisodeReader
) -> Generator[tuple[float, Span, str, ValidEpisode], None, None]:
    """Each episode, after the share of the source that is done once it has been read."""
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


class _Tally:
    """Runs all checks in one pass over each episode, as a source's rows can be read only once."""

    def __init__(self, first: ValidEpisode, everything: bool) -> None:
        self.findings = Findings(first.fields)
        self.places: list[str] = []
        self.lengths: list[int] = []
        self.finals: set[str] = set()
        self.masked = 0
        self.has_whole_episode = False
        self._everything = everything
        self._identifying = identifying_fields(first.fields)
        self._bytes = 0

    @property
    def spent(self) -> float:
        """How much of the budget has been used, from 0 to 1."""
        shares = len(self.lengths) / BUDGET_EPISODES, self._bytes / BUDGET_BYTES
        return 0 if self._everything else max(shares)

    def add(self, place: str, episode: ValidEpisode) -> None:
        findings, number = self.findings, len(self.lengths)
        self.places.append(place)
        self.lengths.append(episode.length)
        self.masked += episode.length - int(np.count_nonzero(episode.masks))
        self.finals.update(episode.final)
        findings.add_attrs(json.loads(episode.attrs_json))
        check_same_fields(episode.fields, findings.fields)
        fingerprint = Fingerprint(episode.masks)
        for name, rows in episode.rows.items():
            with NamingField(name):
                if name in findings.cameras:
                    steps = steps_to_check(episode.masks, self._everything)
                    findings.cameras[name].add(number, self._frames(name, rows, steps, fingerprint))
                elif name in findings.values or name in self._identifying:
                    for start, block in self._blocks(name, rows, fingerprint):
                        if name in findings.values:
                            valid = episode.masks[start : start + len(block)]
                            findings.add_steps(name, np.full(len(block), number), block, valid)
        for name, rows in episode.final.items():
            if name in findings.finals:
                findings.finals[name].add(np.array([number]), to_array(rows))
        if self._identifying and episode.length >= min_length(self._identifying):
            findings.digests[number] = fingerprint.digest()
        self.has_whole_episode = True

    def _blocks(
        self, name: str, rows: Rows, fingerprint: Fingerprint
    ) -> Iterator[tuple[int, Array]]:
        """Each block of rows, after the number of its first step."""
        start = 0
        for block in blocks_of(rows):
            self._bytes += block.nbytes
            if name in self._identifying:
                fingerprint.add(name, block)
            if len(block):
                yield start, block
            start += len(block)

    def _frames(
        self, name: str, rows: Rows, steps: Array, fingerprint: Fingerprint
    ) -> Iterator[Array]:
        if isinstance(rows, EncodedImages) and not self._everything:
            # Files can be compared as they are, so only the sample has to be decoded.
            for file in rows.files if name in self._identifying else ():
                fingerprint.add(name, file)
            self._bytes += len(steps) * rows.field.step_bytes + sum(map(len, rows.files))
            yield from map(rows.decode, steps.tolist())
            return
        for start, block in self._blocks(name, rows, fingerprint):
            first, last = np.searchsorted(steps, [start, start + len(block)])
            yield from (block[step - start] for step in steps[first:last])
