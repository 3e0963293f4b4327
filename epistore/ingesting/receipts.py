"""Holding a planned ingest against the receipts of earlier ones."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from epistore.core.errors import SourceError, some_of
from epistore.format.receipt import Receipt
from epistore.ingesting.plan import Plan, Span

# These take more of the same. Any other option makes other episodes.
_SELECTING = ("limit", "shard", "split")


def differences(before: Receipt, now: Receipt) -> str:
    """What changed between two ingests, in words."""
    changes = [*_changed_settings(before.settings, now.settings)]
    files = {
        "changed": [name for name, was in before.files.items() if now.files.get(name, was) != was],
        "new": [name for name in now.files if name not in before.files],
        "no longer in the source": [name for name in before.files if name not in now.files],
    }
    changes += [f"{word}: {some_of(names, 3)}" for word, names in files.items() if names]
    return "; ".join(changes) or "the same files come in another order or are divided differently"


def is_same_ingest(before: Receipt, now: Receipt) -> bool:
    return before == now and list(before.units) == list(now.units)


def without_taken(plan: Plan, receipts: Sequence[Receipt]) -> Plan:
    """The plan for an append: only the episodes that no earlier ingest took."""
    stamps = {name: stamp for receipt in receipts for name, stamp in receipt.files.items()}
    taken: dict[str, list[tuple[int, int | None]]] = {}
    for receipt in receipts:
        for name, episodes in receipt.units.items():
            taken.setdefault(name, []).append(episodes)
    # The same files may make other units when fewer of them are named.
    settings = plan.settings.to_json() | {"limit": None, "shard": None}
    whole = {name for receipt in receipts if receipt.settings == settings for name in receipt.files}
    spans = []
    for span in plan.spans:
        changed = [
            f for f in span.unit.files if stamps.get(str(f)) not in (None, (f.size, f.stamp))
        ]
        is_whole = span.unit.files and whole.issuperset(map(str, span.unit.files))
        if span.unit.name not in taken and not is_whole:
            _check_no_overlap(span, settings, receipts)
            spans.append(span)
        elif changed:
            raise SourceError(
                f"{changed[0]}: it has changed since it was ingested, so appending it might "
                "store episodes twice. Append only new files, or start again with --overwrite."
            )
        elif span.unit.name in taken:
            spans += _rest_of(span, taken[span.unit.name])
    notes = list(plan.notes)
    if spans != plan.spans:
        notes.append("episodes that the store already holds were not taken again")
    changes = [list(_changed_settings(r.settings, settings, *_SELECTING)) for r in receipts]
    if changes and all(changes):
        changed_options = "; ".join(changes[-1])
        if not spans:
            raise SourceError(
                f"the store already holds this source, with other options ({changed_options}). "
                "Replace it with --overwrite, or choose another path."
            )
        notes.append(f"the options differ from those of the earlier episodes: {changed_options}")
    return dataclasses.replace(plan, spans=spans, notes=notes)


def _rest_of(span: Span, taken: list[tuple[int, int | None]]) -> list[Span]:
    """What is left of a span without some ranges of its unit's episodes."""
    rest, start, end = [], span.start, math.inf if span.stop is None else span.stop
    for low, high in sorted(taken, key=lambda episodes: episodes[0]):
        if start < min(low, end):
            rest.append(Span(span.unit, start, int(min(low, end))))
        if high is None:
            break
        start = max(start, high)
    else:
        rest += [Span(span.unit, start, span.stop)] if start < end else []
    if len(rest) > 1:  # a receipt has room for one range of each unit
        raise SourceError(
            f"{span.unit.name}: the store holds episodes from the middle of it. "
            "Append the other shards one at a time."
        )
    return rest


def _check_no_overlap(span: Span, settings: dict[str, Any], receipts: Sequence[Receipt]) -> None:
    """Under other options of a format, the same episodes may make a unit of another name."""
    names = list(map(str, span.unit.files))
    for receipt in receipts if names else ():
        options = receipt.settings.get("options")
        if options != settings["options"] and all(name in receipt.files for name in names):
            raise SourceError(
                f"{names[0]}: it was ingested with the options {options}, so appending it with "
                "others might store episodes twice. Ingest it to a store of its own and merge."
            )


def _changed_settings(before: dict[str, Any], now: dict[str, Any], *but: str) -> Iterator[str]:
    for name, value in now.items():
        if before.get(name) != value and name not in but:
            yield f"{name} was {before.get(name)!r} and is now {value!r}"
