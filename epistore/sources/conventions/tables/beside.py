"""The cameras that lie beside tables: giving them to units, and their frames to episodes."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from epistore.core.errors import SourceError, UsageError, some_of, suggest
from epistore.core.fields import matches
from epistore.core.rows import Array, Encoded, EncodedImages
from epistore.sources.containers.video import Video
from epistore.sources.conventions.tables.bounds import find_marks
from epistore.sources.conventions.tables.cameras import Camera, Whole, assign
from epistore.sources.conventions.tables.matching import Matcher
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.table import Table
from epistore.sources.source import Request, SourceEpisode

Cameras = Mapping[str, Sequence[Camera]]
"""A table's cameras by field. Each table has every field of the source, if only with none."""


def cameras_of(
    wholes: Sequence[Whole], found: Sequence[Camera], options: TableOptions, request: Request
) -> dict[Whole, Cameras]:
    """The cameras that are asked for. `found` has all of the source."""
    owned, strays = assign(found, wholes)
    names = dict.fromkeys(camera.name for cameras in owned.values() for camera in cameras)
    for pattern in options.cameras:
        if not any(matches(name, pattern) for name in names):
            hint = suggest(pattern, names) if names else "Name the folder that holds both."
            raise UsageError(f"cameras: no camera beside a table is called {pattern!r}. {hint}")
    if strays:
        request.note(f"left out, for being named after no one table: {some_of(map(str, strays))}")
    chosen = (n for n in names if any(matches(n, each) for each in options.cameras or "*"))
    fields = list(filter(request.wants, (f"frames/{name}" for name in chosen)))
    return {
        whole: {field: [c for c in owned[whole] if c.field == field] for field in fields}
        for whole in wholes
    }


def decoded_size(cameras: Cameras, steps: int, frame_bytes: dict[str, int]) -> int:
    """As a unit's size counts. `frame_bytes` is filled so that one video of a field is opened."""
    size = 0
    for field, each in cameras.items():
        size += sum(file.size for camera in each if camera.numbers for file in camera.files)
        for camera in [camera for camera in each if not camera.numbers][:1]:
            with suppress(SourceError):  # reading it reports its damage
                if field not in frame_bytes:
                    frame_bytes[field] = Video(camera.files[0], stop=0).field.step_bytes
                size += steps * frame_bytes[field]
    return size


class CameraReader:
    """Adds their cameras to the episodes of one file or folder. Close it when they are read."""

    def __init__(
        self,
        place: str,
        cameras: Cameras,
        has_several: bool,
        options: TableOptions,
        request: Request,
    ) -> None:
        self._has_several_tables = has_several
        self._place, self._options, self._request = place, options, request
        self._cameras: dict[str, dict[int | None, list[Camera]]] = {}
        for field in filter(request.wants, cameras):
            self._cameras[field] = defaultdict(list)
            for camera in cameras[field]:
                self._cameras[field][camera.episode].append(camera)
        # A camera may go on through all episodes of its table, so each field's last stays open.
        self._open: dict[str, tuple[Camera, Video | None, Array]] = {}

    def add_to(self, episode: SourceEpisode, table: Table, number: int) -> None:
        for field, by_episode in self._cameras.items() if table.rows(number) else ():
            if field in episode.fields:
                raise SourceError(
                    f"{episode.place}: it has {field}, and so has a camera beside it. Rename that, "
                    "or choose with -o cameras=NAME or none."
                )
            camera = self._camera(field, by_episode, table, number, episode.place)
            rows = table.rows(number)
            span = rows if camera.episode is not None else range(table.bounds.edges[-1])
            if field not in self._open or self._open[field][0] is not camera:
                finals = bool(episode.final) * (len(table) if span != rows else 1)
                place = episode.place if span == rows else table.place
                note = self._request.note
                self._start(camera, Matcher(place, table.arrays, span, finals, self._options, note))
            _, video, positions = self._open[field]
            stop = rows.stop - span.start if rows.stop < span.stop else None
            frames = _frames(camera, video, positions[rows.start - span.start : stop].tolist())
            episode.fields[field] = frames.head(len(rows))
            if len(frames) > len(rows):
                episode.final[field] = frames.between(len(rows), len(frames))

    def close(self) -> None:
        for _, video, _ in self._open.values():
            if video is not None:
                video.close()

    def _start(self, camera: Camera, matcher: Matcher) -> None:
        if camera.field in self._open and (last := self._open.pop(camera.field)[1]) is not None:
            last.close()
        video = None if camera.numbers else Video(camera.files[0])
        times = np.array(camera.numbers, np.float64) if video is None else video.times
        self._open[camera.field] = camera, video, matcher.frames_of(camera, times)

    def _camera(
        self,
        field: str,
        by_episode: Mapping[int | None, list[Camera]],
        table: Table,
        number: int,
        place: str,
    ) -> Camera:
        cameras = list(by_episode.get(None, ()))
        if cameras and self._has_several_tables:
            raise SourceError(
                f"{cameras[0]}: {self._place} holds several episodes, and its name does not say "
                f"which it shows. Put that in it, as in episode_3, or use --drop {field}."
            )
        if len(by_episode) > (None in by_episode):
            cameras += by_episode.get(self._label(table, number, by_episode), ())
        if len(cameras) > 1:
            raise SourceError(
                f"{place}: both {cameras[0]} and {cameras[1]} would be its {field}. Rename or "
                f"remove one, or use --drop {field}."
            )
        if not cameras:
            raise SourceError(
                f"{place}: it has no video or images for {field}, as other episodes do. Fetch "
                f"them, pass over it with --skip-bad, or leave the camera out with --drop {field}."
            )
        return cameras[0]

    def _label(self, table: Table, number: int, labels: Collection[int | None]) -> int:
        """The episode's number: in its id, in the name of its group, or else its position."""
        name = table.place.removeprefix(self._place)
        ids = self._options.ids or (find_marks(table.arrays).get("ids"),)
        if len(ids) == 1 and ids[0] in table.arrays:
            row = table.rows(number).start
            name = str(np.ravel(table.arrays[str(ids[0])][row : row + 1])[0]).removesuffix(".0")
        elif not name:
            name = f", {number}"
        elif len(table) > 1:
            name = ""
        digits = re.findall("[0-9]+", name)
        is_position = re.fullmatch(", (episode )?[0-9]+", name)
        if not digits or (is_position and 0 not in labels):
            raise SourceError(
                f"{table.place}: the cameras beside it are numbered by episode, but it is unclear "
                "which episode has which number. Give the table a column `episode` of those "
                "numbers, count them from 0, or use -o cameras=none."
            )
        return int(digits[-1])


def _frames(camera: Camera, video: Video | None, positions: Sequence[int]) -> Encoded:
    if video is not None:
        return video.rows(positions)
    return EncodedImages([camera.files[position].read() for position in positions])
