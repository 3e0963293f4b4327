"""Which files hold the data, and of which split: from `dataset_info.json`, or their names."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.json_lines import read_json

_COMPRESSED = r"(?:\.(?:gz|gzip|zlib|zz|z))?"
_NUMBERED = r"-(?P<index>[0-9]{1,9})(?:-of-(?P<total>[0-9]{1,9}))?"
_TFRECORD = re.compile(rf"\.tfrec(?:ords?)?{_COMPRESSED}(?:{_NUMBERED})?{_COMPRESSED}$", re.I)
_DEFAULT_NAME = re.compile(rf"\w+-(?P<split>[\w-]+)\.tfrecord{_NUMBERED}{_COMPRESSED}", re.I)
_OTHER_CONTAINER = re.compile(rf"\.(riegeli|array_record|parquet){_NUMBERED}$")
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class _Split(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[int] = []
    filepath_template: str = _DEFAULT_TEMPLATE


class DatasetInfo(msgspec.Struct, rename="camel"):
    """What `dataset_info.json` says. Without that file, the defaults."""

    name: str = ""
    file_format: str = "tfrecord"
    splits: list[_Split] = []


@dataclass(frozen=True)
class TfdsShard:
    """A TFRecord file of a dataset. TFDS calls it a shard, and so do the messages."""

    file: File
    split: str | None = None
    total: int | None = None
    """How many files the whole split has."""
    episodes: int | None = None
    """How many episodes `dataset_info.json` says that it has."""


def is_data_name(file: File) -> bool:
    return _TFRECORD.search(file.name) is not None


def other_container(file: File) -> str | None:
    """The file format of a TFDS data file that is not a TFRecord file."""
    found = _OTHER_CONTAINER.search(file.name)
    return found and found[1]


def read_info(file: File) -> DatasetInfo:
    try:
        return msgspec.convert(read_json(file), DatasetInfo, strict=False)
    except msgspec.ValidationError as error:
        raise SourceError(
            f"{file}: not what TFDS writes ({error}). Fetch it again, or move it away."
        ) from None


def by_template(file: File, folder: PurePosixPath, info: DatasetInfo) -> TfdsShard | None:
    """What is known of a file whose path follows one of the splits' templates."""
    for split in info.splits:
        if found := _pattern(info, split).fullmatch(str(file.path.relative_to(folder))):
            lengths, index = split.shard_lengths, int(found.groupdict().get("index", 0))
            total = int(found.groupdict().get("total", len(lengths)))
            episodes = lengths[index] if index < total == len(lengths) else None
            return TfdsShard(file, split.name, total or None, episodes)
    return None


def by_name(file: File) -> TfdsShard:
    """What is known of a file from its name alone, if that is TFDS's default."""
    if found := _DEFAULT_NAME.fullmatch(file.path.name):
        split = found["split"].lower() if file.path.name.isupper() else found["split"]
        return TfdsShard(file, split, int(found["total"] or 0) or None)
    return TfdsShard(file)


def _pattern(info: DatasetInfo, split: _Split) -> re.Pattern[str]:
    index, total = "(?P<index>[0-9]{1,9})", "(?P<total>[0-9]{1,9})"
    variables = {
        "{DATASET}": re.escape(info.name),
        "{SPLIT}": re.escape(split.name),
        "{FILEFORMAT}": "tfrecord",
        "{SHARD_INDEX}": index,
        "{NUM_SHARDS}": total,
        "{SHARD_X_OF_Y}": f"{index}-of-{total}",
    }
    pieces = re.split(r"(\{[A-Z_]+\})", split.filepath_template)
    return re.compile("".join(variables.get(p, re.escape(p)) for p in pieces) + _COMPRESSED, re.I)
