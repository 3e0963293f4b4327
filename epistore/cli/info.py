"""`epistore info`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epistore import api
from epistore.cli.output import byte_size, counted, say, say_table
from epistore.errors import some_of
from epistore.reading.description import count_attrs, describe
from epistore.store import Store


def info(
    path: Annotated[Path, Argument(help="A store.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show what a store holds.

    Example: epistore info pusht.zarr
    """
    store = api.open(path)
    counts = count_attrs(store)
    if as_json:
        say(json.dumps(describe(store) | counts))
        return
    say_contents(store)
    for what, episodes in counts.items():
        if episodes:
            say(f"{what}: {some_of(f'{name!r} ({count:,})' for name, count in episodes.items())}")


def say_contents(store: Store) -> None:
    facts = describe(store)
    fields, lengths = facts["fields"], facts["lengths"]
    each = f" ({lengths['min']:,} to {lengths['max']:,} each)" if lengths else ""
    size = byte_size(sum(field["bytes"] for field in fields.values()))
    say(
        f"{store.path}: {counted(facts['episodes'], 'episode')}, "
        f"{counted(facts['steps'], 'step')}{each}, "
        f"{size} in {counted(facts['parts'], 'part')}"
    )
    say_table(
        (
            name,
            str(store.fields[name]),
            "+".join(field["codecs"]),
            byte_size(field["bytes"]),
            "with final" if field["final"] else "",
        )
        for name, field in fields.items()
    )
