"""What a format for one producer's tables can say, beyond the defaults of its options."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.step_table import Note
from epistore.sources.conventions.tables.cameras import Whole
from epistore.sources.conventions.tables.files import IsDropped, load, place_of, wholes_of
from epistore.sources.conventions.tables.layouts import GroupPath
from epistore.sources.conventions.tables.opening import open_streamed
from epistore.sources.conventions.tables.options import TableOptions
from epistore.sources.conventions.tables.steps import Steps
from epistore.sources.conventions.tables.values import AnyGroup, Values


@dataclass(frozen=True)
class Producer(TableOptions):
    """Subclass `TableFormat`, which adds the planning. `formats/maniskill.py` is an example."""

    takes_cameras: ClassVar[bool] = True
    """Whether it does so unasked. Some producers put previews beside their tables."""
    valid_steps: ClassVar[str | None] = None
    """The array of bools that becomes the masks."""
    has_file_per_episode: ClassVar[bool] = False
    """Whether a file's one episode is named after the file alone."""
    episode_place: ClassVar[str] = "episode {number}"
    """How messages name an episode within a table. It may also use `start` and `stop`."""

    def wholes(self, files: Sequence[File]) -> list[Whole]:
        """The detected files in groups that are opened together. No episode spans two groups."""
        return wholes_of(files, self)

    def name_of(self, whole: Whole) -> str:
        """Unique in the source. With one more file, a folder is another table."""
        return f"{place_of(whole)}, {len(whole)} arrays" if whole[1:] else str(whole[0])

    def open(self, files: Whole, stack: ExitStack, note: Note) -> AnyGroup:
        """One such group of NumPy or HDF5 files, whose arrays are read where they lie."""
        return open_streamed(files, stack)

    def load(
        self, files: Sequence[File], scratch: Scratch, note: Note, is_dropped: IsDropped
    ) -> Values:
        """One such group of other files, decoded. The result is pickled for the workers."""
        return load(files, scratch, is_dropped, self)

    def adapt(self, steps: Steps, files: Whole, note: Note) -> Steps:
        """One table as the producer means it: with other arrays, options or conventions."""
        return steps

    def splits_of(self, file: File, listing: Listing) -> tuple[str, ...]:
        return ()

    def description_of(self, file: File, listing: Listing) -> File | None:
        """A JSON file beside it, which `described` makes attrs of."""
        return None

    def described(self, description: Any, path: GroupPath) -> dict[str, Any]:
        return {}

    def swaps_colours(self, file: File, note: Note) -> bool:
        return self.jpeg_order == "bgr"
