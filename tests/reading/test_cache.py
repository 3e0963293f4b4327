"""The cache under a store that is fetched: its size, its sharing, and what it survives."""

import errno
import gc
import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import epistore
from epistore.io.cache import Cache
from epistore.io.threads import BACKGROUND
from tests.expected import Expected, assert_holds, assert_same
from tests.processes import eventually
from tests.reading.test_by_url import CAMERA, is_episode
from tests.stores import flip_bit, make_store

EPISODE_BYTES = 16 * 64 * 64 * 3


class Served:
    def __init__(self, web, tmp_path):
        self.web, self.cache = web, tmp_path / "cache"
        _, self.episodes = make_store(tmp_path / "store.zarr", [16] * 24, "raw", 12, size=64)
        self.url = web.upload(tmp_path / "store.zarr")

    def open(self, episodes=100):
        return epistore.open(self.url, cache=self.cache, cache_size=episodes * EPISODE_BYTES)

    def check(self, store, *numbers):
        for number in numbers:
            assert_same(store.read(number, fields=CAMERA)[CAMERA], self.episodes[number][CAMERA])

    def fetches(self):
        return len(list(filter(is_episode, self.web.requests)))

    def files(self):
        return [os.path.join(top, name) for top, _, names in os.walk(self.cache) for name in names]

    def size(self):
        """Each file once, though it may be renamed meanwhile."""
        sizes = {}
        for file in self.files():
            try:
                status = os.stat(file)
            except FileNotFoundError:
                continue
            sizes[status.st_ino] = status.st_size
        return sum(sizes.values())


@pytest.fixture
def served(web, tmp_path):
    yield Served(web, tmp_path)
    assert eventually(lambda: BACKGROUND.is_idle)


def test_it_keeps_its_size_even_for_a_batch_that_does_not_fit(served, monkeypatch):
    sizes, replace = [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda *paths: sizes.append(served.size()) or replace(*paths)
    )
    batch = served.open(episodes=5).windows(1, fields=CAMERA)[np.arange(0, 24 * 16, 16)]
    assert_same(batch[CAMERA][:, 0], np.stack([each[CAMERA][0] for each in served.episodes]))
    assert 2 * EPISODE_BYTES < max(sizes) <= 5.1 * EPISODE_BYTES


def test_an_episode_larger_than_the_cache_is_still_read(served):
    served.check(served.open(episodes=0.5), 0, 1, 0)


def test_what_was_used_longest_ago_goes_first(served):
    store = served.open(episodes=5)
    served.check(store, 0, 1, 2, 3)
    for age, file in enumerate(sorted(served.files(), key=os.path.getmtime)):
        os.utime(file, (age, age))
    served.check(store, 0, 4, 5, 0)
    assert served.fetches() == 6
    served.check(store, 1)
    assert served.fetches() == 7


def test_an_epoch_with_a_shuffle_buffer_fetches_each_episode_about_once(served):
    windows = served.open(episodes=10).windows(2, fields=CAMERA)
    for batch in epistore.Loader(windows, 2, shuffle_buffer="1MB", numpy=True):
        for at, (number, step) in enumerate(zip(batch["episode"], batch["step"], strict=True)):
            assert_same(batch[CAMERA][at, 0], served.episodes[number][CAMERA][step])
    assert 24 <= served.fetches() <= 1.5 * 24


def test_processes_do_not_fetch_the_same_episode(served):
    store, fork = served.open(), multiprocessing.get_context("fork")
    readers = [fork.Process(target=served.check, args=(store, *range(8))) for _ in range(3)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0, 0, 0]
    assert served.fetches() == 8


def test_a_forked_reader_leaves_its_parents_connections_alone(served, monkeypatch):
    monkeypatch.setattr("epistore.io.transfer.ATTEMPTS", 1)
    served.check(store := served.open(), 0)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (served.check(store, 1), gc.collect())
    )
    child.start()
    child.join()
    served.check(store, 2)
    assert (child.exitcode, served.fetches()) == (0, 3)


def test_a_killed_process_leaves_no_lock_and_its_draft_is_removed(served):
    store, has_asked, is_dead = served.open(episodes=3), threading.Event(), threading.Event()

    def hold(request):
        if is_episode(request):
            has_asked.set()
            is_dead.wait(20)

    served.web.fault = hold
    reader = multiprocessing.get_context("fork").Process(target=served.check, args=(store, 0))
    reader.start()
    assert has_asked.wait(20)
    os.kill(reader.pid, signal.SIGKILL)
    reader.join()
    is_dead.set()
    drafts = served.cache / "epistore-cache/drafts"
    assert any(drafts.iterdir())
    served.check(store, 0, 1, 2, 3)
    assert not any(drafts.iterdir())


@pytest.mark.parametrize("harm", ["delete", "cut", "empty"])
def test_files_that_are_lost_or_cut_are_fetched_again(harm, served):
    store = served.open().select([0, 1])
    expected = [Expected(each) for each in served.episodes[:2]]
    assert_holds(store, expected)
    for reader in (store, served.open().select([0, 1])):
        for file in served.files():
            if harm == "delete":
                os.unlink(file)
            else:
                os.truncate(file, os.path.getsize(file) // 2 if harm == "cut" else 0)
        assert_holds(reader, expected)


@pytest.mark.parametrize("name", [CAMERA, "actions"])
def test_an_entry_that_was_damaged_after_it_was_written_is_fetched_again(name, served):
    expected = served.episodes[0][name]
    served.open().read(0, fields=name)
    [entry] = (
        Path(f) for f in served.files() if Path(f).read_bytes().startswith(expected.tobytes())
    )
    flip_bit(entry, 20)
    assert_same(served.open().read(0, fields=name)[name], expected)
    assert entry.read_bytes().startswith(expected.tobytes())


def test_it_may_be_deleted_while_it_is_being_filled(served):
    deleted = set()

    def delete(request):
        if is_episode(request) and len(deleted) < 3:
            deleted.add(id(request))
            shutil.rmtree(served.cache, ignore_errors=True)

    served.web.fault = delete
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(served.check, [served.open()] * 8, range(8)))
    assert len(deleted) == 3


def test_a_full_disk_makes_it_shrink_and_else_is_an_error(served, monkeypatch):
    room, replace = 3.5 * EPISODE_BYTES, os.replace

    def limited(*paths):
        if served.size() > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(*paths)

    monkeypatch.setattr(os, "replace", limited)
    served.check(store := served.open(), *range(6))
    room = EPISODE_BYTES / 2
    with pytest.raises(epistore.EpistoreError, match=r"cache cannot be written.*Free some space"):
        store.read(7)
    room = 100 * EPISODE_BYTES
    served.check(store, 7, 0)


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    cache = Cache(tmp_path, 1)

    def write(folder):
        (folder / "file").write_bytes(b"data")
        return folder / "file"

    for key in "ab":
        os.close(cache.add(key, 4, write))
    assert [cache.touch(key) for key in "ab"] == [False, True]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("was_open", [False, True])
def test_other_users_cannot_read_it(served, was_open):
    own = served.cache / "epistore-cache"
    if was_open:
        own.mkdir(parents=True)
        own.chmod(0o755)
    served.check(served.open(), 0)
    assert served.files()
    assert all(Path(file).is_relative_to(own) for file in served.files())
    assert own.stat().st_mode & 0o077 == 0
