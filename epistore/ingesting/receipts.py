"""Comparing a planned ingest with the receipts of earlier ones."""

import dataclasses
import math
import os
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from msgspec.structs import replace

from epistore.core.errors import SourceError, some_of
from epistore.format.receipt import Receipt
from epistore.ingesting.plan import IngestPlan, UnitSpan, stamps_of
from epistore.ingesting.settings import Settings, chosen_settings
from epistore.ingesting.store_source import FORMAT as STORE_FORMAT
from epistore.sources import registry

# These options only choose among the source's episodes. Any other changes what is stored of them.
_SELECTING = ("limit", "shard", "split")


def differences(before: Receipt, now: Receipt) -> str:
    """What changed between two ingests, in words. Empty if they are the same."""
    before, now = (replace(r, settings=chosen_settings(r.settings)) for r in (before, now))
    settings = _settings_of(before, now.settings)
    changes = [*_changed_settings(settings, now.settings)]
    # Metadata files that only `now` lists may just have been left out, as by 0.1.
    was, found = before.metadata | before.files, now.metadata | now.files
    files = {
        "changed": [name for name, stamp in was.items() if found.get(name, stamp) != stamp],
        "new": [name for name in now.files if name not in was],
        "no longer in the source": [name for name in was if name not in found],
    }
    changes += [f"{word}: {some_of(names, 3)}" for word, names in files.items() if names]
    if changes:
        return "; ".join(changes)
    if list(before.units.items()) != list(now.units.items()) or before.tasks != now.tasks:
        return "the same files come in another order or are divided differently"
    # `whole` covers the settings as they were written, so two releases' may not be comparable.
    is_other = before.whole != now.whole and before.settings == now.settings
    return "files of other shards changed" if is_other else ""


def check_same_meaning(plan: IngestPlan, receipts: Sequence[Receipt]) -> None:
    """Refuse to add episodes to those of a release that read the same format otherwise."""
    for receipt, span in product(receipts, plan.spans[:1]):
        is_same_format = receipt.settings.get("format") == plan.settings.format
        if is_same_format and (change := span.unit.changed_meaning(receipt.settings["options"])):
            raise SourceError(
                f"{span.unit.name}: it cannot join the store's episodes, since the release that "
                f"ingested those {change}. Ingest all of the source again, to a new path."
            )


def with_failed(receipt: Receipt, plan: IngestPlan, failed: set[str]) -> Receipt:
    """The receipt, saying which units gave nothing: once they are whole, append takes them."""
    units = [span.unit for span in plan.spans]
    read = {str(file) for unit in units if unit.name not in failed for file in unit.files}
    unread = {
        unit.name: tuple(name for name in map(str, unit.files) if name not in read)
        for unit in units
        if unit.name in failed
    }
    return replace(receipt, failed=unread)


def taken_files(receipts: Sequence[Receipt]) -> frozenset[str]:
    return frozenset().union(*(set(r.files).difference(*r.failed.values()) for r in receipts))


def without_taken(plan: IngestPlan, receipts: Sequence[Receipt]) -> IngestPlan:
    """The plan for an append: only the episodes that no earlier ingest took."""
    now = plan.receipt()
    receipts = [
        replace(_without_repaired(r, plan, now), settings=_settings_of(r, now.settings))
        for r in receipts
    ]
    stamps = {name: stamp for receipt in receipts for name, stamp in receipt.files.items()}
    taken: dict[str, list[tuple[int, int | None]]] = {}
    for receipt in receipts:
        for name, episodes in receipt.units.items():
            taken.setdefault(name, []).append(episodes)
    # The same files may make other units when fewer of them are named.
    settings = plan.settings.to_json() | {"limit": None, "shard": None}
    whole = {name for receipt in receipts if receipt.settings == settings for name in receipt.files}
    divided_otherwise = [
        receipt
        for receipt in receipts
        if plan.settings.to_json() == settings
        and receipt.files.keys() <= now.files.keys()
        and not receipt.units.keys() <= now.units.keys()
    ]
    spans = []
    for span in plan.spans:
        files = stamps_of(span.unit.files)
        changed = [name for name, stamp in files.items() if stamps.get(name, stamp) != stamp]
        if span.unit.name not in taken and not (files and whole.issuperset(files)):
            _check_no_overlap(span, settings, receipts)
            _check_same_division(span, divided_otherwise)
            spans.append(span)
        elif changed:
            raise SourceError(
                f"{changed[0]}: it has changed since it was ingested, so appending it might "
                "store episodes twice. Append only new files, or start again with --overwrite."
            )
        elif span.unit.name in taken:
            spans += _rest_of(span, taken[span.unit.name])
    notes = [*plan.notes, *_copies_among(spans, stamps)]
    if spans and spans != plan.spans:
        notes.append("episodes that the store already holds were not taken again")
    metadata = {name: stamp for receipt in receipts for name, stamp in receipt.metadata.items()}
    if rewritten := [n for n, stamp in now.metadata.items() if metadata.get(n, stamp) != stamp]:
        notes.append(
            f"{some_of(rewritten, 3)} changed, and the metadata of the earlier episodes was not "
            "read again; --overwrite does that"
        )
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


