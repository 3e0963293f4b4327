"""The files of a v3.0 `meta` folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from epistore.format import disk

CHUNK_FILES = 1000
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"


def file_address(number: int) -> dict[str, int]:
    """What a v3.0 path is filled in with."""
    return {"chunk_index": number // CHUNK_FILES, "file_index": number % CHUNK_FILES}


def as_json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent, default=lambda array: array.tolist()).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    disk.make_folder(path.parent)
    disk.write_file(path, as_json(value, indent=4))


def write_table(path: Path, table: Any) -> None:
    disk.make_folder(path.parent)
    pq.write_table(table, path)


def write_texts(root: Path, name: str, texts: Mapping[int, str]) -> None:
    """The tasks or the subtasks. LeRobot reads them with pandas, and the texts are its index."""
    columns = [
        {"name": n, "field_name": n, "pandas_type": pandas, "numpy_type": numpy, "metadata": None}
        for n, pandas, numpy in [(f"{name}_index", "int64", "int64"), (name, "unicode", "object")]
    ]
    index = json.dumps({"index_columns": [name], "column_indexes": [], "columns": columns})
    values = {f"{name}_index": list(texts), name: list(texts.values())}
    write_table(root / f"meta/{name}s.parquet", pa.table(values, metadata={"pandas": index}))
