"""How the commands talk: results on standard output, progress and errors on standard error."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_SECONDS_PER_LOG_LINE = 10


def say(line: str = "", *, err: bool = False) -> None:
    """Text from a dataset may hold terminal escapes; they are shown, not obeyed."""
    typer.echo("".join(c if c.isprintable() else repr(c)[1:-1] for c in line), err=err)


def say_table(rows: Iterable[Sequence[str]]) -> None:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress(verb: str) -> Iterator[Callable[[float, int], None]]:
    """A bar on a terminal, and now and then a plain line in a log."""
    start = last_line = time.monotonic()

    def status(episodes: int) -> str:
        rate = episodes / max(time.monotonic() - start, 1e-3)
        return f"{counted(episodes, 'episode')}, {rate:,.1f}/s"

    def log(share: float, episodes: int) -> None:
        nonlocal last_line
        if (now := time.monotonic()) - last_line >= _SECONDS_PER_LOG_LINE:
            left = f", {(now - start) * (1 - share) / share:,.0f} s left" if share else ""
            say(f"{verb}: {share:.0%}, {status(episodes)}{left}", err=True)
            last_line = now

    if not sys.stderr.isatty():
        yield log
        return
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        verb,
        *columns,
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda share, done: bar.update(task, completed=share, description=status(done))
