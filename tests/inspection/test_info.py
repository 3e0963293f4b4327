"""`epistore info` as it is typed, and how a Store prints."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import epistore
from epistore.cli.app import app
from epistore.inspection import budget, of_source
from tests.expected import Expected
from tests.inspection.kept import kept_store
from tests.sources.videos import numbered_frames
from tests.stores import edit_record, episode, make_store, npz_source, write


def info(*arguments):
    return CliRunner().invoke(app, ["info", *map(str, arguments)], catch_exceptions=False)


def report_of(*arguments):
    return json.loads(info(*arguments, "--json").stdout, parse_constant=pytest.fail)


def test_bridge_has_each_episode_in_both_splits_and_a_black_camera(samples, path):
    source = samples / "rlds" / "octo_bridge_debug"
    store = epistore.ingest(source, path, workers=1)
    actions = [store.read(i, fields="actions")["actions"].tobytes() for i in range(50)]
    pairs = [[i, actions.index(actions[i], 25)] for i in range(25)]
    for report in (report_of(source), report_of(path)):
        leak, black, *others = report["warnings"]
        # One demonstration, which is in both splits, has an unused gripper.
        assert {w["kind"]: w["episodes"] for w in others} == {"never_moves": [0, 28]}
        assert (leak["kind"], leak["groups"]) == ("split_leak", pairs)
        assert (black["field"], black["episodes"]) == ("frames/image_3", list(range(50)))
        assert report["splits"] == {"train": 25, "val": 25}
    kinds = [w["kind"] for w in report_of(source, "--split", "val")["warnings"]]
    assert kinds == ["black", "jump"]
    assert "warning: frames/image_3 is black in episodes 0-49." in info(path).stdout


def test_a_source_is_described_as_its_store_is_and_left_alone(path, tmp_path):
    npz_source(tmp_path / "source", range(4))
    epistore.ingest(tmp_path / "source", path, workers=1)
    before = sorted(tmp_path.rglob("*"))
    source, store = report_of(tmp_path / "source" / "*.npz"), report_of(path)
    assert sorted(tmp_path.rglob("*")) == before
    assert list(source) == list(store)
    different = {key for key in source if source[key] != store[key]} - {"notes"}
    assert different == {
        "path",
        "format",
        "format_version",
        "written_by",
        "parts",
        "bytes",
        "fields",
    }
    assert (source["path"], source["format"]) == (str(tmp_path / "source"), "episode_npz")
    assert info(tmp_path / "source").stdout.endswith("Checked every step of 4 episodes.\n")


def test_the_manual_names_every_key(path):
    make_store(path, [3, 3])
    epistore.merge([path, path], path.with_name("twice"))
    report = report_of(path.with_name("twice"))
    page = (Path(__file__).parents[2] / "docs" / "checks.md").read_text()
    parts = report["fields"]["actions"], report["lengths"], report["checked"], report["warnings"][0]
    assert [key for part in (report, *parts) for key in part if f"`{key}`" not in page] == []


def test_a_large_source_is_read_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(of_source, "BUDGET_BYTES", 200)
    npz_source(tmp_path / "source", range(5))
    assert "Checked the first 2 episodes. --all checks" in info(tmp_path / "source").stdout
    assert report_of(tmp_path / "source")["steps"] is None
    assert report_of(tmp_path / "source", "--all")["steps"] == 15


def test_bad_episodes_of_a_source_are_warnings_that_name_their_file(tmp_path):
    npz_source(tmp_path / "source", range(4))
    npz_source(tmp_path / "source", [4], width=2)
    (cut := tmp_path / "source" / "1.npz").write_bytes(cut.read_bytes()[:200])
    np.savez(tmp_path / "source" / "2.npz", obs=np.full((3, 4), np.nan), actions=np.arange(3))
    report = report_of(tmp_path / "source")
    found = [(w["kind"], re.search(r"\d.npz", w["message"])[0]) for w in report["warnings"]]
    assert found == [("unreadable", "1.npz"), ("unreadable", "4.npz"), ("non_finite", "2.npz")]
    assert not report["checked"]["everything"]


def test_an_unfinished_store_says_how_to_resume(path):
    make_store(path, [2, 3])
    edit_record(path, lambda record: record.update(complete=False))
    done = info(path)
    assert re.search("2 episodes.*unfinished", done.stdout)
    assert "Run the same ingest again" in done.stderr
    assert report_of(path)["unfinished"]


def test_a_store_without_episodes(path):
    write(path, [])
    assert "0 episodes" in info(path).stdout
    assert report_of(path)["lengths"] is None
    assert "0 episodes" in repr(epistore.open(path))


def test_options_of_a_source_are_refused_for_a_store(path):
    make_store(path, [2])
    with pytest.raises(epistore.EpistoreError, match="are for sources"):
        info(path, "--split", "train")


def test_text_from_a_dataset_stays_text(path):
    name, text = "a&amp;\x9b2J'$x$", "\x1b]0;title\x07\n\x7f\u202e\ud800"
    store = write(
        path, [Expected({name: np.full(2, np.nan)}, attrs={"task": text, "splits": [text]})]
    )
    for printed in (info(path).stdout, info(path, "--json").stdout, repr(store)):
        assert printed.replace("\n", "").isprintable()
    report = report_of(path)
    assert (list(report["fields"]), report["tasks"]) == ([name], {text: 1})


def test_html_is_an_escaped_table(tmp_path):
    store = write(tmp_path / "<script>", [{"a&amp;b": np.zeros((2, 3))}])
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(store._repr_html_())
    assert tags == {"div", "p", "b", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert {str(store.path), "a&amp;b", "float64[3]"} <= set(texts)


def test_a_store_prints_briefly_and_without_its_data(path):
    many = {f"sensor_{number}": np.zeros(3) for number in range(30)}
    store = write(path, [episode(0, 3) | many, episode(1, 3) | many])
    shutil.rmtree(path / "parts")
    lines = repr(store.select([1])).splitlines()
    assert lines[0] == f"<Store '{path}': 1 of 2 episodes, 3 steps"
    assert lines[1].split(maxsplit=1) == ["frames/top", "uint8[8, 8, 3]"]
    assert (len(lines), lines[-1]) == (21, "  and 15 more>")
    assert "sensor_29" in store._repr_html_()


def test_each_episode_is_listed_with_its_warnings(path):
    episodes = [
        epistore.Episode(episode(n, 3 + n), names={"actions": ["x", "y"]}) for n in range(3)
    ]
    episodes[0].attrs["task"], episodes[1].attrs["incomplete"] = "push", True
    episodes[2]["rewards"][0] = np.nan
    epistore.ingest(episodes, path)
    report = report_of(path, "--episodes")
    assert [tuple(entry.values()) for entry in report["episode_list"]] == [
        (0, 3, 6, "push", []),
        (1, 4, 10, None, [{"kind": "incomplete", "field": None}]),
        (2, 5, None, None, [{"kind": "non_finite", "field": "rewards"}]),
    ]
    assert report["fields"]["actions"]["names"] == ["x", "y"]
    text = info(path, "--episodes").stdout
    worst_first = r"2 +5 +1.00 +non_finite +0:1 .*\n +1 +4 +10 +0.40 +incomplete +0:4 .*\n"
    assert re.search(worst_first + r" +0 +3 +6 +push\n", text)
    assert "  actions  x, y\n" in text
    assert "warning: the recording of episode 1 is incomplete." in text


def test_a_source_lists_the_same_episodes_as_its_store(path, tmp_path):
    npz_source(tmp_path / "source", range(3))
    epistore.ingest(tmp_path / "source", path)
    source, store = (
        report_of(p, "--episodes")["episode_list"] for p in (tmp_path / "source", path)
    )
    assert (source, [entry["length"] for entry in source]) == (store, [3, 3, 3])


@pytest.mark.parametrize(("distance", "is_far"), [(2, False), (250, True)])
def test_kept_video_is_checked_and_far_keyframes_are_noted(
    path, tmp_path, caplog, distance, is_far
):
    frames = numbered_frames(60)
    frames[:30] = 0
    kept_store(tmp_path / "source", path, frames, distance)
    report = report_of(path)
    assert report["fields"]["frames/camera_0"]["codecs"] == ["video"]
    assert [warning["kind"] for warning in report["warnings"]] == ["black"]
    assert report_of(path, "--all")["checked"]["fields"]["frames/camera_0"] == 60
    for text in (info(path).stdout, caplog.text):
        assert bool(re.search("far apart.*shuffle_buffer.*--codec h264", text)) == is_far


def test_far_keyframes_make_the_sample_of_episodes_smaller(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "BUDGET_BYTES", 2**22)
    checked = []
    for distance in (2, 250):
        frames = numbered_frames(100, size=(64, 64))
        store = kept_store(
            tmp_path / f"{distance}", tmp_path / f"{distance}.zarr", frames, distance
        )
        many = epistore.ingest(store.select([0] * 4), tmp_path / f"many{distance}")
        checked.append(report_of(many.path)["checked"]["fields"]["frames/camera_0"])
    assert checked == [4 * 8, 8]


def test_a_store_at_a_url_is_described_from_a_sample(path, tmp_path, web, monkeypatch):
    make_store(path, [20] * 30, "raw", per_part=15, size=64)
    url, local = web.upload(path), report_of(path)
    web.lacks = ("index",)
    monkeypatch.setattr(budget, "FETCH_BYTES", 2**19)
    remote = report_of(f"{url}?key=secret", "--cache", tmp_path / "cache", "--cache-size", "50MB")
    assert {key for key in local if local[key] != remote[key]} == {"path", "checked"}
    assert (remote["path"], remote["checked"]["fields"]["frames/top"]) == (url, 2 * 20)
    assert web.sent < local["bytes"] / 8
    assert any((tmp_path / "cache").iterdir())


def test_a_source_at_a_url_is_not_taken_for_a_store(tmp_path, web):
    npz_source(tmp_path / "source", range(2))
    assert report_of(web.upload(tmp_path / "source"))["format"] == "episode_npz"
