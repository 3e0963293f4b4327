"""A stream of Arrow tables, kept in a scratch file because RLlib's rows are read twice.

Running the stream again would not do: it may be shuffled, or costly, or come only once.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from epistore.core.errors import SourceError
from epistore.io.file import File


class SpooledTables(File):
    """A file of Arrow tables. Each is a stream of its own, since their schemas may differ."""

    @classmethod
    def of(cls, name: str, tables: Iterable[Any], folder: Path) -> Self:
        import pyarrow as pa

        path, size = folder / "spool.arrows", 0
        for table in tables:  # what the stream raises is not the disk's fault
            try:
                with path.open("ab" if size else "wb") as file:
                    with pa.ipc.new_stream(file, table.schema) as writer:
                        writer.write(table)
                    size = file.tell()
            except OSError as error:
                raise SourceError(
                    f"{folder.parent}: the rows of {name} cannot be kept here ({error}). "
                    "Set TMPDIR to a folder with room for them."
                ) from error
        return cls(name, size, 0, str(path))

    def tables(self) -> Iterator[Any]:
        import pyarrow as pa

        with self.local() as path, pa.OSFile(str(path)) as file:
            while file.tell() < self.size:
                yield from pa.ipc.open_stream(file)
