"""The files of the store that is staged, in a folder or on a server."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from epistore.io.file import File
from epistore.io.path import RemotePath
from epistore.io.remote import remote_files


def files_in(root: Path | RemotePath, folder: str) -> dict[str, File]:
    """The files of one of a store's folders, by their path within the store."""
    if isinstance(root, Path):
        found = [File.on_disk(path) for path in (root / folder).rglob("*") if path.is_file()]
    else:
        found = remote_files(root.url.child(f"{folder}/").with_secrets)
    paths = {folder + file.address.partition(f"/{folder}")[2]: file for file in found}
    # Hidden names are never a store's own: drafts, `.DS_Store`, and `..` in a bucket's key.
    return {path: file for path, file in paths.items() if "/." not in path}


def open_unbuffered(file: File) -> AbstractContextManager[IO[bytes]]:
    """Open a file without the pages that `File.open` keeps, since a copy reads each byte once."""
    return file.location.open() if isinstance(file.location, RemotePath) else file.open()
