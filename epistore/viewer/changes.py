"""What the page asks to save. Each value comes with the one that it replaces.

That is how an undo is made, and how a tab is kept from overwriting what it has not seen.
"""

from collections import defaultdict
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from epistore.api.upkeep import edit
from epistore.core.errors import UsageError
from epistore.viewer.catalog import Catalog, as_text, mark_of
from epistore.viewer.tracks import band

Spans = list[tuple[int, int, str | bool]]


class AttrChange(Struct):
    id: str
    name: Literal["rejected", "success", "task"]
    before: Any
    after: Any
    """None stands for an attr that the episode lacks."""


class LabelChange(Struct):
    id: str
    length: int
    """The episode's length, since after a trim the same numbers mean other steps."""
    field: Literal["masks", "subtask", "task"]
    before: Spans
    after: Spans
    """The new values. They cover the same steps as `before`."""


class Change(Struct):
    summary: str
    attrs: list[AttrChange]
    labels: list[LabelChange]


class ConflictError(UsageError):
    """The store holds something else than the change was made from."""

    overwriting: Change
    """The same change, made from what the store holds now."""


def saved(catalog: Catalog, change: Change) -> Catalog:
    """Commit a change, and return the catalog after it.

    A value that the store has already is no conflict, since a reply may have been lost.
    """
    attrs = [replace(each, before=_attr_now(catalog, each)) for each in change.attrs]
    labels = [replace(each, before=_spans_now(catalog, each)) for each in change.labels]
    conflicts = [
        (now.id, f"its {now.name!r} is now {as_text(now.before)}")
        for seen, now in zip(change.attrs, attrs, strict=True)
        if now.before not in (seen.before, seen.after)
    ] + [
        (now.id, f"these steps have other values of {now.field!r} now")
        for seen, now in zip(change.labels, labels, strict=True)
        if _joined(now.before) not in (_joined(seen.before), _joined(seen.after))
    ]
    for id, how in conflicts:
        error = ConflictError(
            f"Episode {catalog.number_of(id)} was changed in another tab or program: {how}."
        )
        error.overwriting = Change(change.summary, attrs, labels)
        raise error
    new_attrs: dict[str, dict[str, Any]] = defaultdict(dict)
    new_labels: dict[str, dict[str, Spans]] = defaultdict(dict)
    for attr in attrs:
        new_attrs[attr.id][attr.name] = attr.after
    for label in labels:
        new_labels[label.id][label.field] = label.after
    store = edit(catalog.store, attrs=new_attrs, labels=new_labels)
    return catalog.after_edit(store, {*new_attrs, *new_labels})


def _attr_now(catalog: Catalog, change: AttrChange) -> Any:
    return mark_of(catalog.attrs[catalog.number_of(change.id)], change.name)


def _spans_now(catalog: Catalog, change: LabelChange) -> Spans:
    number = catalog.number_of(change.id)
    if catalog.store.seq_lengths[number] != change.length:
        raise UsageError(
            f"Episode {number} was trimmed meanwhile. Discard this, and label it again."
        )
    if not change.after:
        raise UsageError("a label needs some steps.")
    first, end = change.after[0][0], change.after[-1][1]
    spans = band(catalog.store, number, change.field)
    return [(max(a, first), min(b, end), value) for a, b, value in spans if a < end and b > first]


def _joined(spans: Spans) -> Spans:
    """The spans, with neighbours of one value joined."""
    runs = [[*run] for _, run in groupby(spans, key=lambda span: span[2])]
    return [(run[0][0], run[-1][1], run[0][2]) for run in runs]
