"""Reading an HDF5 file, without following its links to other files.

HDF5 can name other files of the machine in three ways: external links, external storage and virtual
datasets. h5py follows all three unasked, so formats reach members only through `Hdf5Group`.
"""

import importlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import SourceError
from epistore.core.fields import is_storable
from epistore.core.rows import Array, decode_text, object_rows
from epistore.io.file import File
from epistore.io.limits import MAX_NESTING, MAX_RECORD_BYTES, check_expansion
from epistore.io.listing import natural_key
from epistore.sources.containers.arrays import BadArray
from epistore.sources.containers.json_lines import json_compatible

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_MEMBERS = 10_000
_READ_AHEAD_BYTES = 2**19
_MAX_READ_AHEAD_BYTES = 2**27
# The library spends kilobytes on each chunk of a read, and some writers make one per row.
_MAX_CHUNKS_PER_READ = 1024
# h5py raises any of these for a damaged file, depending on which layer of the library met the
# damage.
_DAMAGE = (OSError, KeyError, RuntimeError, ValueError, TypeError)


def is_hdf5(file: File) -> bool:
    return file.suffix in HDF5_SUFFIXES or has_hdf5_signature(file)


def has_hdf5_signature(file: File) -> bool:
    return file.head(len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def open_hdf5(file: File) -> Iterator["Hdf5Group"]:
    """The root group, for the length of the block."""
    import h5py

    with file.seekable() as content:
        try:
            try:
                handle = h5py.File(content, "r")
            except OSError as error:
                if isinstance(error, BlockingIOError) or "unable to lock" not in str(error).lower():
                    raise
                # Some network file systems have no locks, so no writer can hold one either.
                handle = h5py.File(content, "r", locking=False)
        except BlockingIOError as error:
            raise SourceError(f"{file}: a program is writing to it. Close it there.") from error
        except _DAMAGE as error:
            raise _damaged(file, error) from error
        with handle:
            yield Hdf5Group(file, "", handle)


class Hdf5Group:
    def __init__(self, file: File, path: str, group: Any) -> None:
        self.file = file
        self.path = path
        self.place = f"{file}, {path}" if path else str(file)
        self._group = group

    def __contains__(self, name: str) -> bool:
        with _reporting_damage(self.place):
            return bool(self._group.id.links.exists(_as_bytes(name)))

    def names(self) -> list[str]:
        """The members in natural order: `demo_2` before `demo_10`."""
        with _reporting_damage(self.place):
            return sorted((decode_text(name) for name in self._group.id), key=natural_key)

    def attrs(self) -> dict[str, Any]:
        """The attributes as JSON values."""
        with _reporting_damage(self.place):
            return {
                json_compatible(name): json_compatible(value)
                for name, value in self._group.attrs.items()
            }

    def group(self, name: str) -> "Hdf5Group":
        member = self.member(name)
        if not isinstance(member, Hdf5Group):
            raise SourceError(f"{member.place}: expected a group, found an array. Check --format.")
        return member

    def dataset(self, name: str) -> "Hdf5Array":
        member = self.member(name)
        if not isinstance(member, Hdf5Array):
            raise SourceError(f"{member.place}: expected an array, found a group. Check --format.")
        return member

    def member(self, name: str) -> "Hdf5Group | Hdf5Array":
        import h5py

        if "/" in name or name not in self:
            raise SourceError(
                f"{self.place}: {name!r} is missing. Fetch or record the file again, "
                "or go on without it with --skip-bad."
            )
        path = f"{self.path}/{name}" if self.path else name
        place = f"{self.file}, {path}"
        with _reporting_damage(place):
            link = self._group.id.links.get_info(_as_bytes(name))
            if link.type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
                raise _leads_outside(place, "an external link")
            # One hop only, or a soft link could lead on through an external one.
            access = h5py.h5p.create(h5py.h5p.LINK_ACCESS)
            access.set_nlinks(1)
            try:
                found = h5py.h5o.open(self._group.id, _as_bytes(name), lapl=access)
            except KeyError as error:
                if link.type == h5py.h5l.TYPE_HARD:
                    raise
                raise _leads_outside(place, "a link to nothing or to another link") from error
            if isinstance(found, h5py.h5g.GroupID):
                return Hdf5Group(self.file, path, h5py.Group(found))
            return Hdf5Array(self.file, place, h5py.Dataset(found, readonly=True))

    def array(self, name: str) -> "Hdf5Array | BadArray":
        """Like `dataset`, but if it cannot be opened the error waits until it is read."""
        try:
            return self.dataset(name)
        except SourceError as error:
            return BadArray(str(error))

    def datasets(self) -> dict[str, "Hdf5Array"]:
        """Like `arrays`, but all of them must open."""
        arrays = self.arrays()
        for array in arrays.values():
            if isinstance(array, BadArray):
                raise SourceError(array.message)
        return cast(dict[str, Hdf5Array], arrays)

    def arrays(self, skip: tuple[str, ...] = ()) -> dict[str, "Hdf5Array | BadArray"]:
        """Every array at any depth by its path from here, but for the members in `skip`."""
        found: dict[str, Hdf5Array | BadArray] = {}
        pending = [(self, name, name) for name in reversed(self.names()) if name not in skip]
        # Links can form a cycle, or a few groups can stand for an astronomical number of paths.
        for _ in range(_MAX_MEMBERS):
            if not pending:
                return found
            parent, name, path = pending.pop()
            if path.count("/") >= MAX_NESTING:
                break
            try:
                member = parent.member(name)
                if isinstance(member, Hdf5Array):
                    found[path] = member
                else:
                    pending += [(member, n, f"{path}/{n}") for n in reversed(member.names())]
            except SourceError as error:
                found[path] = BadArray(str(error))
        raise SourceError(
            f"{self.place}: its groups are nested over {MAX_NESTING} deep or have over "
            f"{_MAX_MEMBERS:,} members. Check the file for links that form a cycle."
        )


class Hdf5Array:
    """An HDF5 dataset, sliced like an array along its first axis.

    Numbers come in native byte order, strings as `str` (or `bytes` if they are binary). It reads
    ahead by whole chunks, so that many short slices in a row cost one call and one decompression.
    """

    def __init__(self, file: File, place: str, dataset: Any) -> None:
        import h5py

        storage = dataset.id.get_create_plist()
        if storage.get_layout() == h5py.h5d.VIRTUAL:
            raise _leads_outside(place, "a virtual dataset")
        if storage.get_external_count():
            raise _leads_outside(place, "in external storage")
        self.place = place
        self.shape: tuple[int, ...] = (0,) if dataset.shape is None else dataset.shape
        self._step_bytes = math.prod(self.shape[1:]) * dataset.dtype.itemsize
        self.nbytes = math.prod(self.shape) * dataset.dtype.itemsize
        check_expansion(place, file.size, self.nbytes)
        if self._step_bytes > MAX_RECORD_BYTES:
            raise SourceError(
                f"{place}: one row claims {self._step_bytes:,} bytes. Check the file."
            )
        self._is_string = h5py.check_string_dtype(dataset.dtype) is not None
        self._is_ragged = h5py.check_vlen_dtype(dataset.dtype) is not None and not self._is_string
        self.dtype: np.dtype[Any] = (
            np.dtype(object) if self._is_string else dataset.dtype.newbyteorder("=")
        )
        if self.dtype.kind in "biufc":
            self.dtype = np.dtype(self.dtype.name)  # without h5py's tag for an enumeration
        self._dataset = dataset
        self._filters = [storage.get_filter(at)[0] for at in range(storage.get_nfilters())]
        is_chunked = storage.get_layout() == h5py.h5d.CHUNKED
        self._chunk_rows: int = storage.get_chunk()[0] if is_chunked else 0
        self._held = range(0)
        self._block: Array = np.empty(0)

    @property
    def holds_steps(self) -> bool:
        """Whether a store can hold its rows. It cannot hold compound types or references."""
        is_cells = self._is_string or (self._is_ragged and len(self.shape) == 1)
        return bool(self.shape) and (is_cells or is_storable(self.dtype))

    def value(self) -> Any:
        """All of it as a JSON value."""
        return json_compatible(self._read(()))

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if start < self._held.start or stop > self._held.stop or not self._held:
            self._hold(start, stop)
        values = self._block[start - self._held.start : stop - self._held.start]
        return self._as_cells(values) if self._is_string else values

    def _hold(self, start: int, stop: int) -> None:
        """Reads the rows `start:stop` and the rest of their chunks into memory."""
        stride, held = self.stride, self._held
        first = held.stop if start in held else start - start % stride
        last = min(-(-stop // stride) * stride, self.shape[0])
        try:
            block = self._read_rows(first, last)
        except SourceError:  # the damage may lie outside the rows that were asked for
            first, last = max(first, start), stop
            block = self._read_rows(first, last)
        if first > start:
            first, block = start, np.concatenate([self._block[start - held.start :], block])
        self._held = range(first, last)
        self._block = block if self._is_string else block.astype(self.dtype, copy=False)

    @cached_property
    def stride(self) -> int:
        """The number of rows that it reads at a time."""
        # The size of a variable-length cell is unknown until it is read, and may be an image's.
        step_bytes = 2**14 if self._dataset.dtype == object else max(1, self._step_bytes)
        chunk_rows = max(1, min(self._chunk_rows or 1, _MAX_READ_AHEAD_BYTES // step_bytes))
        chunks = max(1, _READ_AHEAD_BYTES // (chunk_rows * step_bytes))
        return chunk_rows * (min(chunks, _MAX_CHUNKS_PER_READ) if self._chunk_rows else chunks)

    def _read_rows(self, start: int, stop: int) -> Array:
        most = self._chunk_rows * _MAX_CHUNKS_PER_READ
        if most and stop - start > most:
            starts = range(start, stop, most)
            return np.concatenate([self._read_rows(at, min(at + most, stop)) for at in starts])
        rows: Array = self._read(slice(start, stop))
        return rows

    def _read(self, selection: slice | tuple[()]) -> Any:
        if self._missing_filters():
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # registers its filters
        try:
            return self._dataset[selection]
        except _DAMAGE as error:
            if missing := self._missing_filters():
                raise SourceError(
                    f"{self.place}: it is compressed with HDF5 filter {missing[0]}, which is not "
                    "installed. Add the usual ones with `pip install 'epistore[hdf5plugin]'`."
                ) from error
            raise _damaged(self.place, error) from error

    def _missing_filters(self) -> list[int]:
        import h5py

        return [code for code in self._filters if not h5py.h5z.filter_avail(code)]

    def _as_cells(self, strings: Array) -> Array:
        if strings.ndim > 1 and strings.shape[1:] != (1,):
            return object_rows([json.dumps(json_compatible(row)) for row in strings])
        cells = strings.reshape(-1).tolist()
        return object_rows(cells if self._is_binary else list(map(decode_text, cells)))

    @cached_property
    def _is_binary(self) -> bool:
        """Whether the strings are files, such as JPEGs. The first row decides for every slice."""
        return any(b"\0" in cell and not cell.isascii() for cell in self._read(slice(1)).flat)


def _as_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


@contextmanager
def _reporting_damage(place: str) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except _DAMAGE as error:
        raise _damaged(place, error) from error


def _damaged(place: object, error: Exception) -> SourceError:
    return SourceError(
        f"{place}: the HDF5 data is cut off or corrupt ({error}). "
        "Fetch the file again, or go on without what is damaged with --skip-bad."
    )


def _leads_outside(place: str, what: str) -> SourceError:
    return SourceError(
        f"{place}: it is {what}. That could lead to any file on this machine, so it is not "
        "followed. If you trust it, copy the data into the HDF5 file itself."
    )
