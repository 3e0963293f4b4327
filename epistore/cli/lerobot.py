"""`epistore export` and `epistore lerobot-train`."""

import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Context, Option

from epistore.api import lerobot, opening
from epistore.cli.arguments import episodes_in
from epistore.cli.output import reporting, say_notes
from epistore.core.errors import UsageError
from epistore.core.extras import require
from epistore.store import Store

StoreAddress = Annotated[str, Argument(metavar="STORE", help="A store's path or URL.")]
Fps = Annotated[float | None, Option(help="The steps per second, if the store does not say.")]

PASSES_ARGUMENTS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
"""The `context_settings` of `lerobot_train`."""


def export(
    source: StoreAddress,
    folder: Annotated[str, Argument(metavar="FOLDER", help="A new folder.")],
    format: Annotated[str, Option(help="There is one format.")] = "lerobot",
    version: Annotated[str, Option(help="3.0, or 2.1 for openpi and GR00T.")] = "3.0",
    episodes: Annotated[
        list[str] | None, Option(metavar="3,7,10-12", help="Only these episodes.")
    ] = None,
    drop_rejected: Annotated[
        bool, Option("--drop-rejected", help="Leave out the episodes whose attr rejected is set.")
    ] = False,
    fps: Fps = None,
    videos: Annotated[
        bool, Option(help="Without videos, frames are PNG files within the tables.")
    ] = True,
    workers: Annotated[int | None, Option(help="By default one for each core.")] = None,
    repo_id: Annotated[
        str | None, Option(metavar="USER/NAME", help="Its name in LeRobot, for score files.")
    ] = None,
) -> None:
    """Write a store as a LeRobot dataset. Stored video is copied where its groups are whole.

    Example: epistore export pusht.zarr pusht_lerobot --fps 10
    """
    store = opening.open(source)
    if episodes:
        store = store.select(episodes_in("--episodes", ",".join(episodes), store))
    if drop_rejected:
        store = store.select(rejected=False)
    with reporting("Exporting") as notes:
        lerobot.export(
            store,
            folder,
            format=format,
            version=version,
            fps=fps,
            videos=videos,
            workers=workers,
            repo_id=repo_id,
        )
    say_notes(notes)


def lerobot_train(
    context: Context,
    source: StoreAddress,
    fps: Fps = None,
    cache: Annotated[str | None, Option(help="The folder for what is fetched from a URL.")] = None,
    cache_size: Annotated[str | None, Option(help="How much it holds, as in 200GB.")] = None,
) -> None:
    """Run LeRobot's own trainer on a store. All other arguments go to lerobot-train.

    Example: epistore lerobot-train pusht.zarr --policy.type=diffusion --policy.push_to_hub=false
    """
    given = {argument.partition("=")[0] for argument in context.args}
    if source.startswith("-") or "--dataset.root" in given:
        raise UsageError("give the store as the first argument, in place of --dataset.root.")
    store = opening.open(source, cache=cache, cache_size=cache_size)
    steps = lerobot.served_steps(store, fps)
    storage = require("lerobot.datasets.storage", "lerobot", "lerobot-train")
    trainer = require("lerobot.scripts.lerobot_train", "lerobot", "lerobot-train")
    from epistore.integrations.lerobot import plugin  # imports torch

    storage.register_dataset_reader(plugin.STORAGE_FORMAT, plugin.__name__)
    root = f"--dataset.root={plugin.serve(steps)}"
    sys.argv = ["lerobot-train", root, *_defaults(store, given), *context.args]
    trainer.main()


def _defaults(store: Store, given: set[str]) -> Iterator[str]:
    """The trainer's arguments for what the user has left open."""
    if "--dataset.repo_id" not in given:
        yield f"--dataset.repo_id=local/{store.path.stem}"
    if not any(argument.startswith("--trackio.") for argument in given):
        yield "--trackio.enable=false"  # or the run and its console go to a Space on the Hub
    kept = store.select(rejected=False).indices.tolist()
    if len(kept) < len(store) and given.isdisjoint(("--dataset.episodes", "--config_path")):
        yield f"--dataset.episodes={kept}"
