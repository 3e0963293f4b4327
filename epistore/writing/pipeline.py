"""The way of a valid episode into parts, which the Writer and every task of an ingest share."""

from collections.abc import Callable
from pathlib import Path

from epistore.core.episode import ValidEpisode
from epistore.core.errors import EpisodeError
from epistore.core.fields import Field, check_same_fields, notes_on_names
from epistore.writing.encoding import Encoder
from epistore.writing.parts import PartSequence


class OtherFieldsError(EpisodeError):
    """An episode whose fields are not those of the episodes before it."""


class Pipeline:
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
            check_same_fields(episode.fields, self.fields or episode.fields)
        except EpisodeError as error:
            raise OtherFieldsError(str(error)) from None
        if not self.episodes:
            self._encoder.note_if_unused(episode.fields)
        self.parts.add(self._encoder.encode(episode))
        for line in notes_on_names(episode.fields, self.fields):
            self._note(line)
        self.fields = self.fields or episode.fields
        self.episodes += 1
