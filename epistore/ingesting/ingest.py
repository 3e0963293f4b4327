"""An ingest from plan to commit: new, resumed, appended or overwriting.

Each finished task is noted in the record's `pending` entry, and that is all that resuming needs.
The store's content changes in one last commit. A new store also lists its parts as they come,
which is safe because it opens only with `partial=True` until it is complete.
"""

import dataclasses
import hashlib
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from epistore.core.errors import SourceError, StoreError, UsageError, counted, some_of
from epistore.core.fields import notes_on_names
from epistore.core.progress import LISTENER, Progress, unreported
from epistore.format import nodes
from epistore.format.part import Part
from epistore.format.receipt import Receipt, read_receipt, write_receipt
from epistore.format.record import FieldEntry, PendingIngest, Record, TaskResult, to_fields
from epistore.format.widening import joined
from epistore.ingesting.estimate import check_room
from epistore.ingesting.executors import Executor
from epistore.ingesting.plan import IngestPlan, Source, make_plan
from epistore.ingesting.receipts import (
    check_same_meaning,
    differences,
    taken_files,
    with_failed,
    without_taken,
)
from epistore.ingesting.settings import KEEPS_VIDEO, Settings
from epistore.ingesting.store_source import check_target
from epistore.ingesting.summary import camera_summary
from epistore.ingesting.task import Results, Task, check_fits
from epistore.ingesting.video_choice import reason_in_store
from epistore.writing.transaction import Transaction

Mode = Literal["new", "append", "overwrite"]

# Rewriting the record after every task would take quadratic time. So commits are spaced to take
# a tenth of the ingest's time at most.
_WORK_PER_COMMIT = 10


def mode_of(append: bool, overwrite: bool) -> Mode:
    if append and overwrite:
        raise UsageError("append and overwrite exclude each other. Choose one.")
    return "append" if append else "overwrite" if overwrite else "new"


def run_ingest(
    source: Source,
    root: Path,
    settings: Settings,
    mode: Mode,
    executor: Executor,
    skip_bad: bool,
    progress: Progress = unreported,
    trust_video: bool = False,
) -> None:
    """The summary goes to the current `LISTENER`."""
    with (
        tempfile.TemporaryDirectory(prefix="epistore-") as scratch,
        Transaction(root, create=True) as transaction,
    ):
        root, record = transaction.root, transaction.record
        receipts = (read_receipt(root, name) for name in record.ingests if mode != "overwrite")
        earlier = [receipt for receipt in receipts if receipt.settings.get("format")]
        taken = taken_files(earlier if mode == "append" else [])
        plan = make_plan(source, settings, Path(scratch), skip_bad, taken)
        check_target([span.unit for span in plan.spans], root, mode == "overwrite")
        planning_notes = len(plan.notes)
        if mode == "append" and plan.is_repeatable:
            reason = plan.keeps_video or reason_in_store(plan.settings, record)
            plan = without_taken(dataclasses.replace(plan, keeps_video=reason), earlier)
            check_same_meaning(plan, earlier)
        elif mode == "append" and record.parts:
            plan.notes.append(
                "an iterable cannot be recognised again, so all of it was appended, also any "
                "episodes that the store already holds"
            )
        if record.complete and mode != "overwrite" and (mode == "new" or not plan.spans):
            if mode == "new":
                _require_done(transaction, plan, earlier)
            headline = f"Already done: {root} holds this source, so there is nothing to do."
            _say_summary([headline], plan.notes[planning_notes:])
            return
        ingest = _Ingest(transaction, plan, mode if record.complete else "new", mode == "overwrite")
        ingest.run(executor, skip_bad, trust_video, Path(scratch), progress)


