"""Finding Minari datasets, and the episodes in them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, ClassVar

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import Hdf5Group
from epistore.sources.containers.json_lines import read_json
from epistore.sources.conventions.hdf5_episodes import ReadEpisode, episode_units
from epistore.sources.conventions.hdf5_format import outline_of, units_of
from epistore.sources.conventions.units import Unreadable
from epistore.sources.formats.minari.episode import make_episode
from epistore.sources.formats.minari.metadata import MinariMetadata
from epistore.sources.source import Format, Request, SourceEpisode, Unit

_METADATA = "metadata.json"
_HDF5 = "main_data.hdf5"
_PART = re.compile(r"part-[0-9]+\.(arrow|parquet)")
# Image spaces spell out their bounds, so the keys that identify Minari can come megabytes in.
_METADATA_HEAD_BYTES = 2**24


@dataclass(frozen=True)
class Minari(Format):
    name: ClassVar[str] = "minari"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        folders = _by_folder(list(listing))
        found = {
            f for folder, fs in folders.items() if _is_dataset(folder, fs, listing) for f in fs
        }
        return [f for f in listing if f in found or (found and f.name == f"namespace_{_METADATA}")]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        request.note(
            "of the dataset's metadata, only dataset_id, env_id and any rate go to the attrs"
        )
        units: list[Unit] = []
        for folder, named in _by_folder(files).items():
            try:
                units += _plan_dataset(folder, named, listing, request)
            except SourceError as error:
                units.append(Unreadable.of(f"{folder}, unreadable", error, request))
        return units


def _by_folder(files: list[File]) -> dict[PurePosixPath, list[File]]:
    """The files that are named like Minari's, by the folder that would be their dataset's."""
    folders = defaultdict(list)
    for file in files:
        in_episode = file.path.parent.name.isdecimal()
        if file.name == _HDF5 or (file.name == _METADATA and not in_episode):
            folders[file.path.parent].append(file)
        elif in_episode and (file.name == _METADATA or _PART.fullmatch(file.name)):
            folders[file.path.parent.parent].append(file)
    return folders


def _is_dataset(folder: PurePosixPath, files: list[File], listing: Listing) -> bool:
    if _has_keys(listing.find(folder / _METADATA), "data_format", "total_episodes"):
        return True
    if (main := listing.find(folder / _HDF5)) is not None:
        outline = outline_of(main)
        return outline is None or "episode_#" in outline
    part = next((file for file in files if _PART.fullmatch(file.name)), None)
    beside = part and listing.find(part.path.with_name(_METADATA))
    return _has_keys(beside, "id", "total_steps")


def _has_keys(file: File | None, *keys: str) -> bool:
    head = file.head(_METADATA_HEAD_BYTES) if file else b""
    return all(f'"{key}"'.encode() in head for key in keys)


def _plan_dataset(
    folder: PurePosixPath, named: list[File], listing: Listing, request: Request
) -> list[Unit]:
    described, main = listing.find(folder / _METADATA), listing.find(folder / _HDF5)
    if main is not None:
        return units_of(main, partial(_plan_hdf5, described, request), listing, request)
    if described is None:
        raise SourceError(f"{folder / _METADATA}: it is missing. Fetch the whole dataset.")
    values = read_json(described)
    metadata = MinariMetadata.parse(values, described)
    if values.get("data_format") == "hdf5":
        raise SourceError(f"{folder / _HDF5}: it is missing. Fetch the whole dataset.")
    is_whole = described in named
    episodes = defaultdict(list)
    for file in _by_folder(listing.below(folder))[folder] if is_whole else named:
        if _PART.fullmatch(file.name):
            episodes[file.path.parent].append(file)
    if is_whole:
        _check_count(folder, len(episodes), metadata, request)
    return [
        _ArrowEpisode(
            name=str(parts[0]),
            files=(*parts, *filter(None, [listing.find(episode / _METADATA)])),
            metadata_files=(described,),
            size=sum(part.size for part in parts),
            episodes=1,
            metadata=metadata,
        )
        for episode, parts in episodes.items()
    ]


def _plan_hdf5(described: File | None, request: Request, root: Hdf5Group) -> list[Unit]:
    # Up to 0.4.3 the metadata is attributes of the root.
    values = root.attrs() if described is None else read_json(described)
    metadata = MinariMetadata.parse(values, described or root.file)
    names = [name for name in root.names() if re.fullmatch(r"episode_[0-9]+", name)]
    _check_count(root.file, len(names), metadata, request)
    return episode_units(
        root,
        {f"from {name}": name for name in names},
        root.file.size // max(1, len(names)),
        partial(_hdf5_reader, metadata),
        metadata_files=(described,) if described else (),
    )


def _check_count(place: object, found: int, metadata: MinariMetadata, request: Request) -> None:
    if metadata.episodes in (None, found):
        return
    message = f"{place}: the metadata counts {metadata.episodes} episodes, and {found} are there"
    if found < (metadata.episodes or 0) and not request.skip_bad:
        raise SourceError(f"{message}. Fetch the rest, or take these with --skip-bad.")
    request.note(message)


def _hdf5_reader(metadata: MinariMetadata, root: Hdf5Group, request: Request) -> ReadEpisode:
    def episode(name: str) -> SourceEpisode:
        group = root.group(name)
        columns = {
            re.sub(r"(?<=/)_index_(?=[0-9]+(/|$))", "", path): column
            for path, column in group.arrays().items()
        }
        return make_episode(group.place, columns, _nested(group.attrs()), metadata, request)

    return episode


@dataclass(frozen=True, kw_only=True)
class _ArrowEpisode(Unit):
    metadata: MinariMetadata

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        from epistore.sources.formats.minari.arrow_episode import read_arrays

        parts = [file for file in self.files if file.name != _METADATA]
        attrs = read_json(self.files[-1]) if len(parts) < len(self.files) else {}
        arrays = read_arrays(parts, self.metadata, request)
        episode = make_episode(self.name, arrays, attrs, self.metadata, request)
        steps = next(map(len, episode.fields.values()), None)
        if steps is not None and attrs.get("total_steps") not in (None, steps):
            raise SourceError(
                f"{self.name}: it has {steps} steps, but its {_METADATA} counts "
                f"{attrs['total_steps']}. Fetch it again, or go on without it with --skip-bad."
            )
        yield episode


def _nested(attrs: dict[str, Any]) -> dict[str, Any]:
    """Attributes such as HDF5's `options/a/b` as the nested dicts that the other storages have."""
    tree: dict[str, Any] = {}
    for path, value in attrs.items():
        *groups, name = path.split("/")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[name] = value
    return tree
