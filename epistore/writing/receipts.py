"""Holding a planned ingest against the receipts of earlier ones."""

import dataclasses
from collections.abc import Iterator, Sequence

from epistore.errors import SourceError, some_of
from epistore.format.receipt import Receipt
from epistore.writing.plan import Plan, Span


def differences(before: Receipt, now: Receipt) -> str:
    """What changed between two ingests, in words."""
    changes = [*_changed_settings(before, now)]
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
    stops = {name: stop for receipt in receipts for name, (_, stop) in receipt.units.items()}
    # The same files may make other units when fewer of them are named.
    settings = plan.settings.to_json() | {"limit": None}
    whole = {name for receipt in receipts if receipt.settings == settings for name in receipt.files}
    spans = []
    for span in plan.spans:
        changed = [
            f for f in span.unit.files if stamps.get(str(f)) not in (None, (f.size, f.stamp))
        ]
        is_whole = span.unit.files and whole.issuperset(map(str, span.unit.files))
        if span.unit.name not in stops and not is_whole:
            spans.append(span)
        elif changed:
            raise SourceError(
                f"{changed[0]}: it has changed since it was ingested, so appending it might "
                "store episodes twice. Append only new files, or start again with --overwrite."
            )
        elif (taken := stops.get(span.unit.name)) is not None and taken < (span.stop or taken + 1):
            spans.append(Span(span.unit, taken, span.stop))
    notes = plan.notes
    if spans != plan.spans:
        notes = [*notes, "episodes that the store already holds were not taken again"]
    return dataclasses.replace(plan, spans=spans, notes=notes)


def _changed_settings(before: Receipt, now: Receipt) -> Iterator[str]:
    for name, value in now.settings.items():
        if before.settings.get(name) != value:
            yield f"{name} was {before.settings.get(name)!r} and is now {value!r}"
