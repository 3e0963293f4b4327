"""What all HDF5 formats share: staying inside the file, damage, detection and reading ahead."""

import errno
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from collections import Counter

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epistore
from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.containers.hdf5 import open_hdf5
from epistore.sources.registry import detect
from tests.expected import assert_holds, assert_same
from tests.sources.builders import aloha, d4rl, robomimic
from tests.sources.hdf5_files import corrupt_chunk, flags, noise, write


def flat(rows, length):
    return {
        "observations": noise(rows, 8),
        "actions": noise(rows, 2),
        "rewards": noise(rows),
        "terminals": np.arange(1, rows + 1) % length == 0,
    }


@pytest.fixture
def calls(monkeypatch):
    """Counts how often h5py opens a file and reads from a dataset."""
    counts = Counter()

    def count(owner, method, label):
        original = getattr(owner, method)

        def counted(*args, **options):
            counts[label] += 1
            return original(*args, **options)

        monkeypatch.setattr(owner, method, counted)

    count(h5py.File, "__init__", "open")
    count(h5py.Dataset, "__getitem__", "read")
    return counts


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
def test_other_files_are_not_pulled_in(tmp_path, path, way):
    other = str(write(tmp_path / "private.bin", {"group/secret": noise(12)}))
    source = write(tmp_path / "data.hdf5", d4rl.table())
    with h5py.File(source, "a") as file:
        if way == "link":
            file["infos/x"] = h5py.ExternalLink(other, "group/secret")
        elif way == "soft link":
            file["metadata/door"] = h5py.ExternalLink(other, "group")
            file["infos/x"] = h5py.SoftLink("/metadata/door/secret")
        elif way == "storage":
            file.create_dataset("infos/x", (12,), "u1", external=[(other, 0, 12)])
        else:
            layout = h5py.VirtualLayout((12,), "f4")
            layout[:] = h5py.VirtualSource(other, "group/secret", (12,))
            file.create_virtual_dataset("infos/x", layout)
    with h5py.File(source) as file:
        assert file["infos/x"][:].any()
    with pytest.raises(SourceError, match="data.hdf5, infos/x: it is .* not followed"):
        epistore.ingest(source, path)


def test_a_link_within_the_file_is_followed_but_not_round_a_cycle(tmp_path, path):
    source = write(tmp_path / "data.hdf5", d4rl.table())
    with h5py.File(source, "a") as file:
        file["infos/again"] = h5py.SoftLink("/actions")
    episode = epistore.ingest(source, path).read(0)
    assert_same(episode["infos/again"], episode["actions"])
    with h5py.File(source, "a") as file:
        file["infos/loop"] = file["infos"]
    with pytest.raises(SourceError, match="cycle"):
        epistore.ingest(source, path, overwrite=True)


def test_an_absurd_shape_is_refused_before_it_is_allocated(tmp_path, path):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        for key in flat(1, 1):
            file.create_dataset(key, (2**45,), "f4", chunks=(1024,))
    with pytest.raises(SourceError, match="past the limit"):
        epistore.ingest(tmp_path / "data.hdf5", path)


