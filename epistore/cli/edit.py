"""`epistore edit`."""

import json
import re
from collections import defaultdict
from typing import Annotated, Any

from typer import Option

from epistore.api import opening, upkeep
from epistore.cli.arguments import episode_numbers, key_values
from epistore.cli.info import say_contents
from epistore.cli.output import reporting, say
from epistore.cli.upkeep import StorePath
from epistore.core.errors import UsageError


def edit(
    path: StorePath,
    attr: Annotated[
        list[str] | None,
        Option(metavar="3,5-7:KEY=VALUE", help="Set an attr. The value is JSON, or else text."),
    ] = None,
    trim: Annotated[
        list[str] | None, Option(metavar="3=START:STOP", help="Keep these steps of an episode.")
    ] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a field or a group.")
    ] = None,
    drop_field: Annotated[
        list[str] | None, Option(metavar="FIELD", help="Leave out a field, a group or a glob.")
    ] = None,
    fps: Annotated[float | None, Option(metavar="N", help="Set every episode's fps.")] = None,
    names: Annotated[
        list[str] | None, Option(metavar="FIELD=A,B,C", help="Name a field's dimensions.")
    ] = None,
) -> None:
    """Correct a store in one atomic step. No frame is encoded again.

    Example: epistore edit demos.zarr --attr 3:success=true --trim 3=15: --rename state=observations
    """
    if not (attr or trim or rename or drop_field or names) and fps is None:
        raise UsageError("nothing to change was named. `epistore edit --help` lists the options.")
    store = opening.open(path)
    labels = key_values("--names", names)
    with reporting("Editing"):
        store = upkeep.edit(
            store,
            attrs=_attrs(attr or [], len(store)),
            trim=_trims(trim or [], len(store)),
            rename=key_values("--rename", rename),
            drop_fields=drop_field or (),
            fps=fps,
            names={field: text.split(",") if text else None for field, text in labels.items()},
        )
    say_contents(store)
    say(f"Once no job reads the old state, `epistore clean {path}` frees its space.")


def _attrs(settings: list[str], count: int) -> dict[int, dict[str, Any]]:
    attrs: dict[int, dict[str, Any]] = defaultdict(dict)
    for setting in settings:
        if not (found := re.fullmatch(r"([^:=]+):([^=]+)=(.*)", setting, re.DOTALL)):
            raise UsageError(f"--attr takes the form 3:success=true, not {setting!r}.")
        try:
            value = json.loads(found[3])
        except ValueError:
            if found[3] in ("True", "False", "None"):
                raise UsageError(
                    f'--attr {setting}: write true, false or null, or put the text in "quotes".'
                ) from None
            value = found[3]
        for episode in episode_numbers("--attr", found[1], count):
            attrs[episode][found[2]] = value
    return attrs


def _trims(settings: list[str], count: int) -> dict[int, slice]:
    trims = {}
    for setting in settings:
        if not (found := re.fullmatch(r"([^=]+)=(-?[0-9]{1,18})?:(-?[0-9]{1,18})?", setting)):
            raise UsageError(f"--trim takes the form 3=15: or 3=15:-10, not {setting!r}.")
        for episode in episode_numbers("--trim", found[1], count):
            if episode in trims:
                raise UsageError(f"--trim names episode {episode} twice. Give it one START:STOP.")
            trims[episode] = slice(*(edge and int(edge) for edge in (found[2], found[3])))
    return trims
