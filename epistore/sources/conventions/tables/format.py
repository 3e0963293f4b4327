"""The format that reads any table of steps. A producer's own format states only what differs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from epistore.core.errors import SourceError, some_of
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.arrays import SourceArray
from epistore.sources.containers.hdf5 import HDF5_SUFFIXES as HDF5
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.series import Transitions
from epistore.sources.conventions.step_table import Note
from epistore.sources.conventions.tables.beside import (
    cameras_of,
)
from epistore.sources.conventions.tables.bounds import USUAL_MARKS, BoundsFinder, find_marks
from epistore.sources.conventions.tables.cameras import Whole, find_cameras
from epistore.sources.conventions.tables.files import load, place_of, wholes_of
from epistore.sources.conventions.tables.layouts import (
    GroupPath,
    Steps,
    layout_of,
    table_paths,
)
from epistore.sources.conventions.tables.opening import is_streamed, open_streamed
from epistore.sources.conventions.tables.options import AmbiguousError, TableOptions
from epistore.sources.conventions.tables.roles import name_fields
from epistore.sources.conventions.tables.table import (
    Agreement,
    Table,
    count_steps,
    sort_arrays,
    without_actions,
)
from epistore.sources.conventions.tables.unit import TablesUnit, some_arrays
from epistore.sources.conventions.tables.values import AnyGroup, Values
from epistore.sources.conventions.units import UNIT_BYTES, Unreadable, in_runs
from epistore.sources.source import Request, Unit


@dataclass(frozen=True)
class TableFormat(TableOptions):
    marks: ClassVar[Mapping[str, str]] = USUAL_MARKS
    takes_cameras: ClassVar[bool] = True
    """Whether it does so unasked. Some producers put previews beside their tables."""

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return []

    def wholes(self, files: Sequence[File]) -> list[Whole]:
        """The detected files in groups that are opened together. No episode spans two groups."""
        return wholes_of(files, self)

    def load(self, files: Sequence[File], scratch: Scratch, note: Note) -> Values:
        """Decodes one such group, unless it is NumPy or HDF5 files."""
        return load(files, scratch, note)

    @contextmanager
    def opened(self, files: Sequence[File], note: Note) -> Iterator[AnyGroup]:
        with ExitStack() as stack:
            if is_streamed(files):
                yield open_streamed(files, stack)
            else:
                folder = Path(stack.enter_context(TemporaryDirectory(prefix="epistore-")))
                yield self.load(files, Scratch(folder / "decoded"), note)

    def general(self) -> "TableFormat":
        """The same options without a producer's rules, for a file that does not follow them."""
        return TableFormat(**{each.name: getattr(self, each.name) for each in fields(TableOptions)})

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        wholes = [self._whole(each, listing) for each in self.wholes(files)]
        takes_cameras = self.cameras != ("none",) if self.cameras else self.takes_cameras
        if not takes_cameras:
            self.note_unread_cameras(listing, request)
        cameras = find_cameras(listing) if takes_cameras else []
        if len(wholes) == 1 and files[0].suffix not in HDF5 and not (cameras or self.cameras):
            return list(wholes)  # it is surveyed when it is read, which saves decoding it twice
        agreed = Agreement()
        found: list[tuple[Unit, list[TablesUnit] | SourceError]] = []
        for whole in wholes:
            try:
                found.append((whole, self._divided(replace(whole, agreed=agreed), agreed, request)))
            except SourceError as error:
                found.append((whole, error))
        units = _without_strays(found, request)
        if not cameras and set(self.cameras) <= {"none"}:
            return [unit for each in units.values() for unit in each]
        beside = cameras_of(list(units), cameras, self, request)
        frame_bytes: dict[str, int] = {}
        return [
            unit.with_cameras(beside[whole], frame_bytes) if isinstance(unit, TablesUnit) else unit
            for whole, each in units.items()
            for unit in each
        ]

    def note_unread_cameras(self, listing: Listing, request: Request) -> None:
        if not self.cameras and (cameras := find_cameras(listing)):
            request.note(
                f"videos or images beside the data are left out: {some_of(map(str, cameras), 2)}. "
                "If they are its cameras, take them with -o 'cameras=*'"
            )

    def has_rows_of_steps(self, file: File, request: Request) -> bool:
        """Whether the first axis of the arrays at the top of a file is beyond doubt time."""
        try:
            with self.opened([file], request.note) as root:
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
        arrays = {key: a for key, a in steps.arrays.items() if a.shape[:1] == (length,)}
        return Table(steps.place, named, bounds, with_final, attrs, steps.is_episode, None, arrays)

    def description_of(self, file: File, listing: Listing) -> File | None:
        """A JSON file beside it, which `described` makes attrs of."""
        return None

    def described(self, description: Any, path: GroupPath) -> dict[str, Any]:
        return {}

    def swaps_colours(self, file: File, note: Note) -> bool:
        return self.jpeg_order == "bgr"

    def _whole(self, files: tuple[File, ...], listing: Listing) -> TablesUnit:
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

    def _divided(self, whole: TablesUnit, agreed: Agreement, request: Request) -> list[TablesUnit]:
        """Surveys a file. HDF5 can be read in parts, so a large file makes several units."""
        count = size = tables = steps = 0
        with self.opened(whole.files, request.note) as root:
            if not (paths := table_paths(root, self, request.note)):
                raise _NoTableError(str(without_actions(root.place, some_arrays(root))))
            for _, _, table in whole.tables(root, paths, request):
                if isinstance(table, Table):
                    agreed.add(table, request)
                    steps += int(table.bounds.edges[-1])
                    size += table.step_bytes * int(table.bounds.edges[-1])
                elif not request.skip_bad:
                    raise table
                count, tables = count + (len(table) if isinstance(table, Table) else 1), tables + 1
        size = max(size, whole.size)
        whole = replace(whole, steps=steps, has_several=tables > 1)
        if size <= UNIT_BYTES or whole.files[0].suffix not in HDF5 or not whole.files[0].can_seek:
            return [replace(whole, size=size, episodes=count)]
        if len(paths) > 1:
            return [
                replace(
                    whole,
                    name=f"{whole.name}, {'/'.join(run[0])}",
                    paths=run,
                    size=size * len(run) // len(paths),
                    steps=steps * len(run) // len(paths),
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
                steps=steps * len(run) // count,
            )
            for run in in_runs(list(range(count)), size // count)
        ]


class _NoTableError(SourceError):
    """A sound file of something else."""


def _without_strays(
    found: list[tuple[Unit, list[TablesUnit] | SourceError]], request: Request
) -> dict[Whole, Sequence[Unit]]:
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
    units: dict[Whole, Sequence[Unit]] = {}
    strays = []
    for whole, outcome in found:
        if isinstance(outcome, list):
            units[whole.files] = outcome
        elif (
            series(whole) in names
            or isinstance(outcome, AmbiguousError)
            or (whole.files[0].suffix in suffixes and not isinstance(outcome, _NoTableError))
        ):
            units[whole.files] = [Unreadable.of(f"{whole.name}, unreadable", outcome, request)]
        else:
            strays.append(whole.name)
    if strays:
        request.note(f"left out, for holding no table of steps: {some_of(strays)}")
    return units
