"""Adding a field to a store: one new folder per part, and no other file is touched."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from epistore.core.episode import validate
from epistore.core.errors import EpisodeError, UsageError
from epistore.core.fields import Field, check_names, check_same_fields
from epistore.format.part import EncodedEpisode
from epistore.format.part_writer import PartWriter
from epistore.format.record import new_name, to_entries, to_fields
from epistore.writing.encoding import Encoder
from epistore.writing.transaction import Transaction


def write_field(
    transaction: Transaction, name: str, episodes: Iterator[tuple[int, Any]], encoder: Encoder
) -> None:
    """`episodes` yields each episode's length and its rows of the new field."""
    record = transaction.record
    fields = to_fields(record.fields)
    if name in fields or not record.parts:
        cause = f"already has the field {name!r}" if record.parts else "has no episodes"
        raise UsageError(f"{transaction.root}: the store {cause}. Choose another name or store.")
    check_names([*fields, name])
    encoder.note_if_unused([name])
    added: dict[str, Field] = {}
    entries, numbered = [], enumerate(episodes)
    for entry in record.parts:
        writer = PartWriter(transaction.root, transaction.owner)
        try:
            for index, (length, values) in islice(numbered, entry.episodes):
                try:
                    added = _add(writer, name, values, length, added, encoder)
                except EpisodeError as error:
                    raise EpisodeError(f"{name!r} of episode {index}: {error}") from error
            addition = writer.finish(is_addition=True)
            folders, format = (
                {**entry.added, name: addition.path},
                max(entry.format, addition.format),
            )
            entries.append(replace(entry, added=folders, format=format))
        except BaseException:
            writer.abandon()
            raise
    schema = to_entries(fields | added)
    transaction.commit(replace(record, lineage=new_name(), fields=schema, parts=tuple(entries)))


def _add(
    writer: PartWriter,
    name: str,
    values: Any,
    length: int,
    before: dict[str, Field],
    encoder: Encoder,
) -> dict[str, Field]:
    valid = validate({name: values})
    if valid.length != length or name not in valid.rows:
        raise EpisodeError(f"expected one array of {length} rows, not {valid.length} rows.")
    check_same_fields(valid.fields, before or valid.fields)
    episode = EncodedEpisode(length, 0, {name: encoder.encode_rows(name, valid.rows[name])})
    if not writer.accepts(episode):
        raise EpisodeError("JPEG files and other images are mixed. Return pixels instead.")
    writer.add(episode)
    return valid.fields
