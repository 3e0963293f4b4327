"""Packages that only some uses need."""

import importlib
from typing import Any

from epistore.core.errors import UsageError


def require(module: str, extra: str, user: object) -> Any:
    """The module, or an error that says what needs it and which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{user}: this needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f"Add it with `pip install 'epistore[{extra}]'`."
        ) from None
