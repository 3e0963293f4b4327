"""What the `meta` folder says of a dataset. All of it but `info.json` may be absent."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from epistore.core.errors import SourceError
from epistore.core.lerobot_keys import TOOLS
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrow import open_parquet, python_values
from epistore.sources.containers.json_lines import parse_line, read_json
from epistore.sources.containers.lines import lines_of
from epistore.sources.formats.lerobot.paths import (
    DATA_TEMPLATES,
    VIDEO_TEMPLATES,
    PathTemplate,
    PathValues,
)
from epistore.sources.source import Request

Row = dict[str, Any]

_RANGE = re.compile(r"\s*([0-9]*)\s*:\s*([0-9]*)\s*")
_BOOKKEEPING = re.compile(r"length|dataset_(from|to)_index|(data|videos|meta|stats)(/.*)?")
_TEXT_COLUMNS = ("task", "subtask", "__index_level_0__")


class Feature(msgspec.Struct, frozen=True):
    dtype: str = ""
    shape: Any = None
    names: Any = None
    info: Row | None = None
    video_info: Row | None = None

    @property
    def sides(self) -> tuple[int, ...]:
        sides = self.shape if isinstance(self.shape, list) else []
        return tuple(int(side) for side in sides if isinstance(side, int | float))

    @property
    def settings(self) -> Row:
        """`info` and `video_info` as one dict, without the prefix "video." and without nulls."""
        given = {**(self.video_info or {}), **(self.info or {})}
        return {key.removeprefix("video."): v for key, v in given.items() if v is not None}

    @property
    def dimensions(self) -> tuple[str, ...]:
        """What `names` calls the entries of the last axis. Empty where it names the axes."""
        if isinstance(self.names, dict) and all(type(at) is int for at in self.names.values()):
            by_position = {at: name for name, at in self.names.items()}
            names = [by_position.get(at) for at in range(len(self.names))]
        else:
            names = list(_leaves(self.names))
        is_of_axes = len(names) == len(self.sides) > 1
        is_text = all(isinstance(name, str) for name in names)
        return tuple(map(str, names)) if is_text and not is_of_axes else ()


class InfoJson(msgspec.Struct, frozen=True):
    codebase_version: str | float = ""
    features: dict[str, Feature] = {}
    fps: int | float | None = None
    robot_type: Any = None
    total_episodes: float | None = None
    chunks_size: float | None = None
    splits: Row | None = None
    data_path: str | None = None
    video_path: str | None = None
    storage_format: str | None = None
    tools: Any = None


class LeRobotMetadata:
    def __init__(self, file: File, listing: Listing, request: Request) -> None:
        self.file = file
        self.files_read = [file]
        self._request = request
        root = file.path.parent.parent
        self.place = str(file).rsplit("/", 2)[0]
        self.info = info = _read_info(file)
        self.files = {str(f.path.relative_to(root)): f for f in listing.below(root)}
        order = slice(None, None, -1 if _major_version(info) == "3" else 1)
        self.data = PathTemplate.fitting(info.data_path, DATA_TEMPLATES[order], self.files, file)
        self.videos = PathTemplate.fitting(
            info.video_path, VIDEO_TEMPLATES[order], self.files, file
        )
        self.episodes = {
            _whole_number(row, "episode_index", place): _without_nan(row)
            for place, row in self._rows("episodes")
        }
        self.texts = {kind: self._texts(kind) for kind in ("task", "subtask")}

    def address(self, episode: int, camera: str = "") -> PathValues:
        """Where an episode's rows or video should be. If the table does not say, in file 0."""
        if (self.videos if camera else self.data).is_per_episode:
            chunk = episode // max(1, int(self.info.chunks_size or 1000))
            return PathValues(episode=episode, chunk=chunk, camera=camera)
        row, prefix = self.episodes.get(episode, {}), f"videos/{camera}" if camera else "data"
        chunk, file = (int(row.get(f"{prefix}/{n}_index") or 0) for n in ("chunk", "file"))
        return PathValues(chunk=chunk, file=file, camera=camera)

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

    def attrs(self, episode: int) -> Row:
        row = self.episodes.get(episode, {})
        own = {key: value for key, value in row.items() if not _BOOKKEEPING.fullmatch(key)}
        attrs = {"fps": self.info.fps, "robot_type": self.info.robot_type, **own}
        attrs[TOOLS] = self.info.tools or None
        attrs["episode_index"] = episode
        return {  # an ingest sets "source" and "splits" itself
            f"extra/{key}" if key in ("source", "splits") else key: value
            for key, value in attrs.items()
            if value is not None
        }

    def _texts(self, kind: str) -> dict[int, str]:
        texts = {}
        for position, (place, row) in enumerate(self._rows(f"{kind}s")):
            key = f"{kind}_index"
            index = _whole_number(row, key, place) if key in row else position
            found = (row.get(column) for column in _TEXT_COLUMNS)
            if (text := next((each for each in found if isinstance(each, str)), None)) is not None:
                texts[index] = text
        return texts

    def _rows(self, table: str) -> Iterator[tuple[str, Row]]:
        """The rows of a table with their places. In v3 it is Parquet, and before that JSON."""
        tables = self.matching(rf"meta/{table}(/.+)?\.parquet")
        for file in tables:
            with open_parquet(file) as parquet:
                names = [n for n in parquet.schema_arrow.names if not n.startswith("stats/")]
                columns = map(python_values, parquet.read(names, use_threads=False).columns)
                for number, values in enumerate(zip(*columns, strict=True)):
                    yield f"{file}, row {number}", dict(zip(names, values, strict=True))
        for file in [] if tables else self.matching(rf"meta/{table}\.jsonl"):
            for line in lines_of(file):
                try:
                    yield f"{file}, line {line.number}", parse_line(file, line)
                except SourceError:
                    if not self._request.skip_bad:
                        raise
                    self._request.note(f"{file}, line {line.number} is damaged, and is left out")
                    if table != "episodes":  # the texts after it keep their positions
                        yield str(file), {}

    def matching(self, pattern: str) -> list[File]:
        """The files whose paths match a regex. They are added to `files_read`."""
        files = [file for name, file in self.files.items() if re.fullmatch(pattern, name, re.I)]
        self.files_read += files
        return files


def _read_info(file: File) -> InfoJson:
    try:
        info = msgspec.convert(read_json(file), InfoJson, strict=False)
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


def _leaves(names: Any) -> Iterator[Any]:
    """The names in a feature's `names`, which writers wrap as in `{"motors": [...]}` and `[[...]]`,
    or put in groups."""
    if isinstance(names, dict | list):
        for group in names.values() if isinstance(names, dict) else names:
            yield from _leaves(group)
    else:
        yield names


def _major_version(info: InfoJson) -> str:
    return str(info.codebase_version).lstrip("vV").split(".")[0]


def _without_nan(row: Row) -> Row:
    """The row without its NaNs, which pandas writes for a number that it does not have."""
    return {k: v for k, v in row.items() if not isinstance(v, float) or math.isfinite(v)}


def _whole_number(row: Row, key: str, place: str) -> int:
    value = row.get(key)
    if not isinstance(value, int | float) or not float(value).is_integer():
        raise SourceError(f"{place}: {key} is {value!r}, not a whole number. Mend it.")
    return int(value)
