"""IL-Datasets' step tables: one JSON line per step, with or without images beside them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, islice
from typing import ClassVar, Literal

from epistore.core.errors import SourceError, UsageError, some_of
from epistore.core.fields import in_group
from epistore.core.rows import EncodedImages, to_array
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.json_lines import is_cut_in_first_line
from epistore.sources.conventions.columns import Schema, SchemaSurvey
from epistore.sources.conventions.units import each_episode
from epistore.sources.formats.maze.images import images_for, is_image_archive, read_image
from epistore.sources.formats.maze.table import EpisodeLines, LineStart, episodes_of
from epistore.sources.source import Format, Request, SourceEpisode, Unit

LastLine = Literal["step", "final"]

_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PUBLISHED_SPLITS = {"all_routes", "single_route", "shortest_route"}
_CAMERA = "frames/image"
_UNIT_BYTES = 2**24


@dataclass(frozen=True)
class Maze(Format):
    name: ClassVar[str] = "maze"

    last_line: LastLine = "step"
    """Whether an episode's last line is a step, or only its final observation."""

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        tables = {file for file in listing if file.suffix in _SUFFIXES and _is_table(file)}
        folders = {table.path.parent for table in tables}
        return [
            file
            for file in listing
            if file in tables
            or (file.path.parent in folders and (is_image_archive(file) or _is_damaged(file)))
        ]

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix == ".jsonl"]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        tables = [file for file in files if file.suffix in _SUFFIXES]
        is_alone = len({table.path.parent for table in tables}) == 1
        tables = [table for table in tables if table.path.stem == request.split] or tables
        schema_survey = SchemaSurvey()
        surveys = [_MazeSurvey.of(table, schema_survey, request) for table in tables]
        if request.split is None:
            _refuse_overlap(surveys)
        schema = schema_survey.schema(request.note)
        request.note("episode_starts is not stored: it says where each episode begins")
        if self.last_line == "final":
            request.note("of each episode's last line only the observation is kept, in final")
        elif "maze" in schema.fields:
            request.note(
                "Maze repeats the last action and reward on each episode's last line. It is kept "
                "as a step; -o last_line=final makes it the final observation"
            )
        maze_is_attr = not any(survey.maze_varies for survey in surveys)
        units: list[Unit] = []
        for survey in surveys:
            images = {}
            if survey.stems and request.wants(_CAMERA):
                images = images_for(survey.table, survey.stems, listing, is_alone)
            units += [
                _MazeUnit(
                    name=f"{survey.table}, line {run.start.number}",
                    files=(survey.table, *run.images.values()),
                    size=run.size,
                    episodes=run.episodes,
                    splits=(survey.table.path.stem,),
                    run=run,
                    schema=schema,
                    maze_is_attr=maze_is_attr,
                    last_line=self.last_line,
                )
                for run in survey.runs(images)
            ]
        return units


@dataclass
class _EpisodeRun:
    """Consecutive episodes of a table."""

    start: LineStart
    episodes: int = 0
    size: int = 0
    images: dict[str, File] = field(default_factory=dict)


@dataclass
class _MazeSurvey:
    """What a first pass over a table shows."""

    table: File
    episodes: list[tuple[LineStart, list[str]]] = field(default_factory=list)
    """Where each starts, and the stems of its images."""
    stems: set[str] = field(default_factory=set)
    maze_varies: bool = False

    @classmethod
    def of(cls, table: File, schema_survey: SchemaSurvey, request: Request) -> "_MazeSurvey":
        survey = cls(table)
        for episode in episodes_of(table, LineStart(0, 1), request):
            if episode.error is not None and not request.skip_bad:
                raise episode.error
            survey.episodes.append((episode.start, episode.stems))
            survey.stems.update(episode.stems)
            for _, columns in episode.pieces:
                schema_survey.observe(columns)
            survey.maze_varies |= bool(episode.pieces) and episode.maze is None
        return survey

    def runs(self, images: dict[str, File]) -> list[_EpisodeRun]:
        runs: list[_EpisodeRun] = []
        for start, stems in self.episodes:
            if not runs or runs[-1].size >= _UNIT_BYTES:
                runs.append(_EpisodeRun(start))
            found = {stem: images[stem] for stem in stems if stem in images}
            runs[-1].episodes += 1
            runs[-1].images.update(found)
            runs[-1].size += self.table.size // len(self.episodes)
            runs[-1].size += sum(image.size for image in found.values())
        return runs


@dataclass(frozen=True, kw_only=True)
class _MazeUnit(Unit):
    run: _EpisodeRun
    schema: Schema
    maze_is_attr: bool
    last_line: LastLine

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        episodes = episodes_of(self.files[0], self.run.start, request)
        own = islice(episodes, self.episodes)
        yield from each_episode(lambda each: each.error or self._stored(each, request), own)

    def _stored(self, episode: EpisodeLines, request: Request) -> SourceEpisode:
        stored = self.schema.episode(episode.pieces, request)
        if self.maze_is_attr and stored.fields.pop("maze", None) is not None:
            stored.attrs["maze"] = episode.maze
            request.note("maze is the same all episode, so it is kept in attrs")
        if episode.is_cut:
            stored.attrs["incomplete"] = True
            request.note("lines before the first start flag are kept as an incomplete episode")
        has_frames = bool(episode.stems) and request.wants(_CAMERA)
        frames = self._frames(episode) if has_frames else []
        if self.last_line == "final":
            for name, rows in stored.fields.items():
                steps = to_array(rows)
                stored.fields[name] = steps[:-1]
                if in_group(name, "observations"):
                    stored.final[name] = steps[-1]
            if has_frames:
                stored.final[_CAMERA] = frames.pop()
        if has_frames:
            stored.fields = {_CAMERA: EncodedImages(frames), **stored.fields}
        return stored

    def _frames(self, episode: EpisodeLines) -> list[bytes]:
        return [
            read_image(self.run.images, stem, f"{self.files[0]}, line {number}")
            for number, stem in zip(episode.numbers, episode.stems, strict=True)
        ]


def _is_table(file: File) -> bool:
    head = file.head(2**12)
    if re.search(rb'"(obs|episode_starts)"\s*:', head) is None:
        return False
    return any(
        all(re.search(rb'"%b"\s*:' % key, text) for key in (b"obs", b"episode_starts"))
        for text in map(file.head, (2**12, 2**22))
    )


def _is_damaged(file: File) -> bool:
    """Whether a file beside a table is evidently one too, though it cannot be told by its keys."""
    if file.suffix != ".jsonl":
        return False
    is_known = file.path.stem.lower() in {*_PUBLISHED_SPLITS, "dataset", "teacher"}
    head = file.head(2**22)
    return is_known or file.is_lfs_pointer or (b'"obs"' in head and is_cut_in_first_line(head))


def _refuse_overlap(surveys: list[_MazeSurvey]) -> None:
    for first, second in combinations(surveys, 2):
        paths = first.table.path, second.table.path
        are_published = {path.stem.lower() for path in paths} <= _PUBLISHED_SPLITS
        if paths[0].parent == paths[1].parent and (
            are_published or not first.stems.isdisjoint(second.stems)
        ):
            splits = some_of(dict.fromkeys(survey.table.path.stem for survey in surveys), 10)
            raise UsageError(
                f"{first.table}: this split overlaps {paths[1].stem}, so taking all splits would "
                f"store episodes twice. Choose one with --split: {splits}."
            )
