"""The functions that take a store's path. They join writing to reading."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from epistore.reading.snapshot import Snapshot
from epistore.store import Store
from epistore.writing.ingest import mode_of, run_ingest
from epistore.writing.plan import Source
from epistore.writing.settings import Settings, Transform

StorePath = str | os.PathLike[str]


def open(path: StorePath, *, partial: bool = False) -> Store:
    """A snapshot of a store: what is committed later does not show in it.

    An unfinished ingest is refused, unless `partial` asks for the episodes that it has so far.
    """
    return Store(Snapshot.open(path, partial))


def ingest(
    source: Source,
    path: StorePath,
    *,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    codec: str = "auto",
    resize: str | tuple[int, int] | None = None,
    keep: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    split: str | None = None,
    limit: int | str | None = None,
    transform: Transform | None = None,
    workers: int | None = None,
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
) -> Store:
    """Import a source into the store at `path`, and open it.

    The source is a path, glob or URL, a list of them, or an iterable of episode dicts. The other
    arguments are the flags of `epistore ingest`, with `options` for `-o`. `transform` takes each
    episode and returns it changed, or None to drop it. The lines of the summary go to the logger
    "epistore". Running the same ingest again resumes it, or does nothing if it is done.
    """
    settings = Settings.parse(
        format=format,
        options=dict(options or {}),
        codec=codec,
        resize=resize,
        keep=keep,
        drop=drop,
        rename=dict(rename or {}),
        split=split,
        limit=limit,
        transform=transform,
    )
    summary = run_ingest(
        source, Path(path), settings, mode_of(append, overwrite), workers, skip_bad
    )
    for line in (*summary.notes, *(f"skipped: {line}" for line in summary.skipped)):
        logging.getLogger("epistore").warning(line)
    return open(path)
