"""The processes that decode for a Loader: their values, their failures and their end."""

import ast
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np
import psutil
import pytest

import epistore
from epistore import Loader
from tests.expected import Expected, assert_same
from tests.processes import eventually, has_ended
from tests.stores import episode, flip_bit, make_store, shard_of, write

CAMERA = "frames/top"


@pytest.fixture
def decoders():
    """Lists the living processes that this test has started."""
    earlier = set(psutil.Process().children())
    return lambda: [c for c in set(psutil.Process().children()) - earlier if not has_ended(c)]


@pytest.fixture
def no_garbage_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # which `eventually` calls
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    episodes = [episode(number, length + 1, 32) for number, length in enumerate([40, 1, 70, 9])]
    ending = [
        Expected({name: values[:-1] for name, values in each.items()}, {CAMERA: each[CAMERA][-1]})
        for each in episodes
    ]
    return {codec: write(folder / codec, ending, codec, 2) for codec in ("h264", "jpeg", "zstd")}


@pytest.mark.parametrize("shuffle_buffer", [None, "100kB", "10MB"])
def test_batches_equal_those_decoded_by_the_caller(stores, shuffle_buffer, decoders):
    goals = {"goal": epistore.Goals(future=0.5, random=0.5)}
    options = {"resize": (20, 24), "fit": "pad", "goals": goals}
    windows = {
        "h264": stores["h264"].windows([-1, 0, 1], pad="edge", **options),
        "jpeg": stores["jpeg"].windows(2, pad={"frames": 7}, **options),
        "zstd": stores["zstd"]
        .windows(1, **options)
        .map(lambda batch: batch | {CAMERA: 255 - batch[CAMERA]}, CAMERA),
    }
    transitions = {codec: store.transitions(2) for codec, store in stores.items()}
    for sources in (windows, transitions):
        samples, settings = epistore.mix(sources), {"numpy": True, "shuffle_buffer": shuffle_buffer}
        here, there = (Loader(samples, 6, workers=count, **settings) for count in (0, 2))
        expected = [*here, *here]
        found = [*there, *there]
        assert len(decoders()) == 2
        for left, right in zip(found, expected, strict=True):
            assert left.keys() == right.keys()
            for key, values in right.items():
                assert_same(left[key], values, key)
        assert there.state_dict() == here.state_dict()
        del there
        assert eventually(lambda: not decoders())


@pytest.mark.parametrize("shuffle_buffer", [None, "5MB"])
def test_by_default_the_callers_process_decodes_nothing(path, shuffle_buffer, monkeypatch):
    store, episodes = make_store(path, [500] * 3, "lz4", size=64)
    monkeypatch.delattr("epistore.format.frames.FramesColumn.read_runs")
    frames = np.stack([each[CAMERA] for each in episodes])
    for batch in Loader(store.windows(1), 4, numpy=True, shuffle_buffer=shuffle_buffer):
        assert_same(batch[CAMERA][:, 0], frames[batch["episode"], batch["step"]])


def test_raw_frames_and_vectors_start_no_process(path, decoders):
    store, _ = make_store(path, [9], "raw")
    loader = Loader(store.windows(2), 4, workers=2, numpy=True)
    assert (len(list(loader)), decoders()) == (3, [])


@pytest.mark.parametrize("shuffle_buffer", [None, "100kB"])
def test_a_process_that_dies_is_an_error_and_the_next_loop_works(stores, shuffle_buffer, decoders):
    windows = stores["zstd"].windows(1)
    frames = {(each["episode"], each["step"]): each[CAMERA] for each in windows}
    loader = Loader(windows, 2, workers=1, numpy=True, shuffle_buffer=shuffle_buffer)

    def check(batches):
        for batch in batches:
            for at, place in enumerate(zip(batch["episode"], batch["step"], strict=True)):
                assert_same(batch[CAMERA][at], frames[place])

    batches = loader.forever()
    next(batches)
    decoders()[0].kill()
    with pytest.raises(epistore.EpistoreError, match=r"has ended \(status -9\)"):
        check(batches)
    check(loader)


def test_damage_that_a_process_finds_is_named(path):
    store, _ = make_store(path, [5, 5], "h264", per_part=1, size=32)
    flip_bit(shard_of(path, CAMERA, part=1), 20)
    with pytest.raises(epistore.EpistoreError, match="frames/top of episode 1, step"):
        list(Loader(store.windows(1), 2, workers=1, numpy=True))


class NoGoodError(Exception):
    def __init__(self, *, step):
        super().__init__(f"step {step} is no good")


@pytest.mark.parametrize("shuffle_buffer", [None, "100kB"])
@pytest.mark.parametrize("fault", ["damage", "damage at a URL", "map", "kill", "Ctrl-C"])
@pytest.mark.usefixtures("no_garbage_collection")
def test_a_loader_whose_error_was_caught_ends_its_processes_once_dropped(
    path, tmp_path, fault, shuffle_buffer, decoders, monkeypatch
):
    store, _ = make_store(path, [40, 40], "h264", per_part=1, size=32)
    if fault.startswith("damage"):
        flip_bit(shard_of(path, CAMERA, part=1), 20)
    if fault == "damage at a URL":
        import fsspec

        fsspec.filesystem("memory").put(str(path), f"/{tmp_path.name}.zarr", recursive=True)
        store = epistore.open(f"memory://{tmp_path.name}.zarr", cache=tmp_path / "cache")

    def refuse_last_step(batch):
        if fault == "map" and 39 in batch["step"]:
            raise NoGoodError(step=39)
        return batch

    def interrupt(connection, receive=Connection.recv):
        if threading.current_thread() is threading.main_thread():  # the only one that Ctrl-C hits
            raise KeyboardInterrupt
        return receive(connection)

    def train(loader):
        for _ in loader.forever():
            if fault == "kill":
                for process in decoders():
                    process.kill()
            if fault == "Ctrl-C":
                monkeypatch.setattr(Connection, "recv", interrupt)

    windows = store.windows(1).map(refuse_last_step)
    loader = Loader(windows, 2, workers=1, numpy=True, shuffle_buffer=shuffle_buffer)
    expected = {"map": NoGoodError, "Ctrl-C": KeyboardInterrupt}.get(fault, epistore.EpistoreError)
    with suppress(expected):
        train(loader)
    alive = weakref.ref(loader)
    del loader
    assert eventually(lambda: alive() is None and not decoders())


