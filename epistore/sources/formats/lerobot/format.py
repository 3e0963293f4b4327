"""Finding LeRobot datasets."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.formats.lerobot.metadata import Metadata, info_above, is_info
from epistore.sources.formats.lerobot.planning import Planner
from epistore.sources.source import Format, Request, Unit

_FOLDERS = ("meta", "meta_data", "data", "videos", "images")


@dataclass(frozen=True)
class LeRobot(Format):
    name = "lerobot"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        roots = {info.path.parent.parent for info in _datasets(listing, listing)}
        return [file for file in listing if roots and _belongs(file, roots)]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        units = []
        for info, named in _datasets(files, listing).items():
            if named is not None:
                request.note("only the data files that were named are read, not the whole dataset")
            units += Planner(Metadata(info, listing), named, request).units()
        request.note("the statistics and the names of dimensions in meta are left out")
        return units


def _datasets(files: Iterable[File], listing: Listing) -> dict[File, set[File] | None]:
    """Each dataset's `info.json`, with the data files that were named if it was not itself."""
    whole = []
    named: dict[File, set[File]] = defaultdict(set)
    info_for = cache(lambda folder: info_above(folder, listing))
    for file in files:
        if is_info(file, listing):
            whole.append(file)
        elif _is_data(file) and (info := info_for(file.path.parent)) is not None:
            named[info].add(file)
    return dict.fromkeys(whole) | {info: some for info, some in named.items() if info not in whole}


def _is_data(file: File) -> bool:
    return file.suffix == ".parquet" and "data" in file.path.parts[-4:-1]


def _belongs(file: File, roots: set[PurePosixPath]) -> bool:
    for folder in file.path.parents:
        if folder in roots:
            top = file.path.relative_to(folder).parts[0]
            return top.lower() in _FOLDERS or file.suffix in (".parquet", ".mp4")
    return False
