"""What a store's source called things, so that an export can give the same names back."""

from typing import Any

from epistore.format import nodes
from epistore.format.receipt import Receipt
from epistore.format.record import INGESTS
from epistore.ingesting.settings import DECLARATION
from epistore.reading.snapshot import Snapshot


def declaration_of(snapshot: Snapshot) -> dict[str, Any] | None:
    """That of the first ingest which has one. `Unit.declaration` says what it holds."""
    folder = snapshot.origin / INGESTS
    receipts = (nodes.read_group(folder / name, Receipt) for name in snapshot.record.ingests)
    return next(filter(None, (receipt.settings.get(DECLARATION) for receipt in receipts)), None)
