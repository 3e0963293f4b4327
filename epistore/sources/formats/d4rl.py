"""D4RL's flat HDF5 files, and V-D4RL's, whose rows `conventions/tables/recorders.py` realigns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import Hdf5Group, is_hdf5
from epistore.sources.conventions.hdf5_episodes import episode_runs
from epistore.sources.conventions.hdf5_format import hdf5_files
from epistore.sources.conventions.tables.files import FileSet
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.plain_group import AnyGroup
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.conventions.tables.table import Table
from epistore.sources.conventions.tables.unit import TablesUnit
from epistore.sources.source import Note

_KEYS = {"observations", "actions", "rewards", "terminals"}
_VISUAL_KEYS = {"observation", "action", "reward", "discount", "step_type"}


@dataclass(frozen=True)
class D4rl(TableFormat):
    name: ClassVar[str] = "d4rl"
    takes_cameras_by_default = False
    episode_place = "rows {start}:{stop}"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return hdf5_files(listing, lambda outline: outline >= _KEYS or outline >= _VISUAL_KEYS)

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return list(filter(is_hdf5, listing))

    def adapt(self, steps: StepArrays, files: FileSet, note: Note) -> StepArrays:
        arrays = {key: a for key, a in steps.arrays.items() if not key.startswith("metadata/")}
        if len(arrays) < len(steps.arrays):
            note("metadata is left out: it describes the file, not its steps")
        if "terminals" in arrays and "timeouts" not in arrays and not self.cuts_episodes:
            note("there are no timeouts, so a time limit may be unmarked or counted as terminated")
        return replace(steps, arrays=arrays)

    def episodes_by_unit(
        self, unit: TablesUnit, root: AnyGroup, table: Table
    ) -> Mapping[str, Sequence[int]]:
        """Divides the table along its chunks, so that few of them are decompressed by two units."""
        if table.steps.is_reordered or not table.length or not isinstance(root, Hdf5Group):
            return {}
        arrays = root.arrays(skip=("metadata",)).values()
        per_step = (array for array in arrays if array.shape[:1] == (table.length,))
        _, runs = episode_runs(per_step, np.diff(table.bounds.edges))
        return {f"{unit.name}, from row {table.rows(run[0]).start}": run for run in runs}
