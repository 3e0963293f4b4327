"""Recognising a folder of padded tensors, and checking that its files agree."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, ClassVar

import numpy as np

from epistore.core.errors import SourceError, UsageError, some_of
from epistore.core.rows import blocks_of
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.pickles import unpickle
from epistore.sources.containers.pth import load_pth
from epistore.sources.containers.video import Video
from epistore.sources.conventions.pixels import as_uint8
from epistore.sources.formats.pusht.episode import CAMERA, EpisodeUnit, load_frames, load_padded
from epistore.sources.source import Format, Request, Unit

_STATES = "states.pth"
_ABSOLUTE, _RELATIVE, _ACTIONS = "abs_actions.pth", "rel_actions.pth", "actions.pth"
_LENGTHS = ("seq_lengths.pkl", "seq_lengths.pth")
_SHAPES = "shapes.pkl"
_LOCATIONS = ("door_locations.pth", "wall_locations.pth")
_EXTRAS = ("velocities.pth", *_LOCATIONS)
_MAIN = (_STATES, _ABSOLUTE, _RELATIVE, _ACTIONS, *_LENGTHS)
# Names are built from the index, because episode_1000 sorts before episode_101.
_FRAMES = ("obses/episode_{:03d}.pth", "obses/episode_{:03d}.mp4", "{:06d}/obses.pth")
_EVIDENCE = (
    [_STATES],
    [_ABSOLUTE, _RELATIVE, _ACTIONS],
    _LENGTHS,
    [pattern.format(0) for pattern in _FRAMES],
)
_DATA_SUFFIXES = (".pth", ".pkl", ".mp4", ".h5", ".npy")
_SUBFOLDER = re.compile(r"obses|cameras|[0-9]{6}", re.I)
_SPLITS = ("train", "val", "valid", "validation", "test")


@dataclass(frozen=True)
class PushT(Format):
    name: ClassVar[str] = "pusht"

    relative: bool = False
    """Take `rel_actions.pth` in place of `abs_actions.pth`."""
    uint8: bool = True
    """Store frames of another dtype as uint8 if the first episode's are whole numbers in 0..255."""

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        folders = {
            folder
            for folder in {file.path.parent for file in listing if file.name in _MAIN}
            # One such name may be a coincidence. Two make it a dataset, even a partial one.
            if sum(any(listing.find(folder / name) for name in sign) for sign in _EVIDENCE) >= 2
        }
        return [file for file in listing if _belongs(file, folders)] if folders else []

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        paths = dict.fromkeys(file.path.parent for file in files if file.name in _MAIN)
        folders = [_Folder(path, listing, request) for path in paths]
        if len({path.parent if _splits(path) else path for path in paths}) > 1:
            request.note(f"several datasets are joined: {some_of(paths)}")
        if request.split is not None:  # a split that is not wanted need not be whole
            folders = [f for f in folders if request.split in _splits(f.path)] or folders
        return [episode for folder in folders for episode in folder.episodes(self)]


def _belongs(file: File, folders: set[PurePosixPath]) -> bool:
    parent = file.path.parent
    if parent in folders:
        return file.suffix == ".pth" or file.name in (*_LENGTHS, _SHAPES)
    is_inside = parent.parent in folders and _SUBFOLDER.fullmatch(parent.name) is not None
    return is_inside and file.suffix in _DATA_SUFFIXES


def _splits(folder: PurePosixPath) -> tuple[str, ...]:
    return (folder.name.lower(),) if folder.name.lower() in _SPLITS else ()