def _require_done(transaction: Transaction, plan: IngestPlan, earlier: list[Receipt]) -> None:
    """Raise unless the store already holds exactly this ingest."""
    cause = "the store exists"
    if earlier and plan.is_repeatable:
        receipt = plan.receipt()
        if not all(differences(before, receipt) for before in earlier):
            return
        cause = f"the store holds another ingest ({differences(earlier[-1], receipt)})"
    raise StoreError(
        f"{transaction.root}: {cause}. Add to it with --append, replace it with --overwrite, "
        "or choose another path."
    )


class _Ingest:
    def __init__(
        self, transaction: Transaction, plan: IngestPlan, mode: Mode, may_restart: bool
    ) -> None:
        self._transaction = transaction
        self._plan = plan
        self._start = time.monotonic()
        self._mode = mode
        self._receipt = plan.receipt() if plan.is_repeatable else None
        self._resumed = self._can_resume(may_restart)
        record = transaction.record
        self._base = record if record.complete or self._resumed else Record()
        self._done: dict[int, TaskResult] = {}
        self._schemas: dict[tuple[FieldEntry, ...], int] = {}
        """Each list of fields that tasks wrote, with one such task. Their names may differ."""
        self._has_receipt = self._resumed
        if self._resumed and record.pending is not None:
            transaction.owner = record.pending.name
            # It goes on as it began, which another release may have decided otherwise.
            began = read_receipt(transaction.root, transaction.owner).settings
            self._plan = dataclasses.replace(plan, keeps_video=began.get(KEEPS_VIDEO, ""))
            self._receipt = self._plan.receipt()
            for number, result in record.pending.done.items():
                if transaction.has_folders(part.path for part in result.parts):
                    self._accept(int(number), result)
        elif self._receipt is not None:
            # The same name in each attempt, so that a later one can remove what a killed one left.
            identity = (
                nodes.group_document(self._receipt) + record.lineage.encode() * record.complete
            )
            transaction.owner = hashlib.sha256(identity).hexdigest()[:16]
        self._saved, self._next_save = len(self._done), 0.0

    def run(
        self, executor: Executor, skip_bad: bool, trust_video: bool, scratch: Path, show: Progress
    ) -> None:
        root, owner = self._transaction.root, self._transaction.owner
        fields = to_fields(self._base.fields) if self._mode == "append" else {}
        every = [
            Task(root, owner, plan, skip_bad, fields, trust_video) for plan in self._plan.tasks()
        ]
        tasks = {number: task for number, task in enumerate(every) if number not in self._done}
        self._transaction.sweep(owner)
        if not self._resumed:
            check_room(self._plan, root, skip_bad)
        self._transaction.prepare()
        if self._mode == "new":
            self._save_progress()
        total = max(1, sum(task.size for task in tasks.values()))

        def report(size: int, episodes: int) -> None:
            show(size / total, episodes)
            self._save_when_due()  # or a finished task would stay unsaved until the next ends

        self._collect(executor.run(tasks, report, scratch))
        self._finish()

    def _can_resume(self, may_restart: bool) -> bool:
        pending, root = self._transaction.record.pending, self._transaction.root
        if pending is None or self._transaction.is_blank:
            return False
        cause = "its source was files"
        if self._receipt is not None:
            before = read_receipt(root, pending.name)
            if pending.mode != self._mode:
                cause = f"it ran with --{pending.mode}"
            elif not (cause := differences(before, self._receipt)):
                check_same_meaning(self._plan, [before])
                return True
        if may_restart:
            return False
        raise StoreError(
            f"{root}: an unfinished ingest is waiting here, and this is not the same one "
            f"({cause}). Run that one again to finish it, or give it up with "
            f"`epistore clean --unfinished {root}`."
        )

    def _collect(self, results: Results) -> None:
        try:
            with closing(results):
                for number, result in results:
                    self._accept(number, result)
                    self._save_when_due()
        except BaseException:
            self._next_save = 0.0
            with suppress(StoreError):
                self._save_when_due()
            raise

    def _save_when_due(self) -> None:
        if len(self._done) > self._saved and (start := time.monotonic()) >= self._next_save:
            self._save_progress()
            self._saved = len(self._done)
            self._next_save = start + (time.monotonic() - start) * _WORK_PER_COMMIT

    def _accept(self, number: int, result: TaskResult) -> None:
        if result.parts and result.fields not in self._schemas:
            for other in self._schemas.values():
                # Tasks finish in any order, and the error should blame the later episode.
                first, second = (result, self._done[other])[:: 1 if number < other else -1]
                check_fits(second.first, to_fields(second.fields), to_fields(first.fields))
            self._schemas[result.fields] = number
        self._done[number] = result

    def _save_progress(self) -> None:
        if self._receipt is None:
            return
        self._save_receipt(self._receipt)
        done = {str(number): result for number, result in sorted(self._done.items())}
        record = self._base
        if self._mode == "new":
            record = self._with_results(Record(lineage=record.lineage))
        pending = PendingIngest(self._transaction.owner, self._mode, done)
        self._transaction.commit(replace(record, pending=pending))

    def _save_receipt(self, receipt: Receipt) -> None:
        if not self._has_receipt:
            write_receipt(self._transaction.root, self._transaction.owner, receipt)
            self._has_receipt = True

    def _with_results(self, record: Record) -> Record:
        """The record with the parts of all tasks up to the first that is not done."""
        number = 0
        while (result := self._done.get(number)) is not None:
            record = joined(record, to_fields(result.fields), result.parts)
            number += 1
        return record

    def _finish(self) -> None:
        results = [result for _, result in sorted(self._done.items())]
        parts = [part for result in results for part in result.parts]
        notes = [*self._plan.notes, *(note for result in results for note in result.notes)]
        skipped = [line for result in results for line in result.skipped]
        if not parts and not self._plan.settings.shard:  # `merge` needs every shard, empty or not
            self._transaction.commit(replace(self._transaction.record, pending=None))
            reasons = some_of(dict.fromkeys(skipped or notes), 2) or "Check the path and options."
            raise SourceError(f"the source holds no episodes to take. {reasons}")
        start = {
            "new": Record(lineage=self._base.lineage),
            "append": self._base,
            "overwrite": Record(),
        }[self._mode]
        ingests, settings = start.ingests, self._plan.settings
        if self._receipt is None and settings.resize is not None:
            # An iterable cannot be recognised again, but a robot must repeat its resize.
            self._receipt = Receipt({"resize": settings.resize, "fit": settings.fit}, {}, {}, ())
        if self._receipt is not None:
            failed = {name for result in results for name in result.failed_units}
            if failed and self._plan.is_repeatable:
                self._receipt = with_failed(self._receipt, self._plan, failed)
                self._has_receipt = False
            self._save_receipt(self._receipt)
            ingests += (self._transaction.owner,)
        record = replace(self._with_results(start), complete=True, ingests=ingests, pending=None)
        self._transaction.commit(record)
        for schema in self._schemas:
            notes += notes_on_names(to_fields(schema), to_fields(record.fields))
        episodes, steps = sum(p.episodes for p in parts), sum(p.steps for p in parts)
        headline = (
            f"{'Resumed and ingested' if self._resumed else 'Ingested'} "
            f"{counted(episodes, 'episode')} ({counted(steps, 'step')}) from "
            f"{self._plan.settings.format or 'an iterable'} in "
            f"{time.monotonic() - self._start:.1f} s."
        )
        root, fields = self._transaction.root, to_fields(record.fields)
        new = record.parts[len(record.parts) - len(parts) :]
        sizes, advice = camera_summary(self._plan, [Part(root, part, fields) for part in new])
        notes = [*dict.fromkeys(notes), *advice, *(f"skipped: {line}" for line in skipped)]
        _say_summary([headline, *sizes], notes)


def _say_summary(headlines: list[str], notes: list[str]) -> None:
    for line in headlines:
        LISTENER.get().headline(line)
    for line in notes:
        LISTENER.get().note(line)
