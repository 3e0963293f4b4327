"""`epistore ingest`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from epistore.api import ingesting
from epistore.cli.arguments import key_values
from epistore.cli.info import say_contents
from epistore.cli.output import byte_size, counted, reporting, say, say_notes, say_table
from epistore.core.errors import UsageError
from epistore.ingesting.estimate import camera_sizes, estimate
from epistore.ingesting.plan import make_plan
from epistore.ingesting.settings import Settings
from epistore.inspection.roles import is_camera
from epistore.io.url import shown
from epistore.store import Store

_OTHER_CODECS = ("raw", "zstd", "jpeg", "h264")


def ingest(
    paths: Annotated[
        list[str],
        Argument(
            metavar="SOURCE... STORE", help="Files, folders, globs, URLs or stores; then the store."
        ),
    ],
    format: Annotated[
        str | None, Option(metavar="NAME", help="The format, if it is not detected.")
    ] = None,
    option: Annotated[
        list[str] | None,
        Option("--option", "-o", metavar="KEY=VALUE", help="An option of the format."),
    ] = None,
    codec: Annotated[
        str,
        Option(
            metavar="NAME",
            help="For frames: auto, keep, raw, zstd or lz4; or with loss, h264[:CRF] or "
            "jpeg[:QUALITY].",
        ),
    ] = "auto",
    resize: Annotated[str | None, Option(metavar="HxW", help="Resize all frames.")] = None,
    fit: Annotated[
        str, Option(metavar="stretch|pad|crop", help="How --resize meets another aspect ratio.")
    ] = "stretch",
    fps: Annotated[float | None, Option(metavar="N", help="The steps a second.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep only these fields.")
    ] = None,
    drop: Annotated[list[str] | None, Option(metavar="GLOB", help="Drop these fields.")] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a field.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Take only this split.")] = None,
    limit: Annotated[str | None, Option(metavar="N|P%", help="Take the first episodes.")] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Take slice I of N, from 0. `merge` joins them.")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Processes. Default: one per core.")
    ] = None,
    executor: Annotated[
        str, Option(metavar="local|ray", help="Ray uses the cluster at RAY_ADDRESS.")
    ] = "local",
    append: Annotated[bool, Option("--append", help="Add what the store lacks.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the store.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="List bad episodes and go on.")] = False,
    trust_video: Annotated[
        bool, Option("--trust-video", help="Keep video without decoding it once to find damage.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Estimate; write nothing.")] = False,
) -> None:
    """Import a dataset into a store. Run it again to resume.

    Example: epistore ingest pusht_dataset pusht.zarr -o relative=true
    """
    settings: dict[str, Any] = {
        "format": format,
        "options": key_values("-o", option),
        "codec": codec,
        "resize": resize,
        "fit": fit,
        "fps": fps,
        "keep": keep or (),
        "drop": drop or (),
        "rename": key_values("--rename", rename),
        "split": split,
        "limit": limit,
        "shard": shard,
    }
    if dry_run:
        _say_estimate(paths[:-1] or paths, Settings.parse(**settings), skip_bad)
    elif len(paths) < 2:
        source = shown(paths[0])
        raise UsageError(f"name the store to write too: epistore ingest {source} data.zarr")
    else:
        settings |= {"append": append, "overwrite": overwrite, "skip_bad": skip_bad}
        settings["trust_video"] = trust_video
        ingest_and_summarise(paths[:-1], paths[-1], workers=workers, executor=executor, **settings)


def ingest_and_summarise(sources: list[str], path: str | Path, **arguments: Any) -> None:
    with reporting("Ingesting") as notes:
        store = ingesting.ingest(sources, path, **arguments)
    say_contents(store)
    _say_other_codecs(store, arguments.get("codec"))
    say_notes(notes)


def _say_other_codecs(store: Store, used: str | None) -> None:
    others = [codec for codec in _OTHER_CODECS if codec != used]
    cameras = [name for name, field in store.fields.items() if is_camera(name, field)]
    if cameras and len(store):
        say("Estimated size with another --codec:")
        sizes = {name: camera_sizes(store, name, others) for name in cameras}
        say_table(
            (name, *(f"{codec} {byte_size(size)}" for codec, size in by_codec.items()))
            for name, by_codec in sizes.items()
        )


def _say_estimate(sources: list[str], settings: Settings, skip_bad: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
        found = estimate(make_plan(sources, settings, Path(scratch), skip_bad), skip_bad)
    say(f"{found.format}: {counted(found.episodes, 'episode')}, about {found.steps:,} steps")
    say_table((name, str(field)) for name, field in found.fields.items())
    say("Estimated size by --codec:")
    say_table((codec, byte_size(size)) for codec, size in found.sizes.items())
    say_notes(found.notes)
    say("This was a dry run: nothing was written.")
