"""Files with one row per observation, as DrQ-v2 and Dreamer write them, and DreamerV3's chunks."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.npz import open_npz
from epistore.sources.conventions.npz_steps import (
    OBSERVATION_KEYS,
    first_of,
    name_fields,
)
from epistore.sources.conventions.series import cut_episode, wanted
from epistore.sources.conventions.step_table import (
    as_flags,
    bounds_from_starts,
    mark_incomplete,
    squeezed,
)
from epistore.sources.source import Request, SourceEpisode, Unit

FLAGS = ("is_first", "is_last", "is_terminal")
# What the environment returns along with an observation, about the action before it.
_OUTCOME = re.compile(r"rewards?|discount|success|dones?|terminated|truncated|log[_/].*")
_CHOICE = re.compile(r"actions?|logprob")
_NOT_OBSERVED = re.compile(r"physics|id|stepid|consec|reset|.*/.*")
CHUNK_NAME = re.compile(r"[^-]+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)")


@dataclass(frozen=True, kw_only=True)
class Stream(Unit):
    """Consecutive chunks of what one environment produced, cut with no regard to episodes."""

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        arrays = self._concatenated(request)
        request.note(
            "DreamerV3's chunks are joined and cut at is_first; rewards are moved one row up, and "
            "the action in an episode's last row, which has no outcome, is left out"
        )
        starts = as_flags(arrays["is_first"][:], f"{self.name}, is_first")
        for start, stop in pairwise(bounds_from_starts(starts).tolist()):
            place = f"{self.name} and its successors, row {start}"
            yield between_observations(place, arrays, range(start, stop), False, request)

    def _concatenated(self, request: Request) -> dict[str, ChunkedArray]:
        lengths: list[int] = []
        fields: dict[str, Field] = {}
        for file in self.files:
            with open_npz(file) as members:
                for key, member in members.items():
                    fields.setdefault(key, Field(member.dtype, member.shape[1:]))
                lengths.append(_written_rows(file, len(members["is_first"].whole()), request))
        *starts, total = accumulate(lengths, initial=0)

        def array(key: str, field: Field) -> ChunkedArray:
            def decode(number: int) -> Array:
                with open_npz(self.files[number]) as members:
                    rows = members[key].whole() if key in members else np.empty(0)
                    shape = (members["is_first"].shape[0], *field.shape)
                if (rows.dtype, rows.shape) != (field.dtype, shape):
                    raise SourceError(
                        f"{self.files[number]}: {key} is missing, or differs in length from "
                        "is_first or in type from the first chunk's. Move the file away."
                    )
                return rows[: lengths[number]]

            return ChunkedArray(field.dtype, (total, *field.shape), starts, decode)

        return {key: array(key, field) for key, field in fields.items()}


def _written_rows(chunk: File, rows: int, request: Request) -> int:
    """Early releases save an unfinished chunk at its full size, with whatever the memory held."""
    name = CHUNK_NAME.fullmatch(chunk.path.stem)
    if name is None or name["successor"].strip("0") or int(name["length"]) >= rows:
        return rows
    request.note("an unfinished chunk's rows past the length in its name are left out")
    return int(name["length"])


def between_observations(
    place: str, arrays: Mapping[str, SourceArray], rows: range, actions_late: bool, request: Request
) -> SourceEpisode:
    """An episode with one row per observation, and so with one row more than it has steps."""
    flags = {
        key: as_flags(arrays[key][rows.start : rows.stop], f"{place}, {key}")
        for key in FLAGS
        if key in arrays
    }
    values = {key: array for key, array in arrays.items() if key not in flags}
    outcomes = set(filter(_OUTCOME.fullmatch, values))
    choices = set(filter(_CHOICE.fullmatch, values))
    kept = wanted(name_fields(values, observed_keys(values), request.note), request)
    late = outcomes | choices if actions_late else outcomes
    episode = cut_episode(place, kept, rows[:-1], late, values.keys() - outcomes - choices)
    is_last = flags.get("is_last", np.arange(len(rows)) == len(rows) - 1)
    is_terminal = flags.get("is_terminal")
    if is_terminal is None and "discount" in values:
        is_terminal = squeezed(values["discount"][rows.start : rows.stop]) == 0
    if flags:
        request.note(f"{', '.join(flags)} are stored as episode bounds and endings, not as fields")
    if is_terminal is not None:
        episode.fields["terminated"] = is_terminal[1:]
        episode.fields["truncated"] = (is_last & ~is_terminal)[1:]
        is_last = is_last | is_terminal
    if not is_last[-1:].all() or not flags.get("is_first", np.ones(1))[:1].all():
        mark_incomplete(episode, request.note)
    return episode


def chains_of(
    chunks: Mapping[File, re.Match[str]], request: Request
) -> dict[File, tuple[File, ...]]:
    """Each run of chunks that succeed one another, by its first."""
    # A chunk is saved again, under a new name, each time it has grown.
    growing = sorted(chunks, key=lambda f: (int(chunks[f]["length"]), chunks[f]["successor"]))
    by_id = {(file.path.parent, chunks[file]["id"]): file for file in growing}
    if len(by_id) < len(chunks):
        request.note("of a chunk that was saved several times, the longest copy is read")
    successors = {f: by_id.get((f.path.parent, chunks[f]["successor"])) for f in by_id.values()}
    followers = set(successors.values())
    chains = {}
    for first in sorted(successors, key=followers.__contains__):
        chain: list[File] = []
        file: File | None = first
        while file in successors:
            chain.append(file)
            file = successors.pop(file)
        if chain:
            chains[first] = tuple(chain)
    return chains


def observed_keys(keys: Collection[str]) -> list[str]:
    """Dreamer has no one key for its observation: every entry of it is an array of its own."""
    if first_of(OBSERVATION_KEYS, keys):
        return []
    patterns = (_OUTCOME, _CHOICE, _NOT_OBSERVED)
    return [k for k in keys if k not in FLAGS and not any(p.fullmatch(k) for p in patterns)]
