"""Finding replay buffers, and reading them in runs of episodes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.json_lines import read_json
from epistore.sources.containers.video import Video
from epistore.sources.conventions.step_table import squeezed
from epistore.sources.formats.replay_buffer.arrays import ENDS, ZarrArray, arrays_in
from epistore.sources.formats.replay_buffer.fields import ArrayField, wanted_fields
from epistore.sources.formats.replay_buffer.videos import (
    cameras_in,
    frames_of,
    is_episode_video,
    open_video,
    videos_folder,
)
from epistore.sources.source import Format, Request, SourceEpisode, Unit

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
        if listing.find(root / "meta" / ENDS / "zarr.json"):
            raise SourceError(
                f"{root}: it is a Zarr v3 group, and replay buffers are read as v2, which "
                "Diffusion Policy writes. Save it with zarr_format=2."
            )
        meta, data = (
            arrays_in(root / group, listing.below(root / group), self.fill_missing)
            for group in ("meta", "data")
        )
        if ENDS not in meta or not data:
            raise SourceError(
                f"{root}: a replay buffer needs meta/{ENDS} and arrays in data, as Zarr v2 "
                "writes them. Copy the buffer again, with its hidden files."
            )
        if isinstance(ends := meta.pop(ENDS), SourceError):
            raise ends
        bounds = _bounds(ends)
        fields = wanted_fields(data, int(bounds[-1]), request)
        cameras = _cameras(root, listing, data, len(bounds) - 1, request)
        clock = data.get("timestamp") if cameras else None
        attrs = _episode_attrs(meta, len(bounds) - 1, request)
        if (notes := listing.find(root / ".zattrs")) is not None and read_json(notes):
            request.note("the attributes in the buffer's .zattrs are left out")
        step_bytes = sum(f.step_bytes for f in fields) + sum(map(_frame_bytes, cameras.values()))
        chunk_bytes = max((f.step_bytes * f.array.chunk_shape[0] for f in fields), default=0)
        run_steps = max(_MIN_RUN_BYTES, _CHUNKS_PER_RUN * chunk_bytes) // max(1, step_bytes)
        shared = [f for a in (ends, *meta.values()) if isinstance(a, ZarrArray) for f in a.files]
        for first, last in _runs_of(bounds, run_steps):
            start, stop = int(bounds[first]), int(bounds[last])
            own_fields = [replace(f, array=f.array.only_rows(start, stop)) for f in fields]
            videos = {name: files[first:last] for name, files in cameras.items()}
            own_clock = clock.only_rows(start, stop) if isinstance(clock, ZarrArray) else None
            yield _BufferUnit(
                name=f"{root}, episodes from {first}",
                files=(
                    *shared,
                    *(file for field in own_fields for file in field.array.files),
                    *(f for files in videos.values() for f in files if isinstance(f, File)),
                ),
                metadata_files=tuple(own_clock.files) if own_clock else (),
                size=(stop - start) * step_bytes,
                episodes=last - first,
                buffer=str(ends).removesuffix(f"/meta/{ENDS}"),
                first=first,
                bounds=bounds[first : last + 1].tolist(),
                fields=own_fields,
                videos=videos,
                clock=own_clock,
                attrs=attrs[first:last],
            )


@dataclass(frozen=True, kw_only=True)
class _BufferUnit(Unit):
    buffer: str
    first: int
    bounds: list[int]
    fields: list[ArrayField]
    videos: dict[str, list[File | str]]
    clock: ZarrArray | None
    attrs: list[dict[str, Any]]

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        opened = [(field, field.array.open()) for field in self.fields]
        clock = np.empty(0) if self.clock is None else self.clock.open()

        def timestamps() -> Array:
            return squeezed(clock[start:stop])

        for at, (start, stop) in enumerate(pairwise(self.bounds)):
            with ExitStack() as stack:
                try:
                    fields = {f.name: f.rows(array, start, stop) for f, array in opened}
                    for name, files in self.videos.items():
                        video = stack.enter_context(closing(open_video(files[at])))
                        fields[name] = frames_of(video, stop - start, timestamps, request)
                except SourceError as error:
                    yield error
                else:
                    place = f"{self.buffer}, episode {self.first + at}"
                    yield SourceEpisode(place, fields, dict(self.attrs[at]))


def _roots(named: Listing, listing: Listing) -> list[PurePosixPath]:
    roots = []
    for file in named:
        folder = file.path.parent
        if folder.name == ENDS and folder.parent.name == "meta":
            roots.append(folder.parent.parent)
        elif file.name == ".zgroup" and listing.find(folder / "meta" / ENDS / ".zarray"):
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


def _runs_of(bounds: Array, steps: int) -> Iterator[tuple[int, int]]:
    """The first and one past the last episode of each run of at least that many steps."""
    first, episodes = 0, len(bounds) - 1
    while first < episodes:
        stop = min(max(first + 1, int(np.searchsorted(bounds, bounds[first] + steps))), episodes)
        yield first, stop
        first = stop


def _episode_attrs(
    meta: Mapping[str, ZarrArray | SourceError], episodes: int, request: Request
) -> list[dict[str, Any]]:
    attrs: list[dict[str, Any]] = [{} for _ in range(episodes)]
    for key, array in meta.items():
        if isinstance(array, SourceError):
            raise array
        try:
            array.decoders()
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
    root: PurePosixPath, listing: Listing, arrays: Collection[str], episodes: int, request: Request
) -> dict[str, list[File | str]]:
    folder = videos_folder(root)
    cameras = cameras_in(folder, listing.below(folder), episodes) if folder else {}
    for name in [name for name in cameras if name.removeprefix("frames/") in arrays]:
        request.note(f"{name} is in the buffer itself, so its videos are not read")
        del cameras[name]
    return {name: files for name, files in cameras.items() if request.wants(name)}


def _frame_bytes(videos: list[File | str]) -> int:
    with suppress(SourceError, StopIteration):  # a damaged video is reported with its episode
        return Video(next(f for f in videos if isinstance(f, File)), stop=0).field.step_bytes
    return 0
