"""`epistore export` and `epistore lerobot-train`."""

import sys
from typing import Annotated

from typer import Argument, Context, Option

from epistore.api import lerobot, opening
from epistore.cli.arguments import episode_numbers
from epistore.cli.output import reporting, say_notes
from epistore.core.errors import UsageError
from epistore.core.extras import require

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
    fps: Fps = None,
    videos: Annotated[
        bool, Option(help="Without videos, frames are PNG files within the tables.")
    ] = True,
    workers: Annotated[int | None, Option(help="By default one for each core.")] = None,
) -> None:
    """Write a store as a LeRobot dataset. Stored video is copied, not encoded again.

    Example: epistore export pusht.zarr pusht_lerobot --fps 10
    """
    store = opening.open(source)
    if episodes:
        store = store.select(episode_numbers("--episodes", ",".join(episodes), len(store)))
    with reporting("Exporting") as notes:
        lerobot.export(
            store, folder, format=format, version=version, fps=fps, videos=videos, workers=workers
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
    from epistore.loading.lerobot import plugin  # imports torch

    storage.register_dataset_reader(plugin.STORAGE_FORMAT, plugin.__name__)
    name = [] if "--dataset.repo_id" in given else [f"--dataset.repo_id=local/{store.path.stem}"]
    sys.argv = ["lerobot-train", f"--dataset.root={plugin.serve(steps)}", *name, *context.args]
    trainer.main()
