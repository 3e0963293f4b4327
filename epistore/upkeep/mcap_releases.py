"""Keeping MCAP episodes that 0.2 ingested apart from later ones whose values mean something else.

From 0.3 on, a step's rewards are summed and Foxglove's 8UC3 frames are stored as RGB. An append
checks for both against the recordings that it reads. A merge has only the receipts of the ingests,
so it asks the same of a recording that one of them names.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

from epistore.core.errors import StoreError
from epistore.core.fields import is_frames
from epistore.format.receipt import Receipt, read_receipt
from epistore.format.record import Record
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources import registry
from epistore.sources.source import Request

_FORMAT = "mcap"
_OPTION_SINCE_0_3 = "sort"


def check_same_mcap_meaning(
    stores: Sequence[tuple[Path, Record]], note: Callable[[str], None]
) -> None:
    """Refuse stores that must not be merged, and note what can no longer be checked."""
    older: dict[Path, Receipt] = {}
    newer: dict[str, tuple[Path, Receipt]] = {}  # one for each set of options
    for root, record in stores:
        for receipt in (read_receipt(root, name) for name in record.ingests):
            if receipt.settings.get("format") != _FORMAT or not receipt.files:
                continue
            if _OPTION_SINCE_0_3 in receipt.settings["options"]:
                newer[repr(receipt.settings["options"])] = root, receipt
            else:
                older[root] = receipt
    has_frames = any(is_frames(field.name) for _, record in stores for field in record.fields)
    for (old_root, old), (new_root, new) in product(older.items(), newer.values()):
        if old_root == new_root:  # they were checked when they came together
            continue
        recordings = [name for name in (*new.files, *old.files) if ".mcap" in name.lower()]
        present = next(filter(os.path.isfile, recordings), None)
        if change := _changed_meaning(old, new, present):
            raise StoreError(
                f"{old_root}: it cannot be merged with {new_root}, since epistore 0.2, which "
                f"ingested it, {change}. Ingest its source again."
            )
        if has_frames and present is None:
            note(
                f"{old_root} was ingested by epistore 0.2, which stored Foxglove's 8UC3 frames "
                "with red and blue swapped. Its recordings are not here to tell whether it has "
                "any, so compare the colours with `epistore show`"
            )


def _changed_meaning(old: Receipt, new: Receipt, recording: str | None) -> str:
    """What 0.2 stored otherwise, if anything. Without a recording, only the options can tell."""
    format = registry.configure(registry.formats()[_FORMAT], new.settings["options"])
    file = File.on_disk(recording or os.devnull)  # an empty file shows no frames
    with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
        unit, *_ = format.plan([file], Listing([file], Path(scratch)), Request())
        return unit.changed_meaning(old.settings["options"])
