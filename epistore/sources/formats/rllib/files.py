"""RLlib's files: telling them from others, their order, and their batches."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from typing import Any

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES
from epistore.io.file import File
from epistore.sources.containers.json_lines import is_cut_in_first_line, parse_line
from epistore.sources.containers.lines import lines_of
from epistore.sources.formats.rllib.batch import (
    Batch,
    ReadState,
    batch_of_steps,
    batches_of_row,
    cells_of_short_batches,
    each_or_error,
)
from epistore.sources.formats.rllib.packing import is_packed
from epistore.sources.formats.rllib.spool import SpooledTables

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")

_JSON_WRITER_NAME = re.compile(r"output-(.*)_worker-([0-9]{1,9})_([0-9]{1,9})\.json")
_RAY_DATA_NAME = re.compile(r"\w+_[0-9]{6}_[0-9]{6}(-[0-9]+)?\.(json|parquet)")
_TYPE = re.compile(rb'"type"\s*:\s*"(Sample|MultiAgent)Batch"')
_KEY = re.compile(
    rb'"(obs|new_obs|actions|rewards|dones|terminateds|truncateds|eps_id|t|advantages|infos'
    rb'|weights|agent_index|prev_actions|policy_batches|episode_starts)"\s*:'
)
_MARKS = (b"new_obs", b"dones", b"terminateds", b"truncateds", b"eps_id")
_MAX_LINES = 1024


def rllib_files(files: list[File]) -> list[File]:
    """The files that hold RLlib's rows, and the damaged files among them."""
    verdicts = {file: _is_rllib(file) for file in files}
    homes = {(file.path.parent, file.suffix) for file, verdict in verdicts.items() if verdict}
    # A recording has a folder for each write, so a damaged file may be alone in its own.
    runs = {folder.parent for folder, _ in homes if folder.name.startswith("run-")}
    return [
        file
        for file, verdict in verdicts.items()
        if verdict
        or _JSON_WRITER_NAME.fullmatch(file.name)
        or (
            (verdict is None or _RAY_DATA_NAME.fullmatch(file.name))
            and ((file.path.parent, file.suffix) in homes or file.path.parent.parent in runs)
        )
    ]


def in_recorded_order(files: list[File]) -> list[File]:
    """The files with each worker's together. JsonWriter's names sort by time, but an episode goes
    on in the same worker's next file."""
    ordered = []
    for folder, group in groupby(files, lambda f: f.path.parent if worker_of(f) else None):
        run = list(group)
        ordered += run if folder is None else _by_worker(run)
    return ordered


def worker_of(file: File) -> str | None:
    found = _JSON_WRITER_NAME.fullmatch(file.name)
    return found[2] if found else None


def batches_of(file: File, reading: ReadState) -> Iterator[Batch | SourceError]:
    """The file's batches, with an error in place of each bad row, or of its unreadable rest."""
    try:
        if isinstance(file, SpooledTables):
            from epistore.sources.formats.rllib.tables import batches_of_tables

            yield from batches_of_tables(file, file.tables(), reading)
        elif file.suffix == ".parquet":
            from epistore.sources.formats.rllib.tables import batches_of_parquet

            yield from batches_of_parquet(file, reading)
        else:
            yield from _batches_of_json(file, reading)
    except SourceError as error:
        yield error


def _by_worker(files: list[File]) -> list[File]:
    names = {file: found for file in files if (found := _JSON_WRITER_NAME.fullmatch(file.name))}
    numbers = {file: (int(found[2]), int(found[3])) for file, found in names.items()}
    if len(set(numbers.values())) == len(files):
        return sorted(files, key=numbers.__getitem__)
    # Several runs wrote here, and each counted from 0.
    return sorted(files, key=lambda file: (numbers[file][0], names[file][1], numbers[file][1]))


def _is_rllib(file: File) -> bool | None:
    """Whether a file holds RLlib's rows, or None if it is too damaged to tell."""
    if file.is_lfs_pointer:
        return None
    if file.suffix == ".parquet":
        from epistore.sources.formats.rllib.tables import is_rllib_table

        return is_rllib_table(file)
    for size in (2**16, 2**24):
        head = file.head(size)
        keys = set(_KEY.findall(head))
        is_marked = not keys.isdisjoint(_MARKS)
        if b"episode_starts" in keys:
            return False
        is_indented = re.match(rb"[^\w\[]*\{\s*\n", head)  # as configs are, and rows never
        if _TYPE.search(head) or (is_marked and {b"obs", b"rewards"} <= keys and not is_indented):
            return True
        if not keys or file.size <= size:
            break
    is_cut = len(head) == file.size and is_cut_in_first_line(head)
    return None if head.startswith(b"\0") or (is_cut and (keys or b'"type"' in head)) else False


def _batches_of_json(file: File, reading: ReadState) -> Iterator[Batch | SourceError]:
    # Rows of one step are gathered: an array for each would cost more than the parsing.
    steps: list[tuple[int, dict[str, Any]]] = []
    size = 0
    for line in lines_of(file):
        try:
            row: dict[str, Any] | SourceError = parse_line(file, line)
        except SourceError as error:
            row = error
        step = row if isinstance(row, dict) and _is_step(row) else {}
        if steps and (
            step.keys() != steps[0][1].keys() or len(steps) >= _MAX_LINES or size > BLOCK_BYTES
        ):
            yield from _gathered(file, steps, reading)
            steps, size = [], 0
        if step:
            steps.append((line.number, step))
            size += len(line.data)
        elif isinstance(row, SourceError):
            yield row
        else:
            yield from _batches_of_line(file, line.number, row, reading)
    if steps:
        yield from _gathered(file, steps, reading)


def _is_step(row: dict[str, Any]) -> bool:
    rewards = row.get("rewards")
    if row.get("type") == "SampleBatch":
        return type(rewards) is list and len(rewards) == 1 and "seq_lens" not in row
    return "type" not in row and not (isinstance(rewards, list) or is_packed(rewards))


def _gathered(
    file: File, steps: list[tuple[int, dict[str, Any]]], reading: ReadState
) -> Iterable[Batch | SourceError]:
    numbers, rows = zip(*steps, strict=True)
    if "type" not in rows[0]:
        return each_or_error(partial(_step_batches, file, steps, reading), len(steps))
    # Only `batches_of_row` tells a Tuple space from steps, and finds the bad row.
    if (
        not reading.tuples
        and reading.wants_policy(None)
        and (cells := cells_of_short_batches(rows))
    ):
        with suppress(SourceError):
            return [batch_of_steps(cells, lambda n: f"{file}, line {numbers[n]}", True, reading)]
    return chain.from_iterable(_batches_of_line(file, *step, reading) for step in steps)


def _batches_of_line(
    file: File, number: int, row: dict[str, Any], reading: ReadState
) -> Iterable[Batch | SourceError]:
    try:
        return batches_of_row(row, f"{file}, line {number}", True, reading)
    except SourceError as error:
        return [error]


def _step_batches(
    file: File, steps: list[tuple[int, dict[str, Any]]], reading: ReadState, start: int, stop: int
) -> list[Batch]:
    numbers, rows = zip(*steps[start:stop], strict=True)
    cells = {key: [row[key] for row in rows] for key in rows[0]}
    return [batch_of_steps(cells, lambda step: f"{file}, line {numbers[step]}", True, reading)]
