"""Where a store lies, in a folder or on a server, and the record that it has there."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from epistore.core.errors import EpistoreError, StoreError
from epistore.format import nodes
from epistore.format.record import Record, parse_record, read_record, read_whole_record, store_path
from epistore.io.drivers import remote_path
from epistore.io.path import Driver, RemotePath, or_anonymously
from epistore.io.remote import local_path
from epistore.io.transfer import MissingError, retried


def origin_of(source: str | os.PathLike[str]) -> Path | RemotePath:
    """A user's path or URL as a resolved folder or a remote path. No request is made."""
    # A Path turns "s3://" into "s3:/".
    address = re.sub(r"^([a-z][a-z0-9+]+:/)(?!/)", r"\1/", os.fspath(source))
    path = local_path(address)
    return remote_path(address) if path is None else store_path(path).resolve()


def record_at(root: Path | RemotePath, partial: bool = False) -> Record:
    """The store's commit record. An unfinished store is refused, unless `partial` is set."""
    if isinstance(root, Path):
        return read_record(root) if partial else read_whole_record(root)
    return fetch_record(root, partial)[1]


def fetch_record(root: RemotePath, partial: bool) -> tuple[RemotePath, Record]:
    """The root with the credentials that the server accepts, and the record. One request."""

    def fetch(driver: Driver) -> bytes:
        return retried(root, (replace(root, driver=driver) / nodes.METADATA).whole)

    try:
        driver, text = or_anonymously(root.driver, fetch)
        attributes = nodes.attributes_of(json.loads(text))
    except MissingError:
        raise StoreError(f"{root}: it has no {nodes.METADATA}. Check the URL.") from None
    except (ValueError, RecursionError) as error:
        if isinstance(error, EpistoreError):
            raise
        attributes = None
    if attributes is None:
        raise StoreError(f"{root}: not an epistore store. `epistore ingest` makes one from it.")
    record = parse_record(root, attributes)
    if not (record.complete or partial):
        raise StoreError(
            f"{root}: the store is unfinished: its ingest is still running, or was stopped. Upload "
            "it again once that has ended, or open it with epistore.open(url, partial=True)."
        )
    return replace(root, driver=driver), record
