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


class JsonSavable(ABC):
    """The base of `Normalizer` and `Relative`: saved alone, or as a part of a `Preprocessing`."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. This needs no store.

        Args:
            path: The JSON file.

        Examples:
            >>> epistore.Normalizer.fit(store, {"actions": "minmax"}).save("normalizer.json")
            >>> "actions" in epistore.Normalizer.load("normalizer.json")
            True
        """
        with reading_json(path, cls.__name__) as document:
            return cls._from_json(document)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this object to a JSON file, which `load` of its class reads.

        Args:
            path: The file to write.

        Examples:
            >>> epistore.Relative({"actions": "observations"}, dims=[0, 1]).save("relative.json")
            >>> list(epistore.Relative.load("relative.json"))
            ['actions', 'observations']
        """
        write_json(path, self._to_json())

    @classmethod
    @abstractmethod
    def _from_json(cls, saved: Mapping[str, Any]) -> Self: ...

    @abstractmethod
    def _to_json(self) -> dict[str, Any]: ...


def to_json(saved: JsonSavable) -> dict[str, Any]:
    """What `save` writes, for use within the package. A method would be public."""
    return saved._to_json()  # noqa: SLF001


def from_json(kind: type[JsonSavable], document: Mapping[str, Any]) -> Any:
    return kind._from_json(document)  # noqa: SLF001


def write_json(path: str | os.PathLike[str], document: Mapping[str, Any]) -> None:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(document, indent=1)
    # A string holds no line break, so this never matches within one.
    text = re.sub(r'\[\n([^][{"]*)\]', lambda found: f"[{' '.join(found[1].split())}]", text)
    Path(path).write_text(text + "\n")


@contextmanager
def reading_json(path: str | os.PathLike[str], what: str) -> Iterator[Any]:
    """Yields a file's JSON. Errors from using it in the `with` block become one that names it."""
    try:
        yield json.loads(Path(path).read_bytes())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path}: not a saved {what} ({error}).") from error
