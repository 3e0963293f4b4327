"""The commit record: the root `zarr.json`, which says what a store holds."""

import dataclasses
import json
import math
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import google_crc32c
import msgspec
from msgspec import Meta, Struct

from epistore.core.episode import MAX_AXES, MAX_STEP_BYTES
from epistore.core.errors import StoreError
from epistore.core.fields import BYTES, TEXT, Field, Kind, Origin, check_names, dtype_named
from epistore.format import disk, nodes
from epistore.io.storage import ReadablePath

HIGHEST_VERSION = 3
"""The highest that is read. `_version_needed` decides which is written."""
PARTS = "parts"
INGESTS = "ingests"
RETIRED = "retired"

_CHECKSUM = "crc32c"
_REQUIRED_KEYS = {"format", "lineage", "complete", "fields", "parts", "ingests", "pending"}
# A store may come from anywhere: these patterns keep every path inside it.
_NAME = r"[0-9A-Za-z][0-9A-Za-z_-]{0,99}"
Name = Annotated[str, Meta(pattern=rf"\A{_NAME}\Z")]
PartPath = Annotated[str, Meta(pattern=rf"\A{PARTS}/{_NAME}\Z")]
Release = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z.+!_-]{0,100}\Z")]
Count = Annotated[int, Meta(ge=1, le=2**48)]


class DamagedRecordError(StoreError):
    """A commit record that is lost or cannot be trusted."""


def new_name() -> str:
    """Random, so that processes and machines that never meet do not use a name twice."""
    return secrets.token_hex(8)


def is_generated(name: str) -> bool:
    """Whether epistore made up this name. Nothing else is ever deleted."""
    return re.fullmatch(r"[0-9a-f]{16}(-[0-9a-f]{16})?", name) is not None


def new_part_path(owner: str) -> str:
    """Starts with the name of whoever writes it, who can thus find its own leftovers."""
    return f"{PARTS}/{owner}-{new_name()}"


class FieldEntry(Struct, frozen=True, omit_defaults=True):
    name: str
    kind: Kind
    dtype: str | None = None
    shape: Annotated[tuple[int, ...], Meta(max_length=MAX_AXES)] = ()
    names: tuple[str, ...] | None = None
    origin: Origin = "recorded"

    @property
    def field(self) -> Field:
        if self.kind in ("text", "bytes"):
            return dataclasses.replace(TEXT if self.kind == "text" else BYTES, origin=self.origin)
        dtype = dtype_named(str(self.dtype))
        field = Field(dtype, self.shape, self.kind, self.names, origin=self.origin)
        edges = math.prod(max(1, edge) for edge in self.shape) * field.dtype.itemsize
        if self.kind == "array" and (min(self.shape, default=0) < 0 or edges > MAX_STEP_BYTES):
            raise ValueError(f"{self.name!r} has the impossible shape {self.shape}")
        if self.names is not None and len(self.names) != (self.shape or (1,))[-1]:
            raise ValueError(
                f"{self.name!r} has {len(self.names)} names for the shape {self.shape}"
            )
        return field


def to_entries(fields: Mapping[str, Field]) -> tuple[FieldEntry, ...]:
    return tuple(
        FieldEntry(
            name, f.kind, None if f.dtype == object else f.dtype.name, f.shape, f.names, f.origin
        )
        for name, f in fields.items()
    )


def to_fields(entries: tuple[FieldEntry, ...]) -> dict[str, Field]:
    return {entry.name: entry.field for entry in entries}


class Amendment(Struct, frozen=True, omit_defaults=True, gc=False):
    """A change to one column of one episode, which the part's files do not have yet."""

    serial: Count
    """Counts the store's edits, so that a snapshot can leave out the later ones."""
    episode: Annotated[int, Meta(ge=0)]
    """Within the part."""
    column: str
    spans: tuple[tuple[int, int, bytes], ...]
    """In order, where each run of the episode's rows starts and stops, and the row that it gets."""
    checksum: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Of the episode's rows afterwards."""
    masked: int = 0
    """What it adds to the part's count of masked steps."""


class PartEntry(Struct, frozen=True, omit_defaults=True):
    path: PartPath
    episodes: Count
    steps: Count
    masked: int = 0
    """How many steps are not valid. Where none is, batches need not read `masks`."""
    added: dict[str, PartPath] = {}
    """For each field that was added later, the folder that holds it for these episodes."""
    format: int = 1
    """The format version of its files: over 1 if they hold video."""
    lengths: bytes = b""
    """The part's `seq_lengths` again, packed, so that opening a store needs no file of any part."""
    joinable: bool = False
    """Whether a `Writer` may join it to its neighbours, and delete it once no reader holds it."""
    blank: tuple[str, ...] = ()
    """Fields of labels that have no array here. Their steps are empty or zero, unless amended."""
    amendments: tuple[Amendment, ...] = ()
    written_by: Release = ""
    """The release of epistore that wrote the folder. Those before 0.3 did not say."""

    @property
    def folders(self) -> list[str]:
        return [self.path, *sorted(set(self.added.values()))] if self.added else [self.path]

    @property
    def is_amended(self) -> bool:
        """Whether its files alone do not tell what it holds."""
        return bool(self.blank or self.amendments)


