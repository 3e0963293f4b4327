"""An export as a whole: what goes in, which thread writes it, and when the folder appears."""

import os
import secrets
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from epistore.core.errors import StoreError, UsageError, counted, some_of
from epistore.core.fields import MASKS
from epistore.core.progress import Listener, Progress
from epistore.format import disk
from epistore.integrations.lerobot.export.episodes import RunWriter, WrittenRun
from epistore.integrations.lerobot.export.language import declare_language
from epistore.integrations.lerobot.export.meta import DATA_FILE_MB, VIDEO_FILE_MB, MetaWriter
from epistore.integrations.lerobot.export.scores import move_scores
from epistore.integrations.lerobot.export.tables import image_format
from epistore.integrations.lerobot.features import BOOKKEEPING
from epistore.integrations.lerobot.steps import ServedSteps
from epistore.reading.episodes import StoredEpisodes
from epistore.reading.selection import REJECTED

_MAX_RUN_EPISODES = 1000
_RUNS_PER_WORKER = 4
# About what LeRobot's encoding makes of real cameras. It only sizes the files.
_AV1_RATIO = 100


def export_lerobot(
    episodes: StoredEpisodes,
    target: Path,
    version: str,
    fps: float | None,
    videos: bool,
    workers: int,
    repo_id: str | None,
    listener: Listener,
) -> None:
    _check_target(target, episodes)
    steps = ServedSteps(episodes, fps, for_files=True)
    _choose_features(steps, videos, listener.note)
    encoded: Counter[str] = Counter()
    with _draft_of(target, listener.note) as root:
        if version == "3.0":  # the readers of v2.1 know neither, and get them as plain columns
            declare_language(steps)
            move_scores(root, steps, repo_id, listener.note)
        meta = MetaWriter(root, steps, version, listener.note)
        with _ExportThreads(root, steps, version, workers, listener.progress) as pool:
            for number, run, written in pool.write(_runs(steps, workers)):
                meta.add(number, run, written)
                encoded += written.encoded
        meta.finish()
    for key, count in encoded.items():
        listener.note(
            f"{key} is encoded as video in {counted(count, 'step')} of {len(steps):,}, "
            "which loses detail. --no-videos keeps every pixel"
        )
    listener.headline(
        f"Exported {counted(len(episodes), 'episode')} and {counted(len(steps), 'step')} "
        f"to {target} as LeRobot v{version}."
    )


def _check_target(target: Path, episodes: StoredEpisodes) -> None:
    is_empty = target.is_dir() and not target.is_mount() and not any(target.iterdir())
    if target.exists() and not is_empty:
        raise UsageError(
            f"{target}: this exists, and an export overwrites nothing. Name a new folder."
        )
    if target.is_relative_to(episodes.snapshot.root):
        raise UsageError(f"{target}: this lies inside the store. Name another folder.")


def _choose_features(steps: ServedSteps, videos: bool, note: Callable[[str], None]) -> None:
    """Drop the cameras that no image file holds, and say all that LeRobot has no place for."""
    stored, left_out = steps.episodes, list(steps.left_out)
    for key, feature in list(steps.features.items()):
        if feature.is_camera and not image_format(feature.field):
            left_out.append(str(steps.features.pop(key).name))
        elif feature.is_camera and not videos:
            steps.features[key] = feature._replace(dtype="image")
        elif feature.name == MASKS:
            note(f"LeRobot has no masks, so it will train on masked steps too; {key} marks them")
        elif feature.name in BOOKKEEPING and feature.name != key:
            note(f"LeRobot needs its own {feature.name}, so the store's is written as {key}")
    for name in left_out:
        note(f"{name} is left out: LeRobot has no type for {stored.fields[name]}")
    if "" in steps.tables["task"].texts.values():
        note("some episodes have no attrs['task'], so their task is an empty text")
    if rejected := sum(bool(attrs.get(REJECTED)) for attrs in stored.all_attrs()):
        note(
            f"LeRobot will train on {counted(rejected, 'rejected episode')} too. To leave the "
            "rejected out, give --drop-rejected, or export select(rejected=False)"
        )
    if finals := [name for name in stored.fields if stored.has_final(name).any()]:
        note(f"the observations after each episode's last action are left out: {some_of(finals)}")


