"""`edit`, against the same change made to plain arrays."""

import pickle
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import epistore
from epistore import EpistoreError
from epistore.cli.app import app
from tests.expected import Expected, assert_holds, contents, files_of
from tests.format.every_kind import FROZEN
from tests.stores import episode, flip_bit, make_store, npz_source, record_of, shard_of, write


def filmed(path, codec):
    episodes = []
    for number in range(4):
        fields = episode(number, 11, size=32) | {"masks": np.arange(11) != 1}
        final = {name: fields[name][0] for name in ("frames/top", "observations") if number != 2}
        episodes.append(Expected(fields, final, {"task": "push", "n": number}))
    return write(path, episodes, codec, per_part=2)


def trimmed(before, steps):
    length = len(before.fields["masks"])
    stop = range(length)[steps].stop
    final = {name: before.fields[name][stop] for name in before.final if stop < length}
    fields = {name: rows[steps] for name, rows in before.fields.items()}
    return Expected(fields, before.final | final, before.attrs)


@pytest.mark.parametrize("codec", ["raw", "h264"])
def test_a_label_changes_and_no_frame_is_copied(path, codec):
    store = filmed(path, codec)
    before, address = contents(store), pickle.dumps(store)
    frames, untouched = shard_of(path, "frames/top", 1), record_of(path)["parts"][0]
    edited = epistore.edit(store, attrs={-1: {"task": "pull", "success": np.True_}})
    assert edited.attrs(3) == {"task": "pull", "n": 3, "success": True}
    assert_holds(edited, [*before[:3], Expected(before[3].fields, before[3].final)])
    assert shard_of(path, "frames/top", 1).samefile(frames)
    assert record_of(path)["parts"][0] == untouched
    assert record_of(path)["format"] == (3 if codec == "h264" else 1)
    assert_holds(pickle.loads(address), before)
    assert_holds(store, before)
    epistore.clean(path)
    epistore.verify(path)


@pytest.mark.parametrize("codec", ["raw", "lz4", "jpeg", "h264"])
def test_a_trim_keeps_every_pixel_and_moves_the_final_observation(path, codec):
    before = contents(filmed(path, codec))
    trim = {0: slice(3, None), 1: slice(-6), 2: slice(5, 6), 3: slice(1, 7)}
    assert_holds(epistore.edit(path, trim=trim), [trimmed(before[n], trim[n]) for n in trim])
    epistore.verify(path)


def test_a_sources_own_video_is_trimmed_between_keyframes(path):
    source = FROZEN.parents[1] / "sources/data/lerobot_0.4.4_video"
    before = contents(epistore.ingest(source, path, codec="keep", workers=1))
    before[1] = trimmed(before[1], slice(1, -2))
    assert_holds(epistore.edit(path, trim={1: slice(1, -2)}), before)
    assert record_of(path)["format"] == 3
    epistore.verify(path, decode=True)


@pytest.mark.parametrize("trim", [{}, {1: slice(1, None), 3: slice(1)}])
def test_every_change_at_once_on_every_kind_of_field(path, trim):
    shutil.copytree(FROZEN, path)
    before = contents(epistore.open(path))

    def renamed(values):
        names = {"features": "words", "words": "features", "actions/arm": "motor/arm"}
        return {names.get(k, k.replace("actions/", "motor/")): v for k, v in values.items()}

    expected = []
    for number, each in enumerate(before):
        each = trimmed(each, trim.get(number, slice(None)))
        for values in (each.fields, each.final):
            values.pop("frames/top", None)
        attrs = {"fps": 5 if number == 1 else 30}
        expected.append(Expected(renamed(each.fields), renamed(each.final), attrs))
    rename = {"features": "words", "words": "features", "actions": "motor"}
    store = epistore.edit(
        path, attrs={1: {"fps": 5}}, trim=trim, rename=rename, drop_fields="frames/top", fps=30
    )
    assert_holds(store, expected)
    epistore.clean(path)
    epistore.verify(path)
    assert not list(path.glob("parts/*/frames/top"))


