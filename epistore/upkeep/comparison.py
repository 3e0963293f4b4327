"""Comparing a store with its source, value for value."""

import dataclasses
import json
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.clips import Clip
from epistore.core.episode import ValidEpisode
from epistore.core.errors import EpistoreError, UsageError, some_of
from epistore.core.fields import MASKS, TEXT, Field, is_frames, without_next
from epistore.core.lerobot_keys import DEPTH_UNITS, SOURCE_KEYS, TOOLS
from epistore.core.progress import LISTENER, Progress, unreported
from epistore.core.rows import (
    Array,
    Encoded,
    LazyRows,
    Rows,
    blocks_of,
    field_of,
    identical,
    object_rows,
    to_array,
)
from epistore.core.video import EncodedVideo, decode
from epistore.format.array_file import fits_jpeg
from epistore.format.codecs import VIDEO
from epistore.format.h264 import fits_h264
from epistore.format.part import KEPT_ID
from epistore.format.receipt import Receipt, read_receipt
from epistore.ingesting.plan import IngestPlan, Source, make_plan
from epistore.ingesting.settings import Settings, Transform
from epistore.ingesting.task import EpisodeReader
from epistore.reading.timeline import Timeline, list_keys
from epistore.reading.view import View, episodes_of
from epistore.upkeep.likeness import is_alike
from epistore.writing.encoding import Encoder, parse_codec

_TEXTS = ("task", "subtask")


def find_differences(
    store: View, source: Source, transform: Transform | None, progress: Progress = unreported
) -> list[str]:
    """A line for each difference from the source, which is read with its ingest's options."""
    stored_episodes = episodes_of(store)
    receipts = [read_receipt(store.path, name) for name in stored_episodes.snapshot.record.ingests]
    if transform is None and any(receipt.settings.get("transform") for receipt in receipts):
        raise UsageError(
            f"{store.path}: it was ingested through a transform. Compare it in Python, "
            "with epistore.verify(path, source, transform=...)."
        )
    indices: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, attrs in enumerate(stored_episodes.all_attrs()):
        indices[str(attrs.get("source"))].append(index)
    problems, unmatched = [], set(range(len(store)))
    with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
        plan, is_known = _plan_as_ingested(source, receipts, transform, Path(scratch))
        reader = EpisodeReader(plan, skip_bad=True)
        comparer = _EpisodeComparer(store, reader, plan.settings.codec)
        episodes = ((span, *pair) for span in plan.spans for pair in reader.read(span))
        for index, (span, place, episode) in enumerate(episodes):
            if is_known:  # else the source has moved, and its episodes are paired in order
                stored = indices[str(json.loads(episode.attrs_json).get("source"))]
                index = stored.popleft() if stored else len(store)
            with reader.guard(span, place):
                if index >= len(store):
                    for rows in episode.rows.values():  # raises if it was left out for being bad
                        deque(blocks_of(rows), maxlen=0)
                    problems.append(f"{place}: this episode is not in the store.")
                elif names := list(comparer.differing(index, episode)):
                    problems.append(f"{', '.join(names)} of episode {index}: differs from {place}.")
                unmatched.discard(index)
            progress(1 - len(unmatched) / max(1, len(store)), len(store) - len(unmatched))
    if comparer.inexact:
        LISTENER.get().note(
            f"{some_of(comparer.inexact)}: some pixels differ from the source's, but by no more "
            "than two releases of PyAV do"
        )
    if not unmatched:
        return problems
    # The shards of an ingest count as one.
    ingests = {receipt.whole or number for number, receipt in enumerate(receipts)}
    if not (is_known and len(ingests) > 1):  # else they may be another source's
        problems.append(f"episodes {some_of(sorted(unmatched))}: they are not in this source.")
    return [*problems, *reader.skipped]


def _plan_as_ingested(
    source: Source, receipts: list[Receipt], transform: Transform | None, scratch: Path
) -> tuple[IngestPlan, bool]:
    """The plan of the last ingest that read these files, and whether there was such an ingest."""
    plans: dict[str, IngestPlan | EpistoreError] = {}
    for receipt in reversed(receipts):
        key = _unsharded(receipt)
        if key not in plans:
            try:
                settings = Settings.from_json(receipt.settings | {"shard": None}, transform)
                shards = [r.settings.get("shard") for r in receipts if _unsharded(r) == key]
                plans[key] = _within_shards(
                    shards, make_plan(source, settings, scratch, skip_bad=True)
                )
            except EpistoreError as error:  # an ingest of another format, perhaps
                plans[key] = error
        plan = plans[key]
        if isinstance(plan, IngestPlan) and not receipt.files.keys().isdisjoint(
            plan.receipt().files
        ):
            return plan, _are_all_here(plan, receipt, receipts)
    if not plans:
        return make_plan(source, Settings(transform=transform), scratch, skip_bad=True), False
    last = next(iter(plans.values()))
    if isinstance(last, EpistoreError):
        raise last
    return last, False


def _are_all_here(plan: IngestPlan, shard: Receipt, receipts: list[Receipt]) -> bool:
    """Whether all shards were read from these files.

    A job of an array may have read a copy of its own.
    """
    files = plan.receipt().files.keys()
    jobs = [r for r in receipts if shard.whole and r.whole == shard.whole and r.files]
    return not any(files.isdisjoint(job.files) for job in jobs)


