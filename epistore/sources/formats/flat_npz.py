"""All steps of many episodes in one `.npz` file: OGBench, and IL-Datasets' teacher files.

What their rows mean is in `conventions/tables/recorders.py`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.npz import array_names, claim_npz_files, first_key
from epistore.sources.conventions.tables.files import FileSet
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.recorders import OBSERVATION_KEYS, is_ogbench

_VALIDATION = "-val"


@dataclass(frozen=True)
class FlatNpz(TableFormat):
    name: ClassVar[str] = "flat_npz"
    takes_cameras_by_default = False

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        if files := claim_npz_files(listing, _is_flat):
            return files
        # With no whole file to go by, one that is cut off still shows its first array's name.
        files = cls.assume(listing)
        if any(map(array_names, files)):
            return []
        return [file for file in files if first_key(file) in OBSERVATION_KEYS]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix == ".npz"]

    def file_sets(self, files: Sequence[File]) -> list[FileSet]:
        return [(file,) for file in sorted(files, key=_is_validation)]

    def splits_of(self, file: File, listing: Listing) -> tuple[str, ...]:
        if _is_validation(file):
            return ("val",)
        has_validation = listing.find(file.path.with_stem(file.path.stem + _VALIDATION))
        return ("train",) if has_validation or is_ogbench(array_names(file), file.name) else ()


def _is_flat(keys: Collection[str]) -> bool:
    needed = (OBSERVATION_KEYS, {"action", "actions"}, {"episode_starts", "terminals"})
    return not any(names.isdisjoint(keys) for names in needed)


def _is_validation(file: File) -> bool:
    return file.name.endswith(f"{_VALIDATION}.npz")