class _Folder:
    def __init__(self, path: PurePosixPath, listing: Listing, request: Request) -> None:
        self.path = path
        self._request = request
        own = (file for file in listing.below(path) if _belongs(file, {path}))
        self._files = {str(file.path.relative_to(path)).lower(): file for file in own}
        self._taken: dict[str, File] = {}

    def episodes(self, options: PushT) -> Iterator[EpisodeUnit]:
        actions = self._actions(options.relative)
        lengths_file = self._take(_LENGTHS[0]) or self._take(_LENGTHS[1])
        tensors = {"actions": actions if self._request.wants("actions") else None}
        for name in (_STATES, *_EXTRAS):
            field, file = name.removesuffix(".pth"), self._take(name)
            if file or name == _STATES:
                tensors[field] = file if self._request.wants(field) else None
        if self._request.wants("states") and not tensors["states"]:
            raise self._missing(_STATES, ", or go without it with --drop states")
        lengths = self._lengths(lengths_file, next(filter(None, tensors.values()), actions))
        attrs = self._split_off_attrs(tensors, lengths)
        shared = tuple(self._taken.values())
        frames = self._frames(len(lengths))
        frame_bytes, fits_uint8 = _first_frames(frames, lengths)
        row_bytes = sum(load_padded(file)[:1, :1].nbytes for file in filter(None, tensors.values()))
        if unread := [name for name in self._files if name not in self._taken]:
            self._request.note(f"not read, in {self.path}: {some_of(unread)}")
        for index, (length, own) in enumerate(zip(lengths, frames, strict=True)):
            yield EpisodeUnit(
                name=f"{self.path}, episode {index}",
                files=(*shared, own) if isinstance(own, File) else shared,
                size=length * (frame_bytes + row_bytes),
                episodes=1,
                splits=_splits(self.path),
                index=index,
                length=length,
                tensors=tensors,
                frames=own,
                to_uint8=options.uint8 and fits_uint8,
                attrs={name: values[index] for name, values in attrs.items()},
            )

    def _take(self, name: str) -> File | None:
        """The file of this name, if it is there. It then counts as read."""
        if file := self._files.get(name):
            self._taken[name] = file
        return file

    def _missing(self, name: str, other_way: str = "") -> SourceError:
        return SourceError(f"{self.path / name}: the file is missing. Fetch it{other_way}.")

    def _actions(self, relative: bool) -> File | None:
        """The file of the wanted actions. Relative and absolute ones are never derived from each
        other, since the formula is not published."""
        wanted, other = (_RELATIVE, _ABSOLUTE) if relative else (_ABSOLUTE, _RELATIVE)
        option = f"-o relative={str(not relative).lower()}"
        if file := self._take(wanted):
            if self._take(other):
                self._request.note(f"actions are {wanted}; {option} takes {other} instead")
            return file
        if not self._request.wants("actions"):
            return self._take(_ACTIONS)
        if other in self._files:
            raise self._missing(wanted, f", or take {other} with {option}")
        if (file := self._take(_ACTIONS)) is None:
            raise self._missing(f"{wanted} (or {_ACTIONS})")
        if relative:
            raise UsageError(f"{self.path}: it has only {_ACTIONS}. Leave out -o relative=true.")
        return file

    def _lengths(self, file: File | None, padded: File | None) -> list[int]:
        """The episodes' lengths, from their own file or else from the shape of a tensor."""
        if file is None:
            # PushT, which has these two files, is padded, and padding must not pass for steps.
            if padded is None or self._files.keys() & {_ABSOLUTE, _RELATIVE}:
                raise self._missing(_LENGTHS[0])
            if len(shape := load_padded(padded).shape) < 2:
                raise SourceError(
                    f"{padded}: its shape is {list(shape)}. Save it as (episodes, steps, ...)."
                )
            self._request.note("there is no seq_lengths file, so every episode has the full length")
            return [shape[1]] * shape[0]
        values = _list_in(file)
        with suppress(TypeError, ValueError, OverflowError):
            values = [np.asarray(value).item() for value in values]
            lengths = [int(value) for value in values]
            if lengths == values and min(lengths, default=0) >= 0:
                return lengths
        raise SourceError(f"{file}: not a list of lengths. Save one whole number per episode.")

    def _split_off_attrs(
        self, tensors: dict[str, File | None], lengths: list[int]
    ) -> dict[str, list[Any]]:
        """Take out the tensors that have one value per episode, and check the others' shapes."""
        attrs, longest = {}, max(lengths, default=0)
        for field, file in [(field, file) for field, file in tensors.items() if file]:
            shape = load_padded(file).shape
            if file.name in _LOCATIONS and shape[1:2] < (longest,):
                attrs[field] = self._one_per_episode(file, lengths)
                del tensors[field]
            elif len(shape) < 2 or shape[0] != len(lengths) or shape[1] < longest:
                raise SourceError(
                    f"{file}: its shape is {list(shape)}, but there are {len(lengths)} episodes "
                    f"of up to {longest} steps. Take all of the folder's files from one dataset."
                )
            elif shape[1] > longest:
                self._request.note(f"{file.name}: rows past the longest episode are cut off")
        if shapes := self._take(_SHAPES):
            attrs["shape"] = self._one_per_episode(shapes, lengths)
        return attrs

    def _one_per_episode(self, file: File, lengths: list[int]) -> list[Any]:
        values = _list_in(file)
        if len(values) != len(lengths):
            raise SourceError(
                f"{file}: it has {len(values)} entries for {len(lengths)} episodes. "
                "Take all of the folder's files from one dataset."
            )
        return values

    def _frames(self, count: int) -> list[File | str]:
        """Each episode's file, or only its name if it is missing or the camera is dropped."""
        for pattern in _FRAMES:
            names = [pattern.format(index) for index in range(count)]
            if not self._files.keys().isdisjoint(names):
                files = [self._take(name) or str(self.path / name) for name in names]
                return files if self._request.wants(CAMERA) else [*names]
        if count and self._request.wants(CAMERA):
            raise self._missing(_FRAMES[0].format(0), ", or go without frames with --drop frames")
        return [""] * count


def _list_in(file: File) -> list[Any]:
    value = load_pth(file) if file.suffix == ".pth" else unpickle(file.read(), file)
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple | str):
        raise SourceError(f"{file}: it holds a {type(value).__name__}. Save a list in it.")
    return list(value)


def _first_frames(files: list[File | str], lengths: list[int]) -> tuple[int, bool]:
    """The size of a frame in the first sound episode, and whether its pixels fit uint8."""
    for file, length in zip(files, lengths, strict=True):
        if isinstance(file, File) and length:
            with suppress(SourceError):  # reported when its episode is read
                if file.suffix == ".mp4":
                    return Video(file).field.step_bytes, True
                frames = load_frames(file)[:length]
                fits_uint8 = all(as_uint8(block) is not None for block in blocks_of(frames))
                return frames[:1].nbytes, fits_uint8
    return 0, True
