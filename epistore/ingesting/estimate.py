"""What an ingest would store, judged from a sample and without writing anything."""

import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from epistore.core.errors import SourceError, StoreError
from epistore.core.fields import Field
from epistore.core.rows import Encoded, Rows, blocks_of
from epistore.ingesting.plan import Plan, Span, count_episodes
from epistore.ingesting.task import EpisodeReader
from epistore.sources.source import Request
from epistore.writing.encoding import CODEC_CHOICES, Encoder

_SAMPLE_SPANS = 16
_SAMPLE_EPISODES = 256
_SAMPLE_BYTES = 2**22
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


def estimate(plan: Plan, skip_bad: bool) -> Estimate:
    reader = EpisodeReader(plan, skip_bad)
    spans = plan.spans[:: max(1, -(-len(plan.spans) // _SAMPLE_SPANS))]
    fields: dict[str, Field] = {}
    lengths: list[int] = []
    step_bytes: list[Counter[str]] = []
    for span in spans:
        episodes = islice(reader.read(span), _SAMPLE_EPISODES // len(spans))
        for number, (place, episode) in enumerate(episodes):
            fields = fields or episode.fields
            lengths.append(episode.length)
            if number == 0:
                with reader.guard(span, place):
                    sizes = (_bytes_per_step(name, rows) for name, rows in episode.rows.items())
                    step_bytes.append(sum(sizes, Counter()))
    if not step_bytes:
        raise SourceError("the source holds no episodes to take. Check the path and the options.")
    request = Request(split=plan.settings.split, skip_bad=skip_bad)
    count = sum(_count(span, request) for span in plan.spans)
    steps = round(count * sum(lengths) / len(lengths))
    total = sum(step_bytes, Counter())
    sizes_by_codec = {codec: steps * total[codec] // len(step_bytes) for codec in CODEC_CHOICES}
    notes = list(dict.fromkeys([*plan.notes, *reader.notes]))
    return Estimate(plan.settings.format, fields, count, steps, sizes_by_codec, notes)


def check_room(plan: Plan, root: Path, skip_bad: bool) -> None:
    """Refuse an ingest that clearly will not fit on the disk, before it starts."""
    free = shutil.disk_usage(root).free
    if not plan.is_repeatable or plan.settings.transform or plan.size * _WORST_EXPANSION < free:
        return
    sizes = estimate(plan, skip_bad).sizes
    if sizes[plan.settings.codec] > free * _MARGIN:
        raise StoreError(
            f"{root}: the store would take about {_gigabytes(sizes[plan.settings.codec])} and "
            f"the disk has {_gigabytes(free)} free. Shrink the frames with --resize, use "
            f"--codec jpeg (about {_gigabytes(sizes['jpeg'])}), --drop a camera, or free space."
        )


def _count(span: Span, request: Request) -> int:
    return (count_episodes(span.unit, request) if span.stop is None else span.stop) - span.start


def _bytes_per_step(name: str, rows: Rows) -> Counter[str]:
    sample: Rows
    if isinstance(rows, Encoded):
        sample = rows.head(4)
    else:
        block = next(blocks_of(rows))
        sample = np.array(block[: max(1, _SAMPLE_BYTES * len(block) // max(1, block.nbytes))])
    sizes: Counter[str] = Counter()
    for codec in CODEC_CHOICES:
        pieces = Encoder(codec, lambda note: None).encode_rows(name, sample).pieces
        sizes[codec] = -(-sum(map(len, pieces)) // len(sample))
    return sizes


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.3g} GB"
