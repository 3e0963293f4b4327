"""What windows and transitions hold when no field is named, and what they say they hold."""

import numpy as np
import pytest

import epistore
from epistore.core.rows import object_rows
from tests.expected import assert_same
from tests.stores import write

CLOUDS = object_rows([np.full((n, 3), n, np.float32) for n in (4, 6, 5)])
WORDS = ["left", "right", "stop"]
GOALS = {"goal": epistore.Goals(current=1)}


@pytest.fixture
def store(path):
    observed = {"observations/joints": np.ones((3, 2)), "observations/cloud": CLOUDS}
    return write(path, [observed | {"actions": WORDS, "notes": WORDS, "rewards": np.ones(3)}])


@pytest.mark.parametrize("pad", ["zeros", -1])
def test_windows_hold_text_and_ragged_actions_and_observations(store, pad):
    window = store.windows(2, pad=pad, goals=GOALS)[2]
    assert window["actions"].tolist() == ["stop", ""]
    assert_same(window["observations/cloud"], [CLOUDS[2], np.zeros((0, 0), np.float32)])
    assert_same(window["goal/observations/cloud"], CLOUDS[2])
    assert "notes" not in window


def test_transitions_hold_them_too(store):
    batch = store.transitions()[:2]
    assert batch["actions"].tolist() == WORDS[:2]
    assert_same(batch["observations/cloud"], CLOUDS[:2])
    assert_same(batch["next/observations/cloud"], CLOUDS[1:])
    assert "notes" not in batch


def test_a_state_from_samples_that_lacked_them_still_resumes(store):
    def loader(samples):
        changed = samples.rename({"observations": "seen"}).map(dict)
        return epistore.Loader(epistore.mix({"only": changed}), 2, numpy=True)

    numbers = ["observations/joints", "rewards"]
    for named, default in [
        (store.windows(2, numbers, goals=GOALS), store.windows(2, goals=GOALS)),
        (store.transitions(fields=numbers, goals=GOALS), store.transitions(goals=GOALS)),
    ]:
        before, after = loader(named), loader(default)
        next(batches := iter(before))
        after.load_state_dict(before.state_dict())
        assert_same(next(iter(after))["step"], next(batches)["step"])


def test_fields_say_what_a_batch_holds(store):
    def with_sum(batch):
        return batch | {"sum": batch["joints"].sum(-1, dtype=np.float32)}

    windows = store.windows([-1, 0]).rename({"observations/joints": "joints"}).map(with_sum)
    for samples in (
        windows,
        store.transitions(),
        epistore.mix({"a": windows}, pad_to={"joints": 5}),
    ):
        found = {key: (values.dtype, values.shape[1:]) for key, values in samples[:2].items()}
        assert {key: (field.dtype, field.shape) for key, field in samples.fields.items()} == found
    assert windows.fields["joints"].offsets == (-1, 0)
    with pytest.raises(TypeError):
        windows.fields["joints"] = None
