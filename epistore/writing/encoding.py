"""Choosing a codec for each field of an episode, and producing the bytes to store."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeGuard

import numpy as np

from epistore.core.episode import NamingField, ValidEpisode
from epistore.core.errors import UsageError, suggest
from epistore.core.fields import FINAL, FLAG, MASKS, TEXT, Field, is_frames, without_next
from epistore.core.rows import Array, Encoded, Rows, as_bytes, blocks_of, field_of, to_array
from epistore.format.array_file import fits_jpeg
from epistore.format.cells import encode_cell
from epistore.format.codecs import CODECS, LZ4, RAW, ZSTD, Codec
from epistore.format.part import ATTRS, EncodedEpisode, EncodedRows

CODEC_CHOICES = ("auto", *CODECS)

_SAMPLE_FRAMES = 8
# How much a codec must shrink frames for "auto" to choose it, since decoding is slower than
# copying. zstd is slow on camera images, which it shrinks up to sixfold, and fast on rendered
# ones, which shrink more.
_WORTHWHILE_RATIOS = ((LZ4, 6.0), (ZSTD, 12.0))
# Below a page, the call to the decoder costs many times the copy.
_MIN_COMPRESSED_BYTES = 4096


def check_codec(codec: str) -> None:
    if codec not in CODEC_CHOICES:
        raise UsageError(f"there is no codec {codec!r}. {suggest(str(codec), CODEC_CHOICES)}")


def is_kept(rows: object, codec: str) -> TypeGuard[Encoded]:
    """Whether these rows come encoded in a way that this choice of codec stores as it is."""
    return isinstance(rows, Encoded) and rows.codec is not None and codec in ("auto", rows.codec)


def touches_nothing(option: str) -> str:
    return (
        f"{option} changed nothing: it applies to frames, and no field is named frames/<camera>. "
        "Give images such a name, as with --rename pixels=frames/top"
    )


class Encoder:
    """A codec applies to frames. Everything else is raw: it is small and read at random."""

    def __init__(self, codec: str, note: Callable[[str], None]) -> None:
        check_codec(codec)
        self._codec = codec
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
            columns[f"{FINAL}/{name}"] = self.encode_rows(name, rows)
        masked = episode.length - int(np.count_nonzero(episode.masks))
        return EncodedEpisode(episode.length, masked, columns)

    def encode_rows(self, name: str, rows: Rows) -> EncodedRows:
        field = field_of(rows)
        if field.kind != "array":
            return EncodedRows(field, RAW, map(encode_cell, to_array(rows)))
        if not is_frames(without_next(name)):
            return EncodedRows(field, RAW, map(as_bytes, blocks_of(rows)))
        if is_kept(rows, self._codec):
            if (pieces := rows.pieces()) is not None:
                return EncodedRows(field, CODECS[str(rows.codec)], pieces)
            self._note(
                f"{name}: some JPEG files are irregular; their episodes are stored as pixels"
            )
        blocks = blocks_of(rows)
        if name not in self._chosen:
            with NamingField(name):
                sample, blocks = _sample(rows, blocks)
            self._chosen[name] = self._choose(name, field, sample)
        codec = self._chosen[name]
        if codec is RAW:
            return EncodedRows(field, RAW, map(as_bytes, blocks))
        return EncodedRows(field, codec, map(codec.encode, chain.from_iterable(blocks)))

    def note_if_unused(self, names: Iterable[str]) -> None:
        if self._codec not in ("auto", "raw") and not any(map(is_frames, map(without_next, names))):
            self._note(touches_nothing(f"the codec {self._codec}"))

    def _choose(self, name: str, field: Field, sample: list[Array]) -> Codec:
        if self._codec == "jpeg" and not fits_jpeg(field):
            self._note(f"{name} is {field}, which JPEG cannot hold; it is stored without loss")
        elif self._codec != "auto":
            return CODECS[self._codec]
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
