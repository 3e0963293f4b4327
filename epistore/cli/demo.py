"""`epistore demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epistore.api import opening
from epistore.cli.ingest import ingest_and_summarise
from epistore.cli.output import say
from epistore.ingesting.store_source import is_store_at

_WORKERS = 2
_EPISODES = 300


def demo(
    source: Annotated[
        str | None, Argument(help="A dataset or a store. Default: a made-up pushing task.")
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to train.")] = 6,
) -> None:
    """Ingest a dataset and train a tiny policy. The store is a scratch one.

    Example: epistore demo
    """
    # These import torch, which no other command should wait for.
    from epistore.demo.policy import Cloning
    from epistore.demo.pushing import write_dataset

    with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
        root: str | Path = Path(scratch, "demo.zarr")
        if source is None:
            say("Making a pushing task in the layout of DynaMo's PushT dataset.")
            write_dataset(Path(scratch, "pusht_dataset"))
            ingest_and_summarise([f"{scratch}/pusht_dataset"], root)
        elif is_store_at(source):
            root = source
        else:
            say(f"Taking up to {_EPISODES} episodes, with any frames resized to 96x96.")
            ingest_and_summarise([source], root, limit=_EPISODES, resize=(96, 96))
        cloning = Cloning(opening.open(root), _WORKERS)
        say(f"Training a tiny policy from a DataLoader with {_WORKERS} workers.")
        reports = []
        for report in cloning.train(seconds):
            say(f"  {report.seconds:4.1f} s  {report.windows:9,} windows  loss {report.loss:.4f}")
            reports.append(report)
        alone, last = cloning.serve(seconds / 6), reports[-1]
        say(f"The loss went from {reports[0].loss:.4f} to {last.loss:.4f}.")
        say(
            f"{last.windows / last.seconds:,.0f} windows/s while training, and "
            f"{alone.windows / max(alone.seconds, 1e-9):,.0f} windows/s from the DataLoader alone."
        )
