"""`epistore edit`."""

import json
import re
from collections import defaultdict
from typing import Annotated, Any

from typer import Option

from epistore.api import opening, upkeep
from epistore.cli.arguments import episodes_in, key_values
from epistore.cli.output import reporting, say
from epistore.cli.remedies import plan_remedies
from epistore.cli.upkeep import StorePath, say_committed
from epistore.core.errors import UsageError
from epistore.core.fields import MASKS
from epistore.reading.selection import REJECTED
from epistore.store import Store

_STEPS = "(-?[0-9]{1,18})?:(-?[0-9]{1,18})?"


def edit(
    path: StorePath,
    attr: Annotated[
        list[str] | None,
        Option(metavar="3,5-7:KEY=VALUE", help="Set an attr. The value is JSON, or else text."),
    ] = None,
    label: Annotated[
        list[str] | None,
        Option(metavar="3:FIELD:START:STOP=VALUE", help="Set these steps of a field or of masks."),
    ] = None,
    mask: Annotated[
        list[str] | None,
        Option(metavar="KIND", help="Mask the steps of the findings of this kind, such as idle."),
    ] = None,
    reject: Annotated[
        list[str] | None,
        Option(metavar="KIND", help="Reject the episodes that have a finding of this kind."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only say what --mask and --reject would change.")
    ] = False,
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
    """Correct a store in one atomic step. No frame is encoded again. Episodes go by number or id.

    Example: epistore edit demos.zarr --attr 3:success=true --trim 3=15: --rename state=observations
    """
    has_others = bool(attr or label or trim or rename or drop_field or names) or fps is not None
    if dry_run and (has_others or not (mask or reject)):
        raise UsageError("--dry-run is for --mask and --reject alone.")
    if not (has_others or mask or reject):
        raise UsageError("nothing to change was named. `epistore edit --help` lists the options.")
    store = opening.open(path)
    dimensions = key_values("--names", names)
    attrs, labels = _attrs(attr or [], store), _labels(label or [], store)
    trims = _trims(trim or [], store)
    if mask or reject:
        remedies = plan_remedies(store, mask or [], reject or [])
        if dry_run or not (has_others or remedies.to_mask or remedies.to_reject):
            say("Nothing was changed.")
            return
        # What was typed overrides what was found.
        for episode, findings in remedies.to_mask.items():
            ranges = [(found.start, found.stop, False) for found in findings]
            labels[episode][MASKS] = ranges + labels[episode].get(MASKS, [])
        for episode in remedies.to_reject:
            attrs[episode].setdefault(REJECTED, True)
    with reporting("Editing") as notes:
        store = upkeep.edit(
            store,
            attrs=attrs,
            labels=labels,
            trim=trims,
            rename=key_values("--rename", rename),
            drop_fields=drop_field or (),
            fps=fps,
            names={field: text.split(",") if text else None for field, text in dimensions.items()},
        )
    say_committed(store, notes)
    if trims or rename or drop_field:  # other edits leave next to nothing behind
        say(f"Once no job reads the old state, `epistore clean {path}` frees its space.")


def _attrs(settings: list[str], store: Store) -> dict[int, dict[str, Any]]:
    attrs: dict[int, dict[str, Any]] = defaultdict(dict)
    for setting in settings:
        if not (found := re.fullmatch(r"([^:=]+):([^=]+)=(.*)", setting, re.DOTALL)):
            raise UsageError(f"--attr takes the form 3:success=true, not {setting!r}.")
        for episode in episodes_in("--attr", found[1], store):
            attrs[episode][found[2]] = _value(found[3], f"--attr {setting}")
    return attrs


def _labels(settings: list[str], store: Store) -> dict[int, dict[str, list[Any]]]:
    labels: dict[int, dict[str, list[Any]]] = defaultdict(dict)
    for setting in settings:
        if not (found := re.fullmatch(f"([^:=]+):([^=]+):{_STEPS}=(.*)", setting, re.DOTALL)):
            raise UsageError(f"--label takes the form 3:subtask:10:40=grasp, not {setting!r}.")
        start, stop = (edge and int(edge) for edge in (found[3], found[4]))
        value = _value(found[5], f"--label {setting}")
        for episode in episodes_in("--label", found[1], store):
            labels[episode].setdefault(found[2], []).append((start, stop, value))
    return labels


def _value(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if text in ("True", "False", "None"):
            raise UsageError(
                f'{place}: write true, false or null, or put the text in "quotes".'
            ) from None
        return text


def _trims(settings: list[str], store: Store) -> dict[int, slice]:
    trims = {}
    for setting in settings:
        if not (found := re.fullmatch(f"([^=]+)={_STEPS}", setting)):
            raise UsageError(f"--trim takes the form 3=15: or 3=15:-10, not {setting!r}.")
        for episode in episodes_in("--trim", found[1], store):
            if episode in trims:
                raise UsageError(f"--trim names episode {episode} twice. Give it one START:STOP.")
            trims[episode] = slice(*(edge and int(edge) for edge in (found[2], found[3])))
    return trims
