"""Running the checks in a process of their own, so that they never hold the page up."""

import multiprocessing
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple, cast

from epistore.core.errors import EpistoreError
from epistore.inspection.finding import Finding, worst_first
from epistore.inspection.of_store import StoreInspection
from epistore.store import Store
from epistore.viewer.catalog import Catalog

_SECONDS_BETWEEN_UPDATES = 0.5
_SHARE_OF_THE_SAMPLE = 0.2
# The page comes first. At the lowest priority, the checks would starve beside a training run.
_NICENESS = 5


class CheckStatus(NamedTuple):
    """How far the checks are. `version` grows whenever the findings change."""

    findings: dict[str, list[Finding]]
    """Each episode's findings by its id, the worst first."""
    version: int = 0
    share: float = 0
    running: bool = False
    error: str | None = None


class Checking:
    """A sample is checked first, to have most findings soon, and then `everything` if asked."""

    def __init__(self, everything: bool) -> None:
        self.so_far = CheckStatus({})
        self._everything = everything
        self._catalog: Catalog | None = None
        self._process: BaseProcess | None = None

    def keep_up_with(self, catalog: Catalog) -> None:
        """Start, or start again after episodes were added, dropped or trimmed.

        A run is left to end first, or a recorder that keeps adding would let none end.
        """
        if self.so_far.running or (self._catalog and self._catalog.has_episodes_of(catalog)):
            return
        self._catalog, self.so_far = catalog, self.so_far._replace(share=0, running=True)
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        arguments = catalog.store, self._everything, sender
        self._process = context.Process(target=_check, args=arguments, daemon=True)
        self._process.start()
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        os.setpriority(os.PRIO_PROCESS, cast(int, self._process.pid), niceness)
        sender.close()
        threading.Thread(target=self._listen, args=(catalog, receiver), daemon=True).start()

    def stop(self) -> None:
        if self._process:
            self._process.kill()

    def _listen(self, catalog: Catalog, receiver: Connection) -> None:
        error: str | None = "their process was ended"
        with receiver, suppress(EOFError, OSError):  # the latter for half a message
            while isinstance(update := receiver.recv(), tuple):
                share, findings = update
                checked = self.so_far._replace(share=share)
                if (
                    findings is not None
                    and (by_id := _by_id(catalog, findings)) != checked.findings
                ):
                    checked = checked._replace(findings=by_id, version=checked.version + 1)
                self.so_far = checked
            error = update
        self.so_far = self.so_far._replace(running=False, error=error)


def _by_id(catalog: Catalog, findings: list[Finding]) -> dict[str, list[Finding]]:
    by_id = defaultdict(list)
    for found in worst_first(findings):
        by_id[catalog.ids[found.episode]].append(found)
    return dict(by_id)


def _check(store: Store, everything: bool, sender: Connection) -> None:
    """Sends the share done with all findings (None if as before), and at last an error or None."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(BrokenPipeError):  # the server was killed
        try:
            for update in _updates(store, everything):
                sender.send(update)
            sender.send(None)
        except EpistoreError as error:
            sender.send(str(error))


def _updates(store: Store, everything: bool) -> Iterator[tuple[float, list[Finding] | None]]:
    middle = _SHARE_OF_THE_SAMPLE if everything else 1
    sampled: list[Finding] = []
    for is_whole, first, last in [(False, 0, middle), (True, middle, 1)][: 1 + everything]:
        found: list[Finding] = []
        told, due = 0, 0.0
        for share, new in StoreInspection(store, is_whole).run():
            found += new
            if time.monotonic() >= due:
                merged = _merged(found, sampled) if len(found) > told else None
                yield first + share * (last - first), merged
                told, due = len(found), time.monotonic() + _SECONDS_BETWEEN_UPDATES
        yield last, found
        sampled = found


def _merged(found: list[Finding], sampled: list[Finding]) -> list[Finding]:
    """What the sample showed stays until the whole has something of that kind to say."""
    known = {(each.episode, each.kind) for each in found}
    return found + [each for each in sampled if (each.episode, each.kind) not in known]
