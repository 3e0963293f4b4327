"""Pickled lists of trajectories, as Decision Transformer and CityLearn save them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import ColumnTest
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.files import FileSet
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.plain_group import PlainGroup
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Note

_SUFFIXES = (".pkl", ".pickle", ".pck", ".p")
# A list whose first item is a dict, in any protocol.
_OPENING = re.compile(
    rb"(\x80.)?(\x95.{8})?(\](\x94|q.)?\(?|\(lp\d\n)(\}|\(d|(c|\x8c.)collections)", re.DOTALL
)
_SNIFFED_BYTES = 2**24


@dataclass(frozen=True)
class Trajectories(TableFormat):
    name: ClassVar[str] = "trajectories"
    takes_cameras_by_default = False

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        pickles = cls.assume(listing)
        found = set(filter(_is_trajectories, pickles))
        folders = {file.path.parent for file in found}
        return [f for f in pickles if f in found or (f.path.parent in folders and _is_stub(f))]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix in _SUFFIXES]

    def load(
        self, files: Sequence[File], scratch: Scratch, note: Note, is_dropped: ColumnTest
    ) -> PlainGroup:
        items = super().load(files, scratch, note, is_dropped)
        first = items.member("0") if items.is_list and items.names() else None
        shapes = {key: array.shape for key, array in first.arrays().items()} if first else {}
        # A replay buffer is such a list too. Each of its items has one reward and one action.
        has_rows = min(len(shapes.get(key, ())) for key in ("observations", "actions")) > 1
        items.holds_trajectories = has_rows or shapes.get("rewards", ()) > (1,)
        return items

    def adapt(self, steps: StepArrays, files: FileSet, note: Note) -> StepArrays:
        """Takes an end without a flag for a time limit. Decision Transformer's converter cuts
        there, but saves only the terminals."""
        return replace(steps, unflagged_end="truncated") if steps.is_episode else steps


def _is_trajectories(file: File) -> bool:
    return _OPENING.match(file.head(64)) is not None and any(
        re.search(rb"[\x0c\0V']observations", file.head(size)) for size in (2**12, _SNIFFED_BYTES)
    )


def _is_stub(file: File) -> bool:
    """Whether a file is what a failed download leaves, with too little in it to tell its format."""
    head = file.head(1024)
    is_cut = file.size < 1024 and head.startswith(b"\x80") and not head.endswith(b".")
    return is_cut or not head or head.startswith(b"<") or file.is_lfs_pointer
