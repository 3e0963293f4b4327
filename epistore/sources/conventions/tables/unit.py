"""The tables of one file or folder, read as episodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from epistore.core.errors import SourceError
from epistore.io.limits import MAX_NESTING
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import Group
from epistore.sources.containers.json_lines import read_json
from epistore.sources.conventions.pixels import unswapped
from epistore.sources.conventions.series import as_attrs, stated_fps
from epistore.sources.conventions.tables.beside import (
    CameraReader,
    Cameras,
    decoded_size,
)
from epistore.sources.conventions.tables.cameras import Whole
from epistore.sources.conventions.tables.files import place_of
from epistore.sources.conventions.tables.layouts import (
    GroupPath,
    Steps,
    split,
    table_paths,
)
from epistore.sources.conventions.tables.roles import EPISODE_NAME
from epistore.sources.conventions.tables.table import (
    Agreement,
    Table,
    without_actions,
)
from epistore.sources.conventions.tables.values import AnyGroup, Values
from epistore.sources.conventions.units import each_episode
from epistore.sources.source import Request, SourceEpisode, Unit

if TYPE_CHECKING:
    from epistore.sources.conventions.tables.format import TableFormat


@dataclass(frozen=True, kw_only=True)
class TablesUnit(Unit):
    """A file or a folder of arrays, or some of its groups, or some episodes of its one table."""

    format: "TableFormat"
    cameras: Cameras = field(default_factory=dict)
    steps: int = 0
    """Roughly how many, if it was surveyed."""
    has_several: bool = False
    """Whether the file has several tables, if it was surveyed."""
    agreed: Agreement | None = None
    paths: Sequence[GroupPath] | None = None
    numbers: Sequence[int] | None = None

    @property
    def whole(self) -> Whole:
        """Its files without those of the cameras, which come last."""
        count = sum(len(camera.files) for each in self.cameras.values() for camera in each)
        return self.files[: len(self.files) - count]

    def with_cameras(self, cameras: Cameras, frame_bytes: dict[str, int]) -> "TablesUnit":
        files = (file for each in cameras.values() for camera in each for file in camera.files)
        size = self.size + decoded_size(cameras, self.steps, frame_bytes)
        return replace(self, cameras=cameras, files=(*self.whole, *files), size=size)

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        description = read_json(self.metadata_files[0]) if self.metadata_files else None
        place = str(place_of(self.whole))
        cameras = CameraReader(place, self.cameras, self.has_several, self.format, request)
        with self.format.opened(self.whole, request.note) as root, closing(cameras):
            if not (paths := self.paths or table_paths(root, self.format, request.note)):
                raise without_actions(root.place, some_arrays(root))
            tables: Iterable[tuple[GroupPath, dict[str, Any], Table | SourceError]]
            tables = self.tables(root, paths, request)
            if (agreed := self.agreed) is None:
                agreed, tables = Agreement(), list(tables)
                for _, _, table in tables:
                    if isinstance(table, Table):
                        agreed.add(table, request)
            for path, attrs, table in tables:
                if isinstance(table, SourceError):
                    yield table
                    continue
                if description is not None:
                    attrs = self.format.described(description, path) | attrs
                table.widen(agreed.dtypes)
                episode = partial(
                    self._episode, table, agreed, as_attrs(attrs, request.note), cameras, request
                )
                yield from each_episode(episode, self.numbers or range(len(table)))

    def tables(
        self, root: AnyGroup, paths: Sequence[GroupPath], request: Request
    ) -> Iterator[tuple[GroupPath, dict[str, Any], Table | SourceError]]:
        """Each table, with the path and the attributes of its group."""
        for path in paths:
            try:
                group = reduce(lambda group, name: group.group(name), path, root)
                attrs = root.attrs() | group.attrs()
                # A group called `train` may hold many episodes.
                is_episode = any(map(EPISODE_NAME.fullmatch, path))
                if is_episode:
                    request.note("each group or list item that has actions is one episode")
                steps = Steps(group.place, group.arrays(), is_episode)
                for each in split(steps, self.format, request.note):
                    try:
                        yield path, attrs, self.format.table(each, request)
                    except SourceError as error:
                        yield path, attrs, error
            except SourceError as error:
                yield path, {}, error

    def _episode(
        self,
        table: Table,
        agreed: Agreement,
        attrs: dict[str, Any],
        cameras: CameraReader,
        request: Request,
        number: int,
    ) -> SourceEpisode:
        episode = table.episode(number, agreed, request)
        cameras.add_to(episode, table, number)
        episode.attrs = attrs | episode.attrs
        episode.attrs = stated_fps(episode.attrs) | episode.attrs
        if self.format.swaps_colours(self.files[0], request.note):
            for values in (episode.fields, episode.final):
                for name, rows in values.items():
                    values[name] = unswapped(rows, f"{episode.place}, {name}", request.note)
        return episode


def some_arrays(group: AnyGroup) -> Mapping[str, SourceArray]:
    """Of many episodes only the first one's, by the names that options would give them."""
    names = group.names()
    first = group.member(names[0]) if names else None
    if not isinstance(first, Group | Values):
        return group.arrays()
    if isinstance(group, Values) and group.is_list:
        arrays = group.arrays()
        is_ragged = all(array.dtype == object for array in arrays.values())
        return first.arrays() if is_ragged else arrays
    is_above = len(names) == 1 or all(name[-1].isdigit() for name in names)
    return (
        some_arrays(first) if is_above and first.place.count("/") < MAX_NESTING else group.arrays()
    )
