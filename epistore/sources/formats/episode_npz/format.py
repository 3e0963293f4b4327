"""One `.npz` file per episode (DrQ-v2, ExORL, Dreamer, IL-Datasets), and DreamerV3's chunks."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import numpy as np

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.npz import Member, array_sizes, claim, open_npz
from epistore.sources.conventions.npz_steps import (
    ACTION_KEYS,
    MAX_ATTR_BYTES,
    OBSERVATION_KEYS,
    REWARD_KEYS,
    as_attr,
    count_rows,
    first_of,
    name_fields,
    next_key,
    step_arrays,
    transitions,
)
from epistore.sources.conventions.series import cut_episode, wanted
from epistore.sources.conventions.step_table import (
    as_flags,
    unless_dropped,
)
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.layouts import Steps
from epistore.sources.conventions.tables.options import AmbiguousError
from epistore.sources.formats.episode_npz.dreamer import (
    CHUNK_NAME,
    FLAGS,
    Stream,
    between_observations,
    chains_of,
    observed_keys,
)
from epistore.sources.source import Request, SourceEpisode, Unit

_ENDS = ("is_last", "done", "dones", "terminated", "truncated")


@dataclass(frozen=True)
class EpisodeNpz(TableFormat):
    name = "episode_npz"
    takes_cameras = False

    reset_row: bool | None = None
    """Whether row 0 is the reset, so that a row's action and reward are those that led to it."""

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return claim(listing, _is_episode)

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix == ".npz"]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        if self.says_arrays or self.says_bounds or not self._fits(files[0], request):
            return self.general().plan(files, listing, request)
        self.note_unread_cameras(listing, request)
        sizes = {file: array_sizes(file) for file in files}
        chunks = {f: CHUNK_NAME.fullmatch(f.path.stem) for f in files if "is_first" in sizes[f]}
        streams = chains_of({file: name for file, name in chunks.items() if name}, request)
        not_repeating: set[str] = set()
        for file in (file for file in files if next_key(sizes[file])):
            with suppress(SourceError), open_npz(file) as members:  # reading it reports its damage
                arrays = {k: m.streamed() for k, m in members.items() if m.shape and not m.error}
                steps = transitions(arrays, (), request.note)
                not_repeating |= steps.not_repeating(request, known=not_repeating)
        units: list[Unit] = []
        for file in files:
            if file in streams:
                size = sum(sum(sizes[chunk].values()) for chunk in streams[file])
                units.append(Stream(name=str(file), files=streams[file], size=size))
            elif not chunks.get(file):  # a damaged chunk too, which then fails on its own
                size = sum(sizes[file].values()) or file.size
                units.append(
                    _EpisodeFile(
                        name=str(file),
                        files=(file,),
                        size=size,
                        episodes=1,
                        reset_row=self.reset_row,
                        not_repeating=frozenset(not_repeating),
                    )
                )
        return units

    def _fits(self, file: File, request: Request) -> bool:
        """Whether a file is one episode under the names above. The first stands for all."""
        keys = array_sizes(file)
        if "is_first" in keys or not keys or self.reset_row is not None:
            return True
        if not _is_episode(keys) and not first_of(OBSERVATION_KEYS, keys) and "action" not in keys:
            return False
        with suppress(SourceError), open_npz(file) as members:
            if any(
                members[key].dtype.hasobject
                for key in (*OBSERVATION_KEYS, *ACTION_KEYS)
                if key in keys
            ):
                return False
            arrays = {k: m.value() for k, m in members.items() if not m.dtype.hasobject}
            with suppress(AmbiguousError):
                table = self.table(Steps(str(file), arrays, False), Request(request.wants))
                return len(table) <= 1 and self.has_rows_of_steps(file, request)
            return False
        return self.has_rows_of_steps(file, request)


