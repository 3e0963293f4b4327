"""From a dataset's metadata and the files that are really there to units of work."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby

from epistore.core.errors import SourceError, some_of
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrow import open_parquet
from epistore.sources.conventions.pixels import IMAGE_SUFFIXES
from epistore.sources.conventions.units import Unreadable
from epistore.sources.formats.lerobot.cameras import cameras_of, spans_of
from epistore.sources.formats.lerobot.data_file import episodes_in, linked_images, row_groups
from epistore.sources.formats.lerobot.metadata import LeRobotMetadata
from epistore.sources.formats.lerobot.run import LeRobotUnit, PlannedEpisode
from epistore.sources.formats.lerobot.scores import scores_of
from epistore.sources.formats.lerobot.texts import texts_of
from epistore.sources.source import Request, Unit

_MIN_RUN_BYTES = 2**26
# A run is the episodes of one unit. It reads its row group from the start, so it is made far larger
# than a group.
_RUN_BYTES_PER_GROUP_BYTE = 16
# From a zip or a server without ranges, each run first copies out its files: 200 MB a video.
_MIN_ZIPPED_RUN_BYTES = 2**32
_SKIP = "take the episodes that are whole with --skip-bad."
_UNFINISHED = " A recording that never called finalize() leaves such a file."


class LeRobotPlanner:
    def __init__(
        self, info: File, listing: Listing, named: Collection[File] | None, request: Request
    ) -> None:
        """`named` are the data files to read, if the user pointed at some and not at the whole."""
        self._metadata = metadata = LeRobotMetadata(info, listing, request)
        self._named = named
        self._request = request
        self._cameras = cameras_of(metadata, request)
        self._frame_bytes = sum(camera.frame_bytes for camera in self._cameras)
        self._has_image_files = any(
            feature.dtype in ("image", "depth") for feature in metadata.info.features.values()
        ) and any(file.suffix in IMAGE_SUFFIXES for file in metadata.files.values())
        self._scores = list(scores_of(metadata, request))
        self._run_bytes: dict[File, int] = {}
        self._missing: dict[str, list[int]] = {}
        self._damaged: dict[File, str] = {}
        self._doubtful: dict[int, str] = {}

    def units(self) -> list[Unit]:
        found = list(self._find_episodes())
        if self._named is None:
            self._compare_with_metadata({episode.number for episode in found})
        runs = list(self._runs(self._without_duplicates(found)))
        problems = list(self._problems())
        if problems and not self._request.skip_bad:
            raise SourceError(self._summary() if self._missing else problems[0].message)
        if not runs and not problems and self._request.split is None:
            raise SourceError(f"{self._metadata.place}: it has no data files. Fetch them.")
        return [*problems, *runs]

    def _find_episodes(self) -> Iterator[PlannedEpisode]:
        metadata = self._metadata
        for address, files in sorted(metadata.data.files.items(), key=lambda pair: pair[0].episode):
            for file in (file for file in files if self._named is None or file in self._named):
                try:
                    found = self._episodes_in(file, address.episode)
                except SourceError as error:
                    is_begun = file.head(4) == b"PAR1"
                    self._damaged[file] = f"{error} Or {_SKIP}{_UNFINISHED * is_begun}"
                    continue
                for number, rows, length, size in found:
                    size += length * self._frame_bytes
                    declared, attrs = metadata.length(number), metadata.attrs(number)
                    scores = [score.of_episode(number) for score in self._scores]
                    yield PlannedEpisode(number, file, rows, length, size, declared, attrs, scores)

    def _episodes_in(self, file: File, number: int) -> list[tuple[int, range | None, int, int]]:
        """Each episode's number, rows, length and bytes. `number` is from the file's name."""
        is_alone = self._metadata.data.is_per_episode
        if is_alone and (length := self._metadata.length(number)) is not None:
            return [(number, None, length, file.size)]
        with open_parquet(file) as parquet:
            length = parquet.metadata.num_rows
            if is_alone:
                return [(number, None, length, file.size)]
            sizes = [group.total_byte_size for group in row_groups(parquet)]
            least = _MIN_RUN_BYTES if file.can_seek else _MIN_ZIPPED_RUN_BYTES
            self._run_bytes[file] = max(least, max(sizes, default=0) * _RUN_BYTES_PER_GROUP_BYTE)
            episodes = episodes_in(parquet, file)
        return [(n, rows, len(rows), len(rows) * (sum(sizes) // length)) for n, rows in episodes]

    def _compare_with_metadata(self, found: set[int]) -> None:
        metadata = self._metadata
        for number in metadata.episodes:
            if number in found or metadata.length(number) == 0:
                continue
            address = metadata.address(number)
            if not (files := metadata.data.find(address)):
                self._report_missing(metadata.data.path(address), [number])
            elif files[0] not in self._damaged:
                self._doubtful[number] = f"{files[0]}: it has no rows of episode {number}"
        if metadata.episodes and found - metadata.episodes.keys():
            self._request.note("the data files hold episodes that the metadata does not list")
        total = len(found | metadata.episodes.keys())
        if metadata.info.total_episodes not in (None, total) and not self._damaged:
            self._request.note(
                f"{metadata.file} claims {metadata.info.total_episodes:.0f} episodes, but its "
                f"files and tables show {total}"
            )

    def _without_duplicates(self, found: list[PlannedEpisode]) -> list[PlannedEpisode]:
        places = defaultdict(list)
        for episode in found:
            places[episode.number].append(episode.file)
        for number, files in places.items():
            if len(files) > 1:
                self._doubtful[number] = _duplicate_message(files, f"the rows of episode {number}")
        return [episode for episode in found if len(places[episode.number]) == 1]

    def _runs(self, found: list[PlannedEpisode]) -> Iterator[LeRobotUnit]:
        metadata = self._metadata
        lengths = {episode.number: episode.length for episode in found}
        spans = {camera.key: spans_of(camera, metadata, lengths) for camera in self._cameras}
        texts = texts_of(metadata)

        # Runs are cut without regard to missing files, so they are the same once those arrive.
        def shared(episode: PlannedEpisode) -> object:
            number = episode.number
            videos = [(metadata.address(number, key), number in spans[key]) for key in spans]
            return episode.file, metadata.splits(number), videos

        for _, sharing in groupby(found, shared):
            for episodes in self._in_runs(list(sharing)):
                numbers = [episode.number for episode in episodes]
                if unplaced := [key for key in spans if numbers[0] not in spans[key]]:
                    cause = f"{metadata.place}: meta/episodes does not say where in {unplaced[0]}"
                    self._doubtful |= {n: f"{cause} episode {n} lies" for n in numbers}
                elif (files := self._videos(numbers)) is not None:
                    videos = {
                        camera: (file, [spans[camera.key][number] for number in numbers])
                        for camera, file in zip(self._cameras, files, strict=True)
                    }
                    first, images = episodes[0], self._linked_images(episodes[0].file)
                    yield LeRobotUnit(
                        name=f"{first.file}, episodes from {first.number}",
                        files=(first.file, *files, *images.values()),
                        metadata_files=tuple(metadata.files_read),
                        size=sum(episode.size for episode in episodes),
                        episodes=len(episodes),
                        splits=metadata.splits(first.number),
                        entries=episodes,
                        videos=videos,
                        images=images,
                        info=metadata.info,
                        texts=texts,
                    )

    def _in_runs(self, episodes: list[PlannedEpisode]) -> Iterator[list[PlannedEpisode]]:
        start = size = 0
        for stop, episode in enumerate(episodes, 1):
            size += episode.size
            if size >= self._run_bytes.get(episode.file, 0) or stop == len(episodes):
                yield episodes[start:stop]
                start, size = stop, 0

    def _videos(self, numbers: list[int]) -> list[File] | None:
        videos = []
        for camera in self._cameras:
            address = self._metadata.address(numbers[0], camera.key)
            match self._metadata.videos.find(address):
                case [file]:
                    videos.append(file)
                case []:
                    self._report_missing(self._metadata.videos.path(address), numbers)
                case files:
                    self._doubtful |= {
                        n: _duplicate_message(files, f"frames of episode {n}") for n in numbers
                    }
        return videos if len(videos) == len(self._cameras) else None

    def _linked_images(self, file: File) -> dict[str, File]:
        if self._has_image_files:
            with suppress(SourceError):  # it fails again when it is read, where it can be skipped
                return linked_images(file, self._metadata.files)
        return {}

    def _report_missing(self, path: str, numbers: list[int]) -> None:
        for number in filter(self._is_in_split, numbers):
            self._missing.setdefault(path, []).append(number)

    def _is_in_split(self, number: int) -> bool:
        return self._request.split in (None, *self._metadata.splits(number))

    def _problems(self) -> Iterator[Unreadable]:
        messages = list(self._damaged.values())
        for path, numbers in self._missing.items():
            place = f"{self._metadata.place}/{path}"
            messages.append(f"{place}: it is missing, and with it episode {some_of(numbers)}.")
        for number, cause in self._doubtful.items():
            if self._is_in_split(number):
                messages.append(f"{cause}. Fetch the dataset again, or {_SKIP}")
        split = self._request.split
        is_known = split is not None and split in (self._metadata.info.splits or {})
        for message in messages:
            # It counts as no episode, so that `limit` counts only those that can be read.
            yield Unreadable(
                name=message,
                files=(self._metadata.file,),
                size=0,
                episodes=0,
                splits=(split,) if split is not None and is_known else (),
                message=message,
            )

    def _summary(self) -> str:
        episodes = sorted({number for numbers in self._missing.values() for number in numbers})
        return (
            f"{self._metadata.place}: this is a partial download. It lacks "
            f"{some_of(self._missing, 3)}, and so episode {some_of(episodes, 10)}. "
            f"Fetch the rest, or {_SKIP}"
        )


def _duplicate_message(files: list[File], what: str) -> str:
    return f"{some_of(dict.fromkeys(files))}: {what} lie in several places, and one must go"
