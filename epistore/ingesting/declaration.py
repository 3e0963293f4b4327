"""What a store's source called things, so that an export can give the same names back."""

from typing import Any

from epistore.format.receipt import read_receipt
from epistore.ingesting.settings import DECLARATION
from epistore.reading.snapshot import Snapshot


def declaration_of(snapshot: Snapshot) -> dict[str, Any] | None:
    """That of the first ingest which has one. `Unit.declaration` says what it holds."""
    receipts = (read_receipt(snapshot.root, name) for name in snapshot.record.ingests)
    return next(filter(None, (receipt.settings.get(DECLARATION) for receipt in receipts)), None)
