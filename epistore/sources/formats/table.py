"""Tables of steps as labs write them themselves, in any container."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import ClassVar

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.lines import unpacked_suffix
from epistore.sources.containers.scratch import Scratch
from epistore.sources.conventions.tables.files import load, table_files
from epistore.sources.conventions.tables.format import TableFormat
from epistore.sources.conventions.tables.opening import is_streamed, open_streamed

_STUB_BYTES = 1024


@dataclass(frozen=True)
class AnyTable(TableFormat):
    name: ClassVar[str] = "table"

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        """Claims every file of a known container. Which of them hold steps depends on the options,
        so planning decides that."""
        files = cls.assume(listing)
        scratch = Scratch(listing.scratch / "stubs")
        return [] if all(_is_stub(file, scratch) for file in files) else files

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return table_files(listing)


def _is_stub(file: File, scratch: Scratch) -> bool:
    """Whether a file is what a failed download leaves: a Git LFS pointer, or tiny and unreadable.
    It may have been meant to be of any format."""
    is_lines = unpacked_suffix(file) in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
    if file.size >= _STUB_BYTES or is_lines:
        return file.is_lfs_pointer
    with suppress(SourceError), ExitStack() as stack:
        if is_streamed([file]):
            open_streamed([file], stack)
        else:
            load([file], scratch, lambda key: False, AnyTable())
        return False
    return True
