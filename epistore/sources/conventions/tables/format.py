"""The format that reads any table of steps. A producer's own format states only what differs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from typing import Any, ClassVar

from epistore.core.errors import SourceError, some_of
from epistore.io.file import File
from epistore.io.limits import MAX_NESTING
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import Group
from epistore.sources.containers.json_lines import read_json
from epistore.sources.conventions.pixels import unswapped
from epistore.sources.conventions.series import Transitions, as_attrs, stated_fps
from epistore.sources.conventions.step_table import Note
from epistore.sources.conventions.tables.bounds import USUAL_MARKS, BoundsFinder, find_marks
from epistore.sources.conventions.tables.files import HDF5, open_group, place_of, wholes_of
from epistore.sources.conventions.tables.layouts import (
    GroupPath,
    Steps,
    layout_of,
    split,
    table_paths,
)
from epistore.sources.conventions.tables.options import AmbiguousError, TableOptions
from epistore.sources.conventions.tables.roles import EPISODE_NAME, name_fields
from epistore.sources.conventions.tables.table import (
    Agreement,
    Table,
    count_steps,
    sort_arrays,
    without_actions,
)
from epistore.sources.conventions.tables.values import AnyGroup, Values
from epistore.sources.conventions.units import UNIT_BYTES, Unreadable, each_episode, in_runs
from epistore.sources.source import Request, SourceEpisode, Unit


@dataclass(frozen=True)
class TableFormat(TableOptions):
    marks: ClassVar[Mapping[str, str]] = USUAL_MARKS

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return []

    def general(self) -> "TableFormat":
        """The same options without a producer's rules, for a file that does not follow them."""
        return TableFormat(**{each.name: getattr(self, each.name) for each in fields(TableOptions)})

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        wholes = [self._whole(each, listing) for each in wholes_of(files, self)]
        if len(wholes) == 1 and files[0].suffix not in HDF5:
            return list(wholes)  # it is surveyed when it is read, which saves decoding it twice
        agreed = Agreement()
        found: list[tuple[Unit, list[Unit] | SourceError]] = []
        for whole in wholes:
            try:
                found.append((whole, self._divided(replace(whole, agreed=agreed), agreed, request)))
            except SourceError as error:
                found.append((whole, error))
        return _without_strays(found, request)

    def has_rows_of_steps(self, file: File, request: Request) -> bool:
        """Whether the first axis of the arrays at the top of a file is beyond doubt time."""
        try:
            with open_group([file], request.note) as root:
                steps = Steps(root.place, root.arrays(), False)
                return layout_of(steps, self, request.note, expects_steps=True) == "steps"
        except SourceError as error:  # reading the file reports any damage
            return not isinstance(error, AmbiguousError)

    def name_fields(self, place: str, arrays: Mapping[str, SourceArray], note: Note) -> Transitions:
        return name_fields(place, arrays, self, note)

    def table(self, steps: Steps, request: Request) -> Table:
        length = count_steps(steps, self, request)
        marks = find_marks(steps.arrays, self.marks)
        finder = BoundsFinder(steps.place, steps.arrays, length, marks, request.note)
        # The lengths of padded episodes have been applied to the first axis.
        options = replace(self, lengths=None) if steps.is_episode else self
        bounds = finder.find(options, steps.is_episode)
        fields, longer, attrs = sort_arrays(steps, bounds, self, request.note)
        if "is_first" in steps.arrays or "step_type" in steps.arrays:
            request.note(
                "a row's action is taken to follow its observation. Recorders that write is_first "
                "or step_type often store the one that led to it: check that"
            )
        named = self.name_fields(steps.place, fields, request.note)
        with_final = [key for key in longer if key in named.series]
        return Table(steps.place, named, bounds, with_final, attrs, steps.is_episode)

    def description_of(self, file: File, listing: Listing) -> File | None:
        """A JSON file beside it, which `described` makes attrs of."""
        return None

    def described(self, description: Any, path: GroupPath) -> dict[str, Any]:
        return {}

    def swaps_colours(self, file: File, note: Note) -> bool:
        return self.jpeg_order == "bgr"

    def _whole(self, files: tuple[File, ...], listing: Listing) -> "TablesUnit":
        # With another file, a folder is another table, and must not pass for one already taken.
        name = f"{place_of(files)}, {len(files)} arrays" if files[1:] else str(files[0])
        description = self.description_of(files[0], listing)
        return TablesUnit(
            name=name,
            files=files,
            metadata_files=(description,) if description else (),
            size=sum(file.size for file in files),
            format=self,
        )

    def _divided(self, whole: "TablesUnit", agreed: Agreement, request: Request) -> list[Unit]:
        """Surveys a file. HDF5 can be read in parts, so a large file makes several units."""
        count = size = tables = 0
        with open_group(whole.files, request.note) as root:
            if not (paths := table_paths(root, self, request.note)):
                raise _NoTableError(str(without_actions(root.place, _some_arrays(root))))
            for _, _, table in whole.tables(root, paths, request):
                if isinstance(table, Table):
                    agreed.add(table, request)
                    size += table.step_bytes * int(table.bounds.edges[-1])
                elif not request.skip_bad:
                    raise table
                count, tables = count + (len(table) if isinstance(table, Table) else 1), tables + 1
        size = max(size, whole.size)
        if size <= UNIT_BYTES or whole.files[0].suffix not in HDF5 or not whole.files[0].can_seek:
            return [replace(whole, size=size, episodes=count)]
        if len(paths) > 1:
            return [
                replace(
                    whole,
                    name=f"{whole.name}, {'/'.join(run[0])}",
                    paths=run,
                    size=size * len(run) // len(paths),
                )
                for run in in_runs(paths, size // len(paths))
            ]
        if tables > 1 or count < 2:
            return [replace(whole, size=size, episodes=count)]
        return [
            replace(
                whole,
                name=f"{whole.name}, from episode {run[0]}",
                numbers=run,
                episodes=len(run),
                size=size * len(run) // count,
            )
            for run in in_runs(list(range(count)), size // count)
        ]


@dataclass(frozen=True, kw_only=True)
class TablesUnit(Unit):
    """A file or a folder of arrays, or some of its groups, or some episodes of its one table."""

    format: TableFormat
    agreed: Agreement | None = None
    paths: Sequence[GroupPath] | None = None
    numbers: Sequence[int] | None = None

    def read(self, request: Request) -> Iterator[SourceEpisode | SourceError]:
        description = read_json(self.metadata_files[0]) if self.metadata_files else None
        with open_group(self.files, request.note) as root:
            if not (paths := self.paths or table_paths(root, self.format, request.note)):
                raise without_actions(root.place, _some_arrays(root))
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
                    self._episode, table, agreed, as_attrs(attrs, request.note), request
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
        self, table: Table, agreed: Agreement, attrs: dict[str, Any], request: Request, number: int
    ) -> SourceEpisode:
        """Cameras that lie beside a table belong here, where its episode has a length."""
        episode = table.episode(number, agreed, request)
        episode.attrs = attrs | episode.attrs
        episode.attrs = stated_fps(episode.attrs) | episode.attrs
        if self.format.swaps_colours(self.files[0], request.note):
            for values in (episode.fields, episode.final):
                for name, rows in values.items():
                    values[name] = unswapped(rows, f"{episode.place}, {name}", request.note)
        return episode


class _NoTableError(SourceError):
    """A sound file of something else."""


def _some_arrays(group: AnyGroup) -> Mapping[str, SourceArray]:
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
        _some_arrays(first) if is_above and first.place.count("/") < MAX_NESTING else group.arrays()
    )


