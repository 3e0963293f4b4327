"""Choosing, while an ingest is planned, which cameras beside the tables each unit reads."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from epistore.core.errors import SourceError, UsageError, some_of, suggest
from epistore.core.fields import matches
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.sources.conventions.tables.cameras import (
    TableCamera,
    assign_cameras,
    find_cameras,
    image_series,
)
from epistore.sources.conventions.tables.files import FileSet
from epistore.sources.conventions.tables.named_images import ImageFinder
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.source import Request

CamerasByField = Mapping[str, Sequence[TableCamera]]
"""The cameras of one file set. A field has several if each shows one episode, and none if only
other file sets have it."""


def cameras_of(
    image_names: Mapping[FileSet, Mapping[str, Collection[str]]],
    unreadable: Collection[FileSet],
    media: Sequence[File],
    options: TableOptions,
    request: Request,
) -> dict[FileSet, CamerasByField]:
    """The wanted cameras of each file set, from among the videos and images in `media`.

    `image_names` has an entry for every file set: the cells of each of its columns that name image
    files.
    """
    file_sets, finder = list(image_names), ImageFinder(media, image_names)
    named = {
        file_set: [finder.camera(file_set, key, cells) for key, cells in columns.items()]
        for file_set, columns in image_names.items()
    }
    # Where a column names some images of a numbered series, the others are no camera of their own.
    taken = {
        image_series(file) for each in named.values() for camera in each for file in camera.files
    }
    owned, unowned = assign_cameras(
        find_cameras(f for f in media if image_series(f) not in taken), file_sets
    )
    # Its images may be ones that a column names, so they must not add a field to the others.
    for file_set in unreadable:
        owned[file_set] = []
    columns = {camera.column for each in named.values() for camera in each if camera.files}
    for file_set, cameras in named.items():
        owned[file_set] += [camera for camera in cameras if camera.column in columns]
    names = dict.fromkeys(camera.name for cameras in owned.values() for camera in cameras)
    for pattern in options.cameras:
        if not any(matches(name, pattern) for name in names):
            hint = suggest(pattern, names) if names else "Name the folder that holds both."
            raise UsageError(f"cameras: no camera beside a table is called {pattern!r}. {hint}")
    if unowned:
        request.note(f"left out, for being named after no one table: {some_of(map(str, unowned))}")
    chosen = (n for n in names if any(matches(n, each) for each in options.cameras or "*"))
    fields = list(filter(request.wants, (f"frames/{name}" for name in chosen)))
    return {
        file_set: {field: [c for c in owned[file_set] if c.field == field] for field in fields}
        for file_set in file_sets
    }


def decoded_size(cameras: CamerasByField, steps: int, frame_bytes: dict[str, int]) -> int:
    """The bytes that these cameras add to a unit's size. `frame_bytes` remembers each field's frame
    size, so that only one video of a field is opened."""
    size = 0
    for field, each in cameras.items():
        size += sum(file.size for camera in each if not camera.is_video for file in camera.files)
        for camera in [camera for camera in each if camera.is_video][:1]:
            with suppress(SourceError):  # reading it reports its damage
                if field not in frame_bytes:
                    frame_bytes[field] = Video(camera.files[0], stop=0).field.step_bytes
                size += steps * frame_bytes[field]
    return size
