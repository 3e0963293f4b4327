"""The store that is staged, in a folder or on a server."""

import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from epistore.core.errors import StoreError
from epistore.format import nodes
from epistore.format.record import Record, read_whole_record, store_path
from epistore.io.drivers import remote_path
from epistore.io.file import File
from epistore.io.path import RemotePath
from epistore.io.remote import local_path, remote_files


class Origin:
    def __init__(self, source: str) -> None:
        path = local_path(source)
        self.root = remote_path(source) if path is None else store_path(path).resolve()
        self._url = source

    def __str__(self) -> str:
        return str(self.root)

    def record(self) -> Record:
        if isinstance(self.root, Path):
            return read_whole_record(self.root)
        with tempfile.TemporaryDirectory(prefix="epistore-") as scratch:
            try:
                Path(scratch, nodes.METADATA).write_bytes((self.root / nodes.METADATA).read_bytes())
                return read_whole_record(Path(scratch))
            except FileNotFoundError:
                raise StoreError(f"{self}: it has no {nodes.METADATA}. Check the URL.") from None
            except StoreError as error:
                raise StoreError(str(error).replace(scratch, str(self))) from None

    def files(self, folder: str) -> dict[str, File]:
        """The files of one of the store's folders, by their path within the store."""
        if isinstance(self.root, Path):
            found = [File.on_disk(p) for p in (self.root / folder).rglob("*") if p.is_file()]
        else:
            base, mark, query = self._url.partition("?")
            found = remote_files(f"{base.rstrip('/')}/{folder}/{mark}{query}")
        paths = {folder + file.address.partition(f"/{folder}")[2]: file for file in found}
        # Hidden names are never a store's own: drafts, `.DS_Store`, and `..` in a bucket's key.
        return {path: file for path, file in paths.items() if "/." not in path}


def open_unbuffered(file: File) -> AbstractContextManager[IO[bytes]]:
    """A copy reads each byte once, so it has no use for the pages that `File.open` keeps."""
    return file.location.open() if isinstance(file.location, RemotePath) else file.open()
