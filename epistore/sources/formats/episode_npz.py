"""One `.npz` file per episode (DrQ-v2, ExORL, Dreamer, IL-Datasets, or your own), and DreamerV3's
chunks.

`conventions/tables/recorders.py` knows what the rows of those recorders mean. DreamerV3's chunks
are one environment's stream of steps, cut into files with no regard to episodes.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import ClassVar

from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.chunked import ChunkedArray
from epistore.sources.containers.npz import NpyArray, array_names, claim_npz_files, open_npz
from epistore.sources.conventions.tables.files import FileSet
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.plain_group import AnyGroup, PlainGroup
from epistore.sources.conventions.tables.recorders import (
    OBSERVATION_KEYS,
    OUTCOME_FIELDS,
    with_discount_endings,
    with_dreamer_names,
)
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Note

_CHUNK_NAME = re.compile(r"[^-]+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)")


@dataclass(frozen=True)
class EpisodeNpz(TableFormat):
    name: ClassVar[str] = "episode_npz"
    takes_cameras_by_default = False
    has_file_per_episode = True

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return claim_npz_files(listing, _is_episode)

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix == ".npz"]

    def file_sets(self, files: Sequence[File]) -> list[FileSet]:
        chunks = {file: name for file in files if (name := _chunk_name(file))}
        chains = _chains(chunks)
        return [chains.get(f, (f,)) for f in files if f in chains or f not in chunks]

    def unit_name(self, file_set: FileSet) -> str:
        return str(file_set[0])

    def open(self, files: FileSet, stack: ExitStack, note: Note) -> AnyGroup:
        if not _chunk_name(files[0]):
            return super().open(files, stack, note)
        lengths = []
        members: dict[str, NpyArray] = {}
        for file in files:
            with open_npz(file) as found:
                members = found | members
                lengths.append(_written_rows(file, len(found["is_first"].read_all()), note))
        *starts, total = accumulate(lengths, initial=0)
        arrays = {}
        for key, member in members.items():
            read = partial(_chunk_rows, files, lengths, key, (member.dtype, member.shape[1:]))
            arrays[key] = ChunkedArray(member.dtype, (total, *member.shape[1:]), starts, read)
        return PlainGroup(f"{files[0]} and its successors", arrays)

    def adapt(self, steps: StepArrays, files: FileSet, note: Note) -> StepArrays:
        if not _chunk_name(files[0]):
            return steps
        note(
            "DreamerV3's chunks are joined, each in its longest copy, and cut at is_first; rewards "
            "are moved one row up, and the action in an episode's last row is left out"
        )
        return with_discount_endings(
            with_dreamer_names(replace(steps, has_final_row=True, late_fields=OUTCOME_FIELDS))
        )


def _is_episode(keys: Collection[str]) -> bool:
    if not {"action", "actions"}.isdisjoint(keys) and not OBSERVATION_KEYS.isdisjoint(keys):
        return True
    return "action" in keys and not {"reward", "rewards"}.isdisjoint(keys) and len(keys) > 2


def _chunk_name(file: File) -> re.Match[str] | None:
    return _CHUNK_NAME.fullmatch(file.path.stem) if "is_first" in array_names(file) else None


def _chains(chunks: dict[File, re.Match[str]]) -> dict[File, FileSet]:
    """Each chain of chunks that succeed one another, by its first chunk."""
    # A chunk is saved again, under a new name, each time it has grown.
    growing = sorted(chunks, key=lambda f: (int(chunks[f]["length"]), chunks[f]["successor"]))
    by_id = {(file.path.parent, chunks[file]["id"]): file for file in growing}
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


def _written_rows(chunk: File, rows: int, note: Note) -> int:
    """How many of a chunk's rows are steps. Early versions of DreamerV3 save an unfinished chunk at
    its full size, with whatever the memory held."""
    name = _chunk_name(chunk)
    if name is None or name["successor"].strip("0") or int(name["length"]) >= rows:
        return rows
    note("an unfinished chunk's rows past the length in its name are left out")
    return int(name["length"])


def _chunk_rows(files: FileSet, lengths: list[int], key: str, form: object, number: int) -> Array:
    with open_npz(files[number]) as members:
        rows = members[key].read_all() if key in members else None
        count = members["is_first"].shape[:1]
    if rows is None or rows.shape[:1] != count or (rows.dtype, rows.shape[1:]) != form:
        raise SourceError(
            f"{files[number]}: {key} is missing, or differs in length from is_first or in type "
            "from the first chunk's. Move the file away."
        )
    return rows[: lengths[number]]
