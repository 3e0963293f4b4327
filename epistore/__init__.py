"""Ingest episodic datasets once; read shuffled, padded windows at the speed of a memory copy.

The names below are the public interface. Every submodule is private.
"""

from epistore.api import ingest, open
from epistore.episode import Episode
from epistore.errors import EpistoreError
from epistore.store import Store
from epistore.writing.writer import Writer

__all__ = ["Episode", "EpistoreError", "Store", "Writer", "ingest", "open"]