def _without_strays(
    found: list[tuple[Unit, list[Unit] | SourceError]], request: Request
) -> list[Unit]:
    """A file of something else is left out, unless it is named like those that hold tables."""

    def series(unit: Unit) -> str:
        return "".join(letter for letter in unit.files[0].name if not letter.isdigit())

    sound = [whole for whole, units in found if isinstance(units, list)]
    errors = [error for _, error in found if isinstance(error, SourceError)]
    if not sound:
        raise min(errors, key=lambda error: isinstance(error, _NoTableError))
    names, suffixes = set(map(series, sound)), {w.files[0].suffix: w.name for w in sound}
    if len(suffixes) > 1 and not suffixes.keys() <= set(HDF5):
        raise SourceError(
            "the source holds tables in several containers, which may be the same steps: "
            f"{some_of(suffixes.values())}. Name one kind, as in 'folder/*{min(suffixes)}'."
        )
    units: list[Unit] = []
    strays = []
    for whole, outcome in found:
        if isinstance(outcome, list):
            units += outcome
        elif (
            series(whole) in names
            or isinstance(outcome, AmbiguousError)
            or (whole.files[0].suffix in suffixes and not isinstance(outcome, _NoTableError))
        ):
            units.append(Unreadable.of(f"{whole.name}, unreadable", outcome, request))
        else:
            strays.append(whole.name)
    if strays:
        request.note(f"left out, for holding no table of steps: {some_of(strays)}")
    return units
