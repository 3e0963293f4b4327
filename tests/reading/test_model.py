"""Write, reopen, read and windows against a list of dicts and plain loops."""

import pickle
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.expected import Expected, assert_holds, assert_same
from tests.stores import decoded, encoded, episode, write

NAMES = ["frames/top", "actions", "rewards"]
offsets = st.lists(st.integers(-6, 6), min_size=1, max_size=5)
bounds = st.none() | st.integers(-7, 7)
pads = st.sampled_from(["zeros", "edge", 7])


@st.composite
def datasets(draw):
    episodes = []
    for number, length in enumerate(draw(st.lists(st.integers(1, 7), min_size=1, max_size=6))):
        fields = episode(number, length) | {"words": [f"{number}:{t}" for t in range(length)]}
        if draw(st.booleans()):
            fields["masks"] = np.array(
                draw(st.lists(st.booleans(), min_size=length, max_size=length))
            )
        final = {"observations": np.full(3, number + 0.5)} if draw(st.booleans()) else {}
        episodes.append(Expected(fields, final, {"number": number}))
    return episodes


def model_window(fields, name, anchor, steps, pad, align):
    values, length = fields[name], len(fields[name])
    valid = fields.get("masks", np.ones(length, bool))
    steps = [anchor + offset for offset in steps]
    nearest = [min(max(step, 0), length - 1) for step in steps]
    if align == "right":
        inside = [step for step in steps if 0 <= step < length]
        nearest = (inside or nearest)[:1] * (len(steps) - len(inside)) + inside
        steps = [-1] * (len(steps) - len(inside)) + inside
    rows, masks = [], []
    for step, edge in zip(steps, nearest, strict=True):
        is_inside = 0 <= step < length
        filler = np.full_like(values[0], pad if isinstance(pad, int) else 0)
        rows.append(values[edge] if is_inside or pad == "edge" else filler)
        masks.append(is_inside and valid[step])
    return np.stack(rows), np.array(masks)


@pytest.mark.parametrize("access", ["copied", "mapped", "unmappable"])
@pytest.mark.parametrize("codec", ["raw", "zstd", "lz4", "jpeg"])
@settings(max_examples=25)
@given(episodes=datasets(), per_part=st.integers(1, 4), data=st.data())
def test_a_store_equals_its_model(codec, access, episodes, per_part, data):
    written, map_limit = episodes, 0 if access == "unmappable" else 9999
    if codec == "jpeg":
        files = [[encoded(frame) for frame in e.fields["frames/top"]] for e in episodes]
        written, episodes = (
            [
                Expected(e.fields | {"frames/top": form(each)}, e.final, e.attrs)
                for e, each in zip(episodes, files, strict=True)
            ]
            for form in (list, decoded)
        )
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("epistore.format.disk.sync"),
        mock.patch(
            "epistore.reading.mapped_files.MIN_MAPPED_BYTES", 2**30 if access == "copied" else 0
        ),
        mock.patch("epistore.io.mapping.map_limit", return_value=map_limit),
    ):
        store = write(Path(folder, "s"), written, codec, per_part)
        assert_holds(store, episodes)
        order = data.draw(st.lists(st.integers(0, len(episodes) - 1), min_size=1, max_size=6))
        view, episodes = (
            pickle.loads(pickle.dumps(store.select(order))),
            [episodes[i] for i in order],
        )
        check_read(view, episodes, data)
        check_windows(view, episodes, data)


def check_read(view, episodes, data):
    index, steps = data.draw(st.integers(0, len(view) - 1)), data.draw(offsets)
    found, fields = view.read(index, steps), episodes[index].fields
    for name in NAMES:
        values, masks = model_window(fields, name, 0, steps, "zeros", "left")
        assert_same(found[name], values)
        assert_same(found["masks"], masks)
    words = dict(enumerate(fields["words"]))
    assert found["words"].tolist() == [words.get(step, "") for step in steps]


def check_windows(view, episodes, data):
    wanted = data.draw(st.dictionaries(st.sampled_from(NAMES), offsets, min_size=1))
    pad = data.draw(st.none() | pads | st.dictionaries(st.sampled_from(NAMES), pads))
    anchors = slice(data.draw(bounds), data.draw(bounds), data.draw(st.none() | st.integers(1, 3)))
    align = data.draw(st.sampled_from(["left", "right"]))
    windows = view.windows(wanted, pad=pad, anchors=anchors, align=align)
    every_offset = [offset for steps in wanted.values() for offset in steps]
    places = [
        (index, anchor)
        for index, length in enumerate(len(e.fields["actions"]) for e in episodes)
        for anchor in range(length)[anchors]
        if pad is not None or all(0 <= anchor + offset < length for offset in every_offset)
    ]
    assert len(windows) == len(places)
    order = data.draw(st.permutations(range(len(places))))
    batch = windows[order]
    assert batch.keys() == {"episode", "step", *wanted, *(f"masks/{name}" for name in wanted)}
    for row, number in enumerate(order):
        index, anchor = places[number]
        for found in ({key: values[row] for key, values in batch.items()}, windows[number]):
            assert (found["episode"], found["step"]) == (index, anchor)
            for name, steps in wanted.items():
                own_pad = pad.get(name) if isinstance(pad, dict) else pad
                fields = episodes[index].fields
                values, masks = model_window(fields, name, anchor, steps, own_pad, align)
                assert_same(found[name], values, name)
                assert_same(found[f"masks/{name}"], masks, name)
