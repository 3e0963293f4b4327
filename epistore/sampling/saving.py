"""The JSON files that take what training used to the robot."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from epistore.core.errors import UsageError


class Saved(ABC):
    """What has a file of its own, and can also be a part of another's."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with reading_json(path, cls.__name__) as document:
            return cls._from_json(document)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(path, self._to_json())

    @classmethod
    @abstractmethod
    def _from_json(cls, saved: Mapping[str, Any]) -> Self: ...

    @abstractmethod
    def _to_json(self) -> dict[str, Any]: ...


def to_json(saved: Saved) -> dict[str, Any]:
    """What `save` writes. As a method it would be public for ever."""
    return saved._to_json()  # noqa: SLF001


def from_json(kind: type[Saved], document: Mapping[str, Any]) -> Any:
    return kind._from_json(document)  # noqa: SLF001


def write_json(path: str | os.PathLike[str], document: Mapping[str, Any]) -> None:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(document, indent=1)
    # A string holds no line break, so this never matches within one.
    text = re.sub(r'\[\n([^][{"]*)\]', lambda found: f"[{' '.join(found[1].split())}]", text)
    Path(path).write_text(text + "\n")


@contextmanager
def reading_json(path: str | os.PathLike[str], what: str) -> Iterator[Any]:
    """Gives the document. If it is not what the body takes it for, the error names the file."""
    try:
        yield json.loads(Path(path).read_bytes())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path}: not a saved {what} ({error}).") from error
