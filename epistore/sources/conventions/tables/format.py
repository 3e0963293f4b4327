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
from epistore.sources.conventions.tables.agreement import FieldAgreement, UsualFields
from epistore.sources.conventions.tables.camera_plan import cameras_of, decoded_size
from epistore.sources.conventions.tables.cameras import find_cameras, is_video_or_image
from epistore.sources.conventions.tables.files import FileSet
from epistore.sources.conventions.tables.layouts import GroupPath, no_table_message, table_paths
from epistore.sources.conventions.tables.marks import find_marks
from epistore.sources.conventions.tables.named_images import image_names
from epistore.sources.conventions.tables.opening import DecodedFiles, is_streamed
from epistore.sources.conventions.tables.options import AmbiguousError
from epistore.sources.conventions.tables.plain_group import AnyGroup
from epistore.sources.conventions.tables.producer import Producer
from epistore.sources.conventions.tables.roles import has_role_name
from epistore.sources.conventions.tables.table import Table
from epistore.sources.conventions.tables.unit import TablesUnit
from epistore.sources.conventions.units import UNIT_BYTES, Unreadable, split_for_units
from epistore.sources.source import Request, Unit

# Beyond this much scratch space, a file is decoded again when it is read.
_MAX_DECODED_BYTES = 2**32


@dataclass
class _FileSurvey:
    """What planning learns of one file set."""

    unit: TablesUnit
    error: SourceError | None = None
    was_opened: bool = False
    """Whether its container could be opened, whatever it then turned out to hold."""
    paths: Sequence[GroupPath] = ()
    """The groups in it that hold tables."""
    steps: int = 0
    episodes_by_unit: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """If its one table is divided into several units, the episodes of each by the unit's name."""
    image_names: dict[str, set[str]] = field(default_factory=dict)
    """The cells of each column that names image files."""