class TaskResult(Struct, frozen=True, omit_defaults=True):
    """What one task of an ingest wrote, and what it has to say in the summary."""

    first: str = ""
    """Where its first episode came from."""
    fields: tuple[FieldEntry, ...] = ()
    parts: tuple[PartEntry, ...] = ()
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    failed_units: tuple[str, ...] = ()
    """Those that gave no episode, because of errors that were skipped."""


class PendingIngest(Struct, frozen=True):
    name: Name
    mode: Literal["new", "append", "overwrite"]
    done: dict[str, TaskResult] = {}
    """By the task's number."""


class Record(Struct, frozen=True, kw_only=True):
    """A key that is added here must default to `msgspec.UNSET`, which is not written."""

    format: int = 1
    lineage: Name = msgspec.field(default_factory=new_name)
    """Stays the same while parts are only appended or amended."""
    complete: bool = False
    """False until the first writer or ingest has finished."""
    fields: tuple[FieldEntry, ...] = ()
    parts: tuple[PartEntry, ...] = ()
    ingests: tuple[Name, ...] = ()
    pending: PendingIngest | None = None


def last_serial(record: Record) -> int:
    return max((each.serial for part in record.parts for each in part.amendments), default=0)


def looks_like_url(path: str | os.PathLike[str]) -> bool:
    """One slash is enough, since a Path turns "s3://" into "s3:/"."""
    return bool(re.match(r"[a-z][a-z0-9+]+:/", os.fspath(path)))


def store_path(path: str | os.PathLike[str]) -> Path:
    if looks_like_url(path):
        raise StoreError(
            "a store that is written cannot be at a URL. Give a local path; "
            "`epistore stage URL PATH` copies a store there."
        )
    root = Path(os.path.expanduser(path)).absolute()  # Path's own raises for an unknown ~user
    try:
        (root / nodes.METADATA).exists()  # raises for a closed folder or an impossible name
    except OSError as error:
        raise StoreError(
            f"{root}: cannot be reached ({error.strerror}). Check the path and your rights."
        ) from error
    return root


def is_store(root: Path) -> bool:
    """Whether a folder is a store, even a damaged one."""
    if any(root.glob(f"{PARTS}/*/episode/checksums")):
        return True
    try:
        return nodes.attributes_of(nodes.read_document(root)) is not None
    except StoreError:
        return False


def read_record(root: Path) -> Record:
    if not root.exists():
        raise StoreError(f"{root}: no such store. Check the path, or make it: `epistore ingest`.")
    if not is_store(root):
        raise StoreError(f"{root}: not an epistore store. `epistore ingest` makes one from it.")
    try:
        return _decoded(root, nodes.read_encoded(root))
    except StoreError as error:
        if not str(error).endswith(nodes.DAMAGE_REMEDY):
            raise
        raise _with_remedy(error) from error


@lru_cache(maxsize=1)
def _decoded(root: Path, encoded: bytes) -> Record:
    """A transaction reads the record several times, to see that no one else has changed it."""
    return parse_record(root, nodes.attributes_of(nodes.decode(root, encoded)))


def _damaged(root: ReadablePath, cause: str) -> DamagedRecordError:
    return _with_remedy(nodes.damaged(root / nodes.METADATA, cause))


def _with_remedy(damage: StoreError) -> DamagedRecordError:
    cause = str(damage).removesuffix(nodes.DAMAGE_REMEDY)
    return DamagedRecordError(f"{cause} `epistore repair` rebuilds the commit record.")


def parse_record(root: ReadablePath, attributes: Any) -> Record:
    """The record in what `nodes.attributes_of` found in a store's root document."""
    if not isinstance(attributes, dict):
        raise _damaged(root, "it holds no commit record")
    version = attributes.get("format")
    if type(version) is not int or version < 1:
        raise _damaged(root, f"the format version is {version!r}")
    if version > HIGHEST_VERSION:
        raise StoreError(
            f"{root}: the store has format version {version}, and this epistore reads up to "
            f"version {HIGHEST_VERSION}. Upgrade epistore."
        )
    try:
        return _checked(attributes)
    except ValueError as error:
        raise _damaged(root, str(error).rstrip(".")) from error


