"""Telling one transform from another, so that an edited one is not taken for the one that ran."""

import dis
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from logging import Logger
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEPTH = 5
_CHANGING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "pop", "remove"}


def transform_digest(transform: object) -> str:
    """Its name, and a digest of its code and of the values that it refers to.

    Receipts of the first release hold a digest that overlooks lists, tensors and more. So that
    they are still recognised, that one comes first, and a thorough one follows where it differs.
    """
    texts = (_Describer(thorough).describe(transform, _DEPTH) for thorough in (False, True))
    digests = dict.fromkeys(hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts)
    return " ".join([getattr(transform, "__name__", "callable"), *digests])


@dataclass(frozen=True)
class _Describer:
    thorough: bool

    def describe(self, value: Any, depth: int) -> str:
        if self.thorough and isinstance(value, slice | range | complex | PurePath | np.dtype):
            return repr(value)
        if self.thorough and isinstance(value, set | frozenset) and depth:
            return repr(sorted(self.describe(item, depth - 1) for item in value))
        is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
        if self.thorough and is_tensor:
            value = value.detach().cpu().double().numpy()
        if isinstance(value, str | bytes | int | float | np.generic):
            return repr(value)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, tuple):
            return repr([self.describe(item, depth) for item in value])
        contents = self.describe(self._contents(value), depth - 1) if depth else ""
        return type(value).__qualname__ + contents

    def _contents(self, value: Any) -> tuple[Any, ...]:
        if self.thorough and isinstance(value, list):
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
            own = value.__code__, value.__defaults__, value.__kwdefaults__
            return *own, *self._variables(value)
        if isinstance(value, ModuleType | type | Logger):
            return (getattr(value, "__name__", ""),)
        attributes = getattr(value, "__dict__", {})
        if self.thorough:
            methods = [m for m in vars(type(value)).values() if isinstance(m, FunctionType)]
            logs = {name for method in methods for name in _changed_by(method.__code__)}
            attributes = {k: _unless_log(k, v, logs) for k, v in attributes.items()}
        return vars(type(value)).get("__call__"), *attributes.items()

    def _variables(self, function: FunctionType) -> list[Any]:
        """The values of its closure and of the globals that it names."""
        code, scope = function.__code__, function.__globals__
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        codes = _with_nested(code) if self.thorough else [code]
        names = (name for each in codes for name in each.co_names if name in scope)
        pairs = [*zip(code.co_freevars, cells, strict=True), *((n, scope[n]) for n in names)]
        logs = _changed_by(code) if self.thorough else set()
        return [_unless_log(name, value, logs) for name, value in pairs]


def _unless_log(name: str, value: Any, logs: set[str]) -> Any:
    """A list or set that the transform itself changes is a log or a cache, not a setting."""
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
