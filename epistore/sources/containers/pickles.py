"""The one unpickler. It builds plain values and NumPy arrays, and never runs a dataset's code.

Overriding `find_class` in the standard unpickler is not enough for that: it still allocates
whatever length or memo index a file claims, and overflows the C stack on a deeply nested key.
So the opcodes are run here. Sets come out as lists, ordered and default dicts as dicts.
"""

import ast
import pickle
import re
import struct
from collections.abc import Callable, Mapping
from mmap import mmap
from typing import Any

from epistore.core.errors import SourceError
from epistore.io.limits import expansion_limit
from epistore.sources.containers.pickled_values import (
    GLOBALS,
    Blank,
    bytes_from,
    check_structure,
    dict_from,
)

_OBJECT_BYTES = 64  # what one opcode may allocate
_FLOAT_RUN = re.compile(rb"(?:G.{8})++", re.DOTALL)


def unpickle(data: bytes, place: object, packed_bytes: int | None = None) -> Any:
    """The value of a pickle. Give `packed_bytes` if `data` was decompressed from that many."""
    return Unpickler(data, place, packed_bytes=packed_bytes).load()


class Unpickler:
    """Reads pickles that lie one after another. Only `SourceError` is raised.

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
    ) -> None:
        self.position = 0
        """The first byte that has not been read."""
        self._data = data
        self._place = place
        self._globals = {**GLOBALS, **extra_globals} if extra_globals else GLOBALS
        self._persistent_load = persistent_load
        self._limit = expansion_limit(len(data) if packed_bytes is None else packed_bytes)
        self._copy_allowance = 4 * len(data)
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []

    def load(self) -> Any:
        """The next pickle's value: without cycles, and safe to walk by recursion."""
        try:
            value = self._run()
            check_structure(value, self._limit)
        except SourceError:
            raise
        except (struct.error, EOFError):
            raise SourceError(f"{self._place}: the pickle is cut off. Fetch it again.") from None
        except Exception as error:
            cause = str(error)[:200] if isinstance(error, ValueError) else "an opcode is misplaced"
            raise SourceError(
                f"{self._place}: not a valid pickle of arrays (before byte {self.position:,}, "
                f"{cause}). Fetch it again, or save it as plain lists, dicts and arrays."
            ) from error
        return value

    def _run(self) -> Any:
        # The commonest opcodes are spelt out, as a call for each would double the time.
        data, at, end, stack = self._data, self.position, len(self._data), self._stack
        memo: dict[int, Any] = {}
        try:
            for _ in range(self._limit // _OBJECT_BYTES):
                if at >= end:
                    raise EOFError
                kind, number, action = _OPCODES[data[at]]
                at += 1
                if number is not None:
                    (argument,) = number.unpack_from(data, at)
                    at += number.size
                elif kind == "memoize":
                    memo[len(memo)] = stack[-1]
                    continue
                elif kind == "method":
                    self.position = at
                    action(self)
                    at, stack = self.position, self._stack
                    continue
                elif action is not None:
                    line, at = self._line(at)
                    argument = action(line)
                if kind == "push":
                    stack.append(argument)
                elif kind == "get":
                    value = memo[argument]
                    stack.append(value.value if type(value) is Blank else value)
                elif kind == "sized":
                    start, at = at, at + argument
                    if at > end:
                        raise EOFError
                    stack.append(action(data[start:at]))
                elif kind == "put":
                    memo[argument] = stack[-1]
                elif kind == "stop":
                    return stack.pop()
            raise ValueError("it makes more objects than the expansion limit allows")
        finally:
            self.position = at

    def _line(self, start: int) -> tuple[str, int]:
        stop = self._data.find(b"\n", start)
        if stop < 0:
            raise EOFError
        return self._data[start:stop].decode("latin-1"), stop + 1

    def _push(self, value: object) -> None:
        self._stack.append(value)

    def _mark(self) -> None:
        self._outer_stacks.append(self._stack)
        self._stack = []

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items

    def _floats(self) -> None:
        """Trajectories saved as plain lists are little else, so a run is taken at once."""
        run = _FLOAT_RUN.match(self._data, self.position - 1)
        if run is None:
            raise EOFError
        self._stack += [value for (value,) in _FLOAT.iter_unpack(run[0])]
        self.position = run.end()

    def _extend(self, items: list[Any]) -> None:
        list.extend(self._stack[-1], items)

    def _update(self, items: list[Any]) -> None:
        dict.update(self._stack[-1], dict_from(zip(items[::2], items[1::2], strict=True)))

    def _tuple(self, size: int) -> None:
        if len(self._stack) < size:
            raise IndexError
        self._stack[-size:] = [tuple(self._stack[-size:])]

    def _global(self, name: object, module: object) -> None:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("a global has no name")
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if path not in self._globals:
            raise SourceError(
                f"{self._place}: the pickle asks for {path[:200]!r}, which is not allowed because "
                "loading it could run code. Save the data as plain lists, dicts and NumPy arrays."
            )
        self._push(self._globals[path])

    def _global_by_lines(self) -> None:
        module, after = self._line(self.position)
        name, self.position = self._line(after)
        self._global(name, module)

    def _reduce(self) -> None:
        arguments = self._arguments()
        self._stack[-1] = self._stack[-1](*arguments)

    def _build(self) -> None:
        stack = self._stack
        if type(stack[-2]) is dict:  # the attributes of an OrderedDict, as on torch's state dicts
            stack.pop()
            return
        state, blank = self._arguments(), stack[-1]
        if type(blank) is not Blank:
            raise TypeError
        stack[-1] = blank.value = blank.build(state)

    def _arguments(self) -> tuple[Any, ...]:
        """The memo lets a pickle have one large value copied again and again, so count them."""
        arguments = self._stack.pop()
        if type(arguments) is not tuple or len(arguments) > 16:
            raise TypeError
        for argument in arguments:
            if type(argument) in (bytes, str, list) and len(argument) > _OBJECT_BYTES:
                self._copy_allowance -= len(argument)
        if self._copy_allowance < 0:
            raise ValueError("it copies the same data too often")
        return arguments

    def _persistent(self) -> None:
        if self._persistent_load is None:
            raise ValueError("it refers to data outside itself")
        self._push(self._persistent_load(self._stack.pop()))

    def _unknown(self) -> None:
        raise ValueError(f"the opcode {self._data[self.position - 1]:#04x} is not one for data")


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _python2_text(line: str) -> str:
    if not re.fullmatch(r"'(?:[^'\\]|\\[\\'nrtx])*+'|\"(?:[^\"\\]|\\[\\nrtx])*+\"", line):
        raise ValueError("a string is not quoted")
    return str(ast.literal_eval(line))


_FLOAT = struct.Struct(">xd")
_U1, _U2, _U4, _U8, _I4 = (struct.Struct(f"<{code}") for code in "BHIQi")
_Opcode = tuple[str, struct.Struct | None, Any]
"""What it does; the number that follows it; and a method, or what converts its bytes or line."""

_METHODS: dict[bytes, Callable[[Unpickler], object]] = {
    pickle.MARK: Unpickler._mark,
    pickle.POP: lambda u: u._stack.pop(),
    pickle.POP_MARK: Unpickler._marked,
    pickle.NONE: lambda u: u._stack.append(None),
    pickle.NEWTRUE: lambda u: u._stack.append(True),
    pickle.NEWFALSE: lambda u: u._stack.append(False),
    pickle.BINFLOAT: Unpickler._floats,
    pickle.EMPTY_TUPLE: lambda u: u._stack.append(()),
    pickle.TUPLE1: lambda u: u._tuple(1),
    pickle.TUPLE2: lambda u: u._tuple(2),
    pickle.TUPLE3: lambda u: u._tuple(3),
    pickle.TUPLE: lambda u: u._push(tuple(u._marked())),
    **dict.fromkeys((pickle.EMPTY_LIST, pickle.EMPTY_SET), lambda u: u._stack.append([])),
    **dict.fromkeys((pickle.LIST, pickle.FROZENSET), lambda u: u._push(u._marked())),
    **dict.fromkeys((pickle.APPENDS, pickle.ADDITEMS), lambda u: u._extend(u._marked())),
    pickle.APPEND: lambda u: u._extend([u._stack.pop()]),
    pickle.EMPTY_DICT: lambda u: u._stack.append({}),
    pickle.DICT: lambda u: u._push(dict_from(zip(*[iter(u._marked())] * 2, strict=True))),
    pickle.SETITEM: lambda u: u._update([u._stack.pop(-2), u._stack.pop()]),
    pickle.SETITEMS: lambda u: u._update(u._marked()),
    pickle.GLOBAL: Unpickler._global_by_lines,
    pickle.STACK_GLOBAL: lambda u: u._global(u._stack.pop(), u._stack.pop()),
    pickle.REDUCE: Unpickler._reduce,
    pickle.BUILD: Unpickler._build,
    pickle.BINPERSID: Unpickler._persistent,
}
_KNOWN: dict[bytes, _Opcode] = {
    **{code: ("method", None, method) for code, method in _METHODS.items()},
    pickle.PROTO: ("skip", _U1, None),
    pickle.FRAME: ("skip", _U8, None),
    pickle.STOP: ("stop", None, None),
    pickle.MEMOIZE: ("memoize", None, None),
    pickle.BINPUT: ("put", _U1, None),
    pickle.LONG_BINPUT: ("put", _U4, None),
    # Without the cut, indices could be chosen to collide in the memo.
    pickle.PUT: ("put", None, lambda line: int(line[:18])),
    pickle.BINGET: ("get", _U1, None),
    pickle.LONG_BINGET: ("get", _U4, None),
    pickle.GET: ("get", None, int),
    pickle.BININT1: ("push", _U1, None),
    pickle.BININT2: ("push", _U2, None),
    pickle.BININT: ("push", _I4, None),
    pickle.INT: ("push", None, lambda line: line == "01" if line in ("00", "01") else int(line)),
    pickle.LONG: ("push", None, lambda line: int(line.removesuffix("L"))),
    pickle.FLOAT: ("push", None, float),
    pickle.STRING: ("push", None, _python2_text),
    pickle.UNICODE: ("push", None, lambda line: bytes_from(line).decode("raw-unicode-escape")),
    pickle.LONG1: ("sized", _U1, _long),
    pickle.SHORT_BINUNICODE: ("sized", _U1, bytes.decode),
    pickle.BINUNICODE: ("sized", _U4, bytes.decode),
    pickle.BINUNICODE8: ("sized", _U8, bytes.decode),
    pickle.SHORT_BINSTRING: ("sized", _U1, lambda data: data.decode("latin-1")),
    pickle.BINSTRING: ("sized", _U4, lambda data: data.decode("latin-1")),
    pickle.SHORT_BINBYTES: ("sized", _U1, bytes),
    pickle.BINBYTES: ("sized", _U4, bytes),
    pickle.BINBYTES8: ("sized", _U8, bytes),
    pickle.BYTEARRAY8: ("sized", _U8, bytes),
}
_OPCODES = [_KNOWN.get(bytes([code]), ("method", None, Unpickler._unknown)) for code in range(256)]