def read_whole_record(root: Path) -> Record:
    """Refuses an unfinished store, which would be mistaken for a short dataset."""
    record = read_record(root)
    if not record.complete:
        episodes = sum(part.episodes for part in record.parts)
        raise StoreError(
            f"{root}: the store is unfinished: its ingest is still running, or was stopped. "
            f"Run the same ingest (or stage) again to resume it, or open the {episodes} episodes "
            "that are there with epistore.open(path, partial=True)."
        )
    return record


class EncodedRecord(NamedTuple):
    record: Record
    """As it is stored."""
    document: bytes
    """The `zarr.json` of a group that has no other attributes."""


def encode_record(root: Path, record: Record) -> EncodedRecord:
    """Refuses a record that would not be read again."""
    values = msgspec.to_builtins(record) | {"format": _version_needed(record)}
    try:
        stored = _converted(values)
    except ValueError as error:
        raise StoreError(
            f"{root}: a store cannot hold this ({str(error).rstrip('.')}), so nothing was "
            "committed. Drop or reshape the field."
        ) from error
    # Making the text is most of the work of a commit, so the one that is summed is also stored.
    text = _canonical(values)
    summed = f'{text[:-1]},"{_CHECKSUM}":{_checksum(text)}}}'.encode()
    return EncodedRecord(stored, nodes.group_with({"epistore": None}).replace(b"null", summed))


def write_record(root: Path, record: Record, over_damage: bool = False) -> Record:
    """The commit. Whatever the record names must be synced before. Returns it as it is stored."""
    encoded = encode_record(root, record)
    write_encoded(root, encoded, over_damage)
    return encoded.record


def write_encoded(root: Path, encoded: EncodedRecord, over_damage: bool = False) -> None:
    try:  # the root group's other attributes are the user's
        attributes = dict(nodes.read_document(root)["attributes"])
    except (StoreError, LookupError, TypeError, ValueError):
        if (root / nodes.METADATA).exists() and not over_damage:
            raise
        attributes = {}
    document = encoded.document
    if attributes.keys() - {"epistore"}:
        document = nodes.group_with(attributes | json.loads(document)["attributes"])
    disk.replace_file(root / nodes.METADATA, document)


def retire_record(root: Path, record: Record) -> None:
    """Keep a record that is being replaced: a reader's workers may yet open that snapshot."""
    nodes.ensure_group(root / RETIRED)
    folder = root / RETIRED / record.lineage
    disk.make_folder(folder)
    write_record(folder, record)
    disk.sync(folder.parent)


def _version_needed(record: Record) -> int:
    """1 tells a reader that the arrays hold the whole store, and that none of them is video."""
    results = record.pending.done.values() if record.pending else ()
    parts = (*record.parts, *(part for result in results for part in result.parts))
    return max((3 if part.is_amended else part.format for part in parts), default=1)


def _canonical(values: dict[str, Any]) -> str:
    """What the checksum is of. Not the file, which zarr reformats when a user sets an attribute."""
    others = {key: value for key, value in values.items() if key != _CHECKSUM}
    return json.dumps(others, sort_keys=True, separators=(",", ":"), check_circular=False)


def _checksum(text: str) -> int:
    return int(google_crc32c.value(text.encode()))


def _checked(values: dict[str, Any]) -> Record:
    """Raises ValueError for a record that cannot be trusted."""
    if missing := _REQUIRED_KEYS - values.keys():
        raise ValueError(f"the record lacks {', '.join(sorted(missing))}")
    record = _converted(values)
    if _CHECKSUM not in values:
        # Only release 0.1 writes no checksum, and it has no key that is unknown here.
        for key in _unknown_keys(values, record):
            raise ValueError(f"the record has the unknown key {key!r}")
    elif values[_CHECKSUM] != _checksum(_canonical(values)):
        raise ValueError("the record fails its checksum")
    return record


def _converted(values: dict[str, Any]) -> Record:
    """Raises ValueError for a record that no store can have."""
    record = msgspec.convert(values, Record)
    fields = to_fields(record.fields)
    check_names(fields)
    if len(fields) != len(record.fields) or (record.parts and not fields):
        raise ValueError("the list of fields is empty or has a name twice")
    if len({part.path for part in record.parts}) != len(record.parts):
        raise ValueError("a part is listed twice")
    if any(each.episode >= part.episodes for part in record.parts for each in part.amendments):
        raise ValueError("an edit is of an episode that its part does not have")
    for result in record.pending.done.values() if record.pending else ():
        check_names(to_fields(result.fields))
    return record


def _unknown_keys(given: Any, parsed: Any) -> Iterator[str]:
    if isinstance(parsed, Struct):
        parsed = msgspec.structs.asdict(parsed)
    if isinstance(parsed, dict):
        yield from given.keys() - parsed.keys()
        for key in given.keys() & parsed.keys():
            yield from _unknown_keys(given[key], parsed[key])
    elif isinstance(parsed, tuple):
        for pair in zip(given, parsed, strict=True):
            yield from _unknown_keys(*pair)
