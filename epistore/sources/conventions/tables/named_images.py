"""Columns that name an image file for each step. Such a column is a camera."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import PurePosixPath

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.arrays import BadArray
from epistore.sources.conventions.numbering import without_numbers
from epistore.sources.conventions.pixels import IMAGE_SUFFIXES
from epistore.sources.conventions.tables.cameras import TableCamera, camera_name, numbers_in
from epistore.sources.conventions.tables.files import FileSet, place_of, stem_path
from epistore.sources.conventions.tables.table import Table

PathParts = tuple[str, ...]

_WORD_FOR_FILE = re.compile(
    r"(?:^|[_. -])(?:file_?)?(?:path|file|name)s?$|^(?:path|file)s?[_. -]", re.I
)
_GENERIC_WORD = re.compile(r"pic(?:ture)?s?|photos?|obs(?:ervations?)?|states?", re.I)
_SAMPLED_CELLS = 256


def image_names(table: Table) -> Iterator[tuple[str, list[str]]]:
    """Each column whose first cell that is not empty names an image file, with its cells."""
    for key, array in table.steps.arrays.items():
        is_text = array.dtype.kind in "OU" and array.shape == (table.length,)
        if is_text and not isinstance(array, BadArray):
            first = next(filter(len, array[:_SAMPLED_CELLS].tolist()), None)
            if isinstance(first, str) and first.strip().lower().endswith(IMAGE_SUFFIXES):
                yield key, array[:].tolist()


class ImageFinder:
    """Finds the images that cells name. A cell may start with another machine's folders."""

    def __init__(self, media: Iterable[File], file_sets: Collection[FileSet]) -> None:
        self._folders: dict[PathParts, dict[str, File]] = defaultdict(dict)
        for file in media:
            self._folders[file.path.parent.parts][file.path.name] = file
        self._by_last_name: dict[str, list[PathParts]] = defaultdict(list)
        for folder in self._folders:
            self._by_last_name[folder[-1]].append(folder)
        self._table_folders = {_folder_of(file_set) for file_set in file_sets}

    def camera(self, file_set: FileSet, key: str, cells: Collection[str]) -> TableCamera:
        """The camera of the column `key`. It has only those of the named images that exist."""
        by_folder: dict[PathParts, dict[str, str]] = defaultdict(dict)
        for cell in sorted(filter(str.strip, cells)):
            *folder, name = re.split(r"[/\\]+", cell.strip())
            by_folder[tuple(part for part in folder if part not in (".", ".."))][cell] = name
        found: dict[str, File] = {}
        for written, names in by_folder.items():
            files = self._folder(file_set, key, written, set(names.values()))
            found |= {cell: files[name] for cell, name in names.items() if name in files}
        name = _camera_name_of(key, next(iter(by_folder)))
        return TableCamera(
            place_of(file_set), tuple(found.values()), name=name, column=key, cells=(*found,)
        )

    def _folder(
        self, file_set: FileSet, key: str, written: PathParts, names: set[str]
    ) -> Mapping[str, File]:
        """The files of the folder that the cells call `written`, which must hold some of `names`.

        That is `written` as seen from the table, if it is there. Otherwise it is the folder whose
        path ends most like it, and among equals the nearest to the table.
        """
        home = _folder_of(file_set)
        if not self._folders.get(home + written, {}).keys().isdisjoint(names):
            return self._folders[home + written]
        is_absolute = bool(written) and (not written[0] or written[0].endswith(":"))
        alike = self._by_last_name.get(written[-1], []) if written else list(self._folders)
        words = {*re.split("[_. /-]", key), key, stem_path(file_set[0]).name}
        ranks = {
            folder: (
                _common_start(folder[::-1], written[::-1]),
                common,
                len(words & {*folder[common:]}),
            )
            for folder in (*alike, *[home] * is_absolute)
            if not self._folders.get(folder, {}).keys().isdisjoint(names)
            and not self._is_of_another_table(
                folder, written, common := _common_start(folder, home)
            )
        }
        best = [folder for folder, rank in ranks.items() if rank == max(ranks.values())]
        if len(best) > 1:
            first, second = (PurePosixPath(*folder) for folder in best[:2])
            raise SourceError(
                f"{place_of(file_set)}, {key}: both {first} and {second} hold the images that it "
                "names. Write the folder into the cells, or use -o cameras=none."
            )
        return self._folders[best[0]] if best else {}

    def _is_of_another_table(self, folder: PathParts, written: PathParts, common: int) -> bool:
        """Whether a folder lies beside another table, or is `ep2/top` where the cells say
        `ep1/top`."""
        if any(
            folder[:depth] in self._table_folders for depth in range(common + 1, len(folder) + 1)
        ):
            return True
        pairs = zip(reversed(folder[common:]), reversed(written), strict=False)
        found, named = next((pair for pair in pairs if pair[0] != pair[1]), ("", "/"))
        return without_numbers(found) == without_numbers(named)


def _folder_of(file_set: FileSet) -> PathParts:
    return (place_of(file_set) if file_set[1:] else file_set[0].path.parent).parts


def _common_start(left: Sequence[str], right: Sequence[str]) -> int:
    """The number of leading parts that two paths share."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(left, right, strict=False))))


def _camera_name_of(key: str, folder: PathParts) -> str:
    """`wrist` for the column `wrist_path`. A column called just `image` takes the name of its
    images' folder."""
    parts = _WORD_FOR_FILE.sub("", key).split("/")
    name = camera_name("/".join(part for part in parts if not _GENERIC_WORD.fullmatch(part)))
    # A numbered folder is most often an episode's, and a camera has one name in all of them.
    return (
        camera_name(folder[-1])
        if name == "image" and folder and not numbers_in(folder[-1])
        else name
    )
