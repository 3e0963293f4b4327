"""RoboMIND: a `trajectory.hdf5` for each episode, of a `master` arm and the `puppet` it moves."""

import re
from dataclasses import dataclass
from typing import ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.conventions.hdf5_format import hdf5_files
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.source import Note

# The dataset's card lists the robots whose images OpenCV got as BGR. The others' it got as RGB.
_UNSWAPPED_ROBOTS = re.compile(r"/h5_(franka_[13]rgb|ur_1rgb|franka_fr3_dual)/")


@dataclass(frozen=True)
class RoboMind(TableFormat):
    name: ClassVar[str] = "robomind"
    takes_cameras_by_default = False

    actions: tuple[str, ...] = ("master",)
    observations: tuple[str, ...] = ("observations", "puppet")

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return hdf5_files(listing, lambda outline: outline >= {"master", "puppet", "observations"})

    def swaps_colours(self, file: File, note: Note) -> bool:
        if self.jpeg_order is not None:
            return self.jpeg_order == "bgr"
        if "/h5_" not in file.address:
            note("no folder names the robot. If red and blue are swapped, use -o jpeg_order=bgr")
        return "/h5_" in file.address and not _UNSWAPPED_ROBOTS.search(file.address)