def test_a_plugin_filter_is_loaded_on_demand_and_its_absence_names_the_extra(tmp_path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    arrays = flat(600, 200) | {"observations": np.ones((600, 8), np.float32)}
    source = write(tmp_path / "data.h5", arrays, **hdf5plugin.Blosc())
    script = """
import sys, epistore
sys.modules["hdf5plugin"] = None
try:
    epistore.ingest(*sys.argv[1:])
except epistore.EpistoreError as error:
    print(error)
del sys.modules["hdf5plugin"]
print(epistore.ingest(*sys.argv[1:]).read(2)["observations"].sum())
"""
    command = [sys.executable, "-c", script, source, tmp_path / "store"]
    refusal, total = subprocess.check_output(command, text=True).splitlines()
    assert "epistore[hdf5plugin]" in refusal
    assert total == "1600.0"


def test_strings_byte_orders_and_ragged_rows(tmp_path, path, caplog):
    ragged = [np.arange(n, dtype=np.int16) for n in (1, 0, 3)]
    arrays = flat(3, 3) | {
        "big": np.arange(3, dtype=">i4"),
        "fixed": np.array([b"", b"ab", "é".encode()]),
        "variable": np.array([["a"], [""], ["é"]], h5py.string_dtype()),
        "words": np.array([[b"a", b"b"]] * 3),
        "opaque": np.array([b"\xff\0a", b"b", b""]),
        "ragged": np.array(ragged, h5py.vlen_dtype(np.int16)),
        "records": np.zeros(3, "i4,f4"),
        "terminated": np.arange(3),
    }
    store = epistore.ingest(
        write(tmp_path / "a.H5", arrays, {"/": {"seed": 3, "source": "x"}}), path
    )
    expected = {
        "big": np.arange(3, dtype=np.int32),
        "fixed": ["", "ab", "é"],
        "variable": ["a", "", "é"],
        "words": ['["a", "b"]'] * 3,
        "opaque": [b"\xff\0a", b"b", b""],
        "ragged": ragged,
        "terminated": flags(3, 2),
        "extra/terminated": np.arange(3),
    }
    for name, rows in expected.items():
        assert_same(store.read(0)[name], rows, name)
    assert store.attrs(0) == {
        "source": f"{tmp_path}/a.H5, rows 0:3",
        "seed": 3,
        "extra/source": "x",
    }
    assert "per step: records" in caplog.text


def test_text_that_is_not_utf8_keeps_its_bytes(tmp_path, path):
    latin = "café".encode("latin-1")
    arrays = flat(4, 2) | {
        "first": np.array([latin, b"a"] * 2),
        "later": np.array([b"a", latin] * 2),
    }
    source = write(tmp_path / "a.h5", arrays, {"/": {"lab": np.bytes_(latin)}})
    store = epistore.ingest(source, path)
    found = store.read(1)["first"][0], store.read(1)["later"][1], store.attrs(1)["lab"]
    assert [text.encode(errors="surrogateescape") for text in found] == [latin] * 3


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(tmp_path, path, monkeypatch, code):
    episodes = d4rl.build(tmp_path)
    original = h5py.File.__init__

    def opened(self, name, *arguments, **options):
        if options.get("locking") is not False:
            raise OSError(code, f"Unable to open file (unable to lock file, errno = {code})")
        original(self, name, *arguments, **options)

    monkeypatch.setattr(h5py.File, "__init__", opened)
    assert_holds(epistore.ingest(tmp_path, path, workers=1), episodes)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20))), st.integers(1, 9))
def test_a_column_slices_like_an_array_in_any_order(tmp_path_factory, slices, chunk):
    values = noise(50, 2)
    source = write(tmp_path_factory.mktemp("column") / "a.h5", {"x": values}, chunks=(chunk, 1))
    with pytest.MonkeyPatch.context() as patch, open_hdf5(File.on_disk(source)) as root:
        patch.setattr("epistore.sources.containers.hdf5._READ_AHEAD_BYTES", 64)
        patch.setattr("epistore.sources.containers.hdf5._MAX_CHUNKS_PER_READ", 3)
        column = root.dataset("x")
        for start, length in slices:
            assert_same(column[start : start + length], values[start : start + length])


def test_short_episodes_do_not_cost_a_read_each(tmp_path, path, calls):
    source = write(tmp_path / "data.hdf5", flat(6000, 3), compression="gzip")
    assert len(epistore.ingest(source, path, workers=1)) == 2000
    assert calls["read"] < 20


