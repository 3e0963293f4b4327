"""Cutting a table's lines into episodes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.json_lines import parse_line
from epistore.sources.containers.lines import Line, lines_of
from epistore.sources.conventions.columns import FieldArrays, columns_from, merged
from epistore.sources.conventions.step_table import squeezed
from epistore.sources.source import Note, Request, Wants

_REMEDY = "Mend the line, or go on without its episode with --skip-bad."
_RAISED_FLAG = re.compile(rb'"episode_starts"\s*:\s*(1|true)')


class LineStart(NamedTuple):
    offset: int
    number: int


@dataclass
class EpisodeLines:
    """The lines of one episode, parsed."""

    start: LineStart
    is_cut: bool
    """Whether it lacks a start flag."""
    numbers: list[int] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    error: SourceError | None = None
    pieces: list[tuple[str, FieldArrays]] = field(default_factory=list)
    """The columns, each run of them with its place. Empty if there is an error."""
    stems: list[str] = field(default_factory=list)
    """The names of its image files without their suffix, if it has any."""

    @property
    def maze(self) -> str | None:
        """The text of the maze, if every line has the same."""
        first = self.rows[0].get("maze")
        is_constant = isinstance(first, str) and all(row.get("maze") == first for row in self.rows)
        return first if is_constant else None


def episodes_of(table: File, start: LineStart, request: Request) -> Iterator[EpisodeLines]:
    for episode in _rejoined(_cut_at_flags(table, start), request.note):
        if episode.error is None:
            try:
                _convert(episode, table, request.wants)
            except SourceError as error:
                episode.error = error
        yield episode


def _cut_at_flags(table: File, start: LineStart) -> Iterator[EpisodeLines]:
    episode = None
    for line in lines_of(table, *start):
        try:
            row, error = _row(table, line), None
            is_start = bool(row.pop("episode_starts"))
        except SourceError as caught:
            # Unless its flag is still legible, the line may belong to the episode before it.
            row, error, is_start = {}, caught, _RAISED_FLAG.search(line.data) is not None
        if episode is None or is_start:
            if episode is not None:
                yield episode
            episode = EpisodeLines(LineStart(line.offset, line.number), is_cut=not is_start)
        episode.numbers.append(line.number)
        episode.rows.append(row)
        episode.error = episode.error or error
    if episode is not None:
        yield episode


def _row(table: File, line: Line) -> dict[str, Any]:
    row = parse_line(table, line)
    for key in ("obs", "episode_starts"):
        if key not in row:
            raise SourceError(f"{table}, line {line.number}: {key} is missing. {_REMEDY}")
    if row["episode_starts"] not in (0, 1):
        raise SourceError(
            f"{table}, line {line.number}: episode_starts is {row['episode_starts']!r:.40}, "
            f"but a flag is 0 or 1. {_REMEDY}"
        )
    return row


def _rejoined(episodes: Iterator[EpisodeLines], note: Note) -> Iterator[EpisodeLines]:
    """Joins the two lines of an episode of one move. Maze's last line repeats the one before it, so
    there both have the start flag."""
    held = None
    for episode in episodes:
        if held is not None and _is_one_move(held, episode):
            held.numbers += episode.numbers
            held.rows += episode.rows
            note("a line that only repeats the start line before it ends an episode of one move")
            continue
        if held is not None:
            yield held
        held = episode
    if held is not None:
        yield held


def _is_one_move(first: EpisodeLines, second: EpisodeLines) -> bool:
    return (
        len(first.rows) == len(second.rows) == 1
        and not first.is_cut
        and "maze" in first.rows[0]
        and first.rows[0] | {"obs": None} == second.rows[0] | {"obs": None}
    )


def _convert(episode: EpisodeLines, table: File, wants: Wants) -> None:
    places = [f"{table}, line {number}" for number in episode.numbers]
    rows = episode.rows
    are_names = [isinstance(row["obs"], str) for row in rows]
    if any(are_names):
        if not all(are_names):
            place = places[are_names.index(False)]
            raise SourceError(f"{place}: obs is not an image's name like the others. {_REMEDY}")
        episode.stems = [PureWindowsPath(row.pop("obs")).stem for row in rows]
    try:
        if all(row.keys() == rows[0].keys() for row in rows):
            episode.pieces = [(places[0], _columns(rows, places[0], wants))]
            return
    except SourceError:
        pass  # converted again line by line, so that the error names the line
    episode.pieces = [
        (at, _columns([row], at, wants)) for at, row in zip(places, rows, strict=True)
    ]


def _columns(rows: list[dict[str, Any]], place: str, wants: Wants) -> FieldArrays:
    names = {key: "observations" if key == "obs" else key for key in rows[0]}
    groups = (columns_from(names[k], [row[k] for row in rows], place, True, wants) for k in names)
    columns = merged(groups, place)
    if "rewards" in columns:
        columns["rewards"] = squeezed(columns["rewards"])
    actions = columns.get("actions")
    if actions is not None and actions.dtype == np.int64:
        narrow = actions.astype(np.int32)  # as the format's author declares them
        columns["actions"] = narrow if np.array_equal(narrow, actions) else actions
    return columns
