"""The one unpickler. It builds plain values and NumPy arrays, and never runs a dataset's code.

`pickle.Unpickler` with a `find_class` would keep code from running, but not keep to the limits:
eight bytes that claim a large memo index make it allocate a gigabyte, and a deeply nested dict key
crashes the interpreter. Its opcodes cannot be replaced. So this builds on the standard library's
Python version of it, and replaces those that hash, call or allocate.

Sets and deques come out as lists, ordered and default dicts as dicts. An instance of an unknown
class comes out as the dict of its state, and a named tuple as a tuple: the class is never imported.
"""

import io
import pickle
import re
import struct
from collections.abc import Callable, Mapping
from mmap import ACCESS_READ, mmap
from typing import Any

from epistore.core.errors import SourceError
from epistore.core.rows import BLOCK_BYTES
from epistore.io.file import File
from epistore.io.limits import expansion_limit
from epistore.sources.containers.pickled_values import (
    GLOBALS,
    Attributes,
    Unbuilt,
    UnknownGlobal,
    check_structure,
    dict_from,
    instance_of,
)

_OBJECT_BYTES = 64  # what one opcode may allocate
_FLOAT_RUN = re.compile(rb"(?:G.{8})++", re.DOTALL)
_PythonUnpickler: Any = pickle._Unpickler  # noqa: SLF001


def unpickle(data: bytes, place: object, packed_bytes: int | None = None) -> Any:
    """The value of a pickle. Give `packed_bytes` if `data` was decompressed from that many."""
    return Unpickler(data, place, packed_bytes=packed_bytes).load()


def unpickle_table(file: File) -> Any:
    """The value of a pickle. A part that only code could make stays in it as an `UnknownGlobal`, so
    that the rest can be read if that part is dropped."""
    value = Unpickler(content_of(file), file, defers=True).load()
    if type(value) is UnknownGlobal:
        raise SourceError(value.message)
    return value


def content_of(file: File) -> bytes | mmap:
    """A file's bytes. A large file is mapped, so that its arrays are not copied more often than
    they must be."""
    if file.size <= BLOCK_BYTES:
        return file.read()
    with file.local() as path, path.open("rb") as stream:
        return mmap(stream.fileno(), 0, access=ACCESS_READ)


