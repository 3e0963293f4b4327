"""Logs of driving: DonkeyCar's tubs, and the driving log of Udacity's simulator."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import ClassVar

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import ColumnTest, SourceArray
from epistore.sources.containers.json_lines import parse_json, read_json
from epistore.sources.containers.lines import lines_of
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.files import FileSet, load
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.plain_group import PlainGroup
from epistore.sources.source import Note

_PAUSE_MS = 1000  # both record 15 to 20 steps a second
_PAUSES = "an episode ends where the recording paused for over a second, or began anew"

_RECORDS = re.compile(r"catalog_[0-9]+\.catalog|record_([0-9]+)\.json")
_ABOUT_RECORDS = ("manifest.json", "meta.json", "exclude.json")
_NEEDED = ("_timestamp_ms", "milliseconds", "_session_id", "user/mode")

_LOG_COLUMNS = ("center", "left", "right", "steering", "throttle", "brake", "speed")
_LOG_START = re.compile(rb"\W*center, *left, *right,|.*[/\\]center_[0-9_]+\.jpg,")
_IMAGE_TIME = re.compile(r"([0-9]{4})_(..)_(..)_(..)_(..)_(..)_([0-9]{3})\.jpg$")


@dataclass(frozen=True)
class DonkeyCar(TableFormat):
    """A tub is a folder of catalogs with a record on each line, or of one file for each record."""

    name: ClassVar[str] = "donkeycar"
    mask_key = "valid"

    actions: tuple[str, ...] = ("user/angle", "user/throttle")

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        found = [f for f in listing if f.name in _ABOUT_RECORDS or _RECORDS.fullmatch(f.name)]
        tubs = {
            file.path.parent
            for file in found
            if file.suffix == ".catalog"
            or (file.name == "meta.json" and b'"inputs"' in file.head(2**12))
        }
        tubs &= {file.path.parent for file in found if file.name not in _ABOUT_RECORDS}
        return [file for file in found if file.path.parent in tubs]

    def file_sets(self, files: Sequence[File]) -> list[FileSet]:
        tubs: dict[PurePosixPath, list[File]] = defaultdict(list)
        for file in files:
            tubs[file.path.parent].append(file)
        return list(map(tuple, tubs.values()))

    def unit_name(self, file_set: FileSet) -> str:
        return str(
            file_set[0].path.parent
        )  # a tub that has grown must not be appended a second time

    def load(
        self, files: Sequence[File], scratch: Scratch, note: Note, is_dropped: ColumnTest
    ) -> PlainGroup:
        from epistore.sources.containers.arrow_tables import table_arrays

        tub, by_name = str(files[0].path.parent), {file.name: file for file in files}
        if any(file.suffix == ".catalog" for file in files):
            records, erased = _catalogs(tub, by_name)
            numbers = None
        else:
            numbered = {int(n[1]): f for f in files if (n := _RECORDS.fullmatch(f.name))}
            numbers = np.array(sorted(numbered))
            records = [numbered[number] for number in numbers]
            erased = read_json(by_name["exclude.json"]) if "exclude.json" in by_name else []
        arrays = table_arrays(records, tub, scratch, lambda k: k not in _NEEDED and is_dropped(k))
        if numbers is None:
            numbers = np.arange(next((array.shape[0] for array in arrays.values()), 0))
        starts = np.diff(numbers, prepend=-2) != 1  # an old tub's erased records are gone
        for key in {"_timestamp_ms", "milliseconds"} & arrays.keys():
            starts |= _follows_pause(arrays[key][:])
        if "_session_id" in arrays:
            sessions = arrays["_session_id"][:]
            starts[1:] |= sessions[1:] != sessions[:-1]
        note(_PAUSES)
        if (is_erased := np.isin(numbers, erased)).any():
            note("records that were erased in DonkeyCar are masked")
        modes = arrays["user/mode"][:] if "user/mode" in arrays else np.full(len(numbers), "")
        is_piloted = np.isin(modes, ("local", "local_angle")) & (self.actions == DonkeyCar.actions)
        if is_piloted.any():
            note("steps that the autopilot drove are masked, unless you name other -o actions=")
        # An old tub writes null for an input that never had a value.
        arrays = {key: array for key, array in arrays.items() if not _is_all_nan(array)}
        return PlainGroup(
            tub, arrays | {"episode_starts": starts, "valid": ~(is_erased | is_piloted)}
        )


@dataclass(frozen=True)
class Udacity(TableFormat):
    """The log of Udacity's simulator, which writes no header and appends each recording to the same
    file."""

    name: ClassVar[str] = "udacity"

    actions: tuple[str, ...] = ("steering", "throttle", "brake")
    observations: tuple[str, ...] = ("speed",)

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return [file for file in cls.assume(listing) if _LOG_START.match(file.head(2**12))]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [f for f in listing if f.name.startswith("driving_log") and f.suffix == ".csv"]

    def load(
        self, files: Sequence[File], scratch: Scratch, note: Note, is_dropped: ColumnTest
    ) -> PlainGroup:
        columns = load(files, scratch, lambda key: False, self).arrays()
        if len(columns) != len(_LOG_COLUMNS):
            raise SourceError(
                f"{files[0]}: it has {len(columns)} columns, and the simulator writes 7. If its "
                "numbers have decimal commas, make them points; or else use --format table."
            )
        arrays = dict(zip(_LOG_COLUMNS, columns.values(), strict=True))
        names = (_IMAGE_TIME.search(str(name)) for name in arrays["center"][:])
        times = [name.expand(r"\1-\2-\3T\4:\5:\6.\7") if name else "NaT" for name in names]
        starts = _follows_pause(np.array(times, "datetime64[ms]").astype(np.int64))
        note(_PAUSES)
        return PlainGroup(str(files[0]), arrays | {"episode_starts": starts})


def _catalogs(tub: str, files: dict[str, File]) -> tuple[list[File], list[int]]:
    """The catalogs and the numbers of the erased records, which the manifest's last line has."""
    if (manifest := files.get("manifest.json")) is None:
        raise SourceError(f"{tub}: manifest.json is missing. Name the tub's whole folder.")
    lines = [
        parse_json(line.data, f"{manifest}, line {line.number}") for line in lines_of(manifest)
    ]
    match lines:
        case [*_, {"paths": list(names), "deleted_indexes": list(erased)}]:
            if missing := [name for name in names if name not in files]:
                raise SourceError(f"{tub}: it lacks {some_of(missing)}. Fetch the tub again.")
            return [files[name] for name in names], erased
    raise SourceError(f"{manifest}: its last line does not list the catalogs. Fetch it again.")


def _is_all_nan(array: SourceArray) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array[:]).all())


def _follows_pause(milliseconds: Array) -> Array:
    gaps = np.diff(milliseconds)
    return np.concatenate([[True], (gaps < 0) | (gaps > _PAUSE_MS)])[: len(milliseconds)]
