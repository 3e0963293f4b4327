"""A file behind an http(s) URL, fetched to scratch space."""

import http.client
import tempfile
import urllib.parse
import urllib.request
import zlib
from pathlib import Path, PurePosixPath

from epistore.errors import SourceError
from epistore.sources.files.file import File

_TIMEOUT_SECONDS = 60


def is_url(source: str) -> bool:
    return "://" in source


def download(url: str, scratch: Path) -> File:
    parts = urllib.parse.urlsplit(url)
    # Passwords and signed queries must reach neither the store nor a message.
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{urllib.parse.unquote(parts.path)}"
    if parts.scheme not in ("http", "https") or parts.username:
        raise SourceError(
            f"{shown}: only http and https URLs without a login are read. Download it first."
        )
    path = PurePosixPath(shown)
    location = Path(tempfile.mkdtemp(dir=scratch), f"download{path.suffix[:16]}")
    size = checksum = 0
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            location.open("wb") as copy,
        ):
            while block := response.read(2**20):
                size += copy.write(block)
                checksum = zlib.crc32(block, checksum)
            if response.length:
                raise OSError(f"the connection closed {response.length:,} bytes early")
    except (OSError, http.client.HTTPException) as error:
        cause = "not a valid URL" if isinstance(error, http.client.InvalidURL) else error
        raise SourceError(
            f"{shown}: the download failed ({cause}). Check the URL and run it again."
        ) from None
    return File(str(path), size, checksum, str(location))
