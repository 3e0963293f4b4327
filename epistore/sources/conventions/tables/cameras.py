"""The videos and folders of images of a source, and which table each belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import PurePosixPath

from epistore.io.file import File
from epistore.sources.conventions.pixels import IMAGE_SUFFIXES
from epistore.sources.conventions.tables.files import FileSet, place_of, stem_path
from epistore.sources.conventions.tables.roles import EPISODE_WORD

_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
# Any number. Group 1 is set for one like that of `cam_2`, which counts neither frames nor episodes.
_NUMBER = re.compile(r"((?:cam|camera|view)[_ -]?)?([0-9]+(?:\.[0-9]+)?)", re.I)
_EPISODE = re.compile(f"(?<![a-z])(?:{EPISODE_WORD}|run|trial)[_ -]?([0-9]+)", re.I)
_GENERIC_WORD = re.compile(r"(?:video|image|img|frame|camera|step)s?|", re.I)
_SEPARATORS = "_.- "


@dataclass(frozen=True)
class TableCamera:
    """A camera beside a table: one video, a series of numbered images, or the images that a column
    names."""

    path: PurePosixPath
    """Its path without a suffix, and without the number that counts its images."""
    files: tuple[File, ...]
    numbers: tuple[Decimal, ...] = ()
    """For numbered images, the number in each one's name."""
    name: str = ""
    episode: int | None = None
    """The episode's number in its path, if it shows only one episode of its table."""
    column: str | None = None
    """The key of the column that names its images, if one does."""
    cells: tuple[str, ...] = ()
    """What that column holds for each of `files`."""

    @property
    def is_video(self) -> bool:
        return not (self.numbers or self.column)

    @property
    def field(self) -> str:
        return f"frames/{self.name}"

    def __str__(self) -> str:
        if self.column:
            return f"the column {self.column}"
        first, last = self.files[0], self.files[-1]
        return f"{first} to {last.path.name}" if self.numbers else str(first)


def is_video_or_image(file: File) -> bool:
    return file.suffix in _VIDEO_SUFFIXES or file.suffix in IMAGE_SUFFIXES


def image_series(image: File) -> str:
    """What all images of one camera have in common: the path, with `#` for each number in the
    file's name that counts frames or episodes."""
    folder, _, name = image.address.rpartition("/")
    return f"{folder}/{_NUMBER.sub(lambda number: number[0] if number[1] else '#', name)}"


def camera_name(path: str) -> str:
    """`top` for `videos/top`: the path without the parts that any camera could have."""
    parts = [part.strip(_SEPARATORS) for part in path.split("/")]
    name = "/".join(part for part in parts if not _GENERIC_WORD.fullmatch(part)) or "image"
    return f"camera_{name}" if name.isdecimal() else name


def find_cameras(files: Iterable[File]) -> list[TableCamera]:
    """Each video and each series of numbered images among these files. They have no names yet."""
    cameras = []
    alike: dict[str, list[File]] = defaultdict(list)
    for file in files:
        if file.suffix in _VIDEO_SUFFIXES:
            cameras.append(TableCamera(file.path.with_suffix(""), (file,)))
        elif file.suffix in IMAGE_SUFFIXES:
            alike[image_series(file)].append(file)
    return cameras + [camera for images in alike.values() for camera in _image_sequences(images)]


def assign_cameras(
    cameras: Iterable[TableCamera], file_sets: Sequence[FileSet]
) -> tuple[dict[FileSet, list[TableCamera]], list[TableCamera]]:
    """The cameras of each file set, now with names, and the cameras that belong to none.

    A camera belongs to a table in or below the nearest folder above it that has any. If there are
    several, it is the one whose stem is in the camera's path, or else the one with the same number.
    """
    paths = {file_set: place_of(file_set) for file_set in file_sets}
    paths |= {file_set: stem_path(file_set[0]) for file_set in file_sets if len(file_set) == 1}
    # For each folder, the file sets below it: by stem, by number, and all of them under None.
    below: dict[PurePosixPath, dict[str | int | None, list[FileSet]]] = {}
    for file_set, path in paths.items():
        numbers = numbers_in(f"{path.parent.name}/{path.name}")[-1:]
        for folder in (*[path] * (len(file_set) > 1), *path.parents):
            for key in (None, path.name, *(int(float(number[2])) for number in numbers)):
                below.setdefault(folder, defaultdict(list))[key].append(file_set)
    owned: dict[FileSet, list[TableCamera]] = defaultdict(list)
    unowned = []
    for camera in cameras:
        above = next((each for each in camera.path.parents if each in below), None)
        rest = "/".join(camera.path.parts[len(above.parts) :]) if above else ""
        found = _owning_table(rest, below[above], paths) if above else None
        if found and (named := _with_name(camera, found[1], paths[found[0]])):
            owned[found[0]].append(named)
        else:
            unowned.append(camera)
    return owned, unowned


