"""Writing a store an episode or a step at a time."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from epistore.core.episode import Episode, ValidEpisode, checked_fps, validate
from epistore.core.errors import EpisodeError, StoreError, UsageError, counted
from epistore.core.fields import Field
from epistore.core.progress import log_note
from epistore.format.record import PartEntry, to_fields
from epistore.format.widening import check_joinable, joined, labels_beyond, with_blanks
from epistore.writing.assembly import Assembly
from epistore.writing.autoreset import ResetSteps
from epistore.writing.background import WriterThreads
from epistore.writing.encoding import Encoder
from epistore.writing.joining import Joiner
from epistore.writing.pipeline import EpisodePipeline
from epistore.writing.recording import KnownFields, Recording
from epistore.writing.transaction import Transaction
from epistore.writing.vector import VectorRecording


class Writer:
    """A context manager that writes episodes to a store, whole or one step at a time.

    Leaving the `with` block commits. Leaving it by an exception keeps what was committed before,
    and logs how many episodes were lost. Threads may share a Writer: their calls take turns.

    Args:
        path: The store's folder.
        codec: How frames are stored, as in `ingest`.
        append: Add to the store if it exists. By default an existing store is refused.
        fps: The steps a second, for the attrs of each episode that has none.
        names: By field, what its dimensions are called.
        join: Join the small parts that `commit` makes, as those of `episode` and `vector` always
            are. Use it if you commit often.
        ragged: The recorded fields whose shape varies from step to step.

    Examples:
        >>> with epistore.Writer("mine.zarr", fps=30) as writer:
        ...     writer.add({"observations": np.ones((50, 4)), "actions": np.zeros((50, 2))})
        >>> epistore.open("mine.zarr").seq_lengths.tolist()
        [50]
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        codec: str = "auto",
        append: bool = False,
        *,
        fps: float | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
        join: bool = False,
        ragged: Iterable[str] = (),
    ) -> None:
        self._turn = threading.RLock()
        self._note = cache(log_note)  # each once
        self._encoder = Encoder(codec, self._note)
        self._attrs = {} if fps is None else {"fps": checked_fps(fps)}
        self._names = dict(names or {})
        self._joins_added = join
        self._transaction = Transaction(Path(path), create=True)
        try:
            self._transaction.require_idle()
            if not (append or self._transaction.is_blank):
                raise StoreError(
                    f"{path}: the store exists. Pass append=True to add to it, or choose "
                    "another path."
                )
            self._transaction.prepare()
        except BaseException:
            self._transaction.close()
            raise
        record = self._transaction.record
        fields = to_fields(record.fields) if record.parts else {}
        root, owner = self._transaction.root, self._transaction.owner
        self._pipeline = EpisodePipeline(root, owner, codec, fields, self._note)
        self._joiner = Joiner(self._transaction)
        self._uncommitted = 0
        self._recordings: list[Recording | VectorRecording] = []
        self._background = WriterThreads()
        varying = {ragged} if isinstance(ragged, str) else set(ragged)
        self._schema = KnownFields(lambda: self._pipeline.fields, self._names, varying)

    def add(
        self,
        episode: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        final: Mapping[str, Any] | None = None,
    ) -> None:
        """Add one whole episode. One that is refused leaves the writer as it was.

        Args:
            episode: A dict of fields with one row per step, or an `Episode`. The key "masks" marks
                the valid steps.
            attrs: JSON values about the whole episode. NumPy values become lists and numbers.
            final: By field, the observation after the last action.

        Examples:
            >>> with epistore.Writer("mine.zarr") as writer:
            ...     writer.add({"observations": [0.0, 1.0]}, final={"observations": 2.0})
            >>> float(epistore.open("mine.zarr").final(0)["observations"])
            2.0
        """
        names = self._names
        if isinstance(episode, Episode):
            attrs = episode.attrs if attrs is None else attrs
            final = episode.final if final is None else final
            names = episode.names | names
        if self._attrs:
            attrs = {**self._attrs, **(attrs or {})}
        with self._in_turn():
            self._check_open()
            try:
                valid = validate(episode, attrs, final, names)
            except EpisodeError as error:
                raise self._about_the_next_episode(error) from error
            self._add(valid)

    def episode(self, attrs: Mapping[str, Any] | None = None) -> Recording:
        """Record an episode step by step, in a `with` block whose end commits it.

        An exception in the block, Ctrl-C included, keeps the steps so far and sets
        `attrs["incomplete"]`. The block gets an object with these members:

        - `add(step)` copies one step, a dict with one value per field.
        - `discard()` ends the episode and stores nothing of it.
        - `attrs` is the episode's attrs, and `final` the observations after its last action. Both
          are dicts that you may change or replace until the block ends.

        Args:
            attrs: The attrs that the episode starts with.

        Examples:
            >>> with epistore.Writer("mine.zarr") as writer, writer.episode() as episode:
            ...     for step in range(3):
            ...         episode.add({"observations": np.ones(4), "actions": np.zeros(2)})
            ...     episode.attrs["success"] = True
            >>> epistore.open("mine.zarr").select(success=True).seq_lengths.tolist()
            [3]
        """
        with self._in_turn():
            part = Assembly(self._transaction.root, self._transaction.owner)
            commit = self._commit_recorded
            recording = Recording(part, self._encoder, self._background, self._schema, commit)
            recording.attrs = {**self._attrs, **(attrs or {})}
            self._remember(recording)
        return recording

    def vector(
        self,
        environments: int,
        attrs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        *,
        autoreset: object = None,
    ) -> VectorRecording:
        """Record environments that step together, in a `with` block.

        Finished episodes are committed every few seconds. Those that are open when the block ends
        are kept, with `attrs["incomplete"]` set. The block gets an object with these members:

        - `add(step, done=None, final=None)` copies one step of every environment, so each value has
          a first axis of environments. `done` flags those whose episode ends with this step, and
          `final` has, by field, what they saw after it.
        - `attrs` is a list of dicts that you may change. An episode of environment i gets what
          `attrs[i]` holds when it ends.

        Args:
            environments: How many there are.
            attrs: One dict for all environments, or a list with one for each.
            autoreset: What the call after an episode's end is: "same_step" for a step of the next
                episode, "next_step" for only a reset, or Gymnasium's `AutoresetMode`. By default
                the rewards and final observations tell, and where they cannot, `add` asks for it.

        Examples:
            >>> with epistore.Writer("mine.zarr") as writer:
            ...     with writer.vector(2, autoreset="same_step") as environments:
            ...         for step in range(4):
            ...             done = [step == 2, step == 3]
            ...             environments.add({"observations": np.ones((2, 4))}, done)
            >>> epistore.open("mine.zarr").seq_lengths.tolist()
            [3, 4, 1]
        """
        if not isinstance(environments, Integral) or environments < 1:
            raise UsageError(f"vector takes the number of environments, not {environments!r}.")
        each = [attrs or {}] * environments if not isinstance(attrs, Sequence) else attrs
        if len(each) != environments:
            raise UsageError(f"attrs has {len(each)} dicts for {environments} environments.")
        recording = VectorRecording(
            [{**self._attrs, **own} for own in each],
            ResetSteps(environments, autoreset),
            self._schema,
            self._add,
            partial(self._commit, joins=True),
        )
        with self._in_turn():
            self._remember(recording)
        return recording

    def commit(self) -> None:
        """Make all episodes added so far durable, and visible to whoever opens the store next.

        Examples:
            >>> with epistore.Writer("demos.zarr", append=True) as writer:
            ...     writer.add(store.read(0))
            ...     writer.commit()
            ...     print(len(epistore.open("demos.zarr")))
            61
        """
        self._commit()

    def close(self) -> None:
        """Commit, and let other writers in. Leaving the `with` block does this.

        Examples:
            >>> writer = epistore.Writer("mine.zarr")
            >>> writer.add({"actions": np.zeros((50, 2))})
            >>> writer.close()
            >>> len(epistore.open("mine.zarr"))
            1
        """
        if self._transaction.is_open:
            try:
                self._end_recordings()
                self._commit(is_last=True)
            finally:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        elif self._transaction.is_open:
            try:
                self._end_recordings()
            finally:
                self._release()

    def _add(self, episode: ValidEpisode) -> None:
        with self._in_turn():
            self._check_open()
            try:
                self._pipeline.add(episode)
            except EpisodeError as error:
                raise self._about_the_next_episode(error) from error
            self._uncommitted += 1

    def _remember(self, recording: Recording | VectorRecording) -> None:
        self._recordings = [*(r for r in self._recordings if not r.has_ended), recording]

    def _commit(
        self, recorded: tuple[PartEntry, ...] = (), is_last: bool = False, joins: bool = False
    ) -> None:
        with self._in_turn():
            self._check_open()
            try:
                record = self._transaction.record
                added = self._pipeline.parts.finish()
                parts = self._joiner.marked(added) if joins or self._joins_added else added
                parts += self._joiner.marked(recorded)
                if parts or not record.complete:
                    record = joined(record, self._pipeline.fields, parts)
                    self._transaction.commit(replace(record, complete=True, pending=None))
                self._uncommitted = 0
                self._joiner.after_commit(is_last)
            except BaseException:
                self._release()  # a later commit would silently lack this one's episodes
                raise

    def _commit_recorded(self, part: PartEntry, fields: dict[str, Field]) -> None:
        with self._in_turn():
            try:  # another episode may have become the first while this one was recorded
                check_joinable(fields, self._pipeline.fields)
            except EpisodeError as error:
                raise self._about_the_next_episode(error) from error
            self._pipeline.take_names(fields)
            self._pipeline.widen(fields)
            self._commit(with_blanks([part], labels_beyond(self._pipeline.fields, fields)))

    def _about_the_next_episode(self, error: EpisodeError) -> EpisodeError:
        number = sum(part.episodes for part in self._transaction.record.parts) + self._uncommitted
        return EpisodeError(f"{self._transaction.root}, episode {number}: {error}")

    def _end_recordings(self) -> None:
        """Those whose blocks have not ended, as on other threads, keep their steps so far."""
        for recording in self._recordings:
            recording.__exit__(InterruptedError)

    def _release(self) -> None:
        if self._transaction.is_open:
            with self._turn:
                self._pipeline.parts.abandon()
                self._transaction.close()
            self._background.stop()
            if self._uncommitted:
                log_note(
                    f"{self._transaction.root}: the Writer ended with an error, and lost "
                    f"{counted(self._uncommitted, 'uncommitted episode')}. commit() keeps what "
                    "was added before it."
                )

    def _in_turn(self) -> AbstractContextManager[object]:
        self._check_open()  # before waiting too: a forked child may have inherited a held lock
        return self._turn

    def _check_open(self) -> None:
        if not self._transaction.is_open:
            raise UsageError(
                f"{self._transaction.root}: this Writer is closed, or belongs to another process. "
                "Open a new one with append=True."
            )
