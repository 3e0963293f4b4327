"""Finding LeRobot datasets. The other modules import pyarrow, so they are loaded only to plan."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import HDF5_SUFFIXES
from epistore.sources.source import Format, Request, Unit

_FOLDERS = ("meta", "meta_data", "data", "videos", "images")


@dataclass(frozen=True)
class LeRobot(Format):
    name = "lerobot"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        roots = {info.path.parent.parent for info in _datasets(listing, listing)}
        roots = {root for root in roots if not _is_leftover(root, listing)}
        return [file for file in listing if roots and _belongs(file, roots)]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        from epistore.sources.formats.lerobot.planning import LeRobotPlanner

        units = []
        for info, named in _datasets(files, listing).items():
            if named is not None:
                request.note("only the data files that were named are read, not the whole dataset")
            units += LeRobotPlanner(info, listing, named, request).units()
        request.note("the statistics in meta are left out")
        return units


def _datasets(files: Iterable[File], listing: Listing) -> dict[File, set[File] | None]:
    """Each dataset's `info.json`, with the data files that were named if it was not itself."""

    @cache
    def info_above(folder: PurePosixPath) -> File | None:
        candidates = (listing.find(each / "meta" / "info.json") for each in folder.parents[:3])
        return next((file for file in candidates if file and _is_info(file, listing)), None)

    whole = []
    named: dict[File, set[File]] = defaultdict(set)
    for file in files:
        is_data = file.suffix == ".parquet" and "data" in file.path.parts[-4:-1]
        if _is_info(file, listing):
            whole.append(file)
        elif is_data and (info := info_above(file.path.parent)):
            named[info].add(file)
    return dict.fromkeys(whole) | {info: some for info, some in named.items() if info not in whole}


def _is_info(file: File, listing: Listing) -> bool:
    if file.name != "info.json" or file.path.parent.name.lower() not in ("meta", "meta_data"):
        return False
    # A damaged info.json is recognised by the task table beside it.
    return b'"codebase_version"' in file.head(2**20) or any(
        listing.find(file.path.with_name(name)) for name in ("tasks.jsonl", "tasks.parquet")
    )


def _is_leftover(root: PurePosixPath, listing: Listing) -> bool:
    """Whether the steps are in HDF5 files, as some converters leave them, and in no table."""
    suffixes = {file.suffix for file in listing if file.address.startswith(f"{root}/")}
    return not suffixes.isdisjoint(HDF5_SUFFIXES) and suffixes.isdisjoint((".parquet", ".arrow"))


def _belongs(file: File, roots: set[PurePosixPath]) -> bool:
    for folder in file.path.parents:
        if folder in roots:
            top = file.path.relative_to(folder).parts[0]
            return top.lower() in _FOLDERS or file.suffix in (".parquet", ".mp4")
    return False
