"""How long work tells its caller how far it has come, and what it decided on the way."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from epistore.core.errors import escaped

Progress = Callable[[float, int], None]
"""Takes the share of the work and the number of episodes that are done."""


def unreported(share: float, episodes: int) -> None:
    pass


def log_note(line: str) -> None:
    logging.getLogger("epistore").warning(escaped(line))


@dataclass(frozen=True)
class Listener:
    progress: Progress = unreported
    note: Callable[[str], None] = log_note
    headline: Callable[[str], None] = lambda line: None
    """Takes the sentence that sums up the work."""


LISTENER = ContextVar("listener", default=Listener())  # noqa: B039 (it is frozen)
"""Whom the public functions report to. The command line sets it, to show a bar and a summary."""
