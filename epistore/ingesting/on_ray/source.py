"""A `ray.data.Dataset` as a source: of RLlib's rows, or with an episode in each row."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from epistore.core.episode import flatten
from epistore.core.errors import SourceError, UsageError
from epistore.core.rows import object_rows
from epistore.ingesting.settings import Settings
from epistore.io.listing import Listing
from epistore.sources import registry
from epistore.sources.formats.rllib.spool import SpooledTables
from epistore.sources.iterable import IterableUnit
from epistore.sources.source import Request, Unit

_NAME = "the Ray dataset"


def is_ray_dataset(source: object) -> bool:
    """Whether this is a `ray.data.Dataset`.

    Ray is not imported here: a caller who has one has done that.
    """
    return isinstance(source, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def units_of_dataset(
    dataset: Any, settings: Settings, scratch: Path, request: Request
) -> list[Unit]:
    from epistore.sources.formats.rllib.tables import is_unmistakable

    if settings.format not in (None, "rllib"):
        raise UsageError(f"{_NAME} holds episodes or RLlib's rows, not {settings.format!r}.")
    tables = _tables(dataset)
    if (first := next(tables, None)) is None:
        raise SourceError("the source is empty: there is nothing to ingest.")
    tables = chain([first], tables)
    if settings.format is None and not is_unmistakable(first.schema):
        if settings.options:
            raise UsageError(f'{_NAME} is taken for episodes. For RLlib, add format="rllib".')
        if "episode" in first.schema.names:
            request.note("the column episode is left out: a store numbers its episodes itself")
        return [IterableUnit(name=_NAME, files=(), size=1, items=_episodes(tables))]
    if settings.split is not None:
        raise UsageError(f"{_NAME}: RLlib's rows have no split {settings.split!r}. Leave it out.")
    format = registry.configure(registry.formats()["rllib"], settings.options)
    spool = SpooledTables.of(_NAME, tables, scratch)
    return format.plan([spool], Listing([spool], scratch), request)


def _tables(dataset: Any) -> Iterator[Any]:
    from epistore.sources.formats.rllib.tables import in_small_tables

    ordered = dataset.copy(dataset, _deep_copy=True)  # the caller's keeps its own options
    ordered.context.execution_options.preserve_order = True
    for block in ordered.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from filter(len, in_small_tables(block))


def _episodes(tables: Iterable[Any]) -> Iterator[dict[str, Any]]:
    from epistore.sources.formats.rllib.tables import only_row

    rows = (table.slice(at, 1) for table in tables for at in range(len(table)))
    for number, row in enumerate(rows):
        yield _as_episode(_without_nulls(only_row(row, f"{_NAME}, row {number}")), number)


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """A row without the nulls that Arrow gives it for keys that only other rows have."""
    present = {key: value for key, value in row.items() if value is not None}
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in present.items()}


def _as_episode(row: dict[str, Any], number: int) -> dict[str, Any]:
    """A row as an episode.

    It may have the columns that `ray_dataset` makes, or `attrs` and `final` as dicts.
    """
    attrs, final = row.pop("attrs", {}), row.pop("final", {})
    row.pop("episode", None)
    for key in [key for key in row if key.startswith("final/")]:
        name, value = key.removeprefix("final/"), row.pop(key)
        if type(value) is int and isinstance(row.get(name), np.ndarray):
            value = row[name].dtype.type(value)  # a lone number comes without its width
        if row.pop(f"masks/{key}", True):
            final[name] = value
    row = {name: _as_steps(value) for name, value in row.items()}
    try:
        attrs = dict(json.loads(attrs) if isinstance(attrs, str) else attrs)
    except (ValueError, TypeError) as error:
        raise SourceError(
            f"{_NAME}, row {number}: attrs is neither a dict nor one in JSON. Rename the column."
        ) from error
    return {**row, "attrs": attrs, "final": flatten(final)}


def _as_steps(cell: Any) -> Any:
    """Arrays that differ in shape from step to step make a ragged field."""
    if isinstance(cell, list) and len({getattr(step, "shape", None) for step in cell}) > 1:
        return object_rows(cell)
    return cell
