"""The videos and folders of images of a source, and which table each belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import PurePosixPath

from epistore.io.file import File
from epistore.sources.conventions.tables.files import place_of, stem_path
from epistore.sources.conventions.tables.roles import EPISODE

Whole = tuple[File, ...]

_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
# The first group is set where a number tells cameras apart, and not frames or episodes.
_NUMBER = re.compile(r"((?:cam|camera|view)[_ -]?)?([0-9]+(?:\.[0-9]+)?)", re.I)
_EPISODE = re.compile(f"(?<![a-z])(?:{EPISODE}|run|trial)[_ -]?([0-9]+)", re.I)
_SAYS_NOTHING = re.compile(r"(?:video|image|img|frame|camera|step)s?|", re.I)
_SEPARATORS = "_.- "


@dataclass(frozen=True)
class Camera:
    """One video, or the images that stand for one: numbered ones, or those that a column names."""

    path: PurePosixPath
    """Without a suffix, and without the images' number."""
    files: tuple[File, ...]
    numbers: tuple[Decimal, ...] = ()
    """Of each image."""
    name: str = ""
    episode: int | None = None
    """If it has only one of its table's episodes, the number that its path gives that."""
    column: str | None = None
    cells: tuple[str, ...] = ()
    """What that column calls each image."""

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


def is_footage(file: File) -> bool:
    return file.suffix in _VIDEO_SUFFIXES or file.suffix in IMAGE_SUFFIXES


def series_of(image: File) -> str:
    """Its path without the numbers that count frames or episodes."""
    folder, _, name = image.address.rpartition("/")
    return f"{folder}/{_NUMBER.sub(lambda number: number[0] if number[1] else '#', name)}"


def camera_name(path: str) -> str:
    """Without the parts that any camera could have, such as `videos`."""
    parts = [part.strip(_SEPARATORS) for part in path.split("/")]
    name = "/".join(part for part in parts if not _SAYS_NOTHING.fullmatch(part)) or "image"
    return f"camera_{name}" if name.isdecimal() else name


def find_cameras(files: Iterable[File]) -> list[Camera]:
    cameras = []
    alike: dict[str, list[File]] = defaultdict(list)
    for file in files:
        if file.suffix in _VIDEO_SUFFIXES:
            cameras.append(Camera(file.path.with_suffix(""), (file,)))
        elif file.suffix in IMAGE_SUFFIXES:
            alike[series_of(file)].append(file)
    return cameras + [camera for images in alike.values() for camera in _sequences(images)]


def assign(
    cameras: Iterable[Camera], wholes: Sequence[Whole]
) -> tuple[dict[Whole, list[Camera]], list[Camera]]:
    """The cameras of each table, with their names, and those that belong to none.

    The nearest folder above a camera that holds any table decides. Among several tables it is the
    one whose stem is in the camera's path, or else the one with the same number.
    """
    paths = {whole: place_of(whole) for whole in wholes}
    paths |= {whole: stem_path(whole[0]) for whole in wholes if len(whole) == 1}
    below: dict[PurePosixPath, dict[str | int | None, list[Whole]]] = {}
    for whole, path in paths.items():
        numbers = numbers_in(f"{path.parent.name}/{path.name}")[-1:]
        for folder in (*[path] * (len(whole) > 1), *path.parents):
            for key in (None, path.name, *(int(float(number[2])) for number in numbers)):
                below.setdefault(folder, defaultdict(list))[key].append(whole)
    owned: dict[Whole, list[Camera]] = defaultdict(list)
    strays = []
    for camera in cameras:
        above = next((each for each in camera.path.parents if each in below), None)
        rest = "/".join(camera.path.parts[len(above.parts) :]) if above else ""
        found = _owner(rest, below[above], paths) if above else None
        if found and (named := _named(camera, found[1], paths[found[0]])):
            owned[found[0]].append(named)
        else:
            strays.append(camera)
    return owned, strays


def _sequences(images: list[File]) -> Iterator[Camera]:
    """Images whose names differ only in numbers. The last counts frames, as in `ep3_0017.png`."""
    stems = {file: file.path.stem for file in images}
    if not numbers_in(stems[images[0]]):
        return
    for position in (-1, 0):  # the first, where a time follows the frame's number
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
            yield Camera(files[0].path.parent / (rest.strip(_SEPARATORS) or "_"), files, counted)


def _owner(
    rest: str, tables: dict[str | int | None, list[Whole]], paths: dict[Whole, PurePosixPath]
) -> tuple[Whole, str] | None:
    """The table of the camera at the path `rest`, and that path without what names the table."""
    stems = sorted(filter(tables.__contains__, _word_runs(rest)), key=len, reverse=True)
    clues = [(tables[stem], _without(stem, rest)) for stem in stems]
    if len(tables[None]) == 1:
        whole = tables[None][0]
        if clues:
            return whole, clues[0][1]
        # Beside `log_0.csv` alone, `log_1.mp4` is of an episode whose table is missing.
        series = _NUMBER.sub("#", paths[whole].name)
        is_other = "#" in series and series in (_NUMBER.sub("#", run) for run in _word_runs(rest))
        return None if is_other else (whole, rest)
    if episode := _EPISODE.search(rest):
        clues.append((tables.get(int(episode[1]), []), _without(episode[0], rest)))
    for number in numbers_in(rest)[: not episode]:
        without = rest[: number.start()] + rest[number.end() :]
        clues.append((tables.get(int(float(number[2])), []), without))
    folders = set(rest.split("/"))
    for wholes, without in clues:
        # `videos/push/ep3.mp4` goes with `tables/push/ep3.csv` and not with `tables/lift/ep3.csv`.
        shared = [folders.intersection(paths[whole].parent.parts) for whole in wholes]
        counts = list(map(len, shared))
        if counts.count(most := max(counts, default=0)) == 1:
            best = counts.index(most)
            parts = (part for part in without.split("/") if part not in shared[best])
            return wholes[best], "/".join(parts)
    return None


def _named(camera: Camera, rest: str, table: PurePosixPath) -> Camera | None:
    """None if it is of another episode than the one that the table is named after."""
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
    return [number for number in _NUMBER.finditer(text) if not number[1]]


def _word_runs(path: str) -> Iterator[str]:
    """Each name in a path, and what it starts with. `ep_3_top` gives `ep`, `ep_3` and itself."""
    for part in path.split("/"):
        yield from (part[: end.start()] for end in re.finditer(r"[_. -]|$", part))
        # `top_ep_3` ends in a stem, but `cam_3` does not end in that of `3.csv`.
        yield from (part[start.end() :] for start in re.finditer(r"[_. -](?![0-9])", part))


def _without(word: str, path: str) -> str:
    return re.sub(f"(?<![^/_. -]){re.escape(word)}(?![0-9])[_. -]?", "", path, count=1)
