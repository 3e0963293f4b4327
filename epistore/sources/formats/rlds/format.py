"""Finding a dataset's TFRecord files, and reading them in pieces."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath
from typing import ClassVar

from epistore.core.errors import EpisodeError, SourceError, UsageError, some_of
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.tfrecord import (
    compression_of,
    count_records,
    is_tfrecord,
    read_records,
)
from epistore.sources.formats.rlds import names
from epistore.sources.formats.rlds.episode import EpisodeDecoder
from epistore.sources.formats.rlds.example import Example
from epistore.sources.formats.rlds.features import STEPS, Leaf, read_features
from epistore.sources.formats.rlds.inference import complete, step_count
from epistore.sources.formats.rlds.names import DatasetInfo, TfdsShard
from epistore.sources.source import Format, Request, SourceEpisode, Unit

_FEATURES, _INFO = "features.json", "dataset_info.json"
_TFDS_WORDS = (b"tensorflow_datasets", b"featuresDict")

_PIECE_BYTES = 2**25
# There is no index, so each piece steps over the records before it. Few pieces keep that cheap.
_MAX_PIECES = 16
_SAMPLE_EPISODES = 4
_SAMPLE_BYTES = 2**25


@dataclass(frozen=True)
class Rlds(Format):
    name: ClassVar[str] = "rlds"

    shards: int | None = None
    """Take only the first so many files (TFDS's shards) of each split."""

    def __post_init__(self) -> None:
        if self.shards is not None and self.shards < 1:
            raise UsageError(f"shards cannot be {self.shards}. Give 1 or more, or leave it out.")

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        if len(listing.files) == 1 and _holds_episodes(listing.files[0]):
            return listing.files  # whatever it is called
        homes = {file.path.parent for file in listing if file.name in (_FEATURES, _INFO)}
        homes = {home for home in homes if _is_tfds_folder(home, listing)}
        return [
            file
            for file in listing
            if names.is_data_name(file)
            or names.other_container(file)
            or (file.name in (_FEATURES, _INFO) and file.path.parent in homes)
        ]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return list(filter(is_tfrecord, listing))

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        homes: dict[PurePosixPath, list[File]] = {}
        for file in files:
            homes.setdefault(_home(file, listing), []).append(file)
        found = [_TfdsDataset(home, own, listing) for home, own in homes.items()]
        datasets = [dataset for dataset in found if dataset.data_files]
        if not datasets:
            raise found[0].no_data()
        if empty := [dataset.home for dataset in found if not dataset.data_files]:
            request.note(
                f"these datasets have no TFRecord shards and are left out: {some_of(empty)}"
            )
        if len(datasets) > 1:
            request.note(f"several folders are joined: {some_of(d.home for d in datasets)}")
        return [unit for dataset in datasets for unit in dataset.units(self.shards, request)]


def _holds_episodes(file: File) -> bool:
    """Whether a file's records are RLDS episodes. Other files, such as TensorBoard's logs, are
    TFRecords too."""
    return is_tfrecord(file) and next(_samples([TfdsShard(file)]), None) is not None


def _is_tfds_folder(folder: PurePosixPath, listing: Listing) -> bool:
    features = listing.find(folder / _FEATURES)
    return features is not None and any(word in features.head(2**12) for word in _TFDS_WORDS)


def _home(file: File, listing: Listing) -> PurePosixPath:
    """The folder of a dataset's JSON files. A path template may put the data one level down."""
    folder = file.path.parent
    is_below = not listing.find(folder / _FEATURES) and _is_tfds_folder(folder.parent, listing)
    return folder.parent if is_below else folder


class _TfdsDataset:
    def __init__(self, home: PurePosixPath, files: list[File], listing: Listing) -> None:
        self.home = home
        self._features = listing.find(home / _FEATURES)
        self._info_file = listing.find(home / _INFO)
        self._info = names.read_info(self._info_file) if self._info_file else DatasetInfo()
        named = [file for file in files if file.name not in (_FEATURES, _INFO)]
        # A JSON file that is named alone stands for the dataset.
        candidates = named or [f for f in listing.below(home) if _home(f, listing) == home]
        data_files = (self._data_file(file, bool(named)) for file in candidates)
        self.data_files = list(filter(None, data_files))
        containers = filter(None, map(names.other_container, candidates))
        self._container = next(containers, self._info.file_format)

    def _data_file(self, file: File, is_named: bool) -> TfdsShard | None:
        if names.other_container(file):
            return None
        data = names.by_template(file, self.home, self._info)
        return data or (names.by_name(file) if is_named or names.is_data_name(file) else None)

    def no_data(self) -> SourceError:
        if self._container == "tfrecord":
            return SourceError(f"{self.home}: it has no TFRecord shards. Fetch at least one.")
        return SourceError(
            f"{self.home}: the dataset's file format is {self._container}, and only tfrecord is "
            "read. Convert it with `tfds convert_format --out_file_format=tfrecord`."
        )

    def units(self, limit: int | None, request: Request) -> Iterator["_ShardPiece"]:
        data_files = self._chosen(limit, request)
        wanted = [data for data in data_files if request.split in (None, data.split)]
        leaves = tuple(self._leaves(wanted, request))
        for data in data_files:
            file = data.file
            size = max(_PIECE_BYTES, -(-file.size // _MAX_PIECES))
            # From a server, stepping over a record would cost as much as reading it.
            is_seekable = file.size > size and file.is_on_disk and not compression_of(file)
            starts = range(0, file.size, size) if is_seekable else [0]
            for start, stop in zip(starts, [*starts[1:], None], strict=True):
                yield _ShardPiece(
                    name=f"{file}, from byte {start}" if start else str(file),
                    files=(file, self._features) if self._features else (file,),
                    metadata_files=(self._info_file,) if self._info_file else (),
                    size=(stop or file.size) - start,
                    splits=(data.split,) if data.split else (),
                    data=data,
                    leaves=leaves,
                    start=start,
                    stop=stop,
                )

    def _chosen(self, limit: int | None, request: Request) -> list[TfdsShard]:
        splits: dict[str | None, list[TfdsShard]] = {}
        for data in self.data_files:
            splits.setdefault(data.split, []).append(data)
        totals = {split.name: len(split.shard_lengths) for split in self._info.splits}
        totals |= {data.split: data.total for data in self.data_files if data.split and data.total}
        for split, total in totals.items():
            taken = len(splits.get(split, [])[:limit])
            if taken < total and request.split in (None, split):
                request.note(f"split {split!r}: {taken:,} of its {total:,} shards are taken")
            elif taken > total > 0:
                request.note(
                    f"split {split!r}: {taken:,} files for {total:,} shards; some may be copies"
                )
        chosen = {data for data_files in splits.values() for data in data_files[:limit]}
        return [data for data in self.data_files if data in chosen]

    def _leaves(self, data_files: list[TfdsShard], request: Request) -> list[Leaf]:
        declared = read_features(self._features) if self._features else []
        if declared and not any(leaf.is_per_step for leaf in declared):
            raise SourceError(
                f"{self._features}: not an RLDS dataset of episodes: it has no {STEPS} features, "
                f"only {some_of(leaf.key for leaf in declared)}. Read other TFRecords yourself, "
                "and pass the episodes to epistore.ingest."
            )
        return complete(
            declared, list(islice(_samples(data_files), _SAMPLE_EPISODES)), request.note
        )


def _samples(data_files: list[TfdsShard]) -> Iterator[Example]:
    """The first sound episodes that have steps. Damage is reported when its file is read."""
    size = 0
    for data in data_files:
        with suppress(SourceError, EpisodeError):
            for record in read_records(data.file):
                if record.payload and step_count(example := Example(record.payload)):
                    yield example
                    if (size := size + len(record.payload)) > _SAMPLE_BYTES:
                        return


@dataclass(frozen=True, kw_only=True)
class _ShardPiece(Unit):
    """The records of a file that begin within a range of bytes."""

    data: TfdsShard
    leaves: tuple[Leaf, ...]
    start: int
    stop: int | None

    def count(self, request: Request) -> int:
        return count_records(self.data.file, self.start, self.stop)

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        file, promised = self.data.file, self.data.episodes
        if promised and not file.size:
            raise SourceError(
                f"{file}: it is empty, and {_INFO} gives it {promised} episodes. Fetch it again, "
                "or go on without it with --skip-bad."
            )
        decoder = EpisodeDecoder(self.leaves, request)
        for number, payload, is_last in read_records(file, self.start, self.stop):
            place = f"{file}, record {number}"
            if is_last and promised not in (None, number + 1):
                request.note(f"{file} has {number + 1} episodes, and {_INFO} says {promised}")
            try:
                if payload is None:
                    raise EpisodeError(
                        "it fails its checksum. Fetch the file again, or leave the episode out "
                        "with --skip-bad."
                    )
                yield decoder.decode(payload, place)
            except EpisodeError as error:
                yield SourceError(f"{place}: {error}")
