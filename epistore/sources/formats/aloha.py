"""ALOHA and ACT recordings: one HDF5 file per episode, with raw or JPEG cameras."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from epistore.core.errors import SourceError
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import Hdf5Group, open_hdf5
from epistore.sources.conventions.hdf5_episodes import episode_fields
from epistore.sources.conventions.hdf5_format import Hdf5Format, Outline
from epistore.sources.conventions.pixels import unswapped
from epistore.sources.conventions.series import Series, as_attrs, path_in_group, wanted
from epistore.sources.source import Note, Request, SourceEpisode, Unit

_CAMERAS = "observations/images"
_PER_STEP = ("action", "observations/qpos", "observations/qvel", _CAMERAS, "base_action")
_USUAL_JPEG_RATIO = 30


@dataclass(frozen=True)
class Aloha(Hdf5Format):
    name: ClassVar[str] = "aloha"

    jpeg_order: Literal["bgr", "rgb"] = "bgr"
    """What a standard decoder makes of the JPEGs. ALOHA's recorder hands RGB to OpenCV, which
    takes it for BGR, so red and blue come out swapped."""

    @classmethod
    def recognises(cls, outline: Outline) -> bool:
        return outline >= {"observations/qpos", "action"}

    def plan_file(self, root: Hdf5Group, request: Request) -> list[Unit]:
        swaps = self.jpeg_order == "bgr"
        is_decoded = swaps and bool(root.attrs().get("compress"))
        size = root.file.size * (_USUAL_JPEG_RATIO if is_decoded else 1)
        return [
            _EpisodeFile(name=root.place, files=(root.file,), size=size, episodes=1, swaps=swaps)
        ]


@dataclass(frozen=True, kw_only=True)
class _EpisodeFile(Unit):
    swaps: bool

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_hdf5(self.files[0]) as root:
            if "compress_len" in root:
                # Its rows follow the recorder's list of cameras, which the file does not have.
                request.note("compress_len is left out: a JPEG file marks its own end")
            arrays = root.arrays(skip=("compress_len",))
            length, series, others = episode_fields(arrays, _PER_STEP, _series, request)
            fields = {s.name: s.rows(0, length) for s in wanted(series, request).values()}
            for name, rows in fields.items() if self.swaps else ():
                fields[name] = unswapped(rows, f"{self.name}, {name}", request.note)
            yield SourceEpisode(root.place, fields, as_attrs(root.attrs() | others, request.note))


def _series(key: str, array: SourceArray, note: Note) -> Series:
    if (camera := path_in_group(key, _CAMERAS)) is not None:
        # The number of axes decides. By content, a damaged first frame would turn a camera into a
        # vector.
        is_encoded = len(array.shape) < 3
        if is_encoded or (array.dtype == "uint8" and array.shape[3:] == (3,)):
            return Series(f"frames/{camera or 'image'}", array, is_encoded=is_encoded)
        return Series.of_observation(camera, array, note)
    if (name := path_in_group(key, "observations")) is not None:
        return Series.of_observation(name, array, note)
    if key == "action":
        return Series("actions", array)
    return Series.under_own_name(key, array, note, ("actions",))
