"""From a dataset's metadata and the files that are really there to units of work."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby

from epistore.core.errors import SourceError, some_of
from epistore.io.file import File
from epistore.sources.conventions.units import Unreadable
from epistore.sources.formats.lerobot.cameras import cameras_of, clips_of
from epistore.sources.formats.lerobot.metadata import Metadata
from epistore.sources.formats.lerobot.run import Entry, Run
from epistore.sources.source import Request, Unit

_MIN_RUN_BYTES = 2**26
# Each run reads its row group from the start, so it must be worth far more than that.
_RUN_BYTES_PER_GROUP_BYTE = 16
# From a zip or a server without ranges, each run first copies out its files: 200 MB a video.
_MIN_ZIPPED_RUN_BYTES = 2**32
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
_SKIP = "take the episodes that are whole with --skip-bad."


@dataclass(frozen=True)
class _Found:
    """An episode in a data file."""

    number: int
    file: File
    rows: range | None
    length: int
    size: int
    run_bytes: int = 0


class Planner:
    def __init__(
        self, metadata: Metadata, named: Collection[File] | None, request: Request
    ) -> None:
        """`named` are the data files to read, if the user pointed at some and not at the whole."""
        self._metadata = metadata
        self._named = named
        self._request = request
        self._cameras = cameras_of(metadata, request)
        self._frame_bytes = sum(camera.frame_bytes for camera in self._cameras)
        self._has_image_files = any(f.suffix in _IMAGE_SUFFIXES for f in metadata.files.values())
        self._missing: dict[str, list[int]] = {}
        self._damaged: dict[File, str] = {}
        self._doubtful: dict[int, str] = {}

    def units(self) -> list[Unit]:
        found = list(self._find_episodes())
        if self._named is None:
            self._compare_with_metadata({episode.number for episode in found})
        runs = list(self._runs(self._without_twins(found)))
        problems = list(self._problems())
        if problems and not self._request.skip_bad:
            raise SourceError(self._summary() if self._missing else problems[0].message)
        if not runs and not problems and self._request.split is None:
            raise SourceError(f"{self._metadata.place}: it has no data files. Fetch them.")
        return [*problems, *runs]

    def _find_episodes(self) -> Iterator[_Found]:
        from epistore.sources.formats.lerobot.table import survey

        data = self._metadata.data
        for address, file in sorted(data.files.items(), key=lambda pair: pair[0].episode):
            if self._named is not None and file not in self._named:
                continue
            length = self._metadata.length(address.episode)
            if data.is_per_episode and length is not None:
                yield _Found(address.episode, file, None, length, file.size)
                continue
            try:
                if data.is_per_episode:
                    yield _Found(address.episode, file, None, _count_rows(file), file.size)
                    continue
                held = survey(file)
            except SourceError as error:
                self._damaged[file] = f"{error} Or {_SKIP}{_hint(file)}"
                continue
            least = _MIN_RUN_BYTES if file.can_seek else _MIN_ZIPPED_RUN_BYTES
            run_bytes = max(least, held.group_bytes * _RUN_BYTES_PER_GROUP_BYTE)
            for number, rows in held.episodes:
                yield _Found(number, file, rows, len(rows), len(rows) * held.row_bytes, run_bytes)

    def _compare_with_metadata(self, found: set[int]) -> None:
        metadata = self._metadata
        for number in metadata.episodes:
            if number in found or metadata.length(number) == 0:
                continue
            address = metadata.address(number)
            if (file := metadata.data.find(address)) is None:
                self._report_missing(metadata.data.path(address), number)
            elif file not in self._damaged:
                self._doubtful[number] = f"{file}: it has no rows of episode {number}"
        if metadata.episodes and found - metadata.episodes.keys():
            self._request.note("the data files hold episodes that the metadata does not list")
        total = len(found | metadata.episodes.keys())
        if metadata.info.total_episodes not in (None, total) and not self._damaged:
            self._request.note(
                f"{metadata.file} claims {metadata.info.total_episodes:.0f} episodes, but its "
                f"files and tables show {total}"
            )

    def _without_twins(self, found: list[_Found]) -> list[_Found]:
        uses = Counter(episode.number for episode in found)
        for episode in found:
            if uses[episode.number] > 1:
                cause = f"the rows of episode {episode.number} lie in several places"
                self._doubtful[episode.number] = f"{episode.file}: {cause}"
        return [episode for episode in found if uses[episode.number] == 1]

    def _runs(self, found: list[_Found]) -> Iterator[Run]:
        metadata = self._metadata
        lengths = {episode.number: episode.length for episode in found}
        clips = {camera.key: clips_of(camera, metadata, lengths) for camera in self._cameras}

        # Runs do not depend on which files are there, so that they stay as more are fetched.
        def shared(episode: _Found) -> object:
            number = episode.number
            videos = [(metadata.address(number, key), number in clips[key]) for key in clips]
            return episode.file, metadata.splits(number), videos

        for _, sharing in groupby(found, shared):
            for episodes in self._in_runs(list(sharing)):
                numbers = [episode.number for episode in episodes]
                if unplaced := [key for key in clips if numbers[0] not in clips[key]]:
                    cause = f"{metadata.place}: meta/episodes does not say where in {unplaced[0]}"
                    self._doubtful |= {n: f"{cause} episode {n} lies" for n in numbers}
                elif (videos := self._videos(numbers)) is not None:
                    entries = [
                        Entry(
                            number,
                            episode.rows,
                            metadata.length(number),
                            {key: clips[key][number] for key in clips},
                            metadata.attrs(number),
                        )
                        for number, episode in zip(numbers, episodes, strict=True)
                    ]
                    yield self._run(episodes, entries, videos)

    def _in_runs(self, episodes: list[_Found]) -> Iterator[list[_Found]]:
        start = size = 0
        for stop, episode in enumerate(episodes, 1):
            size += self._size(episode)
            if size >= episode.run_bytes or stop == len(episodes):
                yield episodes[start:stop]
                start, size = stop, 0

    def _size(self, episode: _Found) -> int:
        return episode.size + episode.length * self._frame_bytes

    def _videos(self, numbers: list[int]) -> list[File] | None:
        videos = []
        for camera in self._cameras:
            address = self._metadata.address(numbers[0], camera.key)
            if (file := self._metadata.videos.find(address)) is not None:
                videos.append(file)
                continue
            for number in numbers:
                self._report_missing(self._metadata.videos.path(address), number)
        return videos if len(videos) == len(self._cameras) else None

    def _run(self, episodes: list[_Found], entries: list[Entry], videos: list[File]) -> Run:
        first = episodes[0]
        images = self._linked_images(first.file)
        return Run(
            name=f"{first.file}, episodes from {first.number}",
            files=(first.file, *videos, *images.values()),
            size=sum(map(self._size, episodes)),
            episodes=len(episodes),
            splits=self._metadata.splits(first.number),
            data=first.file,
            videos=dict(zip(self._cameras, videos, strict=True)),
            images=images,
            entries=entries,
            features=self._metadata.info.features,
            texts=self._metadata.texts,
        )

    def _linked_images(self, file: File) -> dict[str, File]:
        from epistore.sources.formats.lerobot.table import linked_images

        features = self._metadata.info.features.values()
        if not self._has_image_files or all(feature.dtype != "image" for feature in features):
            return {}
        try:
            return linked_images(file, self._metadata.files)
        except SourceError:
            return {}  # it fails again when it is read, where it can be skipped

    def _report_missing(self, path: str, number: int) -> None:
        if self._is_in_split(number):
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
            # No episodes, so that `limit` counts only those that can be had.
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


def _count_rows(file: File) -> int:
    from epistore.sources.containers.arrow import open_parquet

    with open_parquet(file) as parquet:
        return int(parquet.metadata.num_rows)


def _hint(file: File) -> str:
    is_begun = file.head(4) == b"PAR1"
    return " A recording that never called finalize() leaves such a file." if is_begun else ""
