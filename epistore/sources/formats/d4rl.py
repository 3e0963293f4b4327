"""D4RL's flat HDF5 files, and V-D4RL's, whose rows `conventions/tables/recorders.py` realigns."""

from dataclasses import dataclass, replace
from typing import ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import is_hdf5
from epistore.sources.conventions.hdf5_format import hdf5_files
from epistore.sources.conventions.step_table import Note
from epistore.sources.conventions.tables.cameras import Whole
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.steps import Steps

_KEYS = {"observations", "actions", "rewards", "terminals"}
_VISUAL_KEYS = {"observation", "action", "reward", "discount", "step_type"}


@dataclass(frozen=True)
class D4rl(TableFormat):
    name: ClassVar[str] = "d4rl"
    takes_cameras = False
    episode_place = "rows {start}:{stop}"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return hdf5_files(listing, lambda outline: outline >= _KEYS or outline >= _VISUAL_KEYS)

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return list(filter(is_hdf5, listing))

    def adapt(self, steps: Steps, files: Whole, note: Note) -> Steps:
        arrays = {key: a for key, a in steps.arrays.items() if not key.startswith("metadata/")}
        if len(arrays) < len(steps.arrays):
            note("metadata is left out: it describes the file, not its steps")
        if "terminals" in arrays and "timeouts" not in arrays and not self.says_bounds:
            note("there are no timeouts, so a time limit may be unmarked or counted as terminated")
        return replace(steps, arrays=arrays)
