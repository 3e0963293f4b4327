"""Copying a store to a node's own disk, once however many processes ask for it.

Readers see no part until the commit record names it, and that is written last. So files are
written in place, and after an interruption each goes on from the byte where it ends.
"""

import hashlib
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from epistore.core.errors import StoreError, UsageError
from epistore.core.progress import Progress, log_note, unreported
from epistore.format import disk, nodes
from epistore.format.part import Part
from epistore.format.receipt import read_receipt
from epistore.format.record import (
    INGESTS,
    PARTS,
    RETIRED,
    Record,
    parse_record,
    read_record,
    retire_record,
    to_fields,
    write_record,
)
from epistore.io.file import File
from epistore.io.path import RemotePath
from epistore.io.stream import REQUEST_BYTES
from epistore.reading.origin import record_at
from epistore.reading.snapshot import Snapshot
from epistore.upkeep.stage_origin import files_in, open_unbuffered
from epistore.upkeep.verify import damage_in
from epistore.writing.lock import LOCK_FILE, WriterLock

_STAGED = "staged"
_THREADS = 8


class _Staged(Struct):
    """Digests of the records that staging wrote. A copy with any other record has been edited."""

    records: list[str]


def stage_store(origin: Path | RemotePath, root: Path, progress: Progress = unreported) -> Snapshot:
    root = root.resolve()
    if origin in root.parents:
        raise UsageError(f"{root}: this lies inside the store to stage. Choose another path.")
    record = replace(record_at(origin), pending=None)
    if root != origin and not _is_ready(root, record):
        disk.make_folder(root)
        lock = WriterLock.when_free(root)
        try:
            if not _is_ready(root, record):  # another rank may have done it meanwhile
                _Staging(origin, root, record).run(progress)
        finally:
            lock.release()
    return Snapshot(root, record)


