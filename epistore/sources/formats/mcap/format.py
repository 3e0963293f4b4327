"""Finding MCAP recordings, and what all of them must agree on."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

from epistore.core.errors import SourceError, some_of
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.formats.mcap.decoding import CONVERT, MessageValues, decode
from epistore.sources.formats.mcap.episode import EpisodeBuilder
from epistore.sources.formats.mcap.images import is_camera, is_unnamed_bgr
from epistore.sources.formats.mcap.joints import published_order
from epistore.sources.formats.mcap.options import McapOptions, is_named
from epistore.sources.formats.mcap.recordings import McapRecording, is_bag_metadata, recordings
from epistore.sources.formats.mcap.records import MAGIC, Channel, McapFile
from epistore.sources.formats.mcap.topics import MessageSpool
from epistore.sources.formats.mcap.video import codec_of
from epistore.sources.source import Request, SourceEpisode, Unit

_OTHER_BAGS = {".bag": b"#ROSBAG V", ".db3": b"SQLite format 3"}
_PREVIEW_MESSAGES = 2000
_PREVIEW_BYTES = 2**26
_USUAL_VIDEO_RATIO = 100


@dataclass(frozen=True)
class Mcap(McapOptions):
    name: ClassVar[str] = "mcap"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        """Also claims other ROS bags, so that planning can say how to convert them."""
        found = [file for file in listing if _is_mcap(file) or _is_other_bag(file)]
        return found + list(filter(is_bag_metadata, listing)) if found else []

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.head(len(MAGIC)) == MAGIC]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        bags = list(filter(_is_other_bag, files))
        files = [file for file in files if not (file in bags or is_bag_metadata(file))]
        advice = f"Convert each with `{CONVERT}`, from the package rosbags"
        if not files:
            kind = "a ROS 1 bag" if bags[0].suffix == ".bag" else "a ROS 2 bag in SQLite"
            raise SourceError(f"{bags[0]}: it is {kind}, and only MCAP is read. {advice}.")
        if bags:
            request.note(f"bags that are not MCAP are not read: {some_of(bags)}. {advice}")
        found = recordings(files, listing, self.episodes, request.note)
        joints = self._joints_of_first(found)
        has_video = _has_camera(found[0].files[0], lambda _, values: codec_of(values))
        options = replace(self, joints=tuple(dict.fromkeys([*self.joints, *joints])))
        return [
            _RecordingUnit(
                name=each.name,
                files=each.files,
                metadata_files=each.metadata,
                size=sum(f.size for f in each.files) * (_USUAL_VIDEO_RATIO if has_video else 1),
                episodes=1,
                options=options,
                fault=each.fault,
            )
            for each in found
        ]

    def _joints_of_first(self, found: list[McapRecording]) -> list[str]:
        """The order of joints in the first readable recording, which all episodes take. A joint may
        appear late, so the whole recording is read."""
        for recording in found:
            with suppress(SourceError):  # reading it will report that, or skip it
                messages = (each for file in recording.files for each in McapFile(file).messages())
                return published_order(messages, self)
        return []


def _has_camera(file: File, is_meant: Callable[[Channel, MessageValues], object]) -> bool:
    """Whether the start of a file has a camera's message for which `is_meant` is true."""
    size = 0
    with suppress(ValueError):
        for message in islice(McapFile(file).messages(), _PREVIEW_MESSAGES):
            channel = message.channel
            if is_camera(channel) and is_meant(channel, decode(channel, message.data)):
                return True
            if (size := size + len(message.data)) > _PREVIEW_BYTES:
                break
    return False


@dataclass(frozen=True, kw_only=True)
class _RecordingUnit(Unit):
    options: McapOptions
    fault: str

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        if self.fault:
            raise SourceError(self.fault)
        files = [McapFile(file) for file in self.files]
        with tempfile.TemporaryFile(prefix="epistore-") as scratch:
            builder = EpisodeBuilder(self.name, self.options, request)
            yield builder.build(files, MessageSpool(self.name, scratch))

    def changed_meaning(self, options: Mapping[str, Any]) -> str:
        # Only receipts of version 0.3 or later have this option. Version 0.2 differed as below.
        if "sort" in options:
            return ""
        held = self.options.hold
        if any(not is_named(each.partition(".")[0], held) for each in self.options.rewards):
            return "took a step's reward for the latest one, and not for their sum"
        if _has_camera(self.files[0], is_unnamed_bgr):
            return "stored 8UC3 frames with red and blue swapped"
        return ""


def _is_mcap(file: File) -> bool:
    return file.name.endswith((".mcap", ".mcap.zstd"))


def _is_other_bag(file: File) -> bool:
    magic = _OTHER_BAGS.get(file.suffix)
    return file.name.endswith(".db3.zstd") or (magic is not None and file.head(len(magic)) == magic)
