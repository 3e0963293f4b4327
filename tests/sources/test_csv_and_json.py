"""Values in CSV and JSON Lines files arrive as they were written."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.arrow_tables import table_arrays
from epistore.sources.containers.scratch import Scratch
from tests.expected import Expected, assert_holds, assert_same

NAN, INF = float("nan"), float("inf")
STEPS = {"observations": np.array([0.5, 1.5, 2.5]), "actions": np.array([0.25, -1, 3])}
ROWS = "0.5,0.25\n1.5,-1\n2.5,3\n"


@pytest.fixture(params=["one block", "a block a row"])
def blocks(request, monkeypatch):
    if request.param == "a block a row":
        monkeypatch.setattr("epistore.sources.containers.csv_tables.BLOCK_BYTES", 3)
        monkeypatch.setattr("epistore.sources.containers.text_cells._BLOCK_BYTES", 1)


@pytest.fixture
def ingest(tmp_path, path):
    def ingest(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return epistore.ingest(tmp_path / name, path, options=options, overwrite=True, workers=1)

    return ingest


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_json_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def steps_with(cells):
    return [{"obs": 0.5, "action": 1.5, "x": cell} for cell in cells]


@pytest.mark.parametrize(("name", "write"), [("a.csv", as_csv), ("a.jsonl", as_json_lines)])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, NAN, INF, -INF], np.array([1, NAN, INF, -INF])),
        ([None, 1, 0.5], np.array([NAN, 1, 0.5])),
        ([2**63 - 1, -(2**63)], np.array([2**63 - 1, -(2**63)])),
        ([1, 2**64 - 1], np.array([1, 2**64 - 1], np.uint64)),
        ([[1, 2**64 - 1]] * 2, np.array([[1, 2**64 - 1]] * 2, np.uint64)),
        ([-1, 2**64 - 1], ["-1", str(2**64 - 1)]),
        ([1, 2**70 + 1], ["1", str(2**70 + 1)]),
        (["2024-01-31T10:00:00", "2024-02-01", "10:30"], None),
        (["007", "1.50", "true", "NA", "stop"], None),
        (["[1]", "see above", "and below"], None),
        (['5" nail', "a, b; c|d\te", "two\nlines", " padded ", "é"], None),
        ([None, "push", None], ["", "push", ""]),
        ([3, "timeout", [1, 2]], ["3", "timeout", "[1, 2]"]),
        ([[0.5, 1.5], None], np.array([[0.5, 1.5], [NAN, NAN]])),
        ([[0.5], [], [1.5, NAN]], [np.array([0.5]), np.empty(0), np.array([1.5, NAN])]),
    ],
)
def test_a_column_arrives_as_written(ingest, blocks, name, write, cells, expected):
    found = ingest(write(steps_with(cells)), name).read(0)["x"]
    assert_same(found, cells if expected is None else expected)


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("(1.0, 2.5)", [1, 2.5]),
        ("(1.5,)", [1.5]),
        (str([np.float64(0.1), np.float32(2)] * 6), [0.1, 2] * 6),
        (str(np.array([1e-9, NAN, -INF])), [1e-9, NAN, -INF]),
        (repr(np.array([[1, 2], [3, 4]], np.float32)), [[1.0, 2], [3, 4]]),
        (str(np.arange(60.0)), np.arange(60.0)),
        (str(np.array([True, False])), [True, False]),
        (str([np.ones(2), np.zeros(2)]), [[1.0, 1], [0, 0]]),
        ("tensor([1., 2.], device='cuda:0', grad_fn=<AddBackward0>)", [1.0, 2]),
        ("tensor(0.5000)", 0.5),
        (str([0.123456] * 20000), [0.123456] * 20000),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_printed_vectors(ingest, printed, expected, delimiter):
    store = ingest(as_csv(steps_with([printed] * 2), delimiter=delimiter))
    assert_same(store.read(0)["x"], np.array([expected] * 2))


@pytest.mark.parametrize(
    "text",
    [
        "obs, action\n" + ROWS.replace(",", ", "),
        "obs,action\n" + ROWS.replace("\n", ",\n"),
        "obs,action,\n" + ROWS,
        "obs,action,,\n" + ROWS.replace("\n", ",,\n"),
        "# made by a robot, today\n# obs,action\n" + ROWS + "# the end\n",
        "# made by a robot\nobs,action\n" + ROWS,
        "#obs,action\n" + ROWS,
        "sep=;\nobs;action\n" + ROWS.replace(",", ";"),
        "# obs action\n" + ROWS.replace(",", " "),
        "  obs    action \n" + "  " + ROWS.replace(",", "   ").replace("\n", " \n  "),
        ("obs,action\n" + ROWS).replace("\n", "\r"),
        '"obs", "action"\n' + ROWS + '"",""\n',
    ],
)
def test_rows_as_people_save_them(ingest, blocks, text):
    assert_holds(ingest(text), [Expected(STEPS)])


def test_a_space_after_the_comma_is_not_part_of_the_value(ingest):
    text = 'obs, action, ok, note\n1, 2, True, "a, b"\n3, 4, False, c\n'
    episode = ingest(text).read(0)
    assert (episode["ok"].tolist(), list(episode["note"])) == ([True, False], ["a, b", "c"])


@pytest.mark.parametrize(
    ("text", "actions"),
    [
        (",,1.5\n1.5,2.5,2.5\n", [1.5, 2.5]),
        ("nan,nan,nan\n1,2,2.5\n", [NAN, 2.5]),
        ("NA,NA,NA\n0.5,0.5,2.5\n" * 2, [NAN, 2.5, NAN, 2.5]),
        ("0,1,2\n3,4,5\n", [2, 5]),
        ("a.b,left,1\nc.d,right,2\n", [1, 2]),
        ("My run\n1,2,0.5\n", [0.5]),
        ("0,1,2\n0.5,1.5,2.5\n", [2.5]),
        (",0,1,2\n0,1,2,3\n", [3]),
        ("time,1,2\n0.5,1,3\n", [3]),
    ],
)
def test_the_first_row_is_a_header_only_if_it_differs_from_the_values(ingest, text, actions):
    assert_same(ingest(text, actions="2", layout="steps").read(0)["actions"], np.array(actions))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('obs,action,x\n1,2,a\n1,2,"slipped\n1,2,b\n', "line 3: the quote"),
        ('obs,action,x\n1,2,"slipped\n1,2,b\n1,2,"again\n', "line 2: the quote"),
        ("obs,action\n" + ROWS + "1,2,3\n", "line 5: .*Expected 2 columns"),
        ("obs,action\n1,0.5,0.25\n2,0.5,0.25\n", "names 2 columns, but its rows have 3"),
        ("\n", "it has no rows"),
        ("0,1\n0.5,0.25\n", "may be values or the columns' numbers"),
        ("obs\taction\n1,234\t1\n", "1,234 may be the decimal mark"),
        ("obs,action,x,x\n1,2,3,4\n", "two columns have this name"),
        (as_csv(steps_with([np.arange(2000.0)])), r"printed with '\.\.\.'"),
        (as_csv(steps_with([1, None])), "x: some values are null"),
    ],
    ids=range(10),
)
def test_a_file_in_doubt_names_the_cause(ingest, blocks, text, cause):
    with pytest.raises(SourceError, match=cause):
        ingest(text)


def test_a_vector_that_is_cut_off_does_not_make_text_of_the_others(ingest):
    with pytest.raises(SourceError, match="not all of its cells are vectors"):
        ingest(as_csv(steps_with(["[1, 2]", "[3, 4]", "[5,"])))


def test_a_column_without_a_name_is_kept_unless_it_is_the_first(ingest):
    store = ingest(",obs,,action\n0,1,7,2\n")
    assert sorted(store.read(0)) == ["actions", "masks", "observations", "unnamed 2"]


@pytest.mark.parametrize("write", [as_json_lines, json.dumps])
def test_a_null_in_a_vector_and_a_missing_key(ingest, blocks, write):
    rows = steps_with([[1.5, None], [None, None]])
    rows[1] |= {"late": {"force": 0.5, "note": "hi"}}
    episode = ingest(write(rows), "a.json").read(0)
    assert_same(episode["x"], np.array([[1.5, NAN], [NAN, NAN]]))
    assert_same(episode["late/force"], np.array([NAN, 0.5]))
    assert_same(episode["late/note"], ["", "hi"])


@settings(max_examples=60, deadline=None)
@given(
    texts=st.lists(st.text("ab ,;|\t\"'\n#\\é", max_size=6), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_that_the_csv_module_writes(tmp_path_factory, texts, delimiter, quoting):
    folder = tmp_path_factory.mktemp("csv")
    text = as_csv(steps_with([*texts, "a"]), delimiter=delimiter, quoting=quoting)
    (folder / "a.csv").write_bytes(text.encode())
    file = File.on_disk(folder / "a.csv")
    arrays = table_arrays([file], "a", Scratch(folder / "scratch"), lambda key: False)
    assert list(arrays["x"][:]) == [*texts, "a"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json"])
@pytest.mark.parametrize(("packed", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_text(ingest, suffix, packed, library):
    rows = pd.DataFrame(STEPS).to_dict("records")
    text = {".csv": as_csv, ".jsonl": as_json_lines, ".json": json.dumps}[suffix](rows)
    data = library.compress(text.encode())
    with pytest.raises(SourceError, match=f"a{suffix}{packed}: cannot be read"):
        ingest(data[:-9], f"a{suffix}{packed}")
    assert_holds(ingest(data, f"a{suffix}{packed}"), [Expected(STEPS)])


def test_json_lines_in_a_file_named_json(ingest):
    text = pd.DataFrame(STEPS).to_json(orient="records", lines=True)
    assert_holds(ingest(text, "a.json"), [Expected(STEPS)])


@pytest.mark.parametrize("key", ["done", "episode_starts"])
def test_unsigned_integers_in_other_readers_of_json(ingest, key):
    rows = [row | {key: key == "done"} for row in steps_with([1, 2**63 + 1])]
    text = json.dumps(rows) if key == "done" else as_json_lines(rows)
    assert ingest(text, "a.json", **{"ends": "none"} if key == "done" else {}).read(0)[
        "x"
    ].tolist() == [1, 2**63 + 1]


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".txt.gz"])
@pytest.mark.parametrize(
    "how", [{}, {"fmt": "%8.2f"}, {"fmt": "%g", "delimiter": ",", "header": "made by me"}]
)
def test_one_savetxt_file_for_each_array(tmp_path, path, suffix, how):
    fields = {
        "observations": np.arange(12).reshape(4, 3) / 4,
        "actions": np.array([0, 1, 0.5, 1]),
        "rewards": np.array([0, 0, 0, 0.25]),
    }
    for run in ("run1", "run2"):
        (tmp_path / "source" / run).mkdir(parents=True)
        (tmp_path / "source" / run / "README.txt").write_text("Two runs, by hand.\n")
        for name, rows in fields.items():
            np.savetxt(tmp_path / "source" / run / f"{name}{suffix}", rows, **how)
    assert_holds(epistore.ingest(tmp_path / "source", path, workers=1), [Expected(fields)] * 2)


def test_tables_that_are_named_like_actions_stay_apart(tmp_path, path):
    for number in (1, 2):
        (tmp_path / f"actions_{number}.csv").write_text("obs,action\n" + ROWS)
    assert_holds(epistore.ingest(tmp_path, path, workers=1), [Expected(STEPS)] * 2)


def test_a_dropped_column_of_parquet_is_not_read(tmp_path, path):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table(STEPS | {"debug": ["a", "b", "c"]}), file)
    start = pq.read_metadata(file).row_group(0).column(2).data_page_offset
    with file.open("r+b") as stream:
        stream.seek(start)
        stream.write(b"\xff" * 8)
    with pytest.raises(SourceError, match="corrupt"):
        epistore.ingest(file, path)
    assert_holds(epistore.ingest(file, path, drop="debug"), [Expected(STEPS)])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.csv.gz", "a.json.gz"])
def test_an_endless_line_is_refused_before_it_is_in_memory(ingest, monkeypatch, name):
    monkeypatch.setattr("epistore.sources.containers.lines.MAX_RECORD_BYTES", 2**25)
    monkeypatch.setattr("epistore.sources.containers.lines._LONG_LINE_BYTES", 2**20)
    data = (b"obs,action\n" if ".csv" in name else b'{"action": 1}\n') + b"1" * 2**26
    data = gzip.compress(data, 1) if name.endswith(".gz") else data
    ingest("obs,action\n" + ROWS, "imports.csv")
    tracemalloc.start()
    try:
        with pytest.raises(SourceError, match="line 2: over 33,554,432 bytes"):
            ingest(data, name)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_leading_zeros_stay_in_a_code_and_go_from_a_quantity(ingest, blocks):
    rows = (
        "serial,count,step,obs_0,obs_1,push\n7,0,01,05,1,02\n007,10,00,06,2,03\n120,100,02,7,3,4\n"
    )
    steps = ingest(rows, actions="push").read(0)
    assert steps["serial"].tolist() == ["007", "7", "120"]
    assert steps["count"].tolist() == [10, 0, 100]
    assert steps["observations"].tolist() == [[6, 2], [5, 1], [7, 3]]
    assert steps["actions"].tolist() == [3, 2, 4]
