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

    Running the same ingest again resumes it, or does nothing if it is done. Whatever was dropped,
    renamed or guessed is reported to the logger "epistore".

    Args:
        source: A path, glob or URL, a store or a view, or a list of those. Also an iterable of
            episodes, or a `ray.data.Dataset` of episodes or of RLlib's rows.
        path: The store's folder.
        format: The source's format, if detection finds none or several.
        options: That format's options, which the command takes as `-o KEY=VALUE`.
        codec: How frames are stored: "auto", "keep", "raw", "zstd", "lz4", or with loss "jpeg",
            "jpeg:QUALITY", "h264" or "h264:CRF".
        resize: The `(height, width)` to store frames at. uint8 frames are antialiased, and depth
            takes the nearest pixel.
        fit: How `resize` meets another aspect ratio: "stretch", "pad" to centre the picture
            between black bars, or "crop" to cut out its centre.
        fps: The steps a second, for `attrs["fps"]`. It overrides the source's, with a note.
        keep: Take only these fields, groups or globs.
        drop: Leave out these fields, groups or globs. A dropped camera is not decoded.
        rename: New names for fields or groups, applied after `keep` and `drop`.
        split: Take only this split. By default all are taken, and named in `attrs["splits"]`.
        limit: Take only the first episodes: a number, or a share such as "10%", rounded down.
        shard: `(i, n)` takes the i-th of n slices of the source, for a job array.
        transform: Gets each `Episode`, and returns it changed, or None to drop it.
        workers: The number of processes. By default one per core, or one with a transform.
        executor: "local", or "ray" to spread the work over a Ray cluster.
        append: Add to an existing store the episodes that no earlier ingest took.
        overwrite: Replace an existing store, once the new one is whole.
        skip_bad: List bad episodes and go on. A change of fields or shapes still stops.
        trust_video: Keep video without decoding it once to find damage.

    Examples:
        >>> small = epistore.ingest("demos", "small.zarr", resize=(32, 32), limit=5)
        >>> len(small), small.fields["frames/image"].shape
        (5, (32, 32, 3))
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
