"""How the tables of one program, such as ManiSkill, may differ from any others."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import ColumnTest
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.files import FileSet, file_sets_of, load, place_of
from epistore.sources.conventions.tables.layouts import GroupPath
from epistore.sources.conventions.tables.opening import open_streamed
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.plain_group import AnyGroup, PlainGroup
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Note


@dataclass(frozen=True)
class Producer(TableOptions):
    """What a format may override, besides the defaults of its options.

    Do so in a subclass of `TableFormat`, which adds the planning. `formats/maniskill.py` is a short
    example.
    """

    takes_cameras_by_default: ClassVar[bool] = True
    """Whether videos and images beside the tables are cameras without `-o cameras=`. Some programs
    put previews there."""
    mask_key: ClassVar[str | None] = None
    """The key of an array of bools that says which steps are valid, and becomes the masks."""
    has_file_per_episode: ClassVar[bool] = False
    """Whether messages name a file's only episode by the file alone, without "episode 0"."""
    episode_place: ClassVar[str] = "episode {number}"
    """How messages name an episode within a table. It may also use `start` and `stop`."""

    def file_sets(self, files: Sequence[File]) -> list[FileSet]:
        """The detected files, in sets that are opened together. No episode spans two sets."""
        return file_sets_of(files, self)

    def unit_name(self, file_set: FileSet) -> str:
        """The name under which receipts record a file set. A folder's has the number of its arrays,
        so that it counts as new once it has another."""
        return f"{place_of(file_set)}, {len(file_set)} arrays" if file_set[1:] else str(file_set[0])

    def open(self, files: FileSet, stack: ExitStack, note: Note) -> AnyGroup:
        """Opens a set of NumPy or HDF5 files, whose arrays are streamed."""
        return open_streamed(files, stack)

    def load(
        self, files: Sequence[File], scratch: Scratch, note: Note, is_dropped: ColumnTest
    ) -> PlainGroup:
        """Decodes a set of any other files. The result is pickled for the workers."""
        return load(files, scratch, is_dropped, self)

    def adapt(self, steps: StepArrays, files: FileSet, note: Note) -> StepArrays:
        """Changes one table's arrays, options or conventions before it is cut into episodes."""
        return steps

    def splits_of(self, file: File, listing: Listing) -> tuple[str, ...]:
        return ()

    def sidecar_of(self, file: File, listing: Listing) -> File | None:
        """A JSON file beside `file` that describes its episodes, if there is one."""
        return None

    def sidecar_attrs(self, sidecar: Any, path: GroupPath) -> dict[str, Any]:
        """The attrs that the parsed sidecar gives the table at `path`."""
        return {}

    def swaps_colours(self, file: File, note: Note) -> bool:
        """Whether the encoded images in a file have red and blue swapped."""
        return self.jpeg_order == "bgr"