def test_a_file_system_that_only_the_caller_knows_is_still_read(stores, tmp_path):
    import fsspec

    fsspec.filesystem("memory").put(str(stores["zstd"].path), "/decoders.zarr", recursive=True)
    windows = epistore.open("memory://decoders.zarr", cache=tmp_path).windows(1)
    [batch] = Loader(windows, len(windows), shuffle=False, workers=1, numpy=True)
    assert_same(batch[CAMERA], stores["zstd"].windows(1)[:][CAMERA])


def test_rows_that_the_caller_read_for_a_process_do_not_overwrite_later_ones(path, tmp_path):
    import fsspec

    make_store(path, [20] * 12, "raw", size=32)
    frames = epistore.open(path).windows(2, CAMERA, resize=(30, 30))[:][CAMERA]
    fsspec.filesystem("memory").put(str(path), "/buffered.zarr", recursive=True)
    store = epistore.open("memory://buffered.zarr", cache=tmp_path / "cache", cache_size="130kB")
    windows = store.windows(2, CAMERA, resize=(30, 30))
    for batch in Loader(windows, 2, workers=1, numpy=True, shuffle_buffer="200kB"):
        assert_same(batch[CAMERA], frames[20 * batch["episode"] + batch["step"]])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names of mappings")
def test_the_processes_free_the_memory_of_batches_that_were_kept(stores, decoders):
    def mappings():
        [process] = decoders()
        return sum("epistore-batch" in each.path for each in process.memory_maps(grouped=False))

    batches = Loader(stores["zstd"].windows(1), 1, workers=1, numpy=True).forever()
    kept = [next(batches) for _ in range(16 * 30)]
    assert mappings() >= 30
    del kept
    for _ in range(16 * 4):
        next(batches)
    assert mappings() < 10


def test_a_store_that_grows_large_gets_processes(path, decoders):
    store, _ = make_store(path, [10], "lz4", size=64)
    loader = Loader(store.windows(1), 4, numpy=True)
    batches = loader.forever()
    next(batches)
    assert not decoders()
    with epistore.Writer(path, append=True, codec="lz4") as writer:
        writer.add(episode(1, 1500, 64))
    loader.refresh()
    next(batches)
    assert decoders()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_the_batch_that_it_inherited(stores):
    batches = Loader(stores["zstd"].windows(1), 120, workers=1, numpy=True).forever()
    frames, (wait, tell) = next(batches)[CAMERA], os.pipe()
    expected = frames.copy()
    if not (pid := os.fork()):
        os.read(wait, 1)
        os._exit(not np.array_equal(frames, expected))
    del frames
    for _ in range(200):
        next(batches)
    os.write(tell, b".")
    assert os.waitpid(pid, 0)[1] == 0


# It has no guard for __main__, and goes on after Ctrl-C as a notebook does.
TRAINER = """if True:
    import signal, sys, psutil, epistore
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = epistore.Loader(epistore.open(sys.argv[1]).windows(2), 4, workers=2, numpy=True)
    try:
        for count, batch in enumerate(loader.forever()):
            if count == 0:
                print([child.pid for child in psutil.Process().children()], flush=True)
    except KeyboardInterrupt:
        print(sum(len(batch["step"]) for batch in loader))
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_after_ctrl_c_or_a_kill(stores, tmp_path, ending):
    (script := tmp_path / "train.py").write_text(TRAINER)
    command = [sys.executable, script, stores["h264"].path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, process_group=0, **pipes) as trainer:
        children = [psutil.Process(pid) for pid in ast.literal_eval(trainer.stdout.readline())]
        assert len(children) == 2
        if sys.platform == "linux":
            maps = [
                m.path for p in (psutil.Process(trainer.pid), *children) for m in p.memory_maps()
            ]
            assert not [name for name in maps if "/dev/shm" in name or "libtorch" in name]
        os.killpg(trainer.pid, ending)
        printed, errors = trainer.communicate()
    assert (printed, errors) == ("120\n" if ending == signal.SIGINT else "", "")
    assert eventually(lambda: all(map(has_ended, children)))


def test_waiting_is_the_share_of_recent_time_spent_waiting(path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    class Slow(epistore.Windows):
        seconds = 0.03

        def __getitem__(self, index):
            now[0] += self.seconds
            return super().__getitem__(index)

    windows = Slow(make_store(path, [700])[0], 1, "actions")
    loader = Loader(windows, 1, workers=0, numpy=True)
    assert loader.waiting == 0
    for seconds, share in [(0.03, 0.25), (0.0, 0.0)]:
        windows.seconds = seconds
        now[0] += 1000  # between two loops
        for _ in loader:
            now[0] += 0.09
        assert loader.waiting == pytest.approx(share, abs=0.005)
