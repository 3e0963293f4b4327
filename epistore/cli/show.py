"""`epistore show`."""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epistore.api import opening
from epistore.api.ingesting import ingest
from epistore.cli.arguments import Cache, CacheSize, episodes_in, key_values
from epistore.cli.output import progress, say, say_notes
from epistore.core.errors import UsageError, some_of
from epistore.core.progress import LISTENER, Listener
from epistore.format.record import looks_like_url
from epistore.ingesting.store_source import is_store_at
from epistore.inspection.wording import numbered
from epistore.io.url import shown
from epistore.store import Store
from epistore.writing.encoding import no_frames_note

_FIRST_OF_A_SOURCE = 3


def show(
    path: Annotated[
        str, Argument(metavar="PATH", help="A store, or a source as `ingest` takes it.")
    ],
    episodes: Annotated[
        str | None,
        Option(
            metavar="0,3,10-12",
            help="Numbers or ids. Default: the first, middle and last; of a source, the first 3.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="A .png, .jpg, .mp4 or .gif to write."),
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(
            metavar="GLOB", help="What to draw. Default: frames, text, actions, rewards, labels."
        ),
    ] = None,
    format: Annotated[str | None, Option(help="A source's format, if it is not detected.")] = None,
    option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An option of the format.")
    ] = None,
    cache: Cache = None,
    cache_size: CacheSize = None,
    # Left out of the help, where -o always stands for an option of a format.
    short_output: Annotated[Path | None, Option("-o", hidden=True)] = None,
) -> None:
    """Draw episodes as a picture or a video. Frames go above the curves of actions and rewards.

    Example: epistore show pusht.zarr --episodes 0,3,10-12 --output pusht.mp4
    """
    output = output or short_output
    if output is not None and looks_like_url(output):  # it may hold a secret
        raise UsageError("--output cannot be a URL. Give a local path.")
    if cache or cache_size or is_store_at(path):
        if format or option:
            raise UsageError("--format and --option are for sources, and not for a store.")
        store = opening.open(path, partial=True, cache=cache, cache_size=cache_size)
        _draw(store, episodes, field, output or Path(f"{store.path.stem}.png"))
        return
    numbers = map(int, re.findall("[0-9]{1,18}", episodes or ""))
    count = max(numbers, default=_FIRST_OF_A_SOURCE - 1) + 1
    with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
        store = _first_episodes(path, count, format, key_values("--option", option), Path(scratch))
        _draw(store, episodes, field, output or _picture_name(path))


def _first_episodes(
    source: str, count: int, format: str | None, options: dict[str, str], scratch: Path
) -> Store:
    """As a store in which they have the numbers that an ingest gives them. Nothing is decoded."""
    notes: list[str] = []
    with progress("Reading") as report:
        token = LISTENER.set(Listener(report, notes.append, lambda headline: None))
        try:
            store = ingest(
                source, scratch / "store", format=format, options=options, codec="keep", limit=count
            )
        finally:
            LISTENER.reset(token)
    say_notes(line for line in notes if line != no_frames_note("the codec keep"))
    return store


def _picture_name(source: str) -> Path:
    """Not the stem alone: `ep0.png` may be a file of the dataset that has `ep0.csv`."""
    name = re.sub(r"[^\w.-]", "", Path(shown(source)).stem) or "source"
    return Path(f"{name}-episodes.png")


def _draw(store: Store, episodes: str | None, field: list[str] | None, output: Path) -> None:
    from epistore.inspection.show import fields_to_show, write_picture  # imports matplotlib

    if not len(store):
        raise UsageError(f"{store.path}: it has no episodes to show. Ingest some first.")
    if episodes is None:
        chosen = sorted({0, len(store) // 2, len(store) - 1})
    else:
        chosen = episodes_in("--episodes", episodes, store)
    names, left_out = fields_to_show(store.select(chosen), field or ())
    output = Path(os.path.expanduser(output))
    with progress("Drawing") as report:
        write_picture(store, chosen, names, output, report)
    say(f"Wrote {output}: {numbered('episode', chosen)}.")
    if left_out:
        say(f"note: there is no room for {some_of(left_out)}. Choose with --field.")
