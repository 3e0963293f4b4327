"""Finding replay buffers, and reading them in runs of episodes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.json_lines import read_json
from epistore.sources.conventions.step_table import squeezed
from epistore.sources.formats.replay_buffer.arrays import ZarrArray, arrays_in
from epistore.sources.formats.replay_buffer.columns import Column, columns_of
from epistore.sources.formats.replay_buffer.videos import (
    Camera,
    cameras_in,
    frames_of,
    is_episode_video,
    videos_folder,
)
from epistore.sources.source import Format, Request, SourceEpisode, Unit

_ENDS = "episode_ends"
# A chunk that two runs share is decoded for both, so a run spans several of the largest.
_CHUNKS_PER_RUN = 8
_MIN_RUN_BYTES = 2**25


@dataclass(frozen=True)
class ReplayBuffer(Format):
    name = "replay_buffer"

    fill_missing: bool = False
    """Read an absent chunk as the array's fill value, and not as a sign of a partial copy."""

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        roots = set(_roots(listing, listing))
        if not roots:
            return []
        groups = {root / group for root in roots for group in ("data", "meta")}
        videos = {videos_folder(root) for root in roots}
        return [
            file
            for file in listing
            if not groups.isdisjoint(file.path.parents)
            or (file.name == ".zgroup" and file.path.parent in roots)
            or any(is_episode_video(file, folder) for folder in videos)
        ]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        if self.fill_missing:
            request.note("absent chunks are read as their array's fill value, as asked")
        roots = _roots(listing.of_files(files), listing)
        return [unit for root in roots for unit in self._runs(root, listing, request)]

    def _runs(self, root: PurePosixPath, listing: Listing, request: Request) -> Iterator[Unit]:
        if listing.find(root / "meta" / _ENDS / "zarr.json"):
            raise SourceError(
                f"{root}: it is a Zarr v3 group, and replay buffers are read as v2, which "
                "Diffusion Policy writes. Save it with zarr_format=2."
            )
        meta, data = (
            arrays_in(root / group, listing.below(root / group), self.fill_missing)
            for group in ("meta", "data")
        )
        if _ENDS not in meta or not data:
            raise SourceError(
                f"{root}: a replay buffer needs meta/{_ENDS} and arrays in data, as Zarr v2 "
                "writes them. Copy the buffer again, with its hidden files."
            )
        ends = meta.pop(_ENDS)
        bounds = _bounds(ends)
        columns = columns_of(data, int(bounds[-1]), request)
        cameras = _cameras(root, listing, data, request)
        columns = [column for column in columns if request.wants(column.name)]
        cameras = [camera for camera in cameras if request.wants(camera.name)]
        clock = data.get("timestamp") if cameras else None
        attrs = _episode_attrs(meta, len(bounds) - 1, request)
        if (notes := listing.find(root / ".zattrs")) is not None and read_json(notes):
            request.note("the attributes in the buffer's .zattrs are left out")
        step_bytes = sum(column.step_bytes for column in columns) + sum(map(_frame_bytes, cameras))
        chunk_bytes = max((c.step_bytes * c.array.chunk_shape[0] for c in columns), default=0)
        run_steps = max(_MIN_RUN_BYTES, _CHUNKS_PER_RUN * chunk_bytes) // max(1, step_bytes)
        shared = [file for array in (ends, *meta.values()) for file in array.files]
        for numbers in _runs_of(bounds, run_steps):
            start, stop = int(bounds[numbers.start]), int(bounds[numbers.stop])
            own_columns = [column.only_rows(start, stop) for column in columns]
            own_cameras = [camera.only_episodes(numbers) for camera in cameras]
            yield _Run(
                name=f"{root}, episodes from {numbers.start}",
                files=(
                    *shared,
                    *(file for column in own_columns for file in column.array.files),
                    *(file for camera in own_cameras for file in camera.files.values()),
                ),
                size=(stop - start) * step_bytes,
                episodes=len(numbers),
                buffer=str(ends).removesuffix(f"/meta/{_ENDS}"),
                first=numbers.start,
                bounds=bounds[numbers.start : numbers.stop + 1].tolist(),
                columns=own_columns,
                cameras=own_cameras,
                clock=clock and clock.only_rows(start, stop),
                attrs=attrs[numbers.start : numbers.stop],
            )


