"""The `epistore` command."""

import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from epistore.cli.bench import bench
from epistore.cli.demo import demo
from epistore.cli.edit import edit
from epistore.cli.info import info
from epistore.cli.ingest import ingest
from epistore.cli.lerobot import PASSES_ARGUMENTS_ON, export, lerobot_train
from epistore.cli.output import say
from epistore.cli.show import show
from epistore.cli.upkeep import clean, compact, merge, repair, stage, verify
from epistore.cli.view import view
from epistore.core.errors import EpistoreError
from epistore.core.version import __version__
from epistore.io.url import is_url, shown


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer repeats an argument that it cannot place, and a URL may hold a login."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # the class of its usage errors is not public
            if isinstance(message := getattr(error, "message", None), str):
                for url in sorted(filter(is_url, sys.argv), key=len, reverse=True):
                    message = message.replace(url, shown(url))
                vars(error)["message"] = message
            raise


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    ingest,
    info,
    show,
    view,
    verify,
    merge,
    compact,
    edit,
    repair,
    clean,
    stage,
    export,
    bench,
    demo,
):
    app.command()(command)
app.command(context_settings=PASSES_ARGUMENTS_ON)(lerobot_train)


def _say_version(asked: bool) -> None:
    if asked:
        say(f"epistore {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_say_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Ingest episodic datasets once; read shuffled, padded windows at copy speed."""


def main() -> None:
    # A scheduler's polite kill should tidy up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="epistore")
    except EpistoreError as error:
        say(f"epistore: {error}", err=True)
        sys.exit(1)
