"""Single windows that remember the batch they were cut from."""

import operator
from collections.abc import Sequence
from typing import Any

from epistore.core.rows import Array

Batch = dict[str, Array]


class Item(dict[str, Any]):
    """A plain dict to its user. The type lets the default collate hand the batch on whole."""

    __slots__ = ("_cut_from", "_values")

    _cut_from: list[Batch]
    _values: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def cut(batch: Batch) -> list[Item]:
    keys, cut_from = tuple(batch), [batch]
    items = []
    for position, values in enumerate(zip(*batch.values(), strict=True)):
        item = Item(zip(keys, values, strict=True))
        item._cut_from, item._values = cut_from, (*values, position)
        items.append(item)
    return items


def uncut(items: Sequence[Any]) -> Batch | None:
    """The batch that these are all the items of, in order and as they were cut; else None.

    A batch is given out once, so that two collations never share their memory.
    """
    cut_from: list[Batch] = getattr(items[0], "_cut_from", [])
    if not cut_from or len(items) != len(next(iter(cut_from[0].values()))):
        return None
    keys = tuple(cut_from[0])
    for position, item in enumerate(items):
        if not (
            getattr(item, "_cut_from", None) is cut_from
            and item._values[-1] == position
            and tuple(item) == keys
            and all(map(operator.is_, item.values(), item._values))
        ):
            return None
    return cut_from.pop()


def blank(batch: Batch) -> Batch:
    """Make windows into filler, for a rank that has none left but must take a step."""
    for key, values in batch.items():
        nothing = "" if values.dtype.hasobject else 0
        values[...] = -1 if key in ("episode", "step", "source") else nothing
    return batch
