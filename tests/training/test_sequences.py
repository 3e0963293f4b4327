"""Sequences, and next/<field> in windows, against plain loops."""

import pickle
import tempfile
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from epistore import Loader
from tests.expected import Expected, assert_same
from tests.stores import episode, write

NEXT = "next/observations"


@st.composite
def datasets(draw):
    episodes = []
    for number, length in enumerate(draw(st.lists(st.integers(1, 6), min_size=1, max_size=5))):
        flags = st.lists(st.booleans(), min_size=length, max_size=length).map(np.array)
        fields = episode(number, length) | {
            "masks": draw(flags | st.just(np.ones(length, bool))),
            "truncated": draw(flags | st.just(np.zeros(length, bool))),
            "words": [f"{number}:{step}" for step in range(length)],
        }
        final = {"observations": np.full(3, number + 0.5)} if draw(st.booleans()) else {}
        episodes.append(Expected(fields, final))
    return episodes


def view_of(episodes, folder, data):
    with mock.patch("epistore.format.disk.sync"):
        codec = data.draw(st.sampled_from(["raw", "lz4"]))
        store = write(Path(folder, "s"), episodes, codec, data.draw(st.integers(1, 3)))
    order = data.draw(st.lists(st.integers(0, len(episodes) - 1), min_size=1, max_size=5))
    return store.select(order), [episodes[number] for number in order]


def after(each, step):
    """The observation after a step, or None if that is unknown, and whether it is valid."""
    fields = each.fields
    if step == len(fields["actions"]) - 1:
        return each.final.get("observations"), bool(each.final)
    if fields["truncated"][step]:
        return None, False
    return fields["observations"][step + 1], fields["masks"][step + 1]


@settings(max_examples=40)
@given(episodes=datasets(), length=st.integers(1, 9), data=st.data())
def test_sequences_equal_a_plain_loop(episodes, length, data):
    with tempfile.TemporaryDirectory() as folder:
        view, episodes = view_of(episodes, folder, data)
        names = ["frames/top", "actions", "words"]
        sequences = view.sequences(length, [*names, NEXT, "timesteps", "returns_to_go"])
        batch = pickle.loads(pickle.dumps(sequences))[:]
    steps = [(n, t) for n, each in enumerate(episodes) for t in range(len(each.fields["actions"]))]
    assert list(zip(batch["episode"], batch["step"], strict=True)) == steps
    for start in range(len(steps)):
        for slot in range(length):
            number, step = steps[(start + slot) % len(steps)]
            fields, found = episodes[number].fields, {k: v[start] for k, v in batch.items()}
            for name in names:
                np.testing.assert_array_equal(found[name][slot], fields[name][step])
                assert found[f"masks/{name}"][slot] == fields["masks"][step]
            assert found["is_first"][slot] == (step == 0)
            assert found["is_last"][slot] == (step == len(fields["actions"]) - 1)
            assert found["timesteps"][slot] == step
            assert (
                found["returns_to_go"][slot] == (fields["rewards"] * fields["masks"])[step:].sum()
            )
            value, is_valid = after(episodes[number], step)
            assert found[f"masks/{NEXT}"][slot] == is_valid
            assert_same(found[NEXT][slot], np.zeros(3) if value is None else value)


@settings(max_examples=40)
@given(
    episodes=datasets(),
    offsets=st.lists(st.integers(-4, 4), min_size=1, max_size=4),
    pad=st.sampled_from(["zeros", "edge", 7]),
    data=st.data(),
)
def test_a_window_holds_the_observation_after_each_step(episodes, offsets, pad, data):
    with tempfile.TemporaryDirectory() as folder:
        view, episodes = view_of(episodes, folder, data)
        batch = view.windows({NEXT: offsets}, pad=pad)[:]
    for at, (number, anchor) in enumerate(zip(batch["episode"], batch["step"], strict=True)):
        observations = episodes[number].fields["observations"]
        for slot, step in enumerate(anchor + np.array(offsets)):
            nearest = np.clip(step, 0, len(observations) - 1)
            value, is_valid = after(episodes[number], nearest)
            assert batch[f"masks/{NEXT}"][at, slot] == (is_valid and step == nearest)
            if pad == "edge" and value is None:
                value = observations[nearest]
            elif value is None or (step != nearest and pad != "edge"):
                value = np.full(3, 0 if pad == "zeros" else pad, float)
            assert_same(batch[NEXT][at, slot], value)


def test_at_a_rate_the_next_observation_is_a_tick_later(path):
    with epistore.Writer(path, fps=20) as writer:
        writer.add({"observations": np.arange(4)}, final={"observations": 4})
    store = epistore.open(path)
    batch = store.windows({NEXT: 1}, rate=10)[:]
    assert batch[NEXT][:, 0].tolist() == [2, 3, 4, 0]
    assert batch[f"masks/{NEXT}"][:, 0].tolist() == [True, True, True, False]
    with pytest.raises(epistore.EpistoreError, match="whole number of steps"):
        store.windows({NEXT: 1}, rate=15)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    whole = [episode(number, length + 1, 32) for number, length in enumerate([50, 1, 70, 9, 40])]
    episodes = [
        Expected({k: v[:-1] for k, v in each.items()}, {"frames/top": each["frames/top"][-1]})
        for each in whole
    ]
    return write(tmp_path_factory.mktemp("sequences") / "s", episodes, "zstd", per_part=2)


@pytest.mark.parametrize(
    "options",
    [{"shuffle_buffer": "300kB"}, {"workers": 1}, {"resident": True}, {"weights": np.ones(170)}],
    ids=lambda options: next(iter(options)),
)
def test_a_loader_serves_a_mix_of_sequences_and_resumes(store, options):
    fields = ["frames", "next/frames/*", "actions"]
    doubled = (
        store.select([2, 3, 4])
        .sequences(8, fields)
        .map(lambda batch: batch | {"actions": 2 * batch["actions"]})
    )
    mixed = epistore.mix({"a": store.select([0, 1]).sequences(8, fields), "b": doubled})
    plain = mixed[:]
    keys = ("source", "episode", "step")
    rows = {place: row for row, place in enumerate(zip(*map(plain.get, keys), strict=True))}
    loader, resumed = Loader(mixed, 6, **options), Loader(mixed, 6, **options)
    batches = iter(loader)
    first = list(islice(batches, 5))
    resumed.load_state_dict(loader.state_dict())
    rest = list(batches)
    assert [each["step"].tolist() for each in resumed] == [each["step"].tolist() for each in rest]
    for batch in first + rest:
        chosen = [rows[place] for place in zip(*(batch[k].tolist() for k in keys), strict=True)]
        for key, values in plain.items():
            assert_same(batch[key], values[chosen], key)


def test_sequences_at_a_url_equal_those_on_disk(store, web, tmp_path):
    fetched = epistore.open(web.upload(store.path), cache=tmp_path)
    np.testing.assert_equal(fetched.sequences(20)[::7], store.sequences(20)[::7])


def test_a_state_of_windows_is_not_one_of_sequences(store):
    with pytest.raises(epistore.EpistoreError, match="other data"):
        Loader(store.sequences(4), 2).load_state_dict(Loader(store.windows(4), 2).state_dict())
    with pytest.raises(epistore.EpistoreError, match="number of steps from 1"):
        store.sequences([0, 2])