def _image_sequences(images: list[File]) -> Iterator[TableCamera]:
    """Divides images whose names differ only in numbers into cameras. The last number counts
    frames, as in `ep3_0017.png`."""
    stems = {file: file.path.stem for file in images}
    if not numbers_in(stems[images[0]]):
        return
    # If that leaves each image alone, a time follows the number of the frame, so the first number
    # is tried.
    for position in (-1, 0):
        runs: dict[str, list[tuple[Decimal, File]]] = defaultdict(list)
        for file, stem in stems.items():
            numbers = numbers_in(stem)
            rest = stem[: numbers[position].start()] + stem[numbers[-1].end() :]
            runs[rest].append((Decimal(numbers[position][2]), file))
        if len(runs) < len(images):
            break
    for rest, run in runs.items():
        if len(run) > 1:
            counted, files = zip(*sorted(run, key=lambda image: image[0]), strict=True)
            yield TableCamera(
                files[0].path.parent / (rest.strip(_SEPARATORS) or "_"), files, counted
            )


def _owning_table(
    rest: str, tables: dict[str | int | None, list[FileSet]], paths: dict[FileSet, PurePosixPath]
) -> tuple[FileSet, str] | None:
    """The file set that a camera belongs to, and the camera's path without the part that names that
    set.

    `rest` is the camera's path from the folder that it shares with `tables`, which are indexed by
    stem and by number.
    """
    stems = sorted(filter(tables.__contains__, _possible_stems(rest)), key=len, reverse=True)
    clues = [(tables[stem], _without(stem, rest)) for stem in stems]
    if len(tables[None]) == 1:
        file_set = tables[None][0]
        if clues:
            return file_set, clues[0][1]
        # Beside `log_0.csv` alone, `log_1.mp4` is of an episode whose table is missing.
        series = _NUMBER.sub("#", paths[file_set].name)
        is_other = "#" in series and series in (
            _NUMBER.sub("#", run) for run in _possible_stems(rest)
        )
        return None if is_other else (file_set, rest)
    if episode := _EPISODE.search(rest):
        clues.append((tables.get(int(episode[1]), []), _without(episode[0], rest)))
    for number in numbers_in(rest)[: not episode]:
        without = rest[: number.start()] + rest[number.end() :]
        clues.append((tables.get(int(float(number[2])), []), without))
    folders = set(rest.split("/"))
    for file_sets, without in clues:
        # `videos/push/ep3.mp4` goes with `tables/push/ep3.csv` and not with `tables/lift/ep3.csv`.
        shared = [folders.intersection(paths[file_set].parent.parts) for file_set in file_sets]
        counts = list(map(len, shared))
        if counts.count(most := max(counts, default=0)) == 1:
            best = counts.index(most)
            parts = (part for part in without.split("/") if part not in shared[best])
            return file_sets[best], "/".join(parts)
    return None


def _with_name(camera: TableCamera, rest: str, table: PurePosixPath) -> TableCamera | None:
    """The camera, named after the path `rest`. None if that path numbers another episode than the
    table's does."""
    episode = None
    if found := _EPISODE.search(rest):
        rest, episode = _without(found[0], rest), int(found[1])
        own = [int(each) for each in _EPISODE.findall(f"{table.parent.name}/{table.name}")]
        if episode in own[-1:]:
            episode = None
        elif _EPISODE.search(table.name):
            return None
    return replace(camera, name=camera_name(rest), episode=episode)


def numbers_in(text: str) -> list[re.Match[str]]:
    """The numbers in a name that may count frames or episodes. That of `cam_2` does not."""
    return [number for number in _NUMBER.finditer(text) if not number[1]]


def _possible_stems(path: str) -> Iterator[str]:
    """The parts of a camera's path that could be a table's stem. `ep_3_top` gives `ep`, `ep_3`,
    `top` and itself."""
    for part in path.split("/"):
        yield from (part[: end.start()] for end in re.finditer(r"[_. -]|$", part))
        # `top_ep_3` ends in a stem, but `cam_3` does not end in that of `3.csv`.
        yield from (part[start.end() :] for start in re.finditer(r"[_. -](?![0-9])", part))


def _without(word: str, path: str) -> str:
    return re.sub(f"(?<![^/_. -]){re.escape(word)}(?![0-9])[_. -]?", "", path, count=1)
