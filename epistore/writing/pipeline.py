"""The way of a valid episode into parts, which the Writer and every task of an ingest share."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from epistore.core.episode import ValidEpisode
from epistore.core.errors import EpisodeError
from epistore.core.fields import Field, named_like, notes_on_names
from epistore.core.rows import blank_rows
from epistore.format.widening import check_joinable, labels_beyond
from epistore.writing.encoding import Encoder
from epistore.writing.parts import PartSequence


class OtherFieldsError(EpisodeError):
    """An episode whose fields are not those of the episodes before it."""


class EpisodePipeline:
    """Checks an episode against the earlier ones, encodes it and writes it to `parts`."""

    def __init__(
        self,
        root: Path,
        owner: str,
        codec: str,
        fields: dict[str, Field],
        note: Callable[[str], None],
    ) -> None:
        self.fields = fields
        """Empty until the store has an episode."""
        self.episodes = 0
        self.parts = PartSequence(root, owner)
        self._note = note
        self._encoder = Encoder(codec, note)

    def add(self, episode: ValidEpisode) -> None:
        try:
            check_joinable(episode.fields, self.fields)
        except EpisodeError as error:
            raise OtherFieldsError(str(error)) from None
        self.widen(episode.fields)
        if missing := labels_beyond(self.fields, episode.fields):
            rows = {name: blank_rows(field, episode.length) for name, field in missing.items()}
            episode = replace(episode, fields=episode.fields | missing, rows=episode.rows | rows)
        if not self.episodes:
            self._encoder.note_if_unused(episode.fields)
        self.parts.add(self._encoder.encode(episode))
        self.take_names(episode.fields)
        self.episodes += 1

    def take_names(self, fields: dict[str, Field]) -> None:
        """Keep the first episode's fields, and each field's first names of dimensions. An episode
        with other names, or with none, gets a note."""
        for line in notes_on_names(fields, self.fields):
            self._note(line)
        self.fields = named_like(self.fields or fields, fields)

    def widen(self, fields: dict[str, Field]) -> None:
        """Take in the labels among these fields that no episode has had so far."""
        if self.fields and (new := labels_beyond(fields, self.fields)):
            self.parts.add_blanks(new)
            self.fields = self.fields | new
