"""Putting the stores of `--shard I/N` jobs back into the order of their source."""

from collections.abc import Sequence
from pathlib import Path

from epistore.core.errors import StoreError, some_of
from epistore.format import nodes
from epistore.format.receipt import read_receipt
from epistore.format.record import Record
from epistore.ingesting.settings import parse_shard

Opened = tuple[Path, Record]


def in_source_order(stores: Sequence[Opened], need_all: bool) -> list[Opened]:
    """The shards of an ingest go together and by number, since a shell sorts 10 before 2.

    They stand where the first of them was named. Other stores keep their places.
    """
    groups: dict[object, dict[int, Opened]] = {}
    counts: dict[object, int] = {}
    for position, store in enumerate(stores):
        key, number, count = _membership(store) or (position, 0, 1)
        group, counts[key] = groups.setdefault(key, {}), count
        if number in group:
            raise StoreError(
                f"{store[0]}: it holds shard {number}/{count}, as {group[number][0]} does. "
                "Name each shard once."
            )
        group[number] = store
    for key, group in groups.items():
        if need_all and len(group) < counts[key]:
            missing = some_of(n for n in range(counts[key]) if n not in group)
            raise StoreError(
                f"{group[min(group)][0]}: it is one of {counts[key]} shards, and these are not "
                f"among the stores, or had other options or source files: {missing}. Ingest "
                "them and name them all, or merge with --append to take only what is there."
            )
    return [group[number] for group in groups.values() for number in sorted(group)]


def check_shards_come_once(stores: Sequence[Opened]) -> None:
    """Refuse a shard that two stores hold, or a repeated merge would double its episodes."""
    holders: dict[bytes, Path] = {}
    for root, record in stores:
        receipts = (read_receipt(root, name) for name in record.ingests)
        shards = {nodes.group_document(r): r.settings.get("shard") for r in receipts if r.units}
        for document, shard in shards.items():
            if shard and document in holders:
                raise StoreError(
                    f"{root}: it holds shard {shard}, as {holders[document]} does. "
                    "Name only the shards that are still missing."
                )
            holders[document] = root


def _membership(store: Opened) -> tuple[object, int, int] | None:
    """Which ingest a store is a shard of, its number, and how many there are."""
    root, record = store
    receipt = read_receipt(root, record.ingests[0]) if len(record.ingests) == 1 else None
    if receipt is None or not receipt.settings.get("shard"):
        return None
    number, count = parse_shard(receipt.settings["shard"])
    return (receipt.whole, count), number, count
