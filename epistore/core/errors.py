"""Every error that epistore raises on purpose.

A message names the file, the place in it, the cause and the remedy, in that order.
"""

import difflib
from collections.abc import Iterable


class EpistoreError(Exception):
    """The base of every error that epistore raises on purpose.

    Each is also an `IndexError`, `KeyError` or `ValueError` where Python code would expect one.

    Examples:
        >>> try:
        ...     store.read(0, fields="action")
        ... except epistore.EpistoreError as error:
        ...     print(isinstance(error, KeyError), "Did you mean 'actions'" in str(error))
        True True
    """

    def __str__(self) -> str:
        # Not `super()`: a KeyError would wrap the message in quotes.
        return "\n".join(map(escaped, Exception.__str__(self).split("\n")))


class UsageError(EpistoreError, ValueError):
    """An argument or option that cannot be honoured."""


class SourceError(EpistoreError, ValueError):
    """A source that is missing, damaged or not what its format promises."""


class EpisodeError(EpistoreError, ValueError):
    """An episode that is not valid, or does not fit the episodes before it."""


class StoreError(EpistoreError):
    """A store that cannot be opened, read or written."""


class FaultsError(StoreError):
    """What `verify` found: a first line, and then one line for each fault."""

    @property
    def faults(self) -> list[str]:
        return str(self).split("\n")[1:]


class OutOfRangeError(EpistoreError, IndexError):
    """An episode or window that does not exist."""


class UnknownFieldError(EpistoreError, KeyError):
    """A field that does not exist."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows a misspelt name: the nearest ones, or else all there are."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=3)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    return f"Choose from: {some_of(names, 20)}." if names else "There are none."


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """A list for a message, cut short where it would bury the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escaped(text: str) -> str:
    """On one line, with control characters shown: a dataset's text must not steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
