"""Checking every byte of a store against its checksums."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from epistore.core.errors import StoreError, some_of
from epistore.core.fields import MASKS, groups_of
from epistore.core.progress import Progress, unreported
from epistore.core.rows import blocks_of
from epistore.format import nodes
from epistore.format.codecs import RAW
from epistore.format.column import RowError
from epistore.format.part import ATTRS, CHECKSUMS, SEQ_LENGTHS, Part
from epistore.format.receipt import read_receipt
from epistore.format.record import PARTS, to_fields
from epistore.io.path import RemotePath
from epistore.reading.origin import record_at


def find_damage(
    root: Path | RemotePath, progress: Progress = unreported, decode: bool = False
) -> list[str]:
    """One line for each damaged field of each part, naming the episodes.

    `decode` also decodes every frame, which finds what was damaged already in the source.
    """
    record = record_at(root)
    problems: list[str] = []
    with _checking("the store's own records", problems):
        nodes.check_group(root / PARTS)
        for name in record.ingests:
            read_receipt(root, name)
    first, total = 0, sum(entry.episodes for entry in record.parts)
    for entry in record.parts:
        problems += damage_in(Part(root, entry, to_fields(record.fields)), first, decode)
        first += entry.episodes
        progress(first / total, first)
    return problems


def damage_in(part: Part, first: int, decode: bool = False) -> list[str]:
    """The lines for one part, whose episodes count from `first`."""
    problems: list[str] = []
    episodes = f"episodes {first} to {first + part.entry.episodes - 1}"
    names = [SEQ_LENGTHS, ATTRS, MASKS, *part.fields]
    with _checking(f"the final observations of {episodes}", problems):
        names = part.column_names
    for name in names:
        with _checking(f"{name} of {episodes}", problems):
            if failing := [first + number for number in part.failing_episodes(name)]:
                noun = "episode" if len(failing) == 1 else "episodes"
                line = f"{name} of {noun} {some_of(failing, 100)}: {part.column(name).file.path}"
                problems.append(f"{line}: the bytes are not those that were written.")
            _check_structure(part, name)
            if decode and not failing:
                problems += _undecodable(part, name, first)
    return problems


@contextmanager
def _checking(what: str, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        problems.append(f"{what}: {str(error).removesuffix(nodes.DAMAGE_REMEDY)}")


def _check_structure(part: Part, name: str) -> None:
    column = part.column(name)
    column.check()
    for group in (*groups_of(CHECKSUMS), *groups_of("" if name in part.entry.blank else name)):
        nodes.check_group(part.root / part.folder_of(name) / group)
    if name == MASKS and column.rows - np.count_nonzero(column.read()) != part.entry.masked:
        raise nodes.damaged(column.file.path, "the commit record counts other masked steps")


def _undecodable(part: Part, name: str, first: int) -> Iterator[str]:
    if part.column(name).codec is RAW:
        return
    for number, start in enumerate(part.episode_bounds(name)[:-1].tolist()):
        try:
            deque(blocks_of(part.episode_rows(name, number)), maxlen=0)
        except RowError as error:
            cause = f"step {error.row - start} does not decode ({error.cause})"
            yield f"{name} of episode {first + number}: {error.path}: {cause}."
