"""RoboTwin 2: `data/episodeN.hdf5`, with its instructions in `instructions/episodeN.json`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.conventions.hdf5_format import hdf5_files
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.layouts import GroupPath


@dataclass(frozen=True)
class RoboTwin(TableFormat):
    name: ClassVar[str] = "robotwin"
    takes_cameras_by_default = False

    actions: tuple[str, ...] = ("joint_action/vector",)
    jpeg_order: Literal["bgr", "rgb"] | None = "bgr"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return hdf5_files(listing, lambda outline: outline >= {"joint_action", "observation"})

    def sidecar_of(self, file: File, listing: Listing) -> File | None:
        return listing.find(file.path.parent.parent / "instructions" / f"{file.path.stem}.json")

    def sidecar_attrs(self, sidecar: Any, path: GroupPath) -> dict[str, Any]:
        seen = sidecar.get("seen")
        return {"task": seen[0], "instructions": sidecar} if seen else {}
