"""Damage in a dropped column of an Arrow or Parquet file does not fail the ingest."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epistore
from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.formats.minari.arrow_episode import read_arrays
from epistore.sources.formats.minari.metadata import MinariMetadata
from epistore.sources.source import Request
from tests.expected import assert_holds
from tests.sources.builders.rllib import episode, expected


def test_in_rllib(tmp_path, path):
    file, columns = tmp_path / "a.parquet", episode(1, 5)
    cells = {key: list(rows) if rows.ndim > 1 else rows for key, rows in columns.items()}
    pq.write_table(pa.table({"logp": [0.5] * 5} | cells), file)
    file.write_bytes(b"PAR1" + b"\xff" * 8 + file.read_bytes()[12:])
    with pytest.raises(SourceError, match="corrupt"):
        epistore.ingest(file, path)
    assert_holds(epistore.ingest(file, path, drop="logp"), [expected(columns)])


def test_in_minari(tmp_path):
    file, table = tmp_path / "a.arrow", pa.table({"rewards": [1, 0], "infos": ["word", "x"]})
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write(table)
    file.write_bytes(file.read_bytes().replace(b"word", b"\xff" * 4))
    parts, metadata = [File.on_disk(file)], MinariMetadata(None, {}, {})
    with pytest.raises(SourceError, match="infos.*corrupt"):
        read_arrays(parts, metadata, Request())
    assert list(read_arrays(parts, metadata, Request(lambda name: name != "infos"))) == ["rewards"]
