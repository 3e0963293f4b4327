"""Correcting and labelling a store, in one commit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import msgspec

from epistore.core.episode import checked_fps, validate
from epistore.core.errors import EpisodeError, UnknownFieldError, UsageError, some_of, suggest
from epistore.core.fields import Field
from epistore.core.indices import select_fields
from epistore.core.lerobot_keys import renamed_attrs
from epistore.core.progress import Progress, unreported
from epistore.core.renaming import new_names
from epistore.core.rows import LazyRows
from epistore.format.record import PartEntry, Record, to_entries, to_fields
from epistore.format.widening import joined
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.selection import named
from epistore.reading.snapshot import Snapshot
from epistore.upkeep.amending import amended, attr_changes
from epistore.upkeep.labels import checked_labels, label_changes, new_fields
from epistore.upkeep.revision import Revision
from epistore.upkeep.texts import EpisodeEdits, add_implied_edits
from epistore.upkeep.trim import trimmed_part
from epistore.writing.assembly import Assembly


@dataclass(frozen=True)
class Edit:
    """The arguments of `epistore.edit`."""

    attrs: Mapping[Any, Mapping[str, Any]]
    labels: Mapping[Any, Any]
    trim: Mapping[Any, slice]
    rename: Mapping[str, str]
    drop_fields: str | Iterable[str]
    fps: float | None
    names: Mapping[str, Sequence[str] | None]


def edit_store(revision: Revision, edit: Edit, progress: Progress = unreported) -> Snapshot:
    """Attrs and labels are set first, so labels count steps and name fields as they were."""
    for argument in ("attrs", "labels", "trim", "rename", "names"):
        if not isinstance(getattr(edit, argument), Mapping):
            raise UsageError(f"{argument} takes a dict, not {getattr(edit, argument)!r}.")
    before = revision.before
    if not before.parts:
        raise UsageError(f"{before.root}: the store has no episodes, so there is nothing to edit.")
    episodes = StoredEpisodes(before)
    edits = _episode_edits(episodes, edit)
    dropped = select_fields(edit.drop_fields, before.fields)
    add_implied_edits(episodes, edits, [*dropped, *edit.rename])

    record = joined(before.record, new_fields(edits.labels, before.fields), ())
    labelled = to_fields(record.fields)
    if not (kept := [name for name in labelled if name not in dropped]):
        raise UsageError("that would drop every field. Delete the store instead.")
    names = new_names(kept, edit.rename, UnknownFieldError)
    fields = _checked({new: labelled[old] for old, new in names.items()}, edit.names)
    if dropped or edit.rename:
        for number, attrs in enumerate(episodes.all_attrs()):
            if renamed := renamed_attrs(attrs | edits.attrs.get(number, {}), names):
                edits.attrs[number] |= renamed
    try:
        changes = {**attr_changes(edits.attrs), **label_changes(edits.labels, labelled)}
    except EpisodeError as error:
        raise UsageError(str(error)) from error
    record = amended(before if labelled == before.fields else revision.snapshot(record), changes)
    if edits.trims or names != {name: name for name in labelled}:
        parts = _rewritten_parts(revision, record, names, edits.trims, progress)
        record = msgspec.structs.replace(record, parts=parts)
    return revision.finish(msgspec.structs.replace(record, fields=to_entries(fields)))


def _episode_edits(episodes: StoredEpisodes, edit: Edit) -> EpisodeEdits:
    lengths = episodes.lengths
    attrs: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    if edit.fps is not None:
        fps = checked_fps(edit.fps)
        attrs.update((episode, {"fps": fps}) for episode in range(len(lengths)))
    for episode, values in _by_episode(edit.attrs, episodes).items():
        if not isinstance(values, Mapping):
            raise UsageError(f"the attrs of episode {episode} take a dict, not {values!r}.")
        attrs[episode] |= values
    trims = {
        episode: steps
        for episode, given in _by_episode(edit.trim, episodes).items()
        if len(steps := _kept_steps(episode, given, lengths[episode])) < lengths[episode]
    }
    return EpisodeEdits(attrs, checked_labels(_by_episode(edit.labels, episodes), lengths), trims)


def _rewritten_parts(
    revision: Revision,
    record: Record,
    names: dict[str, str],
    trims: Mapping[int, range],
    progress: Progress,
) -> tuple[PartEntry, ...]:
    snapshot = revision.snapshot(record)
    cuts: defaultdict[int, dict[int, range]] = defaultdict(dict)
    for episode, steps in trims.items():
        number = int(snapshot.part_of[episode])
        cuts[number][episode - int(snapshot.first_episodes[number])] = steps
    entries: list[PartEntry] = []
    for number, part in enumerate(snapshot.parts):
        if number in cuts:
            entries += trimmed_part(revision, part, names, cuts[number])
        elif names == {name: name for name in part.fields}:
            entries.append(part.entry)
        else:
            entries.append(Assembly(revision.root, revision.owner).finish_in_place_of(part, names))
        done = int(snapshot.first_episodes[number]) + part.entry.episodes
        progress(done / len(snapshot.lengths), done)
    return tuple(entries)


def _checked(
    fields: dict[str, Field], names: Mapping[str, Sequence[str] | None]
) -> dict[str, Field]:
    """The fields with these names of dimensions, held to the rules for any episode's fields."""
    for unknown in names.keys() - fields.keys():
        raise UnknownFieldError(f"there is no field {unknown!r}. {suggest(str(unknown), fields)}")
    if "masks" in fields:
        raise UsageError("the field name 'masks' is reserved. Call it 'extra/masks'.")
    wanted = {name: field.names for name, field in fields.items()} | dict(names)
    rows = {name: LazyRows(1, replace(field, names=None), list) for name, field in fields.items()}
    return validate(rows, names={k: v for k, v in wanted.items() if v is not None}).fields


def _by_episode(given: Mapping[Any, Any], episodes: StoredEpisodes) -> dict[int, Any]:
    numbers = named(episodes, list(given)).tolist()
    if len(set(numbers)) != len(given):
        raise UsageError(f"the episodes {some_of(given, 20)} name one twice.")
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
