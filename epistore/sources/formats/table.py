"""Tables of steps as labs write them themselves, in any container."""

from dataclasses import dataclass
from typing import ClassVar

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.conventions.tables.files import SUFFIXES
from epistore.sources.conventions.tables.format import TableFormat

_STUB_BYTES = 1024


@dataclass(frozen=True)
class AnyTable(TableFormat):
    name: ClassVar[str] = "table"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        """Every container: which of them hold steps depends on the options, so planning decides."""
        files = cls.assume(listing)
        return [] if all(map(_is_stub, files)) else files

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        files = [file for file in listing if file.suffix in SUFFIXES]
        # Beside any other container, JSON documents are settings and descriptions.
        return [file for file in files if file.suffix != ".json"] or files


def _is_stub(file: File) -> bool:
    """What a failed download of any format leaves."""
    if file.size >= _STUB_BYTES or file.suffix in (".csv", ".tsv", ".jsonl", ".ndjson"):
        return file.is_lfs_pointer
    try:
        with TableFormat().opened([file], lambda line: None):
            return False
    except SourceError:
        return True