def _settings_of(receipt: Receipt, now: dict[str, Any]) -> dict[str, Any]:
    """A receipt's settings as this release would write them: what it lacks has its default."""
    same_format = receipt.settings.get("format") == now["format"] != STORE_FORMAT
    options = dataclasses.asdict(registry.formats()[now["format"]]()) if same_format else {}
    defaults = Settings(options=options).to_json()
    settings = defaults | chosen_settings(receipt.settings)
    settings["options"] = defaults["options"] | settings["options"]
    if settings["transform"]:  # a stored one may have a weaker digest before the one that counts
        settings["transform"] = re.sub(r" \w{12}(?= \w{12}$)", "", str(settings["transform"]))
    return settings


def _without_repaired(receipt: Receipt, plan: IngestPlan, now: Receipt) -> Receipt:
    """The receipt without the units that failed and whose files have changed since."""
    units = {span.unit.name: span.unit.files for span in plan.spans} if receipt.failed else {}
    repaired = {
        unit: files
        for unit, files in receipt.failed.items()
        for name in (*files, *map(str, units.get(unit, ())))
        if name in now.files and now.files[name] != receipt.files.get(name)
    }
    unread = set[str]().union(*repaired.values())
    return replace(
        receipt,
        files={name: stamp for name, stamp in receipt.files.items() if name not in unread},
        units={name: episodes for name, episodes in receipt.units.items() if name not in repaired},
    )


def _copies_among(spans: list[UnitSpan], stamps: dict[str, tuple[int, int]]) -> list[str]:
    """A note if a new file looks like a copy of an ingested one. One that was moved is refused."""
    known = {(os.path.basename(name), *stamp): name for name, stamp in stamps.items() if stamp[1]}
    for span in spans:
        files, total = span.unit.files, sum(file.size for file in span.unit.files)
        for file in files:
            twin = known.get((os.path.basename(str(file)), file.size, file.stamp))
            # Small files beside the data, such as a schema, may well be equal in two datasets.
            if twin is None or str(file) in stamps or file.size * len(files) < total:
                continue
            found = f"{file}: it has the name, size and time of {twin}, which the store holds"
            if os.path.exists(twin):
                return [f"{found}; if it is a copy, its episodes are stored twice"]
            raise SourceError(
                f"{found}, so appending it might store episodes twice. Move it back or name only "
                "the new files. If it is other data, ingest it to a store of its own and merge."
            )
    return []


def _rest_of(span: UnitSpan, taken: list[tuple[int, int | None]]) -> list[UnitSpan]:
    """What is left of a span without some ranges of its unit's episodes."""
    rest, start, end = [], span.start, math.inf if span.stop is None else span.stop
    for low, high in sorted(taken, key=lambda episodes: episodes[0]):
        if start < min(low, end):
            rest.append(UnitSpan(span.unit, start, int(min(low, end))))
        if high is None:
            break
        start = max(start, high)
    else:
        rest += [UnitSpan(span.unit, start, span.stop)] if start < end else []
    if len(rest) > 1:  # a receipt has room for one range of each unit
        raise SourceError(
            f"{span.unit.name}: the store holds episodes from the middle of it. "
            "Append the other shards one at a time."
        )
    return rest


def _check_no_overlap(
    span: UnitSpan, settings: dict[str, Any], receipts: Sequence[Receipt]
) -> None:
    """Refuse files that were ingested with other options.

    Their episodes may then have made units of other names.
    """
    names = list(map(str, span.unit.files))
    for receipt in receipts if names else ():
        options = receipt.settings.get("options")
        if options != settings["options"] and all(name in receipt.files for name in names):
            raise SourceError(
                f"{names[0]}: it was ingested with the options {options}, so appending it with "
                "others might store episodes twice. Ingest it to a store of its own and merge."
            )


def _check_same_division(span: UnitSpan, divided_otherwise: Sequence[Receipt]) -> None:
    """Refuse a file that an ingest by another release, or of fewer files, cut into other units."""
    names = list(map(str, span.unit.files))
    if names and any(all(name in each.files for name in names) for each in divided_otherwise):
        raise SourceError(
            f"{names[0]}: the store holds a part of it, which was divided differently then, so "
            "appending the rest might store episodes twice. Ingest it again with --overwrite."
        )


def _changed_settings(before: dict[str, Any], now: dict[str, Any], *but: str) -> Iterator[str]:
    for name, value in now.items():
        if before.get(name) != value and name not in but:
            yield f"{name} was {before.get(name)!r} and is now {value!r}"
