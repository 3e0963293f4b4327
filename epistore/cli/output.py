"""How the commands talk: results on standard output, progress and errors on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import typer

from epistore.core.errors import counted as counted
from epistore.core.errors import escaped
from epistore.core.progress import LISTENER, Listener, Progress
from epistore.core.sizes import byte_size as byte_size

_SECONDS_PER_LOG_LINE = 10


def say(line: str = "", *, err: bool = False) -> None:
    """Any line may hold text from a dataset, and that may hold terminal escapes."""
    typer.echo(escaped(line), err=err)


def say_table(rows: Iterable[Sequence[str]]) -> None:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


@contextmanager
def reporting(verb: str) -> Iterator[list[str]]:
    """Show the progress of the public function that the block calls, and then its headline.

    Gives the list that collects its notes.
    """
    notes: list[str] = []
    headlines: list[str] = []
    with progress(verb) as show:
        token = LISTENER.set(Listener(show, notes.append, headlines.append))
        try:
            yield notes
        finally:
            LISTENER.reset(token)
    for line in headlines:
        say(line)


def say_notes(notes: Iterable[str]) -> None:
    for line in notes:
        say(line if line.startswith("skipped: ") else f"note: {line}")


@contextmanager
def progress(verb: str) -> Iterator[Progress]:
    """A bar on a terminal, and now and then a plain line in a log."""
    start = last_line = time.monotonic()

    def status(episodes: int) -> str:
        rate = episodes / max(time.monotonic() - start, 1e-3)
        return f"{counted(episodes, 'episode')}, {rate:,.1f}/s"

    def log(share: float, episodes: int) -> None:
        nonlocal last_line
        if (now := time.monotonic()) - last_line >= _SECONDS_PER_LOG_LINE:
            seconds = round((now - start) * (1 - share) / share) if share else None
            left = "" if seconds is None else f", {timedelta(seconds=max(0, seconds))} left"
            say(f"{verb}: {share:.0%}, {status(episodes)}{left}", err=True)
            last_line = now

    if not sys.stderr.isatty():
        yield log
        return
    from rich import console  # a tenth of the start-up time, which a script need not pay
    from rich import progress as bars

    columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
    screen = console.Console(stderr=True)
    with bars.Progress(verb, *columns, "{task.description}", console=screen, transient=True) as bar:
        task = bar.add_task("", total=None)  # it pulses until the work has been planned
        yield lambda share, done: bar.update(
            task, total=1, completed=share, description=status(done)
        )
