"""The store that is staged, in a folder or on a server."""

import tempfile
from pathlib import Path, PurePosixPath

from epistore.core.errors import StoreError
from epistore.format import nodes
from epistore.format.record import (
    Record,
    read_whole_record,
    store_path,
)
from epistore.io.file import File
from epistore.io.remote import local_path, remote_files, shown


class Origin:
    def __init__(self, source: str) -> None:
        path = local_path(source)
        self.folder = None if path is None else store_path(path).resolve()
        self._url = source

    def __str__(self) -> str:
        return str(self.folder or shown(self._url))

    def record(self) -> Record:
        if self.folder is not None:
            return read_whole_record(self.folder)
        with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
            for file in remote_files(self._below(nodes.METADATA))[:1]:
                Path(scratch, nodes.METADATA).write_bytes(file.read())
            try:
                return read_whole_record(Path(scratch))
            except StoreError as error:
                raise StoreError(str(error).replace(scratch, str(self))) from None

    def files(self, folder: str) -> dict[str, File]:
        """The files of one of the store's folders, by their path within the store."""
        if self.folder is None:
            found = remote_files(self._below(f"{folder}/"))
        else:
            found = [File.on_disk(p) for p in (self.folder / folder).rglob("*") if p.is_file()]
        paths = {folder + file.address.partition(f"/{folder}")[2]: file for file in found}
        return {
            path: file
            for path, file in paths.items()
            if file.path.name in nodes.FILE_NAMES and ".." not in PurePosixPath(path).parts
        }

    def _below(self, path: str) -> str:
        base, mark, query = self._url.partition("?")
        return f"{base.rstrip('/')}/{path}{mark}{query}"
