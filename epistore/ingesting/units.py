"""Looking into a source before it is ingested: what kind it is, and what its units hold."""

import dataclasses
import errno
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from epistore.core.errors import (
    EpisodeError,
    EpistoreError,
    SourceError,
    UsageError,
)
from epistore.ingesting.transforming import TransformError
from epistore.reading.view import View
from epistore.sources.source import Request, SourceEpisode, Unit

Location = str | os.PathLike[str]
Source = Location | View | Iterable[Location | View] | Iterable[Mapping[str, Any]]


def classify(source: Source) -> tuple[list[Any], Iterable[Mapping[str, Any]] | None]:
    """The source as locations and stores, or as episodes."""
    if isinstance(source, str | os.PathLike | View):
        return [source], None
    is_indexed = hasattr(source, "__getitem__") and not isinstance(source, Mapping | bytes)
    if not is_indexed and (isinstance(source, Mapping | bytes) or not isinstance(source, Iterable)):
        raise UsageError(
            "a source is a path, a store, a list of these, or an iterable of episode dicts, "
            f"not a {type(source).__name__}. Put a single episode in a list."
        )
    items: Iterator[Any] = iter(source)
    head: list[Any] = [next(items, None)]
    if head[0] is None:
        raise SourceError("the source is empty: there is nothing to ingest.")
    if isinstance(head[0], str | os.PathLike | View):
        return [*head, *items], None
    return [], chain(head, items)


def count_episodes(unit: Unit, request: Request) -> int:
    try:
        with blaming(unit.name):
            return unit.count(request)
    except SourceError:
        if not request.skip_bad or not unit.is_foreign:
            raise
        return 1  # so that the ingest reads the unit, and lists it as skipped


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Turn whatever a parser or a library raises on a damaged source into one clear message."""
    try:
        yield
    except (EpistoreError, TransformError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            # Not a SourceError, which `skip_bad` would pass over: the file may well be sound.
            raise EpistoreError(
                f"{place}: out of memory while reading it. Allow the process more memory, or "
                "use fewer --workers."
            ) from error
        raise SourceError(
            f"{place}: cannot be read ({type(error).__name__}: {error}). "
            "The file is damaged, or laid out in a way that epistore does not know."
        ) from error


def sound_episodes(units: Iterable[Unit], request: Request) -> Generator[SourceEpisode, None, None]:
    """Each episode that can be read. Errors and notes are left to the ingest itself."""
    for unit in units:
        with suppress(SourceError, EpisodeError), blaming(unit.name):
            items = unit.read(dataclasses.replace(request, note=lambda line: None))
            yield from (item for item in items if isinstance(item, SourceEpisode))
