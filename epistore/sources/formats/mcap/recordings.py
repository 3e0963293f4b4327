"""Which files make up one recording."""

from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

import msgspec

from epistore.core.errors import SourceError
from epistore.core.extras import require
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.formats.mcap.records import MAGIC
from epistore.sources.source import Note

METADATA = "metadata.yaml"
_BAG_SIGN = b"rosbag2_bagfile_information"


class McapRecording(NamedTuple):
    name: str
    files: tuple[File, ...]
    metadata: tuple[File, ...] = ()
    fault: str = ""


class _Bag(msgspec.Struct):
    relative_file_paths: list[str]


class _BagMetadata(msgspec.Struct):
    rosbag2_bagfile_information: _Bag


def is_bag_metadata(file: File) -> bool:
    return file.name == METADATA and _BAG_SIGN in file.head(4096)


def recordings(
    files: list[File], listing: Listing, episodes: str | None, note: Note
) -> list[McapRecording]:
    folders: dict[PurePosixPath, list[File]] = defaultdict(list)
    for file in files:
        folders[file.path.parent].append(file)
    found = []
    for folder, inside in folders.items():
        metadata = listing.find(folder / METADATA)
        if episodes is None and metadata is not None and is_bag_metadata(metadata):
            bag, inside = _bag(metadata, inside, listing)
            found += [bag] if bag.files else []
            note("the files that a metadata.yaml lists are one episode")
        elif episodes == "folder" or (episodes is None and _is_split(folder, inside)):
            found.append(McapRecording(str(folder), tuple(inside)))
            inside = []
            note("the files of a folder are one episode. -o episodes=file makes one of each")
        if len(inside) > 1 and episodes is None:
            note("each file is an episode. -o episodes=folder joins the files of a folder")
        found += [McapRecording(str(file), (file,)) for file in inside]
    return found


def _bag(metadata: File, inside: list[File], listing: Listing) -> tuple[McapRecording, list[File]]:
    """The recording that a `metadata.yaml` describes, and the folder's other files."""
    require("yaml", "mcap", metadata)
    folder = str(metadata.path.parent)
    try:
        bag = msgspec.yaml.decode(metadata.read(), type=_BagMetadata).rosbag2_bagfile_information
    except (msgspec.DecodeError, RecursionError) as error:
        raise SourceError(
            f"{metadata}: it is damaged ({' '.join(str(error).split())}). Mend it with "
            "`ros2 bag reindex`, or pass it over with -o episodes=folder."
        ) from error
    # A compressed file may have been unpacked since.
    names = [_plain(PurePosixPath(path).name) for path in bag.relative_file_paths]
    by_name = {_plain(file.path.name): file for file in reversed(inside)}
    files = tuple(by_name[name] for name in dict.fromkeys(names) if name in by_name)
    fault = ""
    if metadata in listing.files and (missing := [name for name in names if name not in by_name]):
        fault = (
            f"{metadata}: it lists {missing[0]}, which is missing. Fetch that, or take the files "
            "that are there with -o episodes=folder."
        )
    rest = [file for file in inside if _plain(file.path.name) not in names]
    return McapRecording(folder, files, (metadata,), fault), rest


def _plain(name: str) -> str:
    return name.removesuffix(".zstd")


def _is_split(folder: PurePosixPath, files: list[File]) -> bool:
    """Whether ROS 2 wrote these files as one recording, though there is no `metadata.yaml`. A
    recorder that is killed writes none."""
    names = [f"{folder.name}_{number}.mcap" for number in range(len(files))]
    if len(files) < 2 or [file.path.name for file in files] != names:
        return False
    header = files[0].head(64)  # with the profile, and the library that wrote it
    return b"ros2" in header and (b"libmcap" in header or _is_cut(files[-1]))


def _is_cut(file: File) -> bool:
    with file.open() as stream:
        stream.seek(max(0, file.size - len(MAGIC)))
        return stream.read() != MAGIC
