"""Telling one transform from another, so that an edited one is not taken for the one that ran."""

import dis
import hashlib
import sys
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from logging import Logger
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEPTH = 5
_TOLD_BY_REPR = (str, bytes, int, float, complex, slice, range, PurePath, np.generic, np.dtype)
_CHANGING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "pop", "remove"}


def transform_digest(transform: object) -> str:
    """A transform's name, and a digest of its code and of the values that it refers to."""
    digest = hashlib.sha256(_describe(transform, _DEPTH).encode()).hexdigest()[:12]
    return f"{getattr(transform, '__name__', 'callable')} {digest}"


def _describe(value: Any, depth: int) -> str:
    if isinstance(value, set | frozenset) and depth:
        return repr(sorted(_describe(item, depth - 1) for item in value))
    is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_tensor:
        value = value.detach().cpu().double().numpy()
    if isinstance(value, _TOLD_BY_REPR):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple):
        return repr([_describe(item, depth) for item in value])
    return type(value).__qualname__ + (_describe(_contents(value), depth - 1) if depth else "")


def _contents(value: Any) -> tuple[Any, ...]:
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, dict):
        return tuple(value.items())
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, *_variables(value)
    if isinstance(value, ModuleType | type | Logger):
        return (getattr(value, "__name__", ""),)
    methods = [m for m in vars(type(value)).values() if isinstance(m, FunctionType)]
    logs = {name for method in methods for name in _changed_by(method.__code__)}
    attributes = ((k, _unless_log(k, v, logs)) for k, v in getattr(value, "__dict__", {}).items())
    return vars(type(value)).get("__call__"), *attributes


def _variables(function: FunctionType) -> list[Any]:
    """The values of its closure and of the globals that it names."""
    code, scope = function.__code__, function.__globals__
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    names = (name for each in _with_nested(code) for name in each.co_names if name in scope)
    pairs = [*zip(code.co_freevars, cells, strict=True), *((n, scope[n]) for n in names)]
    logs = _changed_by(code)
    return [_unless_log(name, value, logs) for name, value in pairs]


def _unless_log(name: str, value: Any, logs: set[str]) -> Any:
    """The value, or None for a list or set that the transform itself changes.

    That is a log or a cache, not a setting.
    """
    return None if name in logs and isinstance(value, list | set) else value


def _changed_by(code: CodeType) -> set[str]:
    """The names on which the code calls a method such as `append`."""
    return {
        str(owner.argval)
        for each in _with_nested(code)
        for owner, method in pairwise(dis.get_instructions(each))
        if method.opname in ("LOAD_METHOD", "LOAD_ATTR") and method.argval in _CHANGING_METHODS
    }


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