@dataclass(frozen=True, kw_only=True)
class _Run(Unit):
    buffer: str
    first: int
    bounds: list[int]
    columns: list[Column]
    cameras: list[Camera]
    clock: ZarrArray | None
    attrs: list[dict[str, Any]]

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        opened = [(column, column.array.open()) for column in self.columns]
        clock = None if self.clock is None else self.clock.open()
        for at, attrs in enumerate(self.attrs):
            number, (start, stop) = self.first + at, self.bounds[at : at + 2]
            with ExitStack() as videos:
                try:
                    fields = {c.name: c.rows(array, start, stop) for c, array in opened}
                    timestamps = None if clock is None else squeezed(clock[start:stop])
                    for camera in self.cameras:
                        video = videos.enter_context(closing(camera.video(number)))
                        fields[camera.name] = frames_of(video, stop - start, timestamps, request)
                except SourceError as error:
                    yield error
                else:
                    yield SourceEpisode(f"{self.buffer}, episode {number}", fields, dict(attrs))


def _roots(named: Listing, listing: Listing) -> list[PurePosixPath]:
    roots = []
    for file in named:
        folder = file.path.parent
        if folder.name == _ENDS and folder.parent.name == "meta":
            roots.append(folder.parent.parent)
        elif file.name == ".zgroup" and listing.find(folder / "meta" / _ENDS / ".zarray"):
            roots.append(folder)
    return list(dict.fromkeys(roots))


def _bounds(array: ZarrArray) -> Array:
    ends = array.whole()
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise SourceError(f"{array}: expected a list of whole numbers. Mend the buffer.")
    bounds = np.concatenate([[0], ends.astype(np.int64)])
    if len(falls := np.flatnonzero(np.diff(bounds) < 0)):
        raise SourceError(
            f"{array}: episode {falls[0]} ends at row {ends[falls[0]]}, before it starts. "
            "The ends must be cumulative: mend the buffer."
        )
    return bounds


def _runs_of(bounds: Array, steps: int) -> Iterator[range]:
    """The episode numbers, in runs of at least that many steps."""
    first, episodes = 0, len(bounds) - 1
    while first < episodes:
        stop = min(max(first + 1, int(np.searchsorted(bounds, bounds[first] + steps))), episodes)
        yield range(first, stop)
        first = stop


def _episode_attrs(
    meta: Mapping[str, ZarrArray], episodes: int, request: Request
) -> list[dict[str, Any]]:
    attrs: list[dict[str, Any]] = [{} for _ in range(episodes)]
    for key, array in meta.items():
        try:
            array.check_codecs()
        except SourceError:
            request.note(f"meta/{key} is left out: its codec is unknown or could run code")
            continue
        if array.shape[0] != episodes or array.dtype.kind not in "biufUO":
            request.note(f"meta/{key} is left out: it is not a number or text for each episode")
            continue
        try:
            values = array.whole().tolist()
        except SourceError as error:
            if not request.skip_bad:
                raise
            request.note(f"meta/{key} is left out: {error}")
            continue
        for episode, value in zip(attrs, values, strict=True):
            episode[key] = value
    return attrs


def _cameras(
    root: PurePosixPath, listing: Listing, data: Mapping[str, ZarrArray], request: Request
) -> list[Camera]:
    if (folder := videos_folder(root)) is None:
        return []
    cameras = []
    for camera in cameras_in(folder, listing.below(folder)):
        if camera.name.removeprefix("frames/") in data:
            request.note(f"{camera.name} is in the buffer itself, so its videos are not read")
        else:
            cameras.append(camera)
    return cameras


def _frame_bytes(camera: Camera) -> int:
    with suppress(SourceError):  # a damaged video is reported with its episode
        return camera.video(min(camera.files)).field.step_bytes
    return 0
