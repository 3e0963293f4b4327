"""What an ingest would store, judged from a sample and without writing anything."""

import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from epistore.core.errors import SourceError, StoreError
from epistore.core.fields import Field
from epistore.core.rows import Encoded, Rows, blocks_of, field_of, to_array
from epistore.core.video import EncodedVideo
from epistore.ingesting.plan import IngestPlan, UnitSpan
from epistore.ingesting.summary import keeping_note
from epistore.ingesting.task import EpisodeReader
from epistore.ingesting.units import count_episodes
from epistore.reading.view import View
from epistore.sources.source import Request
from epistore.writing.encoding import CODEC_CHOICES, Encoder, is_kept

_SAMPLE_SPANS = 16
_SAMPLE_EPISODES = 256
_SAMPLE_BYTES = 2**22
_SAMPLE_FRAMES = 8
_SMALL_CODECS = ("keep", "h264", "jpeg")
# With room for this many times the source, nothing is estimated. A source that grows more when it
# is decoded compresses well, so "auto" shrinks it again.
_WORST_EXPANSION = 30
_MARGIN = 1.2


@dataclass(frozen=True)
class Estimate:
    format: str | None
    fields: dict[str, Field]
    episodes: int
    steps: int
    sizes: dict[str, int]
    """Bytes on disk by codec."""
    notes: list[str]


def estimate(plan: IngestPlan, skip_bad: bool, codecs: Iterable[str] = CODEC_CHOICES) -> Estimate:
    """What the plan would store, with its size in each of these codecs and in the plan's own."""
    meant = {codec: codec for codec in codecs} | {plan.settings.codec: plan.codec}
    reader = EpisodeReader(plan, skip_bad)
    spans = plan.spans[:: max(1, -(-len(plan.spans) // _SAMPLE_SPANS))]
    fields: dict[str, Field] = {}
    lengths: list[int] = []
    has_video = False
    step_bytes: list[Counter[str]] = []
    for span in spans:
        episodes = islice(reader.read(span), _SAMPLE_EPISODES // len(spans))
        for number, (place, episode) in enumerate(episodes):
            fields = fields or episode.fields
            has_video |= any(isinstance(rows, EncodedVideo) for rows in episode.rows.values())
            lengths.append(episode.length)
            if number == 0:
                with reader.guard(span, place):
                    sizes = (
                        _bytes_per_step(*pair, set(meant.values())) for pair in episode.rows.items()
                    )
                    step_bytes.append(sum(sizes, Counter()))
    if not step_bytes:
        raise SourceError("the source holds no episodes to take. Check the path and the options.")
    request = Request(split=plan.settings.split, skip_bad=skip_bad)
    count = sum(_count(span, request) for span in plan.spans)
    steps = round(count * sum(lengths) / len(lengths))
    total = sum(step_bytes, Counter())
    sizes_by_codec = {codec: steps * total[meant[codec]] // len(step_bytes) for codec in meant}
    notes = list(dict.fromkeys([*plan.notes, *reader.notes]))
    if has_video and plan.keeps_video:
        notes.append(keeping_note(plan))
    return Estimate(plan.settings.format, fields, count, steps, sizes_by_codec, notes)


def camera_sizes(store: View, name: str, codecs: Iterable[str]) -> dict[str, int]:
    """What a stored camera would take in other codecs, judged from a few frames of one episode."""
    frames = store.read(len(store) // 2, slice(_SAMPLE_FRAMES), [name])[name]
    steps = int(store.seq_lengths.sum())
    return {codec: size * steps for codec, size in _bytes_per_step(name, frames, codecs).items()}


def check_room(plan: IngestPlan, root: Path, skip_bad: bool) -> None:
    """Refuse an ingest that clearly will not fit on the disk, before it starts."""
    if not plan.is_repeatable or plan.settings.transform:
        return
    free, codec = shutil.disk_usage(root).free, plan.settings.codec
    is_copied = plan.codec == "keep" and plan.settings.resize is None
    if (sum(plan.file_sizes().values()) if is_copied else plan.size) * _WORST_EXPANSION < free:
        return
    if (size := estimate(plan, skip_bad, [codec]).sizes[codec]) > free * _MARGIN:
        sizes = estimate(plan, skip_bad, _SMALL_CODECS).sizes
        others = ", ".join(
            f"--codec {c} (about {_gigabytes(s)})" for c, s in sizes.items() if c != codec
        )
        raise StoreError(
            f"{root}: the store would take about {_gigabytes(size)} and the disk has "
            f"{_gigabytes(free)} free. Shrink the frames with --resize, use {others}, --drop a "
            "camera, or free space."
        )


def _count(span: UnitSpan, request: Request) -> int:
    return (count_episodes(span.unit, request) if span.stop is None else span.stop) - span.start


def _bytes_per_step(name: str, rows: Rows, codecs: Iterable[str]) -> Counter[str]:
    sample: Rows | None = None
    sizes: Counter[str] = Counter()
    for codec in codecs:
        if isinstance(rows, EncodedVideo) and is_kept(rows, codec):
            measured: Rows = rows  # its first frames would count a whole keyframe and lead-in
        else:
            measured = sample = _head(rows) if sample is None else sample
        pieces = Encoder(codec, lambda note: None).encode_rows(name, measured).pieces
        sizes[codec] = -(-sum(map(len, pieces)) // len(measured))
    return sizes


def _head(rows: Rows) -> Rows:
    """The first steps, in a form that can be read once for each codec."""
    if isinstance(rows, Encoded):
        head = rows.between(0, _SAMPLE_FRAMES)
        return to_array(head) if isinstance(rows, EncodedVideo) else head
    blocks, wanted = [], max(_SAMPLE_FRAMES, _SAMPLE_BYTES // max(1, field_of(rows).step_bytes))
    for block in blocks_of(rows):
        blocks.append(np.array(block[:wanted]))
        if not (wanted := wanted - len(blocks[-1])):
            break
    return np.concatenate(blocks)


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.3g} GB"
