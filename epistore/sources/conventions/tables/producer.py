"""What a format for one producer's tables can say, beyond the defaults of its options."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import ColumnTest
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.cameras import FileSet
from epistore.sources.conventions.tables.files import file_sets_of, load, place_of
from epistore.sources.conventions.tables.layouts import GroupPath
from epistore.sources.conventions.tables.opening import open_streamed
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.plain_group import AnyGroup, PlainGroup
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Note


@dataclass(frozen=True)
class Producer(TableOptions):
    """Subclass `TableFormat`, which adds the planning. `formats/maniskill.py` is an example."""

    takes_cameras_by_default: ClassVar[bool] = True
    """Whether it does so unasked. Some producers put previews beside their tables."""
    mask_key: ClassVar[str | None] = None
    """The array of bools that becomes the masks."""
    has_file_per_episode: ClassVar[bool] = False
    """Whether a file's one episode is named after the file alone."""
    episode_place: ClassVar[str] = "episode {number}"
    """How messages name an episode within a table. It may also use `start` and `stop`."""

    def file_sets(self, files: Sequence[File]) -> list[FileSet]:
        """The detected files in groups that are opened together. No episode spans two groups."""
        return file_sets_of(files, self)

    def unit_name(self, file_set: FileSet) -> str:
        """Unique in the source. With one more file, a folder is another table."""
        return f"{place_of(file_set)}, {len(file_set)} arrays" if file_set[1:] else str(file_set[0])

    def open(self, files: FileSet, stack: ExitStack, note: Note) -> AnyGroup:
        """One such group of NumPy or HDF5 files, whose arrays are read where they lie."""
        return open_streamed(files, stack)

    def load(
        self, files: Sequence[File], scratch: Scratch, note: Note, is_dropped: ColumnTest
    ) -> PlainGroup:
        """One such group of other files, decoded. The result is pickled for the workers."""
        return load(files, scratch, is_dropped, self)

    def adapt(self, steps: StepArrays, files: FileSet, note: Note) -> StepArrays:
        """One table as the producer means it: with other arrays, options or conventions."""
        return steps

    def splits_of(self, file: File, listing: Listing) -> tuple[str, ...]:
        return ()

    def sidecar_of(self, file: File, listing: Listing) -> File | None:
        """A JSON file beside it, which `described` makes attrs of."""
        return None

    def sidecar_attrs(self, sidecar: Any, path: GroupPath) -> dict[str, Any]:
        return {}

    def swaps_colours(self, file: File, note: Note) -> bool:
        return self.jpeg_order == "bgr"
