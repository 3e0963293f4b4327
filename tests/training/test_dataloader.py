"""A stock DataLoader, and every way in which its shortcut could serve wrong data."""

import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import wrapt
from torch.utils._pytree import tree_map_only
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import epistore
from epistore.loading.shared_buffers import MAX_BUFFERS_PER_KEY
from tests.expected import Expected, assert_same
from tests.processes import eventually, has_ended
from tests.stores import episode, make_store, write

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*pin_memory", "ignore:.*fork:DeprecationWarning"
)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LENGTHS = [40, 1, 3, 60]
SIZE = 48
FRAMES = [episode(number, length, SIZE)["frames/top"] for number, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("dl") / "s", LENGTHS, "raw", 2, size=SIZE)[0]


@pytest.fixture
def windows(store):
    return store.windows(4, pad="edge")


def expected_frames(batch):
    places = zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True)
    return np.stack([FRAMES[e][np.minimum(t + np.arange(4), LENGTHS[e] - 1)] for e, t in places])


def check(batches):
    """Returns how many different windows there were."""
    seen = set()
    for batch in batches:
        assert type(batch) is dict
        assert all(type(value) is torch.Tensor for value in batch.values())
        assert_same(batch["frames/top"], expected_frames(batch))
        assert torch.equal(
            batch["actions"][:, 0, 0].long(), 1000 * batch["episode"] + batch["step"]
        )
        seen.update(batch["actions"][:, 0, 0].tolist())
    return len(seen)


def shared_buffers():
    with open("/proc/self/maps") as maps:
        return sum("epistore-batch" in line for line in maps)


@pytest.mark.parametrize(
    ("workers", "method"),
    [(0, None), (1, "fork"), (3, "fork"), (16, "fork"), (2, "spawn"), (2, "forkserver")],
)
def test_every_window_comes_once_also_after_the_parent_has_read(windows, workers, method):
    check(epistore.Loader(windows, 8, workers=2))
    loader = DataLoader(windows, 5, True, num_workers=workers, multiprocessing_context=method)
    batches = list(loader)
    assert check(batches) == sum(len(batch["step"]) for batch in batches) == sum(LENGTHS)


def test_workers_that_start_after_a_change_see_their_parents_snapshot(path):
    windows = make_store(path, LENGTHS, "lz4", 1, size=SIZE)[0].windows(4, pad="edge")
    epistore.compact(path, drop=[0])
    assert check(DataLoader(windows, 9, num_workers=1, multiprocessing_context="spawn")) == 104


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "keep",
    [lambda t: t, lambda t: t[1:, 2], lambda t: t.numpy()[0].T, lambda t: t.detach().view(-1)],
    ids=["tensor", "slice", "numpy", "view"],
)
def test_a_held_batch_is_never_overwritten(windows, workers, keep):
    loader = DataLoader(windows, 4, True, num_workers=workers, persistent_workers=workers > 0)
    held = []
    for number, batch in enumerate(batch for _ in range(3) for batch in loader):
        if number % 2:
            held.append((keep(batch["frames/top"]), keep(torch.from_numpy(expected_frames(batch)))))
    del loader
    for kept, expected in held:
        assert_same(kept, expected)


@pytest.mark.parametrize("forks", ["first", "last"])
def test_parent_and_forked_child_do_not_free_a_batch_under_each_other(windows, forks):
    batches = iter(DataLoader(windows, 4, num_workers=1))
    batch = next(batches)
    done_reading, done_writing = os.pipe()
    if not (pid := os.fork()):
        if forks == "first":
            del batch
            gc.collect()
            os._exit(0)
        os.read(done_reading, 1)
        os._exit(not np.array_equal(batch["frames/top"], expected_frames(batch)))
    if forks == "first":
        os.waitpid(pid, 0)
        check(batches)
        check([batch])
    else:
        del batch
        check(batches)
        os.write(done_writing, b".")
        assert os.waitpid(pid, 0)[1] == 0


@linux
def test_shared_buffers_are_reused_capped_and_freed(windows):
    assert eventually(lambda: shared_buffers() == 0)
    assert len({b["frames/top"].data_ptr() for b in DataLoader(windows, 4, num_workers=1)}) <= 6
    for _ in range(3):
        held = list(DataLoader(windows, 4, num_workers=1))
        assert eventually(lambda: shared_buffers() == MAX_BUFFERS_PER_KEY)
        assert check(held) == sum(LENGTHS)
    del held
    next(iter(DataLoader(windows, 4, num_workers=2)))
    assert eventually(lambda: shared_buffers() == 0)