def _unsharded(receipt: Receipt) -> str:
    return repr(receipt.settings | {"shard": None})


def _within_shards(shards: list[Any], plan: IngestPlan) -> IngestPlan:
    """The plan cut down to these shards. A merged store holds several."""
    if None in shards:
        return plan
    spans = [span for shard in shards for span in plan.sliced(shard, skip_bad=True).spans]
    return dataclasses.replace(plan, spans=spans)


class _EpisodeComparer:
    """Compares stored episodes with their source's.

    Values must be identical, except for RGB frames that FFmpeg has converted or encoded.
    """

    def __init__(self, store: View, reader: EpisodeReader, codec: str) -> None:
        self._store, self._reader, self._codec = store, reader, codec
        self.inexact: dict[str, None] = {}
        """The fields that passed by that exception."""

    def differing(self, index: int, episode: ValidEpisode) -> Iterator[str]:
        store = self._store
        if episode.length != store.seq_lengths[index]:
            yield "the length"
            return
        texts = [name for name in _TEXTS if episode.fields.get(name) == TEXT]
        yield from (name for name in texts if not self._has_texts(index, name, episode.rows[name]))
        for name, rows in {**episode.rows, MASKS: episode.masks}.items():
            if name in texts:
                continue
            is_same_field = name == MASKS or store.fields.get(name) == episode.fields[name]
            if not (is_same_field and self._agrees(name, self._stored(index, name), rows)):
                yield name
        final = store.final(index)
        for name in sorted(final.keys() | episode.final.keys()):
            last = episode.final.get(name) if name in final else None
            if last is None or not self._agrees(
                name, _as_row(final[name], store.fields[name]), last
            ):
                yield f"final/{name}"
        stored, given = store.attrs(index), json.loads(episode.attrs_json)
        if _comparable(stored, texts) != _comparable(given, texts):
            yield "attrs"

    def _has_texts(self, index: int, name: str, rows: Rows) -> bool:
        """Whether the store has these texts. 0.1 and 0.2 keep them in attrs, and in no field."""
        texts, episode = to_array(rows), episodes_of(self._store).only(np.array([index]))
        found = Timeline(episode, name).at(0, np.arange(len(texts)))
        return bool((found == texts)[texts != ""].all())

    def _stored(self, index: int, name: str) -> Rows:
        part, episode = episodes_of(self._store).snapshot.locate(index)
        return part.episode_rows(name, episode)

    def _agrees(self, name: str, stored: Rows, rows: Rows) -> bool:
        if any(_holds(stored, blocks) for blocks in _stored_forms(name, rows, self._codec)):
            return True
        is_encoded = parse_codec(self._codec)[0] == "h264"
        is_converted = self._reader.has_met_video and not isinstance(stored, EncodedVideo)
        is_rgb = is_frames(without_next(name)) and fits_h264(field_of(rows))
        if not (is_rgb and (is_encoded or is_converted)):
            return False
        here = next(_stored_forms(name, rows, self._codec))
        if agrees := is_alike(blocks_of(stored), blocks_of(rows), here):
            self.inexact[name] = None
        return agrees


def _as_row(value: Any, field: Field) -> Array:
    return np.asarray(value)[None] if field.kind == "array" else object_rows([value])


def _holds(rows: Rows, blocks: Iterator[Array]) -> bool:
    """Whether the rows equal these blocks.

    Both are read once and in order, since a read of video starts again at a keyframe.
    """
    stored = blocks_of(rows)
    held = next(stored)
    for block in blocks:
        while len(held) < len(block):
            held = np.concatenate([held, next(stored)]) if len(held) else next(stored)
        if not identical(held[: len(block)], block):
            return False
        held = held[len(block) :]
    return True


def _stored_forms(name: str, rows: Rows, codec: str) -> Iterator[Iterator[Array]]:
    """The values that an ingest may have stored for these rows. Only JPEG and H.264 change them."""
    fits = {"jpeg": fits_jpeg, "h264": fits_h264}.get(parse_codec(codec)[0])
    if fits is None or not is_frames(without_next(name)) or not fits(field_of(rows)):
        yield blocks_of(rows)
        return
    yield _encoded_and_decoded(codec, name, rows)
    if isinstance(rows, Encoded):  # 0.1 encoded JPEG files again after a transform
        yield _encoded_and_decoded(codec, name, LazyRows(len(rows), rows.field, rows.blocks))


def _encoded_and_decoded(codec: str, name: str, rows: Rows) -> Iterator[Array]:
    field, used, pieces = Encoder(codec, lambda note: None).encode_rows(name, rows)
    for piece in pieces:
        if used is VIDEO:
            clip = Clip(bytes(piece))
            yield from (pixels[None] for _, pixels in decode(clip, range(len(clip)), field))
        else:
            frame = np.empty((1, *field.shape), np.uint8)
            used.decode_into(piece, frame)
            yield frame


def _comparable(attrs: dict[str, Any], texts: list[str]) -> str:
    """Attrs as text, in which NaN equals NaN, without those in which releases differ."""
    of_texts = [key for name in texts for key in (name, f"{name}s", *list_keys(name))]
    ignored = dict.fromkeys(["source", KEPT_ID, SOURCE_KEYS, DEPTH_UNITS, TOOLS, *of_texts])
    return json.dumps(attrs | ignored, sort_keys=True)
