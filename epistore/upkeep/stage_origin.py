"""The store that is staged, in a folder or on a server."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from epistore.format.record import Record
from epistore.io.file import File
from epistore.io.path import RemotePath
from epistore.io.remote import remote_files
from epistore.reading.origin import record_at


class Origin:
    def __init__(self, root: Path | RemotePath) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def record(self) -> Record:
        return record_at(self.root)

    def files(self, folder: str) -> dict[str, File]:
        """The files of one of the store's folders, by their path within the store."""
        if isinstance(self.root, Path):
            found = [File.on_disk(p) for p in (self.root / folder).rglob("*") if p.is_file()]
        else:
            found = remote_files(self.root.url.child(f"{folder}/").with_secrets)
        paths = {folder + file.address.partition(f"/{folder}")[2]: file for file in found}
        # Hidden names are never a store's own: drafts, `.DS_Store`, and `..` in a bucket's key.
        return {path: file for path, file in paths.items() if "/." not in path}


def open_unbuffered(file: File) -> AbstractContextManager[IO[bytes]]:
    """A copy reads each byte once, so it has no use for the pages that `File.open` keeps."""
    return file.location.open() if isinstance(file.location, RemotePath) else file.open()