class Unpickler(_PythonUnpickler):  # type: ignore[misc]
    """Reads pickles that lie one after another. A bad one raises `SourceError`.

    `extra_globals` maps more names ("module.name") to constants, or to functions that the pickle
    may call. Those, and `persistent_load`, get unchecked arguments: they raise ValueError for
    any that they do not expect.
    """

    def __init__(
        self,
        data: bytes | mmap,
        place: object,
        extra_globals: Mapping[str, object] | None = None,
        persistent_load: Callable[[Any], object] | None = None,
        packed_bytes: int | None = None,
        defers: bool = False,
    ) -> None:
        self._data, self._place, self._defers = data, place, defers
        self._deferred: UnknownGlobal | None = None
        self._stream = io.BytesIO(data) if isinstance(data, bytes) else data
        super().__init__(self._stream, encoding="latin-1")
        self.read, self.readline = self._stream.read, self._stream.readline
        if persistent_load is not None:
            self.persistent_load = persistent_load
        self._globals = {**GLOBALS, **extra_globals} if extra_globals else GLOBALS
        self._limit = expansion_limit(len(data) if packed_bytes is None else packed_bytes)
        self._copy_allowance = 4 * len(data)

    @property
    def position(self) -> int:
        """The first byte that has not been read."""
        return self._stream.tell()

    def load(self) -> Any:
        """The next pickle's value: without cycles, and safe to walk by recursion."""
        self.memo = _Memo()
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append
        read, opcode = self.read, b""
        try:
            for _ in range(self._limit // _OBJECT_BYTES):
                if (opcode := read(1)) == pickle.STOP:
                    check_structure(self.stack[-1], self._limit)
                    return self.stack[-1]
                _OPCODES[opcode](self)
            raise ValueError("it makes more objects than the expansion limit allows")
        except MemoryError:
            raise
        except Exception as error:
            if opcode != pickle.STOP and self.position == len(self._data):
                raise SourceError(
                    f"{self._place}: the pickle is cut off. Fetch it again."
                ) from None
            if isinstance(error, SourceError):
                raise
            if self._deferred:  # most likely the pickle is sound, and needed what that call gives
                raise SourceError(self._deferred.message) from None
            cause = str(error)[:200] if isinstance(error, ValueError) else "an opcode is misplaced"
            raise SourceError(
                f"{self._place}: not a valid pickle of arrays (before byte {self.position:,}, "
                f"{cause}). Fetch it again, or save it as plain lists, dicts and arrays."
            ) from error

    def find_class(self, module: str, name: str) -> object:
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        return (
            self._globals[path]
            if path in self._globals
            else UnknownGlobal(path, self._place, self._defers)
        )

    def load_floats(self) -> None:
        """Reads a whole run of floats at once. Trajectories that were saved as plain lists are
        little else."""
        run = _FLOAT_RUN.match(self._data, self.position - 1)
        self._stream.seek(run.end() if run else len(self._data))
        self.stack += [value for (value,) in struct.iter_unpack(">xd", run[0] if run else b"")]

    def set_items(self, items: list[Any]) -> None:
        dict.update(self.stack[-1], dict_from(zip(items[::2], items[1::2], strict=True)))

    def load_dict(self) -> None:
        items = self.pop_mark()
        self.append({})
        self.set_items(items)

    def load_put(self) -> None:
        # Longer indices could be chosen to collide in the memo.
        self.memo[int(self.readline()[:18])] = self.stack[-1]

    def load_reduce(self) -> None:
        arguments = self._pop_arguments()
        self.stack[-1] = self.stack[-1](*arguments)
        if type(self.stack[-1]) is UnknownGlobal:
            self._deferred = self.stack[-1]

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = instance_of(self.stack[-1], None, arguments)

    def load_build(self) -> None:
        # A dict is given an OrderedDict's attributes, as on torch's state dicts.
        if type(self.stack[-2]) in (dict, UnknownGlobal):
            self.stack.pop()
            return
        if type(self.stack[-2]) is Attributes:
            state = self.stack.pop()
            self.stack[-1].take(state)
            return
        state, blank = self._pop_arguments(), self.stack[-1]
        if type(blank) is not Unbuilt:
            raise TypeError
        self.stack[-1] = blank.value = blank.build(state)

    def _pop_arguments(self) -> tuple[Any, ...]:
        """The arguments of a call. Their sizes are counted, since the memo lets a pickle have one
        large value copied again and again."""
        arguments = self.stack.pop()
        if type(arguments) is not tuple or len(arguments) > 16:
            raise TypeError
        for argument in arguments:
            if type(argument) in (bytes, str, list) and len(argument) > _OBJECT_BYTES:
                self._copy_allowance -= len(argument)
        if self._copy_allowance < 0:
            raise ValueError("it copies the same data too often")
        return arguments


class _Memo(dict[int, Any]):
    """The unpickler's memo. An array is put in while it is `Unbuilt`, and comes out as what was
    built."""

    def __getitem__(self, index: int) -> Any:
        value = dict.__getitem__(self, index)
        return value.value if type(value) is Unbuilt else value


# These make instances of classes, or reach for objects outside the pickle.
_REFUSED = (
    pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX + pickle.PERSID
    + pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.NEXT_BUFFER + pickle.READONLY_BUFFER
)  # fmt: skip
_OPCODES: dict[bytes, Callable[[Unpickler], object]] = {
    **{bytes([code]): run for code, run in Unpickler.dispatch.items() if code not in _REFUSED},
    pickle.FRAME: lambda self: self.read(8),  # only a hint for buffering
    pickle.BYTEARRAY8: Unpickler.load_binbytes8,  # which allocates no more than is there
    pickle.EMPTY_SET: Unpickler.load_empty_list,
    pickle.ADDITEMS: Unpickler.load_appends,
    pickle.FROZENSET: Unpickler.load_list,
    pickle.DICT: Unpickler.load_dict,
    pickle.SETITEM: lambda self: self.set_items([self.stack.pop(-2), self.stack.pop()]),
    pickle.SETITEMS: lambda self: self.set_items(self.pop_mark()),
    pickle.BINFLOAT: Unpickler.load_floats,
    pickle.PUT: Unpickler.load_put,
    pickle.REDUCE: Unpickler.load_reduce,
    pickle.NEWOBJ: Unpickler.load_newobj,
    pickle.BUILD: Unpickler.load_build,
}