def test_a_long_episode_is_not_held_in_memory(tmp_path, path):
    arrays = flat(4000, 4000) | {"observations": np.ones((4000, 64, 64, 4), np.uint8)}
    source = write(tmp_path / "data.hdf5", arrays)
    tracemalloc.start()
    try:
        epistore.ingest(source, path, workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < arrays["observations"].nbytes / 2


def test_units_of_a_table_join_up_also_from_a_zip(tmp_path, path, monkeypatch, small_tasks):
    monkeypatch.setattr("epistore.sources.containers.hdf5._READ_AHEAD_BYTES", 64)
    monkeypatch.setattr("epistore.sources.conventions.hdf5_episodes.UNIT_BYTES", 1)
    arrays = flat(100, 7)
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.write(write(tmp_path / "data.hdf5", arrays), "data.hdf5")
    store = epistore.ingest(tmp_path / "data.zip", path, workers=2)
    assert list(store.seq_lengths) == [7] * 14 + [2]
    found = np.concatenate([store.read(i)["observations"] for i in range(len(store))])
    assert_same(found, arrays["observations"])


def test_a_corrupt_chunk_costs_only_its_own_episode(tmp_path, path):
    arrays = flat(40, 10)
    source = write(tmp_path / "data.hdf5", arrays)
    with h5py.File(source, "a") as file:
        del file["actions"]
        file.create_dataset("actions", data=arrays["actions"], chunks=(10, 2), compression="gzip")
    corrupt_chunk(source, "actions", 1)
    with pytest.raises(SourceError, match="data.hdf5, actions: .* corrupt"):
        epistore.ingest(source, path)
    store = epistore.ingest(source, path, skip_bad=True)
    assert_same(
        np.concatenate([store.read(i)["actions"] for i in range(3)]),
        np.delete(arrays["actions"], range(10, 20), 0),
    )
    assert len(epistore.ingest(source, path, drop="actions", overwrite=True)) == 4


def test_detection_opens_each_file_once(tmp_path, calls):
    d4rl.build(tmp_path)
    for number in range(5):
        shutil.copy(tmp_path / "hopper-medium-v2.hdf5", tmp_path / f"{number}.hdf5")
    calls.clear()
    assert len(detect(Listing.of([str(tmp_path)], tmp_path), None, print).files) == 6
    assert calls["open"] == 6


def test_stray_hdf5_files_change_nothing(tmp_path, path):
    episodes = robomimic.build(tmp_path)
    write(tmp_path / "weights.h5", {"data/kernel": noise(3, 3), "observations": noise(3)})
    (tmp_path / "notes.hdf5").write_text("not HDF5")
    assert_holds(epistore.ingest(tmp_path, path), episodes)


@pytest.mark.parametrize("damage", ["cut", "empty", "unfinished"])
def test_a_bad_file_among_good_ones_is_named_or_skipped(tmp_path, path, caplog, damage):
    episodes = aloha.build(tmp_path)
    victim = tmp_path / "episode_2.hdf5"
    if damage == "unfinished":
        write(victim, {"observations/qpos": noise(2, 14)})
    else:
        victim.write_bytes(victim.read_bytes()[: 900 if damage == "cut" else 0])
    with pytest.raises(SourceError, match="episode_2.hdf5: .*--skip-bad"):
        epistore.ingest(tmp_path, path)
    assert_holds(epistore.ingest(tmp_path, path, skip_bad=True), episodes[::2])
    assert f"skipped: {victim}" in caplog.text


def test_a_named_format_takes_any_suffix_and_says_what_is_wrong(tmp_path, path):
    source = write(tmp_path / "buffer.bin", flat(6, 3))
    with pytest.raises(SourceError, match="not in the aloha format"):
        epistore.ingest(source, path, format="aloha")
    assert len(epistore.ingest(source, path, format="d4rl")) == 2


def test_an_info_file_that_lerobot_left_beside_the_episodes(tmp_path, path):
    (tmp_path / "meta_data").mkdir()
    (tmp_path / "meta_data/info.json").write_text('{"codebase_version": "v1.6"}')
    for length in (6, 8):
        write(tmp_path / f"{length}.h5", {"action": noise(length, 3), "state": noise(length, 3)})
    assert epistore.ingest(tmp_path, path, workers=1).seq_lengths.tolist() == [6, 8]