def test_forking_beside_a_held_batch_does_not_use_up_the_shared_buffers(windows):
    loader = DataLoader(windows, 26, num_workers=1, persistent_workers=True)
    for _ in range(2 * MAX_BUFFERS_PER_KEY):
        for batch in loader:
            check([batch])
        if not (pid := os.fork()):  # as the workers of a validation loader do
            os._exit(0)
        os.waitpid(pid, 0)
    assert len({batch["frames/top"].data_ptr() for _ in range(5) for batch in loader}) <= 6
    assert sys.platform != "linux" or 0 < shared_buffers() <= 6


def failing_collate(items):
    batch = default_collate(items)
    if batch["step"][0] % 3:
        raise ValueError("on purpose")
    return batch


@linux
def test_a_workers_exception_releases_its_buffer(windows):
    batches, failures = iter(DataLoader(windows, 4, num_workers=1, collate_fn=failing_collate)), 0
    for _ in range(len(batches)):
        try:
            check([next(batches)])
        except ValueError:
            failures += 1
        assert shared_buffers() <= 6
    assert failures > MAX_BUFFERS_PER_KEY


def replaces(items):
    items[1]["actions"] = items[1]["actions"] * 0
    return items


def writes_in_place(items):
    items[0]["frames/top"][...] = 9
    return items


def renames(items):
    for item in items:
        item["when"] = item.pop("step")
    return items


def swaps(items):
    items[0], items[1] = items[1], items[0]
    return items


