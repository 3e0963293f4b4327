"""Loops on one Loader that overlap: on two threads, across a fork, a refresh or Ctrl-C."""

import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import epistore
from epistore import Loader
from tests.expected import assert_same
from tests.stores import episode, make_store

CAMERA = "frames/top"


def test_loops_on_two_threads_get_the_right_frames(path):
    store, episodes = make_store(path, [20] * 4, "lz4", size=32)
    frames = np.stack([each[CAMERA] for each in episodes])
    loader = Loader(store.windows(1, CAMERA), 2, workers=1, shuffle_buffer="200kB", numpy=True)
    next(iter(loader))

    def train(_):
        for _ in range(6):
            for batch in loader:
                assert_same(batch[CAMERA][:, 0], frames[batch["episode"], batch["step"]])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(train, range(2)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("codec", ["raw", "lz4"])
def test_a_forked_child_cannot_go_on_with_a_loop_but_can_start_one(path, codec):
    loader = Loader(make_store(path, [40], codec)[0].windows(2), 4, workers=1, numpy=True)
    batches = loader.forever()
    next(batches)
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        with suppress(BaseException):
            with pytest.raises(epistore.EpistoreError, match="forked process"):
                list(batches)
            os._exit(len(list(loader)))
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 10
    assert len(next(batches)["step"]) == 4


def episodes_in(batches, count):
    """By the numbers that they were made with."""
    actions = [next(batches)["actions"][:, 0, 0] for _ in range(count)]
    return set((np.concatenate(actions) // 1000).astype(int).tolist())


@pytest.mark.parametrize("weights", [None, np.ones(30)])
def test_an_endless_loop_follows_refresh_although_another_was_started(path, weights):
    store, _ = make_store(path, [10] * 3)
    loader = Loader(store.windows(1, "actions"), 10, numpy=True, weights=weights)
    batches = loader.forever()
    next(batches)
    next(iter(loader))
    epistore.compact(path, drop=[0])
    loader.refresh()
    assert episodes_in(batches, 20) == {1, 2}
    next(iter(loader))
    with epistore.Writer(path, append=True) as writer:
        writer.add(episode(3, 10))
    loader.refresh()
    assert episodes_in(batches, 20) == {1, 2, 3}


def test_an_overtaken_epoch_goes_on_after_an_append_and_stops_after_a_drop(path):
    store, _ = make_store(path, [10] * 3)
    loader = Loader(store.windows(1, "actions"), 5, shuffle=False, numpy=True)
    batches = iter(loader)
    next(batches)
    next(iter(loader))
    with epistore.Writer(path, append=True) as writer:
        writer.add(episode(3, 10))
    loader.refresh()
    assert episodes_in(batches, 2) == {0, 1}
    epistore.compact(path, drop=[1])
    loader.refresh()
    with pytest.raises(epistore.EpistoreError, match="Start a new loop"):
        next(batches)


@pytest.mark.parametrize("shuffle_buffer", ["60kB", "1MB"])
def test_the_next_loop_is_right_wherever_ctrl_c_struck_the_shuffle_buffer(path, shuffle_buffer):
    store, episodes = make_store(path, [12] * 2, "raw", size=32)
    frames, windows = np.stack([each[CAMERA] for each in episodes]), store.windows(1, CAMERA)
    calls_left = 0

    def interrupt(frame, event, _):
        nonlocal calls_left
        if event == "c_return" and frame.f_code.co_filename.endswith("shuffle_buffer.py"):
            calls_left -= 1
            if not calls_left:
                raise KeyboardInterrupt

    for calls in itertools.count(1, 3):
        calls_left = calls
        loader = Loader(windows, 2, workers=0, shuffle_buffer=shuffle_buffer, numpy=True)
        sys.setprofile(interrupt)
        try:
            list(loader)
            break  # it makes no more calls than these
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        for batch in loader:
            assert_same(batch[CAMERA][:, 0], frames[batch["episode"], batch["step"]])
    assert calls > 20
