"""What the `meta` folder says of a dataset. All of it but `info.json` may be absent."""

import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import msgspec

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.json_lines import read_json, read_json_lines
from epistore.sources.formats.lerobot.paths import (
    DATA_TEMPLATES,
    VIDEO_TEMPLATES,
    Address,
    Template,
)

Record = dict[str, Any]

_RANGE = re.compile(r"\s*([0-9]*)\s*:\s*([0-9]*)\s*")
_BOOKKEEPING = re.compile(r"length|dataset_(from|to)_index|(data|videos|meta|stats)(/.*)?")
_TEXT_COLUMNS = ("task", "subtask", "__index_level_0__")


class Feature(msgspec.Struct, frozen=True):
    dtype: str = ""
    shape: Any = None
    info: Record | None = None
    video_info: Record | None = None


class _Info(msgspec.Struct, frozen=True):
    codebase_version: str | float = ""
    features: dict[str, Feature] = {}
    fps: int | float | None = None
    robot_type: Any = None
    total_episodes: float | None = None
    chunks_size: float | None = None
    splits: Record | None = None
    data_path: str | None = None
    video_path: str | None = None
    storage_format: str | None = None


class Metadata:
    def __init__(self, file: File, listing: Listing) -> None:
        self.file = file
        self.root = file.path.parent.parent
        self.place = str(file).rsplit("/", 2)[0]
        self.info = info = _read_info(file)
        self.files = {str(f.path.relative_to(self.root)): f for f in listing.below(self.root)}
        order = slice(None, None, -1 if _major_version(info) == "3" else 1)
        self.data = Template.fitting(info.data_path, DATA_TEMPLATES[order], self.files, file)
        self.videos = Template.fitting(info.video_path, VIDEO_TEMPLATES[order], self.files, file)
        self.episodes = {
            _whole_number(record, "episode_index", place): _without_gaps(record)
            for place, record in self._records("episodes")
        }
        self.texts = {kind: self._texts(kind) for kind in ("task", "subtask")}

    def address(self, episode: int, camera: str = "") -> Address:
        """Where an episode's rows or video should be. Tables of one file leave that unsaid."""
        if (self.videos if camera else self.data).is_per_episode:
            chunk = episode // max(1, int(self.info.chunks_size or 1000))
            return Address(episode=episode, chunk=chunk, camera=camera)
        record, prefix = self.episodes.get(episode, {}), f"videos/{camera}" if camera else "data"
        chunk, file = (int(record.get(f"{prefix}/{n}_index") or 0) for n in ("chunk", "file"))
        return Address(chunk=chunk, file=file, camera=camera)

    def length(self, episode: int) -> int | None:
        length = self.episodes.get(episode, {}).get("length")
        return int(length) if isinstance(length, int | float) else None

    def splits(self, episode: int) -> tuple[str, ...]:
        ranges = {name: _RANGE.fullmatch(str(r)) for name, r in (self.info.splits or {}).items()}
        return tuple(
            name
            for name, ends in ranges.items()
            if ends and int(ends[1] or 0) <= episode < int(ends[2] or episode + 1)
        )

    def attrs(self, episode: int) -> Record:
        record = self.episodes.get(episode, {})
        own = {key: value for key, value in record.items() if not _BOOKKEEPING.fullmatch(key)}
        attrs = {"fps": self.info.fps, "robot_type": self.info.robot_type, **own}
        attrs["episode_index"] = episode
        # These two names are the store's own.
        return {
            f"extra/{key}" if key in ("source", "splits") else key: value
            for key, value in attrs.items()
            if value is not None
        }

    def _texts(self, kind: str) -> dict[int, str]:
        texts = {}
        for row, (place, record) in enumerate(self._records(f"{kind}s")):
            key = f"{kind}_index"
            index = _whole_number(record, key, place) if key in record else row
            found = (record.get(column) for column in _TEXT_COLUMNS)
            if (text := next((each for each in found if isinstance(each, str)), None)) is not None:
                texts[index] = text
        return texts

    def _records(self, table: str) -> Iterator[tuple[str, Record]]:
        """The rows of a table with their places. In v3 it is Parquet, and before that JSON."""
        from epistore.sources.containers.arrow import open_parquet

        tables = self._matching(rf"meta/{table}(/.+)?\.parquet")
        for file in tables:
            with open_parquet(file) as parquet:
                names = [n for n in parquet.schema_arrow.names if not n.startswith("stats/")]
                records = parquet.read(names, use_threads=False).to_pylist()
            yield from ((f"{file}, row {row}", record) for row, record in enumerate(records))
        for file in [] if tables else self._matching(rf"meta/{table}\.jsonl"):
            yield from ((f"{file}, line {n}", record) for n, record in read_json_lines(file))

    def _matching(self, pattern: str) -> list[File]:
        return [file for name, file in self.files.items() if re.fullmatch(pattern, name, re.I)]


def info_above(path: PurePosixPath, listing: Listing) -> File | None:
    """The `info.json` of the dataset that a folder of data files lies in."""
    candidates = (listing.find(folder / "meta" / "info.json") for folder in path.parents[:3])
    return next((file for file in candidates if file and is_info(file, listing)), None)


def is_info(file: File, listing: Listing) -> bool:
    if file.name != "info.json" or file.path.parent.name.lower() not in ("meta", "meta_data"):
        return False
    # One that is damaged is known by its neighbours.
    return b'"codebase_version"' in file.head(2**20) or any(
        listing.find(file.path.with_name(name)) for name in ("tasks.jsonl", "tasks.parquet")
    )


def _read_info(file: File) -> _Info:
    try:
        info = msgspec.convert(read_json(file), _Info, strict=False)
    except msgspec.ValidationError as error:
        raise SourceError(f"{file}: not what LeRobot writes ({error}). Mend it.") from error
    if _major_version(info) not in ("2", "3", ""):
        raise SourceError(
            f"{file}: this is LeRobot {info.codebase_version}, and only v2.0 to v3.0 are read. "
            "Convert it with LeRobot's own scripts."
        )
    if "lance" in (info.storage_format or "").lower():
        raise SourceError(
            f"{file}: its storage_format is {info.storage_format!r}, and only Parquet is read. "
            "Use the dataset's Parquet edition."
        )
    return info


def _major_version(info: _Info) -> str:
    return str(info.codebase_version).lstrip("vV").split(".")[0]


def _without_gaps(record: Record) -> Record:
    """pandas writes NaN for a number that it does not have."""
    return {k: v for k, v in record.items() if not isinstance(v, float) or math.isfinite(v)}


def _whole_number(record: Record, key: str, place: str) -> int:
    value = record.get(key)
    if not isinstance(value, int | float) or not float(value).is_integer():
        raise SourceError(f"{place}: {key} is {value!r}, not a whole number. Mend it.")
    return int(value)
