"""Unitree's teleoperation recorder: a folder for each episode, with `data.json` and its images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import ColumnTest
from epistore.sources.containers.json_lines import read_json
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.plain_group import PlainGroup
from epistore.sources.source import Note

_FIRST_STEP = re.compile(rb'"data"\s*:\s*\[\s*\{\s*"idx"\s*:\s*[0-9]+\s*,\s*"colors"')


@dataclass(frozen=True)
class Unitree(TableFormat):
    name: ClassVar[str] = "unitree"
    has_file_per_episode = True

    actions: tuple[str, ...] = ("actions/*/qpos",)
    observations: tuple[str, ...] = ("states/*/qpos",)

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        """Also claims a file that was cut off before its first step, if the folders beside its own
        hold sound ones."""
        files = cls.assume(listing)
        tasks = {file.path.parent.parent for file in files if _FIRST_STEP.search(file.head(2**16))}
        return [file for file in files if file.path.parent.parent in tasks]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.name == "data.json"]

    def load(
        self, files: Sequence[File], scratch: Scratch, note: Note, is_dropped: ColumnTest
    ) -> PlainGroup:
        attrs = read_json(files[0])
        steps = [_without_blanks(step) for step in attrs.pop("data")]
        for step in steps:
            step |= step.pop("colors", {}) | step.pop("depths", {})
        task = attrs.get("text", {}).get("goal")
        fps = attrs.get("info", {}).get("image", {}).get("fps")
        return PlainGroup(str(files[0]), steps, attrs | _without_blanks({"task": task, "fps": fps}))


def _without_blanks(group: dict[str, Any]) -> dict[str, Any]:
    """A dict without the nulls and empty lists that the recorder writes for whatever this robot
    lacks."""
    members = {k: _without_blanks(v) if isinstance(v, dict) else v for k, v in group.items()}
    return {key: value for key, value in members.items() if value not in (None, [], {})}
