"""Fetching ahead of need, but not so far ahead that it evicts what is needed sooner."""

from collections.abc import Iterable
from functools import partial

from epistore.io.threads import BACKGROUND
from epistore.reading.cached.part import Excerpt

_SHARE_OF_CACHE = 0.2


class Prefetcher:
    """Serves all fields of a store. It expects reads in about the order of their announcements.

    It takes no lock, since a fork could inherit one that is held. A race costs at most one fetch
    that comes early or late.
    """

    def __init__(self, cache_size: int) -> None:
        self._room = _SHARE_OF_CACHE * cache_size
        self._unread: dict[str, Excerpt | None] = {}
        """By key, in order. None once its fetch has been started."""
        self._fetches = self._fetched_bytes = 0

    def announce(self, excerpts: Iterable[Excerpt]) -> None:
        for excerpt in excerpts:
            self._unread.setdefault(excerpt.key, excerpt)
        self._start()

    def note_read(self, excerpts: Iterable[Excerpt]) -> None:
        """What was announced before these is being read too, or its loop has been left."""
        if read := {excerpt.key for excerpt in excerpts if excerpt.key in self._unread}:
            for key in list(self._unread):
                if not read:
                    break
                self._unread.pop(key, None)
                read.discard(key)
            self._start()

    def _start(self) -> None:
        """The size of an excerpt is known only once it is here, so those so far stand for all."""
        count = int(self._room * self._fetches / max(1, self._fetched_bytes))
        for key, excerpt in list(self._unread.copy().items())[: max(2, count)]:
            if excerpt is not None and key in self._unread:
                self._unread[key] = None
                BACKGROUND.start(excerpt, partial(self._fetch, excerpt))

    def _fetch(self, excerpt: Excerpt) -> None:
        size = excerpt.fetch()
        self._fetches, self._fetched_bytes = self._fetches + 1, self._fetched_bytes + size
        self._start()