@dataclass(frozen=True)
class TableFormat(Producer):
    """Reads any table of steps. A format such as `maniskill` subclasses it, and overrides what
    `Producer` lists."""

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        takes_cameras = self.cameras != ("none",) if self.cameras else self.takes_cameras_by_default
        if not (takes_cameras or self.cameras) and (unread := find_cameras(listing)):
            request.note(
                f"videos or images beside the data are left out: {some_of(map(str, unread), 2)}. "
                "If they are its cameras, take them with -o 'cameras=*'"
            )
        media = list(filter(is_video_or_image, listing)) if takes_cameras else []
        agreement, file_sets = FieldAgreement(), self.file_sets(files)
        surveys = []
        for file_set in file_sets:
            surveys.append(_FileSurvey(self._unit(file_set, agreement, listing)))
            self._survey(surveys[-1], listing, bool(media), request)
            if (decoded := surveys[-1].unit.decoded) and len(file_sets) > 1:
                decoded.move_to_scratch()
        surveys = _without_strays(surveys, request)
        if not request.skip_bad:
            agreement.refuse_faults()
        named = {each.unit.file_set: each.image_names for each in surveys}
        unreadable = [each.unit.file_set for each in surveys if each.error]
        cameras_by_set = (
            cameras_of(named, unreadable, media, self, request) if takes_cameras else {}
        )
        frame_bytes: dict[str, int] = {}
        units: list[Unit] = []
        for survey in surveys:
            # An npz file that cannot be opened stays a unit, and fails only when it is read. So the
            # episodes before it are stored.
            if survey.error and (survey.was_opened or survey.unit.file_set[0].suffix != ".npz"):
                units.append(
                    Unreadable.of(f"{survey.unit.name}, unreadable", survey.error, request)
                )
                continue
            cameras = cameras_by_set.get(survey.unit.file_set, {})
            media = [file for each in cameras.values() for camera in each for file in camera.files]
            size = survey.unit.size + decoded_size(cameras, survey.steps, frame_bytes)
            unit = replace(survey.unit, cameras=cameras, size=size)
            units += _divided(replace(unit, files=(*unit.files, *media)), survey)
        return units

    def episodes_by_unit(
        self, unit: TablesUnit, root: AnyGroup, table: Table
    ) -> Mapping[str, Sequence[int]]:
        """How a large HDF5 table is divided: the episodes of each unit, by its name. Empty if it
        stays one unit.

        Receipts hold these names. If they change, a store that holds part of a file cannot have the
        rest appended.
        """
        size = max(table.nbytes, unit.size)
        stays_one_unit = table.steps.is_reordered or not unit.files[0].can_seek or len(table) < 2
        if size <= UNIT_BYTES or stays_one_unit:
            return {}
        runs = split_for_units(list(range(len(table))), size // len(table))
        return {f"{unit.name}, from episode {run[0]}": run for run in runs}

    def _unit(self, file_set: FileSet, agreement: FieldAgreement, listing: Listing) -> TablesUnit:
        sidecar = self.sidecar_of(file_set[0], listing)
        # A large HDF5 file that cannot be read in parts is copied to the local disk once, for both
        # the survey and the reading.
        is_copied = (
            file_set[0].size > UNIT_BYTES and not file_set[0].can_seek and is_hdf5(file_set[0])
        )
        return TablesUnit(
            name=self.unit_name(file_set),
            files=file_set,
            file_set=(file_set[0].copied(listing.scratch),) if is_copied else file_set,
            metadata_files=(sidecar,) if sidecar else (),
            size=sum(file.size for file in file_set),
            splits=self.splits_of(file_set[0], listing),
            producer=self,
            agreement=agreement,
        )

    def _survey(
        self, survey: _FileSurvey, listing: Listing, has_media: bool, request: Request
    ) -> None:
        """Goes through the tables of one file set, and fills in `survey` and the source's
        agreement."""
        unit, usual, count, size = survey.unit, UsualFields(), 0, 0
        kept = Scratch(listing.scratch / "decoded")
        try:
            if not is_streamed(unit.file_set) and kept.size < _MAX_DECODED_BYTES:
                # Beside cameras every column is parsed, since any may name or time their frames.
                is_dropped = partial(self._can_skip_column, () if has_media else request.dropped)
                unit = replace(
                    unit,
                    decoded=DecodedFiles(
                        self.load(unit.file_set, kept, request.note, is_dropped), kept
                    ),
                )
            with unit.opened(request) as (root, scratch):
                survey.was_opened = True
                survey.paths = table_paths(root, self, request.note)
                if not survey.paths:
                    raise _NoTableError(no_table_message(root))
                tables = 0
                for _, _, table in unit.tables(root, survey.paths, scratch, request):
                    tables += 1
                    if isinstance(table, SourceError):
                        if not request.skip_bad:
                            raise table
                        count += 1
                        continue
                    _read_through_npz(table, unit.file_set, request)
                    unit.agreement.add(table, request)
                    usual.add(table, request)
                    for key, names in image_names(table) if has_media else ():
                        survey.image_names.setdefault(key, set()).update(names)
                    count, size = count + len(table), size + table.nbytes
                    survey.steps += table.length
                    is_divisible = tables == 1 and is_hdf5(unit.file_set[0])
                    survey.episodes_by_unit = (
                        self.episodes_by_unit(unit, root, table) if is_divisible else {}
                    )
        except SourceError as error:
            survey.error = error
            return
        unit = replace(unit, usual_fields=usual if tables > 1 else None, size=max(size, unit.size))
        survey.unit = replace(unit, episodes=count)

    def _can_skip_column(self, dropped: Sequence[str], key: str) -> bool:
        """Whether a column need not be parsed: `--drop` names it, and it has no role and marks no
        episodes."""
        named = (*self.ids, *self.ends, self.starts, self.lengths, self.mask_key)
        is_needed = key in named or has_role_name(key, self) or find_marks([key.partition("/")[0]])
        return any(matches(key, pattern) for pattern in dropped) and not is_needed


class _NoTableError(SourceError):
    """The file is sound, but holds no table of steps."""


def _read_through_npz(table: Table, file_set: FileSet, request: Request) -> None:
    """With `skip_bad`, reads an npz file of several episodes to its end before any is stored.

    An array has one checksum, at its end. Without this, damaged episodes would be kept and only the
    last one skipped.
    """
    if request.skip_bad and len(table) > 1 and file_set[0].suffix == ".npz":
        for each in wanted(table.fields.series, request).values():
            for _ in blocks_of(each.rows(0, each.shape[0])):
                pass


def _divided(unit: TablesUnit, survey: _FileSurvey) -> Iterator[TablesUnit]:
    """The unit itself, or several for a large HDF5 file, which can be read in parts."""
    file, paths, size = unit.files[0], survey.paths, survey.unit.size
    if len(paths) > 1 and size > UNIT_BYTES and is_hdf5(file) and file.can_seek:
        for run in split_for_units(list(paths), size // len(paths)):
            name, share = f"{unit.name}, {'/'.join(run[0])}", unit.size * len(run) // len(paths)
            yield replace(unit, name=name, paths=run, size=share, episodes=None)
    elif survey.episodes_by_unit and not unit.usual_fields:
        for name, numbers in survey.episodes_by_unit.items():
            share = unit.size * len(numbers) // (unit.episodes or 1)
            yield replace(
                unit, name=name, episode_numbers=numbers, size=share, episodes=len(numbers)
            )
    else:
        yield unit


def _without_strays(surveys: list[_FileSurvey], request: Request) -> list[_FileSurvey]:
    """Leaves out the files that are evidently not part of the data. One that is named like the
    sound tables stays, so that it is reported as damaged."""

    def name_without_digits(survey: _FileSurvey) -> str:
        return "".join(letter for letter in survey.unit.file_set[0].name if not letter.isdigit())

    sound = [each for each in surveys if not each.error]
    if not sound:
        errors = [each.error for each in surveys if each.error]
        raise min(errors, key=lambda error: isinstance(error, _NoTableError))
    names = set(map(name_without_digits, sound))
    suffixes = {each.unit.file_set[0].suffix: each.unit.name for each in sound}
    if len(suffixes) > 1 and not suffixes.keys() <= set(HDF5_SUFFIXES):
        raise SourceError(
            "the source holds tables in several containers, which may be the same steps: "
            f"{some_of(suffixes.values())}. Name one kind, as in 'folder/*{min(suffixes)}'."
        )

    def is_stray(survey: _FileSurvey) -> bool:
        if (
            not survey.error
            or name_without_digits(survey) in names
            or isinstance(survey.error, AmbiguousError)
        ):
            return False
        return (
            isinstance(survey.error, _NoTableError)
            or survey.unit.file_set[0].suffix not in suffixes
        )

    if strays := [each.unit.name for each in surveys if is_stray(each)]:
        request.note(f"left out, for holding no table of steps: {some_of(strays)}")
    return [each for each in surveys if not is_stray(each)]
