"""The readers of JSON Lines and Arrow that formats share."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.arrow import column_rows, read_table
from epistore.sources.containers.json_lines import parse_json, parse_line
from epistore.sources.containers.lines import lines_of


def read_json_lines(file):
    return [(line.number, parse_line(file, line, "Mend it.")) for line in lines_of(file)]


def file_with(tmp_path, data):
    (tmp_path / "a.jsonl").write_bytes(data)
    return File.on_disk(tmp_path / "a.jsonl")


def test_lines_keep_their_numbers_whatever_saved_them(tmp_path):
    file = file_with(tmp_path, b'\xef\xbb\xbf{"a": 1}\r\n\r  \n{"a": 1000000000000000001}')
    assert list(read_json_lines(file)) == [(1, {"a": 1}), (4, {"a": 10**18 + 1})]


def test_bare_nan_is_a_number():
    assert math.isnan(parse_json(b"[NaN]", "x")[0])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": [1,', "at its end"),
        (b'{"a": 1,, "b": 2}', "column 9"),
        (b'{"a": "\xe9"}', "UTF-8"),
        (b"[1]", "not a JSON object"),
        (b'{"a":' * 10**5, "nested"),
        (b'{"a": ["' + b"]" * 99 + b'",' + b"[" * 70 + b"]" * 71 + b"}", "nested"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(SourceError, match=f"a.jsonl, line 2: .*{cause}") as caught:
        list(read_json_lines(file_with(tmp_path, b"{}\n" + line + b"\n")))
    assert "--skip-bad" not in str(caught.value)  # this reader stops at the line


def test_brackets_in_text_are_not_nesting():
    assert parse_json(b'["\\"' + b"[" * 99 + b'"]', "x") == ['"' + "[" * 99]


def test_arrow_columns_become_rows():
    def rows(cells, type=None):
        return column_rows(pa.chunked_array([pa.array(cells, type)[1:]] * 2), "x")

    regular = rows([[[0]], [[1, 2]], [[3, 4]]], pa.list_(pa.list_(pa.int8())))
    assert (regular.dtype, regular.tolist()) == (np.int8, [[[1, 2]], [[3, 4]]] * 2)
    assert [cell.tolist() for cell in rows([[0], [1], [2, 3]])] == [[1], [2, 3]] * 2
    assert rows(["a", "b"]).tolist() == ["b", "b"]
    assert rows([{"k": 0}, {"k": 1}]).tolist() == ['{"k": 1}'] * 2
    with pytest.raises(SourceError, match="x: some values are null"):
        rows([[0], [1, None]])


def test_a_cut_parquet_file_is_named(tmp_path):
    location = tmp_path / "a.parquet"
    pq.write_table(pa.table({"a": [1, 2]}), location)
    assert read_table(File.on_disk(location))["a"].to_pylist() == [1, 2]
    location.write_bytes(location.read_bytes()[:-9])
    with pytest.raises(SourceError, match="a.parquet: the table is cut off"):
        read_table(File.on_disk(location))