CHANGES = [replaces, writes_in_place, renames, swaps, lambda x: x[:-1], lambda x: x[:1] * len(x)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_collate_fn_sees_real_windows_and_its_changes_count(windows, workers, change):
    def collate(items):
        assert type(items) is list
        assert all(isinstance(item, dict) for item in items)
        return default_collate(change(items))

    batch = next(iter(DataLoader(windows, 4, num_workers=workers, collate_fn=collate)))
    expected = default_collate(change([dict(windows[index]) for index in range(4)]))
    assert list(batch) == list(expected)
    for key, values in expected.items():
        assert_same(batch[key], values)


def test_a_collate_fn_may_work_on_the_collated_batch_and_keep_it(windows):
    kept = []

    def collate(items):
        batch = default_collate(items)
        frames = batch["frames/top"]
        kept.append(frames)
        extra = {
            "first": kept[0],
            "floats": frames / 255,
            "permuted": frames[1:].permute(4, 0, 1, 2, 3),
        }
        batch.update(extra)
        return batch

    first = None
    for batch in DataLoader(windows, 4, num_workers=1, collate_fn=collate):
        frames = torch.from_numpy(expected_frames(batch))
        first = frames if first is None else first
        assert torch.equal(batch["first"], first)
        assert torch.equal(batch["floats"], frames / 255)
        assert torch.equal(batch["permuted"], frames[1:].permute(4, 0, 1, 2, 3))


class Doubled(epistore.Windows):
    def __getitem__(self, index):
        window = super().__getitem__(index)
        window["rewards"] = window["rewards"] * 2
        return window


class Forwarding:
    def __init__(self, windows):
        self.windows = windows

    def __getattr__(self, name):
        return getattr(self.windows, name)

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        return {"rewards": self.windows[index]["rewards"] * 2}


class ForwardingThroughAHelper(Forwarding):
    def __getattr__(self, name):
        return self.forward(name)

    def forward(self, name):
        return getattr(self.windows, name)


class ForwardingInC(wrapt.ObjectProxy):
    def __getitem__(self, index):
        return {"rewards": self.__wrapped__[index]["rewards"] * 2}


def test_no_shortcut_skips_a_subclass_or_a_forwarding_wrapper(store):
    wrappers = [w(store.windows(1)) for w in (Forwarding, ForwardingThroughAHelper, ForwardingInC)]
    subsets = [Subset(wrapper, range(5)) for wrapper in wrappers]
    loaders = [DataLoader(each, 3) for each in (Doubled(store, 1), *wrappers, *subsets)]
    for loader in (*loaders, epistore.Loader(Doubled(store, 1), 3, shuffle=False)):
        assert next(iter(loader))["rewards"].tolist() == [[2], [4], [6]]


def test_a_subclass_may_serve_text(path):
    store = write(path, [Expected(episode(0, 2) | {"words": ["a", "bb"]}, attrs={"task": "push"})])
    windows = Doubled(store, 1, ["rewards", "words"], attrs="task")
    batch = next(iter(epistore.Loader(windows, 2, shuffle=False)))
    assert (batch["task"], batch["words"]) == (["push"] * 2, [["a"], ["bb"]])


@pytest.mark.parametrize("workers", [0, 1])
def test_tree_map_reaches_the_values_of_items_and_batches(windows, workers):
    def on_items(items):
        return default_collate(tree_map_only(np.ndarray, np.zeros_like, items))

    def on_batch(items):
        return tree_map_only(torch.Tensor, torch.zeros_like, default_collate(items))

    for collate in (on_items, on_batch):
        batch = next(iter(DataLoader(windows, 2, num_workers=workers, collate_fn=collate)))
        assert not batch["rewards"].any()


def test_batches_are_the_same_if_torch_loses_its_collate_hook(windows, monkeypatch):
    windows[0]
    monkeypatch.delitem(default_collate_fn_map, type(windows[0]))
    assert check(DataLoader(windows, 4, num_workers=1)) == 104


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_own_wrappers_and_options_work(windows, workers):
    def loader(dataset, batch_size=4, **options):
        return DataLoader(dataset, batch_size, num_workers=workers, **options)

    assert check(loader(Subset(windows, range(10, 30)), shuffle=True)) == 20
    assert check(loader(ConcatDataset([windows, windows]), shuffle=True)) == 104
    assert check(loader(windows, sampler=DistributedSampler(windows, 2, 1))) == 52
    assert check(loader(windows, pin_memory=True, drop_last=True, batch_size=10)) == 100
    assert next(iter(loader(windows, batch_size=None)))["rewards"].tolist() == [1, 2, 3, 4]


def test_without_shared_memory_batches_are_copied(windows, monkeypatch):
    def full(size):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("epistore.loading.shared_buffers.new_shared_memory", full)
    assert check(DataLoader(windows, 4, num_workers=2)) == 104


def test_a_system_without_memfd_shares_through_a_nameless_file(windows, monkeypatch):
    for call in ("memfd_create", "posix_fallocate"):
        monkeypatch.delattr(os, call, raising=False)
    assert check(DataLoader(windows, 4, num_workers=2)) == 104


RUN = """
import sys, epistore
from torch.utils.data import DataLoader
windows, method = epistore.open(sys.argv[1]).windows(40), (sys.argv[2:] or [None])[0]
for batch in DataLoader(windows, 16, num_workers=2, multiprocessing_context=method):
    print(len(batch["frames/top"]), flush=True)
    sys.stdin.readline()
"""


@linux
def test_a_tiny_dev_shm_is_no_bus_error(store):
    shell, mount = ["unshare", "--mount", "sh", "-c"], "mount -t tmpfs -o size=1m none /dev/shm"
    if (
        not shutil.which("unshare")
        or subprocess.run([*shell, mount], capture_output=True).returncode
    ):
        pytest.skip("no mount namespace can be made here")
    command = [*shell, f'{mount} && "$0" -c "$1" "$2"', sys.executable, RUN, store.path]
    done = subprocess.run(command, capture_output=True, text=True, input="")
    assert sum(map(int, done.stdout.split())) == 104, done.stderr


@linux
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_shared_memory_has_no_name_and_so_ends_with_a_killed_job(store, method):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", RUN, store.path, method], **pipes) as job:
        job.stdout.readline()
        workers = job.children(recursive=True)
        shared = [m.path for m in job.memory_maps() if "epistore-batch" in m.path]
        job.kill()
    assert shared
    assert not any(os.path.exists(name.removesuffix(" (deleted)")) for name in shared)
    assert eventually(lambda: all(map(has_ended, workers)))


def test_a_subclass_in_a_loader_gets_each_epochs_goals(store):
    goals = {"goal": epistore.Goals(current=0, future=0, random=1)}
    loaders = [
        epistore.Loader(k(store, 1, goals=goals), 104, seed=3) for k in (Doubled, epistore.Windows)
    ]
    own, plain = ([b["goal/step"].tolist() for _ in range(2) for b in each] for each in loaders)
    assert own == plain
