"""Correcting a store. Each part that changes is made anew, from links to what stays."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace

from epistore.core.episode import checked_fps, validate
from epistore.core.errors import EpisodeError, UnknownFieldError, UsageError, suggest
from epistore.core.fields import TEXT, Field, in_group
from epistore.core.indices import as_positions, select_fields
from epistore.core.progress import Progress, unreported
from epistore.core.rows import LazyRows
from epistore.format.codecs import RAW
from epistore.format.part import ATTRS, EncodedRows, Part
from epistore.format.record import PartEntry, new_name, to_entries, to_fields
from epistore.upkeep.trim import trimmed_part
from epistore.writing.assembly import Assembly
from epistore.writing.transaction import Transaction


@dataclass(frozen=True)
class Edit:
    """The arguments of `epistore.edit`."""

    attrs: Mapping[int, Mapping[str, Any]]
    trim: Mapping[int, slice]
    rename: Mapping[str, str]
    drop_fields: str | Iterable[str]
    fps: float | None
    names: Mapping[str, Sequence[str] | None]


def edit_store(root: Path, edit: Edit, progress: Progress = unreported) -> None:
    for argument in ("attrs", "trim", "rename", "names"):
        if not isinstance(getattr(edit, argument), Mapping):
            raise UsageError(f"{argument} takes a dict, not {getattr(edit, argument)!r}.")
    with Transaction(root, create=False) as transaction:
        record = transaction.require_whole()
        if not record.parts:
            raise UsageError(f"{root}: the store has no episodes, so there is nothing to edit.")
        before = to_fields(record.fields)
        parts = [Part(transaction.root, entry, before) for entry in record.parts]
        new_names = _new_names(before, edit)
        fields = _checked({new: before[old] for old, new in new_names.items()}, edit.names)
        lengths = np.concatenate([np.diff(part.bounds) for part in parts])
        attrs = _by_episode(edit.attrs, len(lengths))
        for episode, values in attrs.items():
            if not isinstance(values, Mapping):
                raise UsageError(f"the attrs of episode {episode} take a dict, not {values!r}.")
        for_all = {} if edit.fps is None else {"fps": checked_fps(edit.fps)}
        trims = {
            episode: steps
            for episode, given in _by_episode(edit.trim, len(lengths)).items()
            if len(steps := _kept_steps(episode, given, lengths[episode])) < lengths[episode]
        }
        entries: list[PartEntry] = []
        first = 0
        for part in parts:
            numbers = range(first, first + part.entry.episodes)
            changes = {n - first: {**for_all, **attrs.get(n, {})} for n in numbers if n in attrs}
            texts = _edited_attrs(part, for_all, changes) if for_all or changes else None
            cuts = {n - first: trims[n] for n in numbers if n in trims}
            entries += _edited_part(transaction, part, new_names, texts, cuts)
            first = numbers.stop
            progress(first / len(lengths), first)
        edited = replace(record, fields=to_entries(fields), parts=tuple(entries))
        if edited != record:
            transaction.commit(replace(edited, lineage=new_name()))


def _edited_part(
    transaction: Transaction,
    part: Part,
    names: dict[str, str],
    attrs: list[bytes] | None,
    cuts: dict[int, range],
) -> tuple[PartEntry, ...]:
    if cuts:
        return trimmed_part(transaction, part, names, attrs, cuts)
    if attrs is None and names == {name: name for name in part.fields}:
        return (part.entry,)
    assembly = Assembly(transaction.root, transaction.owner)
    if attrs is not None:
        episodes = (EncodedRows(TEXT, RAW, [text]) for text in attrs)
        assembly.write(ATTRS, episodes, lambda: part.entry.episodes)
    return (assembly.finish_in_place_of(part, names),)


def _new_names(fields: Mapping[str, Field], edit: Edit) -> dict[str, str]:
    """For each field that is kept, its name afterwards. A group is renamed with all its fields."""
    dropped = select_fields(edit.drop_fields, fields)
    kept = [name for name in fields if name not in dropped]
    if not kept:
        raise UsageError("that would drop every field. Delete the store instead.")
    for old, new in edit.rename.items():
        if not any(in_group(name, str(old)) for name in kept):
            raise UnknownFieldError(f"rename {old!r} matches no kept field. {suggest(old, kept)}")
        if not isinstance(new, str):
            raise UsageError(f"rename takes a new name for {old!r}, not {new!r}.")

    def renamed(name: str) -> str:
        old = max((old for old in edit.rename if in_group(name, old)), key=len, default=None)
        if old is None and name.startswith("next/"):  # it follows the field that it is the next of
            return f"next/{renamed(name.removeprefix('next/'))}"
        return name if old is None else edit.rename[old] + name.removeprefix(old)

    names = {name: renamed(name) for name in kept}
    for twice in (new for new in names.values() if list(names.values()).count(new) > 1):
        raise UsageError(f"rename gives two fields the name {twice!r}. Choose another.")
    return names


def _checked(
    fields: dict[str, Field], names: Mapping[str, Sequence[str] | None]
) -> dict[str, Field]:
    """The fields with these names of dimensions, held to the rules for any episode's fields."""
    for unknown in names.keys() - fields.keys():
        raise UnknownFieldError(f"there is no field {unknown!r}. {suggest(str(unknown), fields)}")
    if "masks" in fields:
        raise UsageError("the field name 'masks' is reserved. Call it 'extra/masks'.")
    labels = {name: field.names for name, field in fields.items()} | dict(names)
    rows = {name: LazyRows(1, Field(f.dtype, f.shape, f.kind), list) for name, f in fields.items()}
    return validate(rows, names={k: v for k, v in labels.items() if v is not None}).fields


def _by_episode(given: Mapping[int, Any], episodes: int) -> dict[int, Any]:
    numbers = as_positions(list(given), episodes, "episode").tolist()
    if len(set(numbers)) < len(numbers):
        raise UsageError(f"the episodes {list(given)} name one twice.")
    return dict(zip(numbers, given.values(), strict=True))


def _kept_steps(episode: int, given: slice, length: int) -> range:
    def refuse(cause: str) -> NoReturn:
        raise UsageError(f"the trim {given!r} of episode {episode} {cause}")

    try:
        steps = range(length)[given]
    except (TypeError, ValueError, IndexError):
        steps = None
    if not isinstance(steps, range) or steps.step != 1:
        refuse("is not a run of steps to keep, such as slice(15, None).")
    if not steps:
        refuse(f"keeps none of its {length} steps. To leave it out, use `epistore compact --drop`.")
    return steps


def _edited_attrs(
    part: Part, for_all: dict[str, Any], changes: dict[int, dict[str, Any]]
) -> list[bytes] | None:
    """The stored attrs of all of a part's episodes, or None if they are as before."""
    part.check_values(ATTRS)  # written anew, damaged ones would get a checksum that fits
    before = [text.encode() for text in part.column(ATTRS).read()]
    after = list(before)
    for number in range(len(before)) if for_all else changes:
        values = json.loads(before[number]) | changes.get(number, for_all)
        try:
            after[number] = validate({"x": [0]}, values).attrs_json.encode()
        except EpisodeError as error:
            raise UsageError(str(error)) from error
    return None if after == before else after
