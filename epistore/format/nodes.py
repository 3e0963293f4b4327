"""The `zarr.json` of groups and arrays.

Written by hand because zarr-python takes milliseconds per node and a store can have 100,000 of
them. The tests hold these documents against zarr-python and tensorstore.
"""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from epistore.core.errors import StoreError
from epistore.core.fields import Field, is_bfloat16
from epistore.format import disk
from epistore.format.codecs import RAW, VIDEO, Codec
from epistore.io.storage import ReadablePath

METADATA = "zarr.json"
DAMAGE_REMEDY = (
    " Restore it from a copy, or take damaged episodes out with `epistore repair --set-aside`; "
    "`epistore verify` lists all."
)

T = TypeVar("T")


def damaged(path: ReadablePath, cause: object) -> StoreError:
    return StoreError(f"{path}: the store is damaged: {cause}.{DAMAGE_REMEDY}")


def newer(path: ReadablePath, what: str) -> StoreError:
    return StoreError(f"{path}: a newer epistore wrote {what}. Upgrade epistore to read it.")


def unreadable(path: ReadablePath, error: OSError) -> StoreError:
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return damaged(
            path, "the file is missing (if the store was cleaned meanwhile, open it again)"
        )
    cause = error.strerror or error
    return StoreError(f"{path}: cannot be read ({cause}). Check the disk and your rights.")


def read_document(folder: ReadablePath) -> Any:
    return decode(folder, read_encoded(folder))


def read_encoded(folder: ReadablePath) -> bytes:
    try:
        return (folder / METADATA).read_bytes()
    except OSError as error:
        raise unreadable(folder / METADATA, error) from error


def decode(folder: ReadablePath, encoded: bytes) -> Any:
    try:
        return json.loads(encoded)
    except (ValueError, RecursionError) as error:
        raise damaged(folder / METADATA, f"not valid JSON ({error})") from error


def attributes_of(document: Any) -> Any:
    """What epistore keeps in a node's attributes, or None."""
    attributes = document.get("attributes") if isinstance(document, dict) else None
    return attributes.get("epistore") if isinstance(attributes, dict) else None


def parse(folder: ReadablePath, attributes: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(attributes, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(folder / METADATA, error) from error


def read_group(folder: ReadablePath, kind: type[T]) -> T:
    return parse(folder, attributes_of(read_document(folder)), kind)


def check_group(folder: ReadablePath) -> None:
    if encode(read_document(folder)) != group_document():
        raise damaged(folder / METADATA, "it does not describe a plain Zarr group")


def group_document(content: msgspec.Struct | None = None) -> bytes:
    return group_with({} if content is None else {"epistore": msgspec.to_builtins(content)})


def group_with(attributes: dict[str, Any]) -> bytes:
    return encode({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def write_group(folder: Path, content: msgspec.Struct | None = None) -> None:
    disk.make_folder(folder)
    disk.write_file(folder / METADATA, group_document(content))


def ensure_group(folder: Path) -> None:
    """Make a plain group durably, unless it is there."""
    if not (folder / METADATA).exists():
        disk.make_folder(folder)
        disk.replace_file(folder / METADATA, group_document())
    disk.sync(folder)
    disk.sync(folder.parent)


def array_document(field: Field, rows: int, chunk_rows: int, codec: Codec) -> dict[str, Any]:
    edges = [max(1, edge) for edge in field.shape]  # Zarr has no empty chunks, only empty arrays
    file_rows = max(1, -(-rows // chunk_rows)) * chunk_rows
    sharding = {
        "chunk_shape": [chunk_rows, *edges],
        "codecs": codec.zarr_codecs(field.dtype.itemsize),
        "index_codecs": [*RAW.zarr_codecs(8), {"name": "crc32c"}],
        "index_location": "end",
    }
    is_tagged = is_bfloat16(field.dtype)
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *field.shape],
        "data_type": "uint16" if is_tagged else field.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [file_rows, *edges]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": {"b": False, "c": [0, 0]}.get(field.dtype.kind, 0),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": {"epistore": {"dtype": "bfloat16"}} if is_tagged else {},
    }


def video_document(field: Field, rows: int, clips: int) -> dict[str, Any]:
    """One Zarr chunk, of which the codec reads parts: clips differ in length, and chunks cannot."""
    [codec] = VIDEO.zarr_codecs(field.dtype.itemsize)
    return array_document(field, rows, 1, VIDEO) | {
        "codecs": [codec | {"configuration": {"clips": clips}}]
    }


def encode(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
