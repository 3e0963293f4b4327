"""Adding the frames of the videos and images beside a table to its episodes."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array, Encoded, EncodedImages
from epistore.io.file import File
from epistore.sources.containers.video import Video
from epistore.sources.conventions.tables.camera_plan import CamerasByField
from epistore.sources.conventions.tables.cameras import TableCamera
from epistore.sources.conventions.tables.matching import FrameMatcher, FrameMatches
from epistore.sources.conventions.tables.order import id_keys
from epistore.sources.conventions.tables.table import Table
from epistore.sources.source import Request, SourceEpisode


class CameraReader:
    """Reads the cameras of one file set. Close it once its episodes have been read."""

    def __init__(
        self, place: str, cameras: CamerasByField, has_several: bool, request: Request
    ) -> None:
        self._place, self._has_several_tables, self._request = place, has_several, request
        self._cameras: dict[str, dict[int | None, list[TableCamera]]] = {}
        for field in filter(request.wants, cameras):
            self._cameras[field] = defaultdict(list)
            for camera in cameras[field]:
                self._cameras[field][camera.episode].append(camera)
        self._files: dict[str, dict[str, File]] = {}
        # One video may run through all episodes of a table, so the latest of each field stays open.
        self._open: dict[str, tuple[TableCamera, Video | None, FrameMatches]] = {}

    def add_to(self, episode: SourceEpisode, table: Table, number: int) -> None:
        """Gives the table's episode of this number its frames, and masks the steps at which a
        camera had dropped out."""
        for field, by_episode in self._cameras.items() if table.rows(number) else ():
            if field in episode.fields:
                raise SourceError(
                    f"{episode.place}: it has {field}, and so has a camera beside it. Rename that, "
                    "or choose with -o cameras=NAME or none."
                )
            camera = self._camera_for(field, by_episode, table, number, episode.place)
            read = self._named_frames if camera.column else self._matched_frames
            frames, is_fresh = read(camera, episode, table, number)
            steps = len(table.rows(number)) - (table.steps.has_final_row)
            episode.fields[field] = frames.head(steps)
            if len(frames) > steps:
                episode.final[field] = frames.between(steps, steps + 1)
            if not (is_fresh := is_fresh[:steps]).all():
                episode.masks = is_fresh if episode.masks is None else is_fresh & episode.masks
                self._request.note(f"{field} drops out, and those steps are masked")

    def close(self) -> None:
        for _, video, _ in self._open.values():
            if video is not None:
                video.close()

    def _named_frames(
        self, camera: TableCamera, episode: SourceEpisode, table: Table, number: int
    ) -> tuple[Encoded, Array]:
        """The images that a column names, and for each row whether it names one. A row with an
        empty cell repeats the image before it."""
        rows = table.rows(number)
        if camera.field not in self._files:
            self._files[camera.field] = dict(zip(camera.cells, camera.files, strict=True))
        column = table.steps.arrays.get(str(camera.column), np.empty(0))
        files, cells = self._files[camera.field], column[rows.start : rows.stop].tolist()
        is_named = np.array([bool(cell.strip()) for cell in cells])
        missing = [cell for cell in cells if cell.strip() and cell not in files]
        if missing or not is_named.any():
            what = f"{missing[0]!r:.200}, which is not in the source" if missing else "no image"
            raise SourceError(
                f"{episode.place}: {camera.column} names {what}. Fetch it, pass over the episode "
                f"with --skip-bad, or leave the camera out with --drop {camera.field}."
            )
        shown = np.maximum.accumulate(np.where(is_named, np.arange(len(cells)), is_named.argmax()))
        self._request.note(f"{camera.field} is the images that {camera.column} names")
        return _images([files[cells[row]] for row in shown]), is_named

    def _matched_frames(
        self, camera: TableCamera, episode: SourceEpisode, table: Table, number: int
    ) -> tuple[Encoded, Array]:
        """The frames of a video or of numbered images, and for each row whether its frame is recent
        enough."""
        rows = table.rows(number)
        # The rows that the camera covers: one episode, or the whole table.
        span = rows if camera.episode is not None else range(table.length)
        if camera.field not in self._open or self._open[camera.field][0] is not camera:
            if camera.field in self._open and (last := self._open.pop(camera.field)[1]) is not None:
                last.close()
            has_final = bool(episode.final) and not table.steps.has_final_row
            final_rows = has_final * (len(table) if span != rows else 1)
            place = episode.place if span == rows else table.steps.place
            matcher = FrameMatcher(
                replace(table.steps, place=place), span, final_rows, self._request.note
            )
            video = Video(camera.files[0]) if camera.is_video else None
            times = np.array(camera.numbers, np.float64) if video is None else video.times
            self._open[camera.field] = camera, video, matcher.frames_of(camera, times)
        _, video, matches = self._open[camera.field]
        # The last episode also gets the frame after the last row, if there is one.
        own = slice(
            rows.start - span.start, rows.stop - span.start if rows.stop < span.stop else None
        )
        positions = matches.positions[own].tolist()
        if video is not None:
            return video.rows(positions), matches.is_fresh[own]
        return _images([camera.files[at] for at in positions]), matches.is_fresh[own]

    def _camera_for(
        self,
        field: str,
        by_episode: Mapping[int | None, list[TableCamera]],
        table: Table,
        number: int,
        place: str,
    ) -> TableCamera:
        """The one camera of a field that shows this episode. In `by_episode`, those that cover a
        whole table are under None."""
        cameras = list(by_episode.get(None, ()))
        if (
            cameras
            and not cameras[0].column
            and (self._has_several_tables or table.steps.is_gathered)
        ):
            raise SourceError(
                f"{cameras[0]}: {self._place} holds several episodes, and its name does not say "
                f"which it shows. Put that in it, as in episode_3, or use --drop {field}."
            )
        if len(by_episode) > (None in by_episode):
            cameras += by_episode.get(self._episode_label(table, number, by_episode), ())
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

    def _episode_label(self, table: Table, number: int, labels: Collection[int | None]) -> int:
        """The number that a camera's name would give this episode: the one in its id or in its
        group's name, or else its position. `labels` are the numbers that the cameras have."""
        name = table.steps.place.removeprefix(self._place)
        if len(ids := id_keys(table.steps, table.length)[0]) == 1:
            row = table.rows(number).start
            name = str(table.steps.arrays[ids[0]][row : row + 1].item()).removesuffix(".0")
        elif not name:
            name = f", {number}"
        elif len(table) > 1:
            name = ""
        digits = re.findall("[0-9]+", name)
        is_position = re.fullmatch(", ([a-z]+ )?[0-9]+", name)
        if not digits or (is_position and 0 not in labels):
            raise SourceError(
                f"{table.steps.place}: the cameras beside it are numbered by episode, but it is "
                "unclear which episode has which number. Give the table a column `episode` of "
                "those numbers, count them from 0, or use -o cameras=none."
            )
        return int(digits[-1])


def _images(files: Sequence[File]) -> EncodedImages:
    return EncodedImages([file.read() for file in files], places=files)
