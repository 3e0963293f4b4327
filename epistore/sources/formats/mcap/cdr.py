"""ROS 2 messages: their definitions, and the CDR encoding.

`mcap-ros2-support` is not used. It gives Python numbers, so the dtypes are lost, it takes a byte
array that is cut short, and the time it takes to check a constant's name doubles with each letter.
"""

import re
import struct
from typing import Any, NamedTuple

import numpy as np

MAX_VALUES = 2**16
"""The fields that one message may have, over all of its nested messages. An array is one."""
MAX_DEPTH = 32

_NUMBERS = {
    "bool": "?", "byte": "u1", "char": "u1", "int8": "i1", "uint8": "u1", "int16": "i2",
    "uint16": "u2", "int32": "i4", "uint32": "u4", "int64": "i8", "uint64": "u8",
    "float32": "f4", "float64": "f8",
}  # fmt: skip
_DTYPES = [{name: np.dtype(order + code) for name, code in _NUMBERS.items()} for order in "><"]
_MEMBER = re.compile(r"([\w/]+)(?:<=\d+)?(\[(?:<=\d+|([1-9]\d{0,9}))?\])?\s+(\w+)\s*(=)?")
_TIME = "int32 sec\nuint32 nanosec"
_MAX_PADDING = 7


class _Declaration(NamedTuple):
    name: str
    type: str
    is_array: bool
    length: int
    """An array's length if the definition fixes it, and else 0."""


class CdrDecoder:
    """From a message's bytes to its values by path. Raises ValueError."""

    def __init__(self, name: str, definition: str) -> None:
        first, *others = re.split(r"^={3,}\s*\nMSG:[ \t]*", definition, flags=re.MULTILINE)
        texts = {"builtin_interfaces/Time": _TIME, "builtin_interfaces/Duration": _TIME}
        texts |= {_short(title): text for title, _, text in (o.partition("\n") for o in others)}
        self._root = _short(name)
        self._types = {n: _members(n, text) for n, text in (texts | {self._root: first}).items()}

    def __call__(self, data: bytes) -> dict[str, Any]:
        if data[:2] not in (b"\0\0", b"\0\1"):
            raise ValueError("it is not in plain CDR")
        reader = _Reader(self._types, data)
        reader.message(self._root, "", 0)
        if reader.bytes_left > _MAX_PADDING:
            raise ValueError("it is longer than its definition")
        return reader.values


def _short(name: str) -> str:
    return name.strip().replace("/msg/", "/")


def _members(owner: str, text: str) -> list[_Declaration]:
    members = []
    for line in filter(None, (line.partition("#")[0].strip() for line in text.splitlines())):
        if (found := _MEMBER.match(line)) is None:
            raise ValueError(f"the definition of {owner} has the line {line[:60]!r}")
        kind, brackets, length, name, is_constant = found.groups()
        if kind not in (*_NUMBERS, "string", "wstring") and "/" not in kind:
            kind = "std_msgs/Header" if kind == "Header" else f"{owner.partition('/')[0]}/{kind}"
        if not is_constant:
            members.append(_Declaration(name, _short(kind), bool(brackets), int(length or 0)))
    return members


class _Reader:
    def __init__(self, types: dict[str, list[_Declaration]], data: bytes) -> None:
        self.values: dict[str, Any] = {}
        self._types, self._dtypes = types, _DTYPES[data[1]]
        self._length = struct.Struct("<I" if data[1] else ">I")
        self._data, self._at = memoryview(data)[4:], 0

    @property
    def bytes_left(self) -> int:
        return len(self._data) - self._at

    def message(self, kind: str, prefix: str, depth: int) -> None:
        if kind not in self._types:
            raise ValueError(f"its type {kind} has no definition that can be read")
        if depth > MAX_DEPTH or len(self.values) > MAX_VALUES:
            raise ValueError("it has too many nested fields")
        if not self._types[kind]:  # ROS gives an empty message one byte
            self._take(1, 1)
        for name, member, is_array, length in self._types[kind]:
            path = prefix + name
            count = (length or self._count()) if is_array else 1
            if (dtype := self._dtypes.get(member)) is not None:
                data = self._take(count * dtype.itemsize, dtype.itemsize if count else 1)
                numbers = np.frombuffer(data, dtype).astype(_NUMBERS[member], copy=False)
                self.values[path] = numbers if is_array else numbers[0]
            elif count > MAX_VALUES:
                raise ValueError(f"{path} claims {count:,} entries")
            elif member == "string":
                texts = [self._text() for _ in range(count)]
                self.values[path] = texts if is_array else texts[0]
            else:
                for index in range(count):
                    self.message(member, f"{path}.{index}." if is_array else f"{path}.", depth + 1)

    def _take(self, size: int, alignment: int) -> memoryview:
        start = self._at + -self._at % alignment
        self._at = start + size
        if self._at > len(self._data):
            raise ValueError("it is shorter than its definition")
        return self._data[start : self._at]

    def _count(self) -> int:
        count: int = self._length.unpack(self._take(4, 4))[0]
        return count

    def _text(self) -> str:
        return str(self._take(self._count(), 1)[:-1], "utf-8", "surrogateescape")
