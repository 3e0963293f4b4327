"""Checking every byte of a store against its checksums."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

from epistore.core.errors import StoreError, some_of
from epistore.core.fields import groups_of
from epistore.core.progress import Progress, unreported
from epistore.format import nodes
from epistore.format.array_file import ArrayFile
from epistore.format.cells import Cells
from epistore.format.codecs import RAW
from epistore.format.disk import Bytes
from epistore.format.part import ATTRS, CHECKSUMS, MASKS, SEQ_LENGTHS, Part, is_per_step
from epistore.format.receipt import read_receipt
from epistore.format.record import PARTS, read_whole_record, to_fields


def find_damage(root: Path, progress: Progress = unreported) -> list[str]:
    """One line for each damaged field of each part, naming the episodes."""
    record = read_whole_record(root)
    problems: list[str] = []
    with _checking("the store's own records", problems):
        nodes.check_group(root / PARTS)
        for name in record.ingests:
            read_receipt(root, name)
    first, total = 0, sum(entry.episodes for entry in record.parts)
    for entry in record.parts:
        problems += damage_in(Part(root, entry, to_fields(record.fields)), first)
        first += entry.episodes
        progress(first / total, first)
    return problems


def damage_in(part: Part, first: int) -> list[str]:
    """The lines for one part, whose episodes count from `first`."""
    problems: list[str] = []
    episodes = f"episodes {first} to {first + part.entry.episodes - 1}"
    names = [SEQ_LENGTHS, ATTRS, MASKS, *part.fields]
    with _checking(f"the final observations of {episodes}", problems):
        names = part.column_names
    for name in names:
        with _checking(f"{name} of {episodes}", problems):
            if failing := [first + number for number in _failing_episodes(part, name)]:
                noun = "episode" if len(failing) == 1 else "episodes"
                line = f"{name} of {noun} {some_of(failing, 100)}: {part.column(name).path}"
                problems.append(f"{line}: the bytes are not those that were written.")
            _check_structure(part, name)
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
    folder = part.root / part.folder_of(name)
    own = [name] if isinstance(column, Cells) else []
    for group in (*groups_of(CHECKSUMS), *groups_of(name), *own):
        nodes.check_group(folder / group)
    if name == MASKS and column.rows - np.count_nonzero(column.read()) != part.entry.masked:
        raise nodes.damaged(column.path, "the commit record counts other masked steps")


def _failing_episodes(part: Part, name: str) -> Iterator[int]:
    """One pass over the column, however short its episodes are."""
    column = part.column(name)
    counts = np.diff(part.bounds).tolist() if is_per_step(name) else [1] * column.rows
    pieces: Iterator[Bytes] = column.pieces(0, column.rows)
    if isinstance(column, ArrayFile) and column.codec is RAW:
        episodes = _cut(pieces, [count * column.field.step_bytes for count in counts])
    else:
        episodes = (islice(pieces, count) for count in counts)
    for number, (episode, expected) in enumerate(zip(episodes, part.checksums(name), strict=True)):
        crc = 0
        for piece in episode:
            crc = column.checksum(piece, crc)
        if crc != expected:
            yield number


def _cut(blocks: Iterator[Bytes], sizes: list[int]) -> Iterator[Iterator[Bytes]]:
    rest: Bytes = b""

    def take(size: int) -> Iterator[Bytes]:
        nonlocal rest
        while size:
            rest = rest if len(rest) else next(blocks)
            piece, rest = rest[:size], rest[size:]
            size -= len(piece)
            yield piece

    return map(take, sizes)