def _runs(steps: ServedSteps, workers: int) -> Iterator[range]:
    """Consecutive episodes that make files of at most about LeRobot's sizes."""
    table_bytes, video_bytes = 0, 1.0
    for name, field, dtype in steps.features.values():
        if name and dtype == "video":
            stored = steps.episodes.values(name).cost().stored_bytes
            is_video = stored < field.step_bytes / 20
            video_bytes = max(video_bytes, stored if is_video else field.step_bytes / _AV1_RATIO)
        else:
            table_bytes += field.step_bytes
    most = min(
        DATA_FILE_MB * 1e6 / table_bytes,
        VIDEO_FILE_MB * 1e6 / video_bytes,
        len(steps) / (_RUNS_PER_WORKER * workers if workers > 1 else 1),
    )
    first, count = 0, len(steps.episodes)
    while first < count:
        fitting = int(steps.bounds.searchsorted(steps.bounds[first] + most, side="right")) - 1
        stop = min(max(fitting, first + 1), first + _MAX_RUN_EPISODES)
        yield range(first, stop)
        first = stop


class _ExportThreads(ThreadPoolExecutor):
    """Writes runs of episodes.

    Threads will do, since codecs and Parquet work without the interpreter's lock.
    """

    def __init__(
        self, root: Path, steps: ServedSteps, version: str, workers: int, progress: Progress
    ) -> None:
        super().__init__(workers, thread_name_prefix="epistore-export")
        self._new_writer = partial(RunWriter, root, steps, version)
        self._ahead, self._total, self._progress = 2 * workers, len(steps), progress
        self._steps_done = self._episodes_done = 0
        self._lock = threading.Lock()
        self._is_stopped = False

    def write(self, runs: Iterator[range]) -> Iterator[tuple[int, range, WrittenRun]]:
        """Write the runs and yield them in order, never far ahead of the caller."""
        pending: deque[Future[tuple[int, range, WrittenRun]]] = deque()
        for number, run in enumerate(runs):
            pending.append(self.submit(self._write_run, number, run))
            if len(pending) > self._ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def __exit__(self, *_: object) -> None:
        """After a failure or Ctrl-C, each thread ends with the episode that it is at."""
        self._is_stopped = True
        self.shutdown(cancel_futures=True)

    def _write_run(self, number: int, run: range) -> tuple[int, range, WrittenRun]:
        return number, run, self._new_writer().write(number, run, self._report)

    def _report(self, steps: int) -> None:
        if self._is_stopped:
            raise CancelledError
        with self._lock:
            self._steps_done += steps
            self._episodes_done += 1
            self._progress(self._steps_done / self._total, self._episodes_done)


@contextmanager
def _draft_of(target: Path, note: Callable[[str], None]) -> Iterator[Path]:
    """A folder that takes the target's name once the block has filled it."""
    prefix = f"{target.name}.unfinished-"
    disk.make_folder(target.parent)
    for other in target.parent.iterdir():
        if other.name.startswith(prefix):
            note(f"{other} belongs to another export. If that was killed, delete the folder")
    draft = target.with_name(prefix + secrets.token_hex(4))
    try:
        disk.make_folder(draft)
        yield draft
        disk.sync_tree(draft)
        os.rename(draft, target)  # this fails if anything but an empty folder is there by now
        disk.sync(target.parent)
    except OSError as error:
        raise StoreError(
            f"{target}: cannot be written ({error.strerror or error}). Check the disk and your "
            "rights, and run it again."
        ) from error
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{target}: LeRobot's files hold only UTF-8, and the store has the text "
            f"{error.object!r}. Mend it, or leave its episode out."
        ) from error
    finally:
        disk.remove(draft)
