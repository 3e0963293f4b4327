"""ManiSkill's `trajectory.h5`: a group `traj_N` for each episode, and a JSON file beside it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.conventions.hdf5_format import hdf5_files
from epistore.sources.conventions.series import stated_fps
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.layouts import GroupPath


@dataclass(frozen=True)
class ManiSkill(TableFormat):
    name: ClassVar[str] = "maniskill"
    takes_cameras_by_default = False

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return hdf5_files(listing, lambda outline: outline == {"traj_#"})

    def sidecar_of(self, file: File, listing: Listing) -> File | None:
        return listing.find(file.path.with_suffix(".json"))

    def sidecar_attrs(self, sidecar: Any, path: GroupPath) -> dict[str, Any]:
        environment = sidecar.get("env_info", {})
        attrs = {"env_id": environment["env_id"]} if "env_id" in environment else {}
        attrs |= stated_fps(environment.get("env_kwargs", {}).get("sim_config"))
        episodes = sidecar.get("episodes", ())
        return attrs | next((e for e in episodes if (f"traj_{e.get('episode_id')}",) == path), {})
