"""Decoding the video that an ingest keeps, so that damage is found now and not in training."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from epistore.core.clips import Clip, ClipError
from epistore.core.episode import ValidEpisode
from epistore.core.errors import SourceError
from epistore.core.fields import Field
from epistore.core.rows import Array, Encoded, Rows
from epistore.core.video import EncodedVideo, check

# A job is whole groups of frames, and at least so many steps that handing it over costs little.
_JOB_STEPS = 32
# Enough that the threads stay busy while the next file is opened. Each holds a clip in memory.
_WAITING_JOBS_PER_THREAD = 8


class VideoCheck:
    """Threads decode each clip while it is written. Call `wait` before the parts count as good.

    With `waits_for_each`, an episode fails while it is written and can thus be left out.
    Otherwise it may fail during a later one, which keeps the threads busy in between.
    """

    def __init__(self, threads: int, waits_for_each: bool) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="epistore-check")
        self._jobs: deque[Future[None]] = deque()
        self._most_jobs = threads * _WAITING_JOBS_PER_THREAD
        self._waits_for_each = waits_for_each

    def watch(self, episode: ValidEpisode, place: str) -> ValidEpisode:
        """The episode, with video that is checked if it is taken as clips."""

        def watched(name: str, rows: Rows) -> Rows:
            if not isinstance(rows, EncodedVideo):
                return rows
            return _CheckedVideo(rows, lambda clips: self._checked(clips, rows, f"{place}, {name}"))

        rows = {name: watched(name, each) for name, each in episode.rows.items()}
        final = {name: watched(f"final/{name}", each) for name, each in episode.final.items()}
        return dataclasses.replace(episode, rows=rows, final=final)

    def wait(self, leaving: int = 0) -> None:
        while len(self._jobs) > leaving:
            self._jobs.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _checked(self, clips: Iterator[Clip], video: EncodedVideo, place: str) -> Iterator[Clip]:
        if self._waits_for_each:
            self._jobs.clear()  # any that are left belong to an episode that failed
        first, field = 0, video.field
        for clip in clips:
            for steps in _stretches(clip):
                self.wait(leaving=self._most_jobs)
                job = self._pool.submit(_check, clip, steps, field, first, place, video.origin)
                self._jobs.append(job)
            yield clip
            first += len(clip)
        if self._waits_for_each:
            self.wait()


def _stretches(clip: Clip) -> Iterator[range]:
    """All steps, cut only where decoding starts afresh."""
    start = 0
    for step in clip.group_starts():
        if step - start >= _JOB_STEPS:
            yield range(start, step)
            start = step
    yield range(start, len(clip))


def _check(clip: Clip, steps: range, field: Field, first: int, place: str, origin: str) -> None:
    try:
        check(clip, steps, field)
    except ClipError as error:
        raise SourceError(
            f"{place}: the video{origin and ' '}{origin} is corrupt: step {first + error.step} "
            f"does not decode ({error}). Fetch it again, or leave the episode out with --skip-bad."
        ) from error


class _CheckedVideo(EncodedVideo):
    def __init__(
        self, video: EncodedVideo, checked: Callable[[Iterator[Clip]], Iterator[Clip]]
    ) -> None:
        self._video, self._checked = video, checked

    def __len__(self) -> int:
        return len(self._video)

    @property
    def field(self) -> Field:
        return self._video.field

    @property
    def crf(self) -> int | None:
        return self._video.crf

    def clips(self) -> Iterator[Clip] | None:
        clips = self._video.clips()
        self.obstacle = self._video.obstacle
        return None if clips is None else self._checked(clips)

    def frames(self) -> Iterator[Array]:
        return self._video.frames()

    def between(self, start: int, stop: int) -> Encoded:
        return self._video.between(start, stop)
