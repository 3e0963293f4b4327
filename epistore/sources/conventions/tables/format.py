"""Planning the ingest of tables: each file is surveyed, and then divided into units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from epistore.core.errors import SourceError, some_of
from epistore.core.fields import matches
from epistore.core.rows import blocks_of
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import HDF5_SUFFIXES, is_hdf5
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.series import wanted
from epistore.sources.conventions.tables.agreement import Agreement, UsualFields
from epistore.sources.conventions.tables.beside import cameras_of, decoded_size
from epistore.sources.conventions.tables.cameras import Whole, find_cameras, is_footage
from epistore.sources.conventions.tables.layouts import GroupPath, table_paths, without_table
from epistore.sources.conventions.tables.marks import find_marks
from epistore.sources.conventions.tables.named_images import image_names
from epistore.sources.conventions.tables.opening import Decoded, is_streamed
from epistore.sources.conventions.tables.options import AmbiguousError
from epistore.sources.conventions.tables.producer import Producer
from epistore.sources.conventions.tables.roles import is_known
from epistore.sources.conventions.tables.table import Table
from epistore.sources.conventions.tables.unit import TablesUnit
from epistore.sources.conventions.tables.values import AnyGroup
from epistore.sources.conventions.units import UNIT_BYTES, Unreadable, in_runs
from epistore.sources.source import Request, Unit

# Beyond this much scratch space, a file is decoded again when it is read.
_MAX_DECODED_BYTES = 2**32


@dataclass
class _Survey:
    """What planning learns of one whole."""

    unit: TablesUnit
    error: SourceError | None = None
    is_open: bool = False
    """Whether its container could be opened, whatever it then turned out to hold."""
    paths: Sequence[GroupPath] = ()
    steps: int = 0
    runs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """If its one table makes several units, the episodes of each by its name."""
    image_names: dict[str, set[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class TableFormat(Producer):
    """Reads any table of steps. A producer's own format states only what differs."""

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        takes_cameras = self.cameras != ("none",) if self.cameras else self.takes_cameras
        if not (takes_cameras or self.cameras) and (unread := find_cameras(listing)):
            request.note(
                f"videos or images beside the data are left out: {some_of(map(str, unread), 2)}. "
                "If they are its cameras, take them with -o 'cameras=*'"
            )
        footage = list(filter(is_footage, listing)) if takes_cameras else []
        agreed, wholes = Agreement(), self.wholes(files)
        surveys = []
        for whole in wholes:
            surveys.append(_Survey(self._unit(whole, agreed, listing)))
            self._survey(surveys[-1], listing, bool(footage), request)
            if (decoded := surveys[-1].unit.decoded) and len(wholes) > 1:
                decoded.move_to_scratch()
        surveys = _without_strays(surveys, request)
        if not request.skip_bad:
            agreed.refuse_faults()
        named = {each.unit.whole: each.image_names for each in surveys}
        unreadable = [each.unit.whole for each in surveys if each.error]
        beside = cameras_of(named, unreadable, footage, self, request) if takes_cameras else {}
        frame_bytes: dict[str, int] = {}
        units: list[Unit] = []
        for survey in surveys:
            # A cut npz file fails when its turn comes, after the episodes before it are stored.
            if survey.error and (survey.is_open or survey.unit.whole[0].suffix != ".npz"):
                units.append(
                    Unreadable.of(f"{survey.unit.name}, unreadable", survey.error, request)
                )
                continue
            cameras = beside.get(survey.unit.whole, {})
            footage = [
                file for each in cameras.values() for camera in each for file in camera.files
            ]
            size = survey.unit.size + decoded_size(cameras, survey.steps, frame_bytes)
            unit = replace(survey.unit, cameras=cameras, size=size)
            units += _divided(replace(unit, files=(*unit.files, *footage)), survey)
        return units

    def runs(self, unit: TablesUnit, root: AnyGroup, table: Table) -> Mapping[str, Sequence[int]]:
        """The episodes of each unit of an HDF5 table, by its name. Empty if it stays one unit.

        Receipts hold these names, so a release that divided otherwise would append wrongly.
        """
        size = max(table.nbytes, unit.size)
        is_whole = table.steps.is_reordered or not unit.files[0].can_seek or len(table) < 2
        if size <= UNIT_BYTES or is_whole:
            return {}
        runs = in_runs(list(range(len(table))), size // len(table))
        return {f"{unit.name}, from episode {run[0]}": run for run in runs}

    def _unit(self, whole: Whole, agreed: Agreement, listing: Listing) -> TablesUnit:
        description = self.description_of(whole[0], listing)
        # It is unpacked or fetched once, and not again after its survey.
        is_copied = whole[0].size > UNIT_BYTES and not whole[0].can_seek and is_hdf5(whole[0])
        return TablesUnit(
            name=self.name_of(whole),
            files=whole,
            whole=(whole[0].copied(listing.scratch),) if is_copied else whole,
            metadata_files=(description,) if description else (),
            size=sum(file.size for file in whole),
            splits=self.splits_of(whole[0], listing),
            producer=self,
            agreed=agreed,
        )

    def _survey(
        self, survey: _Survey, listing: Listing, has_footage: bool, request: Request
    ) -> None:
        unit, usual, count, size = survey.unit, UsualFields(), 0, 0
        kept = Scratch(listing.scratch / "decoded")
        try:
            if not is_streamed(unit.whole) and kept.size < _MAX_DECODED_BYTES:
                # Any column may name or time the frames of a camera.
                is_dropped = partial(self._is_unneeded, () if has_footage else request.dropped)
                unit = replace(
                    unit,
                    decoded=Decoded(self.load(unit.whole, kept, request.note, is_dropped), kept),
                )
            with unit.opened(request) as (root, scratch):
                survey.is_open = True
                survey.paths = table_paths(root, self, request.note)
                if not survey.paths:
                    raise _NoTableError(without_table(root))
                tables = 0
                for _, _, table in unit.tables(root, survey.paths, scratch, request):
                    tables += 1
                    if isinstance(table, SourceError):
                        if not request.skip_bad:
                            raise table
                        count += 1
                        continue
                    _check_checksums(table, unit.whole, request)
                    unit.agreed.add(table, request)
                    usual.add(table, request)
                    for key, names in image_names(table) if has_footage else ():
                        survey.image_names.setdefault(key, set()).update(names)
                    count, size = count + len(table), size + table.nbytes
                    survey.steps += table.length
                    is_divisible = tables == 1 and is_hdf5(unit.whole[0])
                    survey.runs = self.runs(unit, root, table) if is_divisible else {}
        except SourceError as error:
            survey.error = error
            return
        unit = replace(unit, usual=usual if tables > 1 else None, size=max(size, unit.size))
        survey.unit = replace(unit, episodes=count)

    def _is_unneeded(self, dropped: Sequence[str], key: str) -> bool:
        """Whether a column is dropped by its own name, and says nothing about other columns."""
        named = (*self.ids, *self.ends, self.starts, self.lengths, self.valid_steps)
        is_needed = key in named or is_known(key, self) or find_marks([key.partition("/")[0]])
        return any(matches(key, pattern) for pattern in dropped) and not is_needed


class _NoTableError(SourceError):
    """A sound file of something else."""


def _check_checksums(table: Table, whole: Whole, request: Request) -> None:
    """An array of an npz file has one checksum, at its end. Without `skip_bad` a late failure
    stops the ingest, but with it the damaged episodes before would be kept."""
    if request.skip_bad and len(table) > 1 and whole[0].suffix == ".npz":
        for each in wanted(table.fields.series, request).values():
            for _ in blocks_of(each.rows(0, each.shape[0])):
                pass


def _divided(unit: TablesUnit, survey: _Survey) -> Iterator[TablesUnit]:
    """HDF5 can be read in parts, so a large file makes several units."""
    file, paths, size = unit.files[0], survey.paths, survey.unit.size
    if len(paths) > 1 and size > UNIT_BYTES and is_hdf5(file) and file.can_seek:
        for run in in_runs(list(paths), size // len(paths)):
            name, share = f"{unit.name}, {'/'.join(run[0])}", unit.size * len(run) // len(paths)
            yield replace(unit, name=name, paths=run, size=share, episodes=None)
    elif survey.runs and not unit.usual:
        for name, numbers in survey.runs.items():
            share = unit.size * len(numbers) // (unit.episodes or 1)
            yield replace(unit, name=name, numbers=numbers, size=share, episodes=len(numbers))
    else:
        yield unit


def _without_strays(surveys: list[_Survey], request: Request) -> list[_Survey]:
    """A file of something else is left out, unless it is named like those that hold tables."""

    def series(survey: _Survey) -> str:
        return "".join(letter for letter in survey.unit.whole[0].name if not letter.isdigit())

    sound = [each for each in surveys if not each.error]
    if not sound:
        errors = [each.error for each in surveys if each.error]
        raise min(errors, key=lambda error: isinstance(error, _NoTableError))
    names = set(map(series, sound))
    suffixes = {each.unit.whole[0].suffix: each.unit.name for each in sound}
    if len(suffixes) > 1 and not suffixes.keys() <= set(HDF5_SUFFIXES):
        raise SourceError(
            "the source holds tables in several containers, which may be the same steps: "
            f"{some_of(suffixes.values())}. Name one kind, as in 'folder/*{min(suffixes)}'."
        )

    def is_stray(survey: _Survey) -> bool:
        if not survey.error or series(survey) in names or isinstance(survey.error, AmbiguousError):
            return False
        return (
            isinstance(survey.error, _NoTableError) or survey.unit.whole[0].suffix not in suffixes
        )

    if strays := [each.unit.name for each in surveys if is_stray(each)]:
        request.note(f"left out, for holding no table of steps: {some_of(strays)}")
    return [each for each in surveys if not is_stray(each)]
