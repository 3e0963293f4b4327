"""What an ingest was asked to take. Resuming and appending compare against it."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from epistore.format import disk, nodes
from epistore.format.record import INGESTS


class Receipt(Struct, frozen=True):
    settings: dict[str, Any]
    """The format and every option that changes what is stored."""
    files: dict[str, tuple[int, int]]
    """The size and stamp of each source file."""
    units: dict[str, tuple[int, int | None]]
    """The range of episodes taken from each unit, in order. None is the unit's end."""
    tasks: tuple[int, ...]
    """How many units each task took."""
    whole: str = ""
    """For a shard, a digest of the ingest that it is a slice of."""


def read_receipt(root: Path, name: str) -> Receipt:
    return nodes.read_group(root / INGESTS / name, Receipt)


def write_receipt(root: Path, name: str, receipt: Receipt) -> None:
    disk.remove(root / INGESTS / name)  # left by a run that died before it could commit
    nodes.write_group(root / INGESTS / name, receipt)
    disk.sync_tree(root / INGESTS / name)