class _Staging:
    def __init__(self, origin: Path | RemotePath, root: Path, record: Record) -> None:
        self._origin = origin
        self._root = root
        self._record = record
        self._stop = threading.Event()
        self._copied: dict[str, int] = {}

    def run(self, progress: Progress) -> None:
        before = self._claim()
        root, record = self._root, self._record
        parts = list(_parts(root, record))
        firsts = accumulate((part.entry.episodes for part in parts), initial=0)
        checked = set(map(repr, before.parts))
        wanted = {
            first: part
            for first, part in zip(firsts, parts, strict=False)
            if repr(part.entry) not in checked or not _has_its_files(part)
        }
        with ThreadPoolExecutor(_THREADS) as pool:
            try:
                listings = list(pool.map(self._list, wanted.values()))
                total = self._check_room(listings)
                jobs = {
                    pool.submit(self._fetch_part, part, first, files): part.entry.episodes
                    for (first, part), files in zip(wanted.items(), listings, strict=True)
                }
                episodes = 0
                while jobs:
                    for job in wait(jobs, timeout=0.2).done:
                        job.result()
                        episodes += jobs.pop(job)
                    progress(sum(self._copied.copy().values()) / max(1, total), episodes)
            finally:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
        self._commit(before)

    def _claim(self) -> Record:
        """The target's present record. A target that is neither empty nor staged is refused."""
        root = self._root
        names = {path.name for path in root.iterdir() if not path.name.endswith(".draft")}
        is_purged = _STAGED in names and names <= {_STAGED, PARTS, INGESTS, RETIRED, LOCK_FILE}
        if is_purged or names <= {LOCK_FILE}:
            before = Record()
            self._save_digests(before)
            write_record(root, before)
            return before
        if _STAGED in names:
            before = read_record(root)
            if before == self._record:  # a purge of unused files may have taken the digests
                return before
            with suppress(StoreError):
                if _digest(before) in nodes.read_group(root / _STAGED, _Staged).records:
                    return before
        raise StoreError(
            f"{root}: it exists and is not a staged copy, or was changed since it was staged, "
            "so it is left alone. Choose another path, or remove it."
        )

    def _save_digests(self, *records: Record) -> None:
        disk.make_folder(self._root / _STAGED)
        document = nodes.group_document(_Staged([_digest(record) for record in records]))
        disk.replace_file(self._root / _STAGED / nodes.METADATA, document)
        disk.sync(self._root)

    def _list(self, part: Part) -> dict[str, File]:
        listings = (files_in(self._origin, folder) for folder in part.entry.folders)
        return {path: file for files in listings for path, file in files.items()}

    def _check_room(self, listings: Sequence[dict[str, File]]) -> int:
        """Raise unless the disk has room for what is missing. Returns the size of all the files."""
        sizes = {path: file.size for files in listings for path, file in files.items()}
        needed = sum(size - _size_of(self._root / path) for path, size in sizes.items())
        if needed > (free := shutil.disk_usage(self._root).free):
            raise StoreError(
                f"{self._root}: the copy needs {needed / 1e9:,.3g} GB more and the disk has "
                f"{free / 1e9:,.3g} GB free. Free some space, or stage to another disk."
            )
        return sum(sizes.values())

    def _fetch_part(self, part: Part, first: int, files: dict[str, File]) -> None:
        """A part that fails its checksums is fetched afresh once, before the origin is blamed."""
        for _ in range(2):
            for path, file in files.items():
                self._fetch_file(path, file)
            if self._stop.is_set():
                return
            problems = damage_in(Part(part.root, part.entry, part.fields), first)
            for folder in part.entry.folders:
                (disk.remove if problems else disk.sync_tree)(self._root / folder)
            if not problems:
                return
            cause = problems[0].replace(str(self._root), str(self._origin))
        raise StoreError(f"{self._origin}: cannot be staged: {cause} Restore it from a copy.")

    def _fetch_file(self, path: str, file: File) -> None:
        disk.make_folder((self._root / path).parent)
        copy = disk.NewFile(self._root / path, resume=True)
        try:
            if copy.size < file.size and not self._stop.is_set():
                with open_unbuffered(file) as stream:
                    stream.seek(copy.size)
                    while not self._stop.is_set() and (block := stream.read(REQUEST_BYTES)):
                        copy.write(block)
                        self._copied[path] = copy.size
            self._copied[path] = copy.size
            copy.finish()
        finally:
            copy.abandon()

    def _fetch_receipt(self, name: str) -> None:
        folder = f"{INGESTS}/{name}"
        disk.remove(self._root / folder)
        for path, file in files_in(self._origin, folder).items():
            self._fetch_file(path, file)
        if not _has_receipt(self._root, name):
            raise StoreError(
                f"{self._origin}: cannot be staged: {folder} is missing or damaged. "
                "Restore it from a copy."
            )
        disk.sync_tree(self._root / folder)

    def _commit(self, before: Record) -> None:
        self._stop.clear()
        nodes.ensure_group(self._root / PARTS)
        for name in self._record.ingests:
            nodes.ensure_group(self._root / INGESTS)
            if not _has_receipt(self._root, name):
                self._fetch_receipt(name)
        if before.parts and before.lineage != self._record.lineage:
            retire_record(self._root, before)
            log_note(f"{self._root}: an older copy was replaced. `epistore clean` frees its space.")
        self._save_digests(before, self._record)
        # The origin's own document has the user's attributes, and keys of later releases. Its
        # record is of no use if the origin has a write under way, or has changed meanwhile.
        own, copied = nodes.read_document(self._root), nodes.read_document(self._origin)
        is_same = parse_record(self._origin, nodes.attributes_of(copied)) == self._record
        attributes = own["attributes"] | copied["attributes"]
        attributes["epistore"] = nodes.attributes_of(copied if is_same else own)
        disk.replace_file(self._root / nodes.METADATA, nodes.group_with(attributes))
        if not is_same:
            write_record(self._root, self._record)


def _is_ready(root: Path, record: Record) -> bool:
    """Whether the copy is complete.

    The files are checked too, since scratch disks get purged file by file.
    """
    with suppress(StoreError):
        nodes.check_group(root / PARTS)
        return (
            read_record(root) == record
            and all(_has_receipt(root, name) for name in record.ingests)
            and all(map(_has_its_files, _parts(root, record)))
        )
    return False


def _has_receipt(root: Path, name: str) -> bool:
    try:
        read_receipt(root, name)
    except StoreError:
        return False
    return True


def _has_its_files(part: Part) -> bool:
    try:
        part.check_files()
    except StoreError:
        return False
    return True


def _parts(root: Path, record: Record) -> Iterator[Part]:
    fields = to_fields(record.fields)
    return (Part(root, entry, fields) for entry in record.parts)


def _digest(record: Record) -> str:
    return hashlib.sha256(nodes.group_document(record)).hexdigest()


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
