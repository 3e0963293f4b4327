"""The public function that makes a store from a source."""

from collections.abc import Iterable, Mapping
from typing import Any

from epistore.api.opening import StorePath, open
from epistore.core.progress import LISTENER
from epistore.format.record import store_path
from epistore.ingesting.executors import Executor
from epistore.ingesting.ingest import mode_of, run_ingest
from epistore.ingesting.plan import Source
from epistore.ingesting.settings import Settings, Transform
from epistore.store import Store


def ingest(
    source: Source,
    path: StorePath,
    *,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    codec: str = "auto",
    resize: str | tuple[int, int] | None = None,
    fit: str = "stretch",
    fps: float | None = None,
    keep: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    split: str | None = None,
    limit: int | str | None = None,
    shard: str | tuple[int, int] | None = None,
    transform: Transform | None = None,
    workers: int | None = None,
    executor: str = "local",
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    trust_video: bool = False,
) -> Store:
    """Import a source into the store at `path`, and open it.

    The source is a path, glob or URL, a store or a view, a list of them, an iterable of episode
    dicts, or a `ray.data.Dataset` of episodes or of RLlib's rows. The other arguments are the
    flags of `epistore ingest`, with `options` for `-o`. `transform` takes each episode and returns
    it changed, or None to drop it. The notes of the summary go to the logger "epistore". Running
    the same ingest again resumes it, or does nothing if it is done.
    """
    settings = Settings.parse(
        format=format,
        options=options or {},
        codec=codec,
        resize=resize,
        fit=fit,
        fps=fps,
        keep=keep,
        drop=drop,
        rename=rename or {},
        split=split,
        limit=limit,
        shard=shard,
        transform=transform,
    )
    root, mode = store_path(path), mode_of(append, overwrite)
    progress = LISTENER.get().progress
    runner = Executor(executor, workers)
    run_ingest(source, root, settings, mode, runner, skip_bad, progress, trust_video)
    return open(path)
