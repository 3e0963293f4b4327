"""What an ingest was asked to take. Resuming and appending compare against it."""

from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from epistore.core.resize import Resize
from epistore.format import disk, nodes
from epistore.format.record import INGESTS, Record
from epistore.io.storage import ReadablePath


class Receipt(Struct, frozen=True):
    settings: dict[str, Any]
    """The format and every option that changes what is stored. Of an iterable, its resize alone."""
    files: dict[str, tuple[int, int]]
    """The size and stamp of each source file."""
    units: dict[str, tuple[int, int | None]]
    """The range of episodes taken from each unit, in order. None is the unit's end."""
    tasks: tuple[int, ...]
    """How many units each task took."""
    whole: str = ""
    """For a shard, a digest of the ingest of the whole source."""
    metadata: dict[str, tuple[int, int]] = {}
    """The size and stamp of each of the units' metadata files. 0.1 lists none."""
    failed: dict[str, tuple[str, ...]] = {}
    """The units that `skip_bad` left out whole, each with those files that no other unit read."""
    earlier_resizes: list[tuple[Resize, ...]] | UnsetType = UNSET
    """Where the source is stores whose frames were resized already, their `resizes_of`."""


def read_receipt(root: ReadablePath, name: str) -> Receipt:
    return nodes.read_group(root / INGESTS / name, Receipt)


def resizes_of(root: ReadablePath, record: Record) -> list[tuple[Resize, ...]]:
    """Each distinct series of resizes that took the store's frames from their original size."""
    ways: list[tuple[Resize, ...]] = []
    for name in record.ingests:
        receipt = read_receipt(root, name)
        own = Resize.parse(receipt.settings.get("resize"), receipt.settings.get("fit", "stretch"))
        ways += [(*way, own) if own else way for way in receipt.earlier_resizes or [()]]
    return list(dict.fromkeys(filter(None, ways)))


def write_receipt(root: Path, name: str, receipt: Receipt) -> None:
    nodes.ensure_group(root / INGESTS)
    disk.make_folder(root / INGESTS / name)
    disk.replace_file(root / INGESTS / name / nodes.METADATA, nodes.group_document(receipt))
    disk.sync(root / INGESTS)
