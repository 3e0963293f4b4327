"""`epistore show`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epistore.api import opening
from epistore.cli.arguments import Cache, CacheSize, episode_numbers
from epistore.cli.output import progress, say
from epistore.core.errors import UsageError, some_of
from epistore.format.record import looks_like_url
from epistore.inspection.wording import numbered


def show(
    path: Annotated[str, Argument(metavar="STORE", help="A store's path or URL.")],
    episodes: Annotated[
        str | None, Option(metavar="0,3,10-12", help="Default: the first, middle and last.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .png, .jpg, .mp4 or .gif to write."),
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="What to draw. Default: frames, actions and rewards."),
    ] = None,
    cache: Cache = None,
    cache_size: CacheSize = None,
) -> None:
    """Draw episodes as a picture or a video. Frames go above the curves of actions and rewards.

    Example: epistore show pusht.zarr --episodes 0,3,10-12 -o pusht.mp4
    """
    from epistore.inspection.show import fields_to_show, write_picture  # imports matplotlib

    store = opening.open(path, partial=True, cache=cache, cache_size=cache_size)
    if not len(store):
        raise UsageError(f"{store.path}: it has no episodes to show. Ingest some first.")
    if episodes is None:
        chosen = sorted({0, len(store) // 2, len(store) - 1})
    else:
        chosen = episode_numbers("--episodes", episodes, len(store))
    names, left_out = fields_to_show(store, field or ())
    if output is not None and looks_like_url(output):  # it may hold a secret
        raise UsageError("--output cannot be a URL. Give a local path.")
    output = Path(f"{store.path.stem}.png" if output is None else os.path.expanduser(output))
    with progress("Drawing") as report:
        write_picture(store, chosen, names, output, report)
    say(f"Wrote {output}: {numbered('episode', chosen)}.")
    if left_out:
        say(f"note: there is no room for {some_of(left_out)}. Choose with --field.")
