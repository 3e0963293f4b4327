"""The tables of one file or folder, read as episodes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from epistore.core.errors import SourceError
from epistore.sources.containers.json_lines import read_json
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.pixels import unswapped
from epistore.sources.conventions.series import as_attrs, stated_fps
from epistore.sources.conventions.step_table import as_flags
from epistore.sources.conventions.tables.agreement import FieldAgreement, UsualFields
from epistore.sources.conventions.tables.camera_plan import CamerasByField
from epistore.sources.conventions.tables.camera_reader import CameraReader
from epistore.sources.conventions.tables.files import FileSet, place_of
from epistore.sources.conventions.tables.layouts import GroupPath, split_by_layout, table_paths
from epistore.sources.conventions.tables.opening import DecodedFiles, is_streamed
from epistore.sources.conventions.tables.plain_group import AnyGroup
from epistore.sources.conventions.tables.producer import Producer
from epistore.sources.conventions.tables.recorders import (
    with_actions_unflattened,
    with_recorder_conventions,
)
from epistore.sources.conventions.tables.roles import EPISODE_NAME, with_columns_picked
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.conventions.tables.table import Table
from epistore.sources.conventions.units import each_episode
from epistore.sources.source import Request, SourceEpisode, Unit


@dataclass(frozen=True, kw_only=True)
class TablesUnit(Unit):
    """Reads one file set, or a part of a large HDF5 file."""

    producer: Producer
    file_set: FileSet
    """The files of its tables. `files` also has those of the cameras."""
    agreement: FieldAgreement
    usual_fields: UsualFields | None = None
    """What most of its tables have. None if there is only one."""
    decoded: DecodedFiles | None = None
    cameras: CamerasByField = field(default_factory=dict)
    paths: Sequence[GroupPath] | None = None
    """The groups to read, if not all."""
    episode_numbers: Sequence[int] | None = None
    """The episodes of its one table to read, if not all."""

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        sidecar = read_json(self.metadata_files[0]) if self.metadata_files else None
        place, has_several = str(place_of(self.file_set)), self.usual_fields is not None
        cameras = CameraReader(place, self.cameras, has_several, request)
        with self.opened(request) as (root, scratch), closing(cameras):
            paths = self.paths or table_paths(root, self.producer, request.note)
            for path, attrs, table in self.tables(root, paths, scratch, request):
                if isinstance(table, SourceError):
                    yield table
                    continue
                if sidecar is not None:
                    attrs = self.producer.sidecar_attrs(sidecar, path) | attrs
                self.agreement.widen(table)
                attrs = as_attrs(attrs, request.note)
                episode = partial(self._episode, table, attrs, cameras, request)
                yield from each_episode(episode, self.episode_numbers or range(len(table)))

    @contextmanager
    def opened(self, request: Request) -> Iterator[tuple[AnyGroup, Scratch]]:
        """The root group of the file set, and scratch space for as long as it is read."""
        with Scratch.temporary() as scratch, ExitStack() as stack:
            if is_streamed(self.file_set):
                yield self.producer.open(self.file_set, stack, request.note), scratch
            else:
                values = self.decoded.get() if self.decoded else None
                load = partial(self.producer.load, self.file_set, scratch, request.note)
                yield values or load(lambda key: False), scratch

    def tables(
        self, root: AnyGroup, paths: Sequence[GroupPath], scratch: Scratch, request: Request
    ) -> Iterator[tuple[GroupPath, dict[str, Any], Table | SourceError]]:
        """Each table, or the error in its place, after the path and the attributes of its group."""
        not_per_step = self.usual_fields.not_per_step() if self.usual_fields else set()
        table = partial(self._table, not_per_step, scratch, request)
        shared = root.attrs()
        for path in paths:
            try:
                group = reduce(lambda group, name: group.group(name), path, root)
                attrs = shared | group.attrs()
                # A group called `demo_3` is one episode, but one called `train` may hold many.
                is_episode = any(map(EPISODE_NAME.fullmatch, path))
                if is_episode:
                    request.note("each group or list item that has actions is one episode")
                is_whole_file = not path and len(self.file_set) == 1
                steps = StepArrays(
                    group.place, group.arrays(), self.producer, is_episode, is_whole_file
                )
                steps = with_columns_picked(with_actions_unflattened(steps, request.note))
                for each in each_episode(table, split_by_layout(steps, request.note)):
                    yield path, attrs, each
            except SourceError as error:
                yield path, {}, error

    def _table(
        self, not_per_step: Collection[str], scratch: Scratch, request: Request, steps: StepArrays
    ) -> Table:
        steps = self.producer.adapt(steps, self.file_set, request.note)
        steps = with_recorder_conventions(steps, self.file_set[0].path.name, request.note)
        table = Table.of(steps, not_per_step, scratch, request)
        table.fields.series.pop(self.producer.mask_key or "", None)
        if self.usual_fields:
            self.usual_fields.check(table)
        return table

    def _episode(
        self,
        table: Table,
        attrs: dict[str, Any],
        cameras: CameraReader,
        request: Request,
        number: int,
    ) -> SourceEpisode:
        rows, place = table.rows(number), table.steps.place
        if len(table) > 1 or not (table.steps.is_episode or self.producer.has_file_per_episode):
            within = self.producer.episode_place
            place += ", " + within.format(number=number, start=rows.start, stop=rows.stop)
        episode = table.episode(number, place, self.agreement.needing_next, request)
        if (valid := table.steps.arrays.get(self.producer.mask_key or "")) is not None:
            episode.masks = as_flags(valid[rows.start : rows.stop], place)
        cameras.add_to(episode, table, number)
        episode.attrs = attrs | episode.attrs | _task_of(episode)
        episode.attrs = stated_fps(episode.attrs) | episode.attrs
        if self.producer.swaps_colours(self.file_set[0], request.note):
            for values in (episode.fields, episode.final):
                for name, frames in values.items():
                    values[name] = unswapped(frames, f"{place}, {name}", request.note)
        return episode


def _task_of(episode: SourceEpisode) -> dict[str, Any]:
    """The attrs for a column of text called `task`. It stays a field, as the task may change."""
    rows = episode.fields.get("task")
    if not isinstance(rows, np.ndarray) or not len(rows) or not isinstance(rows[0], str):
        return {}
    tasks = [cell for cell in dict.fromkeys(rows.tolist()) if cell]
    return ({"task": tasks[0]} if tasks else {}) | ({"tasks": tasks} if tasks[1:] else {})