@dataclass(frozen=True, kw_only=True)
class _EpisodeFile(Unit):
    reset_row: bool | None
    not_repeating: frozenset[str]

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        with open_npz(self.files[0]) as members:
            length = self._length(members, request)
            longer = {
                key: member.streamed()
                for key, member in members.items()
                if member.shape[:1] == (length + 1,) and key not in REWARD_KEYS and not member.error
            }
            if not first_of(OBSERVATION_KEYS, longer):
                longer = {}
            rest = {key: member for key, member in members.items() if key not in longer}
            large = [
                k for k, m in rest.items() if m.nbytes > MAX_ATTR_BYTES and not m.dtype.hasobject
            ]
            arrays = {**longer, **step_arrays(rest, length, request.note, required=large)}
            _refuse_several_episodes(self.name, arrays, request)
            request.note("each file is one episode. To cut them, use -o ends=KEY or -o max_steps=N")
            if key := first_of(("done", "dones"), arrays):
                request.note(
                    f"{key} is not taken as termination. If it is, add --rename {key}=terminated"
                )
            if longer:
                kept = wanted(name_fields(arrays, observed_keys(arrays), request.note), request)
                episode = cut_episode(self.name, kept, range(length), with_final=longer)
            elif self._has_reset_row(arrays, request):
                request.note("row 0 is the reset, so actions and rewards are moved one row up")
                episode = between_observations(self.name, arrays, range(length), True, request)
            else:
                steps = transitions(arrays, observed_keys(arrays), request.note)
                episode = steps.cut(self.name, range(length), self.not_repeating, request)
            for key, member in members.items():
                if key not in arrays and member.dtype.hasobject:
                    request.note(f"{key} is pickled, so it is left out")
                elif key not in arrays:
                    request.note(f"{key} has no row per step, so it is kept in attrs")
                    episode.attrs[key] = as_attr(member)
            yield episode

    def _length(self, members: Mapping[str, Member], request: Request) -> int:
        """The rows of the observations, less one if only they go on past the last action."""
        keys = (first_of(OBSERVATION_KEYS, members), first_of(ACTION_KEYS, members))
        lengths = [
            n for key in keys if key and not members[key].error for n in members[key].shape[:1]
        ]
        # DrQ-v2's arrays are all of one length, so there a shorter one is damage.
        if keys[1] == "actions" and len(lengths) == 2 and lengths[0] == lengths[1] + 1:
            return lengths[1]
        if (rows := count_rows(members, request)) is None:
            raise SourceError(
                f"{self.name}: it has no steps of observations or actions, only "
                f"{', '.join(members)}. Move it away, or go on without it with --skip-bad."
            )
        return rows

    def _has_reset_row(self, arrays: Mapping[str, SourceArray], request: Request) -> bool:
        if self.reset_row is not None:
            return self.reset_row
        if "action" not in arrays or not first_of(("reward", "discount", *FLAGS), arrays):
            return False
        for key in filter(arrays.__contains__, ("action", "reward")):
            is_zero = True
            with unless_dropped(f"{key}s", request.wants):
                is_zero = not np.nan_to_num(arrays[key][:1]).any()
            if not is_zero:
                raise SourceError(
                    f"{self.name}: the {key} in row 0 is not zero, so that row may not be the "
                    "reset that it is in DrQ-v2's and Dreamer's files. Pass -o reset_row=false if "
                    "a row's action was taken on its observation, or -o reset_row=true if it led "
                    "to it."
                )
        return True


def _refuse_several_episodes(
    place: str, arrays: Mapping[str, SourceArray], request: Request
) -> None:
    for key in filter(arrays.__contains__, ("is_first", *_ENDS)):
        flags = np.zeros(0, bool)
        with nullcontext() if key in FLAGS else unless_dropped(key, request.wants):
            flags = as_flags(arrays[key][:], f"{place}, {key}")
        # Some environments stay done for their last few steps.
        restarts = flags[1:] if key == "is_first" else flags[:-1] & ~flags[1:]
        if restarts.any():
            raise SourceError(
                f"{place}: by {key}, another episode starts at row {restarts.argmax() + 1}. To cut "
                "files there, with every row as a step, use --format table."
            )


def _is_episode(keys: Collection[str]) -> bool:
    if first_of(ACTION_KEYS, keys) and first_of(OBSERVATION_KEYS, keys):
        return True
    return "action" in keys and bool(first_of(REWARD_KEYS, keys) and observed_keys(keys))
