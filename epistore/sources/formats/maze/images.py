"""Finding the images that a table's lines name, unpacked or in their archive."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from epistore.core.errors import EpisodeError, SourceError
from epistore.core.images import clean_jpeg_shape, decode_image
from epistore.io.file import File
from epistore.io.listing import Listing

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_ARCHIVES = ("images.tar.gz", "images.tgz", "images.tar", "images.zip")
# A table's folder that is only its archive, opened or unpacked: the images lie one level up.
_TABLE_FOLDER = re.compile(r"dataset|.*\.(tar|tar\.gz|tgz|zip)", re.IGNORECASE)


def is_image_archive(file: File) -> bool:
    return file.name in _ARCHIVES


def images_for(table: File, stems: set[str], listing: Listing, is_alone: bool) -> dict[str, File]:
    """The images by stem, all from one place. `is_alone` says that the source has no other dataset,
    so any folder called `images` will do."""
    best: dict[str, File] = {}
    for files in _places(table.path.parent, listing, is_alone):
        best = max(best, _by_stem(files, stems), key=len)
        if len(best) == len(stems):
            break
    if not best:
        raise SourceError(
            f"{table}: its lines name images such as {min(stems)}.jpg, and there are none. Put "
            "images.tar.gz or the folder images beside it, or go on with --drop frames."
        )
    return best


def read_image(images: Mapping[str, File], stem: str, place: str) -> bytes:
    """An image's bytes. They are checked here, where the error can name the image's file."""
    remedy = "Fetch the images again, or go on without the episode with --skip-bad."
    if stem not in images:
        raise SourceError(f"{place}: its image {stem}.jpg is missing. {remedy}")
    data = images[stem].read()
    try:
        if clean_jpeg_shape(data) is None:
            decode_image(data)
    except EpisodeError as error:
        raise SourceError(f"{images[stem]}, named by {place}: {error}. {remedy}") from error
    return data


def _places(folder: PurePosixPath, listing: Listing, is_alone: bool) -> Iterator[Iterable[File]]:
    """Where the images may be, nearest and cheapest first."""
    for root in (folder, folder.parent) if _TABLE_FOLDER.fullmatch(folder.name) else (folder,):
        yield (file for file in listing if _is_in_images(file, root))
        yield listing.below(root / "images")
        for name in _ARCHIVES:
            if (archive := listing.find(root / name)) is not None:
                yield listing.of_files([archive]).with_archives_opened()
    yield (file for file in listing if file.path.parent == folder)
    if is_alone:
        yield (file for file in listing if file.path.parent.name.lower() == "images")


def _is_in_images(file: File, root: PurePosixPath) -> bool:
    depth = len(root.parts)
    parts = file.path.parts
    return (
        parts[:depth] == root.parts
        and len(parts) > depth + 1
        and parts[depth].lower() in ("images", *_ARCHIVES)
    )


def _by_stem(files: Iterable[File], stems: set[str]) -> dict[str, File]:
    found: dict[str, File] = {}
    for file in files:
        if file.suffix in _IMAGE_SUFFIXES and file.path.stem in stems:
            twin = found.setdefault(file.path.stem, file)
            if twin is not file and twin.read() != file.read():
                raise SourceError(f"{file}: {twin} has the same stem. Remove one of the two.")
    return found
