"""Shared file systems, resource limits and sizes that do not fit in memory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import epistore
from tests.expected import Expected, assert_holds, files_of
from tests.stores import make_store, python, write

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_moved_store_works_and_reading_writes_nothing(path, tmp_path):
    _, episodes = make_store(path, [3, 4], per_part=1)
    moved = Path(shutil.move(path, tmp_path / "un autre endroit"))
    before = files_of(moved), sorted(moved.rglob("*"))
    assert_holds(epistore.open(moved), [Expected(each) for each in episodes])
    epistore.verify(moved)
    assert (files_of(moved), sorted(moved.rglob("*"))) == before


def test_a_read_only_mount_is_read_and_refuses_a_writer_clearly(path):
    make_store(path, [3])
    mount = f"mount --bind {path} {path} && mount -o remount,ro,bind {path}"
    shell = ["unshare", "--mount", "sh", "-c"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*shell, mount], capture_output=True).returncode
    ):
        pytest.skip("no mount namespace can be made here")
    command = f"{mount} && {sys.executable} -m epistore"
    assert subprocess.run([*shell, f"{command} verify {path}"]).returncode == 0
    refused = subprocess.run([*shell, f"{command} compact {path}"], capture_output=True, text=True)
    assert "Read-only file system" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_a_relative_path_outlives_a_change_of_folder(path, monkeypatch):
    make_store(path, [3])
    monkeypatch.chdir(path.parent)
    store = epistore.open(path.name)
    os.chdir("/")
    assert store.read(0)["rewards"].tolist() == [1, 2, 3]


@pytest.fixture(scope="module")
def many_parts(tmp_path_factory):
    path = tmp_path_factory.mktemp("many") / "s"
    with mock.patch("epistore.format.disk.sync"), epistore.Writer(path, codec="lz4") as writer:
        for number in range(300):
            frames = np.full((2, 8, 8, 3), number % 256, np.uint8)
            writer.add({"frames/top": frames, "wide": np.full((2, 9000), number, np.float32)})
            writer.commit()
    return path


READ_ALL = """if True:
    import resource, sys, numpy as np, epistore.io.mapping
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    epistore.io.mapping.map_limit = lambda: int(sys.argv[2])
    batch = (windows := epistore.open(sys.argv[1]).windows(1))[:]
    assert (batch["wide"][:, 0, -1] == np.arange(600) // 2).all()
    assert (batch["frames/top"][:, 0, -1, -1, -1] == np.arange(600) // 2 % 256).all()
    print(sum(sys.argv[1] in line for line in open("/proc/self/maps")))
"""


@linux
def test_300_commits_read_with_128_descriptors(many_parts):
    assert int(python(READ_ALL, many_parts, 65530)) == 600


@linux
def test_mappings_stay_under_the_limit(many_parts):
    assert 0 < int(python(READ_ALL, many_parts, 300)) <= 100


def test_100000_short_episodes_make_few_files(path):
    row = np.zeros((3, 4), np.float32)
    store = epistore.ingest(({f"f{i}": row for i in range(10)} for _ in range(100_000)), path)
    assert len(store) == 100_000
    assert len(list(path.rglob("*"))) < 1000


@linux
def test_an_episode_larger_than_memory_is_written_and_read(tmp_path):
    script = """if True:
        import resource, sys, numpy as np, epistore.io.mapping
        frames = np.memmap(sys.argv[1] + "/frames", np.uint8, "w+", shape=(1000, 512, 512, 3))
        frames[[0, 999], 0, 0, 0] = 5, 9
        del frames
        used = int(next(l for l in open("/proc/self/status") if "VmData" in l).split()[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**27, used + 2**27))
        frames = np.memmap(sys.argv[1] + "/frames", np.uint8, "r", shape=(1000, 512, 512, 3))
        for codec in ("raw", "lz4"):
            store = epistore.ingest([{"frames/top": frames}], f"{sys.argv[1]}/{codec}", codec=codec)
            print(store.read(0, [999, 0])["frames/top"][:, 0, 0, 0])
            epistore.verify(store.path)
    """
    assert python(script, tmp_path).splitlines() == ["[9 5]"] * 2
    shutil.rmtree(tmp_path)


@linux
def test_many_small_parts_are_shared_between_workers_and_not_copied(path, monkeypatch):
    monkeypatch.setattr("epistore.reading.mapped_files._MAX_COPIED_BYTES", 100_000)
    store = write(path, [{"x": np.full((300, 48), n, "f4")} for n in range(3)], per_part=1)
    assert store.windows(1)[[0, 300, 899]]["x"][:, 0, 0].tolist() == [0, 1, 2]
    assert Path("/proc/self/maps").read_text().count(str(path)) == 3


@linux
@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_mappings_leave_room_under_a_limit_on_address_space(tmp_path, codec):
    frames = np.random.default_rng(0).integers(256, size=(100, 128, 128, 3), dtype="u1")
    write(tmp_path / "one", [{"frames/top": frames}], codec)
    epistore.merge([tmp_path / "one"] * 40, tmp_path / "all")  # 196 MB, by hard links
    script = """if True:
        import resource, sys, numpy as np, epistore.io.mapping
        windows = epistore.open(sys.argv[1]).windows(1)
        used = int(open("/proc/self/statm").read().split()[0]) * 4096
        resource.setrlimit(resource.RLIMIT_AS, (used + 210 * 2**20,) * 2)
        print(int(windows[range(7, 4000, 100)]["frames/top"].sum()), len(np.ones(2**26, "u1")))
    """
    assert python(script, tmp_path / "all").split() == [str(40 * frames[7].sum()), str(2**26)]
