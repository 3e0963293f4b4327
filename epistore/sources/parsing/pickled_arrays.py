"""Stand-ins for the globals that pickled NumPy data names.

NumPy's own `__setstate__` trusts its input, so that a damaged pickle can crash the interpreter.
These take the same arguments, check them, and build the value with NumPy's public functions.
"""

import math
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from epistore.rows import Array, object_rows
from epistore.sources.limits import MAX_NESTING

# An array with an axis of length 0 takes no bytes, so nothing else bounds its other axes.
_MAX_EMPTY_ROWS = 2**24


class Blank:
    """An object that a pickle makes first and gives its state later."""

    __slots__ = ("build", "value")

    def __init__(self, build: Callable[[Any], object]) -> None:
        self.build = build
        self.value: object = self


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


def _blank_dtype(code: object, *_flags: object) -> Blank:
    def build(state: Any) -> np.dtype[Any]:
        if not isinstance(code, str) or not isinstance(state[1], str):
            raise ValueError("a dtype has no name")
        return dtype_from(state[1] + code)

    return Blank(build)


def _blank_array(*_placeholders: object) -> Blank:
    return Blank(_array_from_state)


def _array_from_state(state: Any) -> Array:
    shape, dtype, is_fortran, buffer = state[-4:]
    return array_from(buffer, dtype, shape, "F" if is_fortran else "C")


def _scalar(dtype: object, buffer: object) -> object:
    if isinstance(dtype, np.dtype) and not dtype.itemsize:
        return dtype.type()
    return array_from(buffer, dtype, (1,))[0]


NUMPY_GLOBALS: dict[str, object] = {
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
