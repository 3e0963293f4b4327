"""`epistore verify`, `merge`, `compact`, `repair`, `clean` and `stage`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epistore.api import opening, upkeep
from epistore.cli.arguments import episodes_in
from epistore.cli.info import say_contents
from epistore.cli.output import byte_size, counted, reporting, say, say_notes
from epistore.core.errors import FaultsError, StoreError
from epistore.io.url import shown
from epistore.store import Store

StorePath = Annotated[Path, Argument(metavar="STORE", help="A store.")]


def say_committed(store: Store, notes: list[str]) -> None:
    """The change is made, so the command must not fail over describing the result."""
    say_notes(notes)
    try:
        say_contents(store)
    except StoreError as error:
        say_notes([f"the change is made, but {error}"])


def verify(
    path: Annotated[str, Argument(metavar="STORE", help="A store, on disk or at a URL.")],
    source: Annotated[
        list[str] | None, Option(help="Also compare every value with this source.")
    ] = None,
    decode: Annotated[bool, Option("--decode", help="Also decode every frame.")] = False,
) -> None:
    """Check every checksum. Any damage is named by field and episode.

    Example: epistore verify pusht.zarr --source pusht_dataset
    """
    try:
        with reporting("Verifying"):
            upkeep.verify(path, source or None, decode=decode)
    except FaultsError as error:
        for line in error.faults:
            say(line, err=True)
        raise StoreError(
            f"{shown(path)}: {counted(len(error.faults), 'fault')} found. Restore those files from "
            "a copy, ingest again, or take damaged episodes out with `epistore repair --set-aside` "
            "or `epistore compact --drop`."
        ) from None
    say(f"{shown(path)} is intact{' and equals its source' if source else ''}.")


def merge(
    paths: Annotated[
        list[Path], Argument(metavar="STORE... TARGET", help="The stores; then the one to write.")
    ],
    append: Annotated[bool, Option("--append", help="Add to a target that exists.")] = False,
) -> None:
    """Join stores with the same fields. On one file system no bytes are copied.

    Example: epistore merge monday.zarr tuesday.zarr week.zarr
    """
    with reporting("Merging") as notes:
        store = upkeep.merge(paths[:-1], paths[-1], append=append)
    say_committed(store, notes)


def compact(
    path: StorePath,
    drop: Annotated[
        list[str] | None,
        Option(metavar="3,7,10-12", help="Episodes to leave out, by number or id."),
    ] = None,
    drop_rejected: Annotated[
        bool, Option("--drop-rejected", help="Leave out the episodes whose attr rejected is set.")
    ] = False,
    erase: Annotated[
        bool,
        Option("--erase", help="Remove trimmed frames from video, by encoding cut groups again."),
    ] = False,
) -> None:
    """Join small parts, and leave out episodes. Only --erase encodes anything again.

    Example: epistore compact pusht.zarr --drop 3,10-12
    """
    store = opening.open(path)
    episodes = episodes_in("--drop", ",".join(drop), store) if drop else []
    with reporting("Compacting") as notes:
        store = upkeep.compact(store, drop=episodes, drop_rejected=drop_rejected, erase=erase)
    say_committed(store, notes)
    say(f"Once no job reads the old state, `epistore clean {path}` frees its space.")
    if erase:
        say("Until then, the old state still holds the erased frames.")


def repair(
    path: StorePath,
    set_aside: Annotated[
        bool, Option("--set-aside", help="Check all data, and take damaged episodes out.")
    ] = False,
) -> None:
    """Rebuild a lost or damaged commit record. Nothing is deleted.

    Example: epistore repair demos.zarr --set-aside
    """
    with reporting("Repairing") as notes:
        store = upkeep.repair(path, set_aside=set_aside)
    say_notes(notes)
    say_contents(store)


def clean(
    path: StorePath,
    unfinished: Annotated[
        bool, Option("--unfinished", help="Also give up an ingest that could be resumed.")
    ] = False,
) -> None:
    """Delete retired parts. Jobs that opened the store before its last change may fail.

    Example: epistore clean pusht.zarr
    """
    say(f"Freed {byte_size(upkeep.clean(path, unfinished=unfinished))}.")


def stage(
    source: Annotated[str, Argument(metavar="SOURCE", help="A store's path or URL.")],
    path: Annotated[Path, Argument(metavar="STORE", help="Where the copy goes.")],
) -> None:
    """Copy a store to this node's disk, once however many ask. Run it again to resume.

    Example: epistore stage s3://bucket/pusht.zarr /local/pusht.zarr
    """
    with reporting("Staging"):
        store = opening.stage(source, path)
    say_contents(store)
