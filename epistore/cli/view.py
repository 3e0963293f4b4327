"""`epistore view`."""

import os
import sys
import tempfile
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epistore.api import opening
from epistore.cli.arguments import Cache, CacheSize
from epistore.cli.output import say

_SECONDS_FOR_A_BROWSER_TO_START = 60


def view(
    store: Annotated[str, Argument(metavar="STORE", help="A path or a URL.")],
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="Default: a free one.", show_default=False)
    ] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    cache: Cache = None,
    cache_size: CacheSize = None,
) -> None:
    """Watch, judge and label episodes in a browser. Each change is saved to the store at once.

    Example: epistore view robot.zarr
    """
    from epistore.viewer.review import Review
    from epistore.viewer.server import serve  # imports aiohttp

    def announce(address: str) -> None:
        say(address)
        if review.read_only:
            say(f"note: the store is shown read-only: {review.read_only}", err=True)
        say("Open this address, and keep it to yourself. Ctrl-C stops the server.", err=True)
        if not no_browser and _has_screen():
            stack.enter_context(_browser_at(address))

    review = Review(opening.open(store, partial=True, cache=cache, cache_size=cache_size))
    with ExitStack() as stack:
        stack.callback(review.close)
        serve(review, port, announce)


def _has_screen() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    return sys.platform == "darwin" or any(
        os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    )


@contextmanager
def _browser_at(address: str) -> Iterator[None]:
    """Through a private file, since other users can read the browser's command line.

    It lies in the home folder for a while, as the browsers that Ubuntu confines can read no other.
    """

    def open_and_tidy() -> None:
        webbrowser.open(Path(page.name).as_uri())
        time.sleep(_SECONDS_FOR_A_BROWSER_TO_START)
        page.close()

    folder = Path.home() if os.access(Path.home(), os.W_OK) else None
    with tempfile.NamedTemporaryFile("w", prefix="epistore-", suffix=".html", dir=folder) as page:
        page.write(f'<meta http-equiv="refresh" content="0; url={address}">')
        page.flush()
        threading.Thread(target=open_and_tidy, daemon=True).start()
        yield
