"""Stand-ins for the globals that pickled data names, and the check of what a pickle made.

NumPy's own `__setstate__` trusts its input, so that a damaged pickle can crash the interpreter.
The stand-ins take the same arguments, check them, and use only NumPy's public functions.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from epistore.core.errors import SourceError
from epistore.core.rows import Array, object_rows
from epistore.io.limits import MAX_NESTING

# An array with an axis of length 0 takes no bytes, so nothing else bounds its other axes.
_MAX_EMPTY_ROWS = 2**24
_MAX_KEY_LENGTH = 4096
_MAX_ATTRIBUTES = 256  # each is copied, and a pickle may give one state to many objects
_NUMBERS = frozenset({int, float, bool, type(None)})


class Unbuilt:
    """An array or dtype that a pickle has made, and whose state is still to come."""

    __slots__ = ("build", "value")

    def __init__(self, build: Callable[[Any], object]) -> None:
        self.build = build
        self.value: object = self


class UnknownGlobal:
    """A class or function that a pickle names, and that has no stand-in.

    An instance of it becomes `Attributes`. Calling it is an error, unless it `defers`: then it
    stands for the call's result too, and fails only when that is used.
    """

    def __init__(self, path: str, place: object, defers: bool) -> None:
        self.defers = defers
        self.message = (
            f"{place}: the pickle asks for {path[:200]!r}, which is not allowed because loading it "
            "could run code. Save the data as plain lists, dicts and arrays."
        )

    def __call__(self, *_arguments: object) -> "UnknownGlobal":
        if not self.defers:
            raise SourceError(self.message)
        return self

    def __str__(self) -> NoReturn:
        raise SourceError(self.message)


class Attributes(dict[Any, Any]):
    """The attributes of an instance of an unknown class."""

    def take(self, state: object) -> None:
        """The state is a dict, or for a class with slots a pair of them."""
        for part in state if type(state) is tuple and len(state) == 2 else (state,):
            if part is not None and type(part) is not dict:
                raise ValueError("an object's state is not a dict of its attributes")
            if len(part or ()) > _MAX_ATTRIBUTES:
                raise ValueError(f"an object has over {_MAX_ATTRIBUTES} attributes")
            self.update(part or {})


def instance_of(cls: object, _base: object, items: object) -> Attributes | tuple[Any, ...]:
    """What stands for a new instance. `items` are those of a named tuple, or else empty."""
    if type(cls) is not UnknownGlobal or not (items is None or type(items) is tuple):
        raise TypeError
    return items or Attributes()


def array_from(buffer: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> Array:
    """An array in native byte order, from bytes or, for the object dtype, from a list."""
    if not isinstance(dtype, np.dtype) or not _is_shape(shape):
        raise ValueError("an array has no valid dtype and shape")
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_ROWS:
        raise ValueError(f"an empty array claims the shape {shape}")
    if dtype.hasobject:
        return _objects(buffer).reshape(shape)
    if isinstance(buffer, str):  # Python 2 had no bytes
        buffer = buffer.encode("latin-1")
    if not isinstance(buffer, bytes):
        raise ValueError("an array has no data")
    values = np.frombuffer(buffer, dtype)
    if not dtype.isnative:
        values = values.astype(dtype.newbyteorder("="))
    if dtype.kind == "U" and (values.view(np.uint32) > sys.maxunicode).any():
        raise ValueError("an array of text is not Unicode")
    if axes is None:
        return values.reshape(shape, order=order)
    if not _is_shape(axes):
        raise ValueError("an array has no valid order of axes")
    return values.reshape(shape).transpose(axes)


@lru_cache(maxsize=64)
def dtype_from(code: str) -> np.dtype[Any]:
    """The dtype for a code such as "<f4", if it is of numbers, text or objects."""
    found = re.fullmatch(r"[<>=|]?(?:[biufcSU][0-9]{1,7}|(O)[48]?)", code)
    if found is None:
        raise ValueError(f"the dtype {code[:20]!r} is not one of numbers, text or objects")
    return np.dtype(found[1] or code)


def check_structure(root: object, limit: int) -> None:
    """Refuse cycles, deep nesting, and shared references that would be huge once copied out."""
    measures: dict[int, tuple[int, int]] = {}
    repeated = 0

    def measure(value: Any, depth: int) -> tuple[int, int]:
        """The size in bytes of a value, and the levels below it."""
        nonlocal repeated
        known = measures.get(id(value))
        if depth + (known[1] if known else 0) > MAX_NESTING:
            raise ValueError(f"it holds itself or is nested over {MAX_NESTING} levels deep")
        if known:
            repeated += known[0]
            return known
        size, levels = 8, 0
        children: Sequence[Any] = ()
        if isinstance(value, np.ndarray):
            size += value.nbytes
            if not value.size:  # its rows cost the file nothing, but cost a reader
                size += sum(value.shape)
                repeated += size
            children = list(value.flat) if value.dtype.hasobject else ()
        elif isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, dict):
            children = [*value, *value.values()]
        elif isinstance(value, list | tuple):
            children = value
        elif type(value) is UnknownGlobal:
            value()
        elif callable(value) or type(value) is Unbuilt:
            raise ValueError("it holds a function or an unfinished array")
        if children:
            size += 8 * len(children)
            if not _NUMBERS.issuperset(map(type, children)):
                for child in children:
                    if type(child) not in _NUMBERS:
                        child_size, child_levels = measure(child, depth + 1)
                        size += child_size
                        levels = max(levels, child_levels)
            levels += 1
        measures[id(value)] = size, levels
        return size, levels

    measure(root, 0)
    if repeated > limit:
        raise ValueError("its shared references expand past the expansion limit")


def dict_from(pairs: Iterable[Any] = ()) -> dict[Any, Any]:
    if type(pairs) not in (list, zip) and pairs != ():
        raise TypeError
    result = {}
    for key, value in pairs:
        if not (_is_key(key) or (type(key) is tuple and len(key) < 16 and all(map(_is_key, key)))):
            raise ValueError("a dict has a key that is not a short text or a number")
        result[key] = value
    return result


def _is_key(key: object) -> bool:
    if isinstance(key, str | bytes):
        return len(key) <= _MAX_KEY_LENGTH
    if isinstance(key, int):
        return key.bit_length() <= 64
    return key is None or isinstance(key, float | np.generic)


def _bytes(text: object = b"", encoding: object = "latin1") -> bytes:
    if isinstance(text, str) and encoding in ("latin1", "latin-1"):
        return text.encode("latin-1")
    if not isinstance(text, bytes):
        raise TypeError
    return text


def _list(items: object = ()) -> list[Any]:
    if not isinstance(items, list) and items != ():
        raise TypeError
    return [*items] if isinstance(items, list) else []


def _is_shape(shape: object) -> bool:
    return (
        isinstance(shape, tuple)
        and len(shape) <= MAX_NESTING
        and all(type(size) is int and 0 <= size <= sys.maxsize for size in shape)
    )


def _objects(cells: object) -> Array:
    if not isinstance(cells, list):
        raise ValueError("an array of objects has no list of them")
    # NumPy frees these by recursion in C, which a long chain would overflow.
    if any(isinstance(cell, np.ndarray) and cell.dtype.hasobject for cell in cells):
        raise ValueError("an array of objects holds another")
    return object_rows(cells)


def _blank_dtype(code: object, *_flags: object) -> Unbuilt:
    def build(state: Any) -> np.dtype[Any]:
        if not isinstance(code, str) or not isinstance(state[1], str):
            raise ValueError("a dtype has no name")
        return dtype_from(state[1] + code)

    return Unbuilt(build)


def _blank_array(*_placeholders: object) -> Unbuilt:
    return Unbuilt(_array_from_state)


def _array_from_state(state: Any) -> Array:
    shape, dtype, is_fortran, buffer = state[-4:]
    return array_from(buffer, dtype, shape, "F" if is_fortran else "C")


def _scalar(dtype: object, buffer: object) -> object:
    if isinstance(dtype, np.dtype) and not dtype.itemsize:
        return dtype.type()
    return array_from(buffer, dtype, (1,))[0]


GLOBALS: dict[str, object] = {
    "_codecs.encode": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.bytes": _bytes,
    "builtins.frozenset": _list,
    "builtins.list": _list,
    "builtins.set": _list,
    "collections.OrderedDict": dict_from,
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": lambda items=(), maxlen=None: _list(items),
    "copy_reg._reconstructor": instance_of,
    "copyreg._reconstructor": instance_of,
    "numpy.dtype": _blank_dtype,
    "numpy.ndarray": _blank_array,
    "ray.cloudpickle.cloudpickle_fast._numpy_frombuffer": array_from,
    **{
        f"numpy.{core}.{name}": stand_in
        for core in ("core", "_core")
        for name, stand_in in (
            ("multiarray._reconstruct", _blank_array),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", array_from),
        )
    },
}
"""The stand-in for each global that a pickle may use."""
