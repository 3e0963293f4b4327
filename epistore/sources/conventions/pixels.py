"""Frames whose pixels a source holds in another type, or in another order of colours."""

from dataclasses import replace

import numpy as np

from epistore.core.errors import EpisodeError, SourceError
from epistore.core.rows import Array, EncodedImages, LazyRows, Rows
from epistore.sources.source import Note

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def as_uint8(pixels: Array) -> Array | None:
    """The same values as uint8, if all of them are whole numbers in 0..255."""
    with np.errstate(invalid="ignore"):
        converted = pixels.astype(np.uint8, copy=False)
    return converted if np.array_equal(converted, pixels) else None


def uint8_rows(rows: LazyRows, message: str) -> LazyRows:
    """The rows as uint8. Nothing is rounded: a value that uint8 cannot hold is an error with this
    message."""

    def convert(block: Array) -> Array:
        if (converted := as_uint8(block)) is None:
            raise SourceError(message)
        return converted

    field = replace(rows.field, dtype=np.dtype(np.uint8))
    return LazyRows(len(rows), field, lambda: map(convert, rows.blocks()))


def unswapped(images: Rows, place: str, note: Note) -> Rows:
    """Swaps red and blue back in encoded colour images, which OpenCV was given as RGB and took for
    BGR. Other rows are left alone."""
    if not (isinstance(images, EncodedImages) and len(images)):
        return images
    try:
        field = images.field
    except EpisodeError as error:
        raise SourceError(f"{place}: {error}") from error
    if field.shape[2] != 3:
        return images
    note(
        "red and blue are swapped back in the JPEG cameras, as their recorder needs, so "
        "they are stored as pixels. If another program wrote them, use -o jpeg_order=rgb"
    )
    return LazyRows(len(images), field, lambda: (frame[..., ::-1] for frame in images.blocks()))
