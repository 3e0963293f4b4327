"""Choosing a codec for each field of an episode, and producing the bytes to store."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeGuard, cast

import numpy as np

from epistore.core.episode import NamingField, ValidEpisode
from epistore.core.errors import UsageError, suggest
from epistore.core.fields import FINAL, FLAG, MASKS, TEXT, Field, is_frames, without_next
from epistore.core.rows import (
    BLOCK_BYTES,
    Array,
    Encoded,
    Rows,
    as_bytes,
    blocks_of,
    field_of,
    to_array,
)
from epistore.core.video import EncodedVideo
from epistore.format.array_file import fits_jpeg, fits_video
from epistore.format.cells import encode_cell
from epistore.format.codecs import (
    CODECS,
    JPEG,
    JPEG_QUALITY,
    LZ4,
    RAW,
    VIDEO,
    ZSTD,
    Codec,
    encode_jpeg,
)
from epistore.format.h264 import DEFAULT_CRF, encode_h264, fits_h264
from epistore.format.part import ATTRS, EncodedEpisode, EncodedRows

CODEC_CHOICES = ("auto", *CODECS, "keep", "h264")

# For the codecs that take a number: what it is called, and its limits.
_LEVELS = {"h264": ("a CRF, where lower is better,", 1, 51), "jpeg": ("a quality", 1, 100)}
_SAMPLE_FRAMES = 8
# Whole groups of pictures, and enough of them that starting an encoder for each clip costs little.
_CLIP_FRAMES = 24
# How much a codec must shrink frames for "auto" to choose it, since decoding is slower than
# copying. zstd is slow on camera images, which it shrinks up to sixfold, and fast on rendered
# ones, which shrink more.
_WORTHWHILE_RATIOS = ((LZ4, 6.0), (ZSTD, 12.0))
# Below a page, the call to the decoder costs many times the copy.
_MIN_COMPRESSED_BYTES = 4096


def parse_codec(codec: str) -> tuple[str, int | None]:
    """A choice such as "h264:23" as its name, and its number if it has one."""
    name, colon, level = str(codec).partition(":")
    if name not in CODEC_CHOICES:
        raise UsageError(f"there is no codec {codec!r}. {suggest(name, CODEC_CHOICES)}")
    if not colon:
        return name, None
    if name not in _LEVELS:
        raise UsageError(f"the codec {name} takes no number, unlike {' and '.join(_LEVELS)}.")
    meaning, lowest, highest = _LEVELS[name]
    if not (re.fullmatch("[0-9]{1,3}", level) and lowest <= int(level) <= highest):
        raise UsageError(
            f"the codec {name} takes {meaning} from {lowest} to {highest}, not {level!r}."
        )
    return name, int(level)


def is_kept(rows: object, codec: str) -> TypeGuard[Encoded]:
    """Whether these rows come encoded in a way that this choice of codec stores as it is."""
    if isinstance(rows, EncodedVideo):
        name, crf = parse_codec(codec)
        return name == "keep" or (name == "h264" and rows.crf == (crf or DEFAULT_CRF))
    is_encoded = isinstance(rows, Encoded) and rows.codec is not None
    return is_encoded and codec in ("auto", "keep", cast(Encoded, rows).codec)


def no_frames_note(option: str) -> str:
    return (
        f"{option} changed nothing: it applies to frames, and no field is named frames/<camera>. "
        "Give images such a name, as with --rename pixels=frames/top"
    )


class Encoder:
    """Encodes episodes.

    A codec applies to frames only: all else is small and read at random, so it stays raw.
    """

    def __init__(self, codec: str, note: Callable[[str], None]) -> None:
        self._choice = codec
        self._codec, self._level = parse_codec(codec)
        self._note = note
        self._chosen: dict[str, Codec] = {}

    def encode(self, episode: ValidEpisode) -> EncodedEpisode:
        columns = {
            ATTRS: EncodedRows(TEXT, RAW, [episode.attrs_json.encode()]),
            MASKS: EncodedRows(FLAG, RAW, [as_bytes(episode.masks)]),
        }
        for name, rows in episode.rows.items():
            columns[name] = self.encode_rows(name, rows)
        for name, rows in episode.final.items():
            if isinstance(rows, EncodedVideo) and not fits_h264(rows.field):
                rows = to_array(rows)  # episodes without one could not be given a blank frame
            columns[f"{FINAL}/{name}"] = self.encode_rows(name, rows)
        masked = episode.length - int(np.count_nonzero(episode.masks))
        return EncodedEpisode(episode.length, masked, columns)

    def encode_rows(self, name: str, rows: Rows) -> EncodedRows:
        field = field_of(rows)
        if field.kind != "array":
            return EncodedRows(field, RAW, map(encode_cell, to_array(rows)))
        if not is_frames(without_next(name)):
            return EncodedRows(field, RAW, map(as_bytes, blocks_of(rows)))
        if is_kept(rows, self._choice):
            if (pieces := rows.pieces()) is not None:
                return EncodedRows(field, CODECS.get(str(rows.codec), VIDEO), pieces)
            self._note(f"{name}: {rows.obstacle}; their episodes are stored as pixels")
        blocks = blocks_of(rows)
        if name not in self._chosen and (asked := self._asked(name, field)):
            self._chosen[name] = asked
        if name not in self._chosen:
            with NamingField(name):
                sample, blocks = _sample(rows, blocks)
            self._chosen.setdefault(name, _worthwhile(field, sample))  # threads must agree
        codec = self._chosen[name]
        if codec is RAW:
            return EncodedRows(field, RAW, map(as_bytes, blocks))
        frames = chain.from_iterable(blocks)
        if codec is VIDEO:
            return EncodedRows(field, codec, encode_h264(frames, self._level or DEFAULT_CRF))
        if codec is JPEG:
            quality = self._level or JPEG_QUALITY
            return EncodedRows(field, codec, (encode_jpeg(frame, quality) for frame in frames))
        return EncodedRows(field, codec, map(codec.encode, frames))

    def keeps(self, rows: Rows) -> bool:
        """Whether these frames are stored as they come."""
        return is_kept(rows, self._choice) and rows.pieces() is not None

    def fewest_steps(self, name: str, field: Field) -> int:
        """How many steps of a recording should be given to `encode_rows` together."""
        if not is_frames(without_next(name)):
            return 1
        if self._codec != "h264":
            return _SAMPLE_FRAMES
        return _CLIP_FRAMES * max(1, BLOCK_BYTES // max(1, _CLIP_FRAMES * field.step_bytes))

    def note_if_unused(self, names: Iterable[str]) -> None:
        has_frames = any(map(is_frames, map(without_next, names)))
        if self._codec not in ("auto", "raw", "keep") and not has_frames:
            self._note(no_frames_note(f"the codec {self._codec}"))

    def _asked(self, name: str, field: Field) -> Codec | None:
        """The codec that was asked for, if one was and it can hold this field."""
        if self._codec == "h264" and fits_h264(field) and fits_video(field):
            return VIDEO
        if self._codec == "h264" or (self._codec == "jpeg" and not fits_jpeg(field)):
            codec = "H.264" if self._codec == "h264" else "JPEG"
            self._note(f"{name} is {field}, which {codec} cannot hold; it is stored without loss")
            return None
        return CODECS.get(self._codec)


def _worthwhile(field: Field, sample: list[Array]) -> Codec:
    if field.step_bytes >= _MIN_COMPRESSED_BYTES:
        for codec, ratio in _WORTHWHILE_RATIOS:
            size = sum(len(codec.encode(frame)) for frame in sample)
            if size * ratio <= len(sample) * field.step_bytes:
                return codec
    return RAW


def _sample(rows: Rows, blocks: Iterator[Array]) -> tuple[list[Array], Iterator[Array]]:
    """Some frames, and the blocks as if none had been read: lazy rows can be read only once."""
    if isinstance(rows, np.ndarray):
        return list(rows[:: max(1, len(rows) // _SAMPLE_FRAMES)]), blocks
    head: list[Array] = []
    while sum(map(len, head)) < _SAMPLE_FRAMES and (block := next(blocks, None)) is not None:
        head.append(block)
    return list(chain.from_iterable(head))[:_SAMPLE_FRAMES], chain(head, blocks)