def test_names_are_set_kept_and_removed_without_touching_a_part(path):
    make_store(path, [2, 3])
    parts = files_of(path / "parts")
    assert epistore.edit(path, names={"actions": ["x", "y"]}).fields["actions"].names == ("x", "y")
    assert files_of(path / "parts") == parts
    assert epistore.edit(path, rename={"actions": "a"}).fields["a"].names == ("x", "y")
    assert epistore.edit(path, names={"a": None}).fields["a"].names is None


def test_an_edit_that_changes_nothing_writes_nothing(path):
    filmed(path, "raw")
    before = files_of(path)
    epistore.edit(path, attrs={0: {"task": "push"}}, trim={1: slice(None)})
    assert files_of(path) == before


def test_an_append_still_knows_what_was_taken(path, tmp_path):
    npz_source(tmp_path / "source", [0, 1])
    epistore.ingest(tmp_path / "source", path, workers=1)
    epistore.edit(path, attrs={0: {"good": False}}, trim={1: slice(1)})
    npz_source(tmp_path / "source", [2])
    store = epistore.ingest(tmp_path / "source", path, workers=1, append=True)
    assert store.seq_lengths.tolist() == [3, 1, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attrs": {2: {"a": 1}}}, "no episode 2"),
        ({"attrs": {"task": "push"}}, "integers"),
        ({"attrs": {0: "push"}}, "take a dict"),
        ({"attrs": {0: {"a": 1}, 1: {"a": object()}}}, "JSON"),
        ({"attrs": {1: {}, -1: {}}}, "twice"),
        ({"trim": {0: slice(5, None)}}, "keeps none"),
        ({"trim": {0: slice(None, None, 2)}}, "run of steps"),
        ({"trim": {0: 1}}, "run of steps"),
        ({"trim": [1]}, "takes a dict"),
        ({"rename": {"action": "a"}}, "Did you mean 'actions'"),
        ({"rename": {"actions": "rewards"}}, "two fields"),
        ({"rename": {"actions": "masks"}}, "reserved"),
        ({"rename": {"actions": "../a"}}, "Zarr path"),
        ({"rename": {"actions": "frames/a"}}, "height, width"),
        ({"drop_fields": "*"}, "every field"),
        ({"drop_fields": ["reward"]}, "Did you mean"),
        ({"fps": 0}, "above 0"),
        ({"names": {"actions": ["x"]}}, "1 names"),
        ({"names": {"action": ["x"]}}, "Did you mean"),
    ],
)
def test_a_bad_edit_changes_nothing(path, change, message):
    make_store(path, [2, 3], per_part=1)
    before = files_of(path)
    with pytest.raises(EpistoreError, match=message):
        epistore.edit(path, **change)
    assert files_of(path) == before


@pytest.mark.parametrize(
    ("array", "change"),
    [
        ("episode/attrs/bytes", {"fps": 3}),
        ("final/masks", {"fps": 3}),
        ("actions", {"trim": {0: slice(5)}}),
    ],
)
def test_an_edit_does_not_hide_damage(path, array, change):
    filmed(path, "raw")
    flip_bit(shard_of(path, array), 3)
    with pytest.raises(EpistoreError, match="checksum"):
        epistore.edit(path, **change)


def test_the_command(path):
    _, episodes = make_store(path, [4, 4, 4])
    flags = (
        "--attr 0,2:success=true --attr 1:task=a=b --trim 1-2=1:-1 --rename actions=a "
        "--drop-field frames --drop-field observations --fps 20 --names a=x,y"
    )
    assert CliRunner().invoke(app, ["edit", str(path), *flags.split()]).exit_code == 0
    cuts = [slice(None), slice(1, 3), slice(1, 3)]
    attrs = [{"success": True}, {"task": "a=b", "fps": 20}, {"success": True}]
    expected = [
        Expected({"a": each["actions"][cut], "rewards": each["rewards"][cut]}, {}, labels)
        for each, cut, labels in zip(episodes, cuts, attrs, strict=True)
    ]
    assert_holds(epistore.open(path), expected)
    assert epistore.open(path).fields["a"].names == ("x", "y")
    for bad in ([], ["--trim", "1"], ["--attr", "a=1"], ["--attr", "0:a=True"]):
        assert isinstance(
            CliRunner().invoke(app, ["edit", str(path), *bad]).exception, EpistoreError
        )
