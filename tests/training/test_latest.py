"""A fast sensor's latest samples, against the list of all that came so far."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from tests.expected import assert_same


def write(path, *episodes):
    with epistore.Writer(path) as writer:
        for fields in episodes:
            writer.add(fields | {"force": np.fromiter(fields["force"], object)})
    return epistore.open(path)


@settings(max_examples=40)
@given(
    counts=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=9), max_size=2),
    latest=st.integers(1, 7),
    offsets=st.lists(st.integers(-3, 2), min_size=1, max_size=3),
    pad=st.sampled_from(["zeros", "edge"]),
)
def test_a_step_has_the_latest_samples_and_none_from_the_future(counts, latest, offsets, pad):
    random = np.random.default_rng(0)
    episodes = [[1 + random.random((n, 2)) for n in each] for each in ([0, 2, 1], *counts)]
    with tempfile.TemporaryDirectory() as folder, mock.patch("epistore.format.disk.sync"):
        store = write(Path(folder, "s"), *({"force": cells} for cells in episodes))
        batch = store.windows({"force": offsets}, pad=pad, latest={"force": latest})[:]
    for at, (number, anchor) in enumerate(zip(batch["episode"], batch["step"], strict=True)):
        cells = episodes[number]
        for slot, step in enumerate(anchor + np.array(offsets)):
            nearest = np.clip(step, 0, len(cells) - 1)
            so_far = np.concatenate(
                cells[: nearest + 1] if step == nearest or pad == "edge" else [np.zeros((0, 2))]
            )
            assert_same(
                batch["force"][at, slot], np.vstack([np.zeros((latest, 2)), so_far])[-latest:]
            )
            is_real = (np.arange(latest) >= latest - len(so_far)) & (step == nearest)
            assert_same(batch["masks/force"][at, slot], is_real)


def test_it_has_statistics_and_is_a_tensor_in_a_batch(path):
    cells = [np.full((n, 2), n, np.float32) for n in (1, 3, 2)]
    windows = write(path, {"force": cells}).windows(1, "force", latest={"force": 2})
    assert windows.stats("force")["mean"].tolist() == [2.2, 2.2]
    batch = next(iter(epistore.Loader(windows, 3, shuffle=False)))
    assert batch["force"][:, 0, :, 0].tolist() == [[0, 1], [3, 3], [2, 2]]


def test_what_has_no_latest_samples_is_refused(path):
    cells = [np.zeros((2, 3)), np.zeros((1, 4))]
    store = write(path, {"force": cells, "x": [1, 2]})
    for latest, message in [({"x": 2}, "axis of samples"), ({"force": 0}, "from 1")]:
        with pytest.raises(epistore.EpistoreError, match=message):
            store.windows(1, ["force", "x"], latest=latest)
    with pytest.raises(epistore.EpistoreError, match="step 1 has samples of shape"):
        store.windows(1, "force", latest={"force": 2})[1]
