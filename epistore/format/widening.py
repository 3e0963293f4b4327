"""Fields that only some episodes have: labels, and a task that changes within an episode.

An episode without one is as if its steps there were empty or zero. So labelling a store does not
stop anyone from appending to it, or from merging it with another.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from epistore.core.fields import TASKS, TEXT, Field, check_names, check_same_fields, named_like
from epistore.format.record import PartEntry, Record, to_entries, to_fields


def labels_beyond(fields: Mapping[str, Field], others: Mapping[str, Field]) -> dict[str, Field]:
    """The fields of labels or tasks that are in `fields` and not in `others`."""
    return {
        name: field
        for name, field in fields.items()
        if name not in others and (field.origin == "label" or (name in TASKS and field == TEXT))
    }


def check_joinable(found: Mapping[str, Field], expected: Mapping[str, Field]) -> None:
    """Refuse fields that cannot follow the `expected` ones, if there are any, in one store."""
    if expected and found.keys() != expected.keys():
        missing, new = labels_beyond(expected, found), labels_beyond(found, expected)
        found, expected = {**found, **missing}, {**expected, **new}
        check_names(expected)
    check_same_fields(found, expected or found)


def with_blanks(parts: Iterable[PartEntry], names: Iterable[str]) -> tuple[PartEntry, ...]:
    names = tuple(names)
    return tuple(replace(p, blank=p.blank + names) for p in parts) if names else tuple(parts)


def joined(record: Record, fields: Mapping[str, Field], parts: Iterable[PartEntry]) -> Record:
    """The record followed by these parts, which have these fields. They must be joinable."""
    if not record.parts:
        return replace(record, fields=to_entries(fields) or record.fields, parts=tuple(parts))
    known = to_fields(record.fields)
    new = labels_beyond(fields, known)
    parts = with_blanks(record.parts, new) + with_blanks(parts, labels_beyond(known, fields))
    return replace(record, fields=to_entries(named_like(known, fields) | new), parts=parts)
