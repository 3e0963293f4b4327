"""The public function that describes and checks a store or a source."""

from collections.abc import Mapping
from typing import Any

from epistore.api.opening import open
from epistore.core.errors import UsageError
from epistore.core.progress import LISTENER
from epistore.ingesting.settings import Settings
from epistore.ingesting.store_source import stores_in
from epistore.ingesting.units import Source, classify
from epistore.inspection.of_source import inspect_source
from epistore.inspection.of_store import inspect_store
from epistore.io.url import shown
from epistore.store import Store


def info(
    store_or_path: Source,
    everything: bool = False,
    *,
    episodes: bool = False,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    split: str | None = None,
) -> dict[str, Any]:
    """Describe a store, a view or a source, and list its faults by episode and step.

    Args:
        store_or_path: A store, a view, or any source that `ingest` takes.
        everything: Check all the data. By default only a sample of large data is checked.
        episodes: Add "episode_list", with an entry for each episode.
        format: A source's format, as in `ingest`.
        options: That format's options.
        split: Look at only this split of a source.

    Returns:
        The document that `epistore info --json` prints. Its "findings" come worst first.

    Examples:
        >>> worst = epistore.info("demos.zarr")["findings"][0]
        >>> worst["episode"], worst["field"]
        (7, 'actions')
    """
    settings = Settings(format=format, options=options or {}, split=split)
    progress = LISTENER.get().progress
    items, given = classify(store_or_path)
    if not (stores := stores_in(items)):
        return inspect_source(given or items, settings, everything, progress, episodes)
    store = stores[0] if isinstance(stores[0], Store) else open(stores[0], partial=True)
    if len(items) > 1 or settings != Settings():
        raise UsageError(
            f"{shown(str(store.path))}: it is a store. Name it alone: a format, its options and a "
            "split are for sources."
        )
    return inspect_store(store, everything, progress, episodes)
