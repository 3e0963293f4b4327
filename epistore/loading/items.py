"""Cutting a batch into the single samples that a DataLoader wants, without losing the batch."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from epistore.sampling.plan import Batch


class Item(dict[str, Any]):
    """One sample. It is a plain dict to its user, but lets the default collate find its batch."""

    __slots__ = ("batch", "original")

    batch: list[Batch]
    """The batch that it was cut from, in a list that its items share and `whole_batch` empties."""
    original: tuple[Any, ...]
    """Its values as they were cut, and then its position in the batch: to notice any change."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class WholeBatch(NamedTuple):
    """Stands for all items of a batch, where only the default collate will look at them."""

    batch: Batch


def to_items(batch: Batch) -> list[dict[str, Any]]:
    keys, shared = tuple(batch), [batch]
    items: list[dict[str, Any]] = []
    for position, values in enumerate(zip(*batch.values(), strict=True)):
        item = Item(zip(keys, values, strict=True))
        item.batch, item.original = shared, (*values, position)
        items.append(item)
    return items


def whole_batch(items: Sequence[Any]) -> Batch | None:
    """The batch that these were cut from, if they are all of it, in order and unchanged.

    A batch is given out once, so that two collations never share their memory.
    """
    shared: list[Batch] = getattr(items[0], "batch", [])
    if not shared or len(items) != len(next(iter(shared[0].values()))):
        return None
    keys = tuple(shared[0])
    for position, item in enumerate(items):
        if not (
            getattr(item, "batch", None) is shared
            and item.original[-1] == position
            and tuple(item) == keys
            and all(map(operator.is_, item.values(), item.original))
        ):
            return None
    return shared.pop()
