"""Which codec an ingest chooses for video, and what it says about that."""

import re
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import epistore
from epistore import EpistoreError
from epistore.cli.app import app
from epistore.ingesting import video_choice
from epistore.ingesting.task import Task
from epistore.inspection.description import describe
from tests.expected import assert_holds, assert_same, contents
from tests.sources.builders.lerobot import write_dataset
from tests.stores import shard_of

DECODED_BYTES = 25 * 32 * 48 * 3


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def set_limit(monkeypatch):
    return lambda size: monkeypatch.setattr(video_choice, "MAX_DECODED_BYTES", size)


def is_video(store):
    codecs = describe(store)["fields"]["frames/top"]["codecs"]
    assert codecs == ["video"] or "video" not in codecs
    return codecs == ["video"]


def ingest(*arguments):
    return CliRunner().invoke(app, ["ingest", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("share", "options", "is_kept"),
    [
        (0.7, {}, True),
        (1.3, {}, False),
        (0.7, {"limit": 1}, False),
        (0.7, {"resize": (32, 48)}, False),
        (0.7, {"codec": "zstd"}, False),
    ],
)
def test_auto_keeps_only_large_video(source, path, set_limit, caplog, share, options, is_kept):
    expected = write_dataset(source, version=3)
    set_limit(DECODED_BYTES * share)
    store = epistore.ingest(source, path, **options)
    assert is_video(store) == is_kept == ("the video is kept as it is" in caplog.text)
    assert_same(store.read(0)["frames/top"], expected[0].fields["frames/top"])


@pytest.mark.parametrize("codec", ["auto", "keep"])
def test_every_job_of_an_array_keeps_the_video(source, path, tmp_path, set_limit, codec):
    expected = write_dataset(source, version=3)
    set_limit(DECODED_BYTES * 0.7)
    shards = [
        epistore.ingest(source, tmp_path / str(i), shard=(i, 3), codec=codec) for i in range(3)
    ]
    merged = epistore.merge([shard.path for shard in shards], path)
    assert is_video(merged)
    assert_holds(merged, expected)
    epistore.verify(path, source)


@pytest.mark.parametrize("limits", [(1, 2**40), (2**40, 1)])
def test_an_ingest_ends_as_it_began(source, path, set_limit, small_tasks, monkeypatch, limits):
    expected, run, calls = write_dataset(source, version=2), Task.run, []

    def stopping(task, tick):
        calls.append(task)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run(task, tick)

    monkeypatch.setattr(Task, "run", stopping)
    set_limit(limits[0])
    with pytest.raises(KeyboardInterrupt):
        epistore.ingest(source, path, workers=1)
    set_limit(limits[1])
    for _ in range(2):  # the second time it is done
        store = epistore.ingest(source, path, workers=1)
    assert (is_video(store), len(calls)) == (limits[0] == 1, 5)
    assert_holds(store, expected)


def test_a_small_append_to_kept_video_is_kept(source, path, set_limit, caplog):
    expected = write_dataset(source, version=2)
    set_limit(1)
    epistore.ingest(source, path, limit=3)
    set_limit(2**40)
    store = epistore.ingest(source, path, append=True)
    assert is_video(store)
    assert_holds(store, expected)
    assert "options differ" not in caplog.text


def peek(episode):
    return episode | {"brightness": episode["frames/top"].mean((1, 2, 3))}


@pytest.mark.parametrize("transform", [None, lambda episode: episode, peek])
def test_packets_pass_through_stores_and_transforms(source, path, tmp_path, transform):
    write_dataset(source, version=3)
    kept = epistore.ingest(source, tmp_path / "kept", codec="keep")
    packets = shard_of(kept.path, "frames/top").read_bytes()
    for origin, codec in ((source, "keep"), (kept, "auto")):
        epistore.ingest(origin, path, codec=codec, transform=transform, overwrite=True)
        assert shard_of(path, "frames/top").read_bytes() == packets


def test_a_kept_store_can_be_decoded_changed_or_encoded(source, path, tmp_path):
    expected = write_dataset(source, version=3)
    kept = epistore.ingest(source, path, codec="keep")
    raw = epistore.ingest(kept, tmp_path / "raw", codec="raw")
    assert not is_video(raw)
    assert_holds(raw, expected)
    flipped = epistore.ingest(
        kept, tmp_path / "a", transform=lambda e: {"frames/top": ~e["frames/top"]}
    )
    assert_same(flipped.read(1)["frames/top"], ~raw.read(1)["frames/top"])
    small = epistore.ingest(kept, tmp_path / "small", resize=(8, 8), fit="crop")
    assert_holds(
        small, contents(epistore.ingest(source, tmp_path / "b", resize=(8, 8), fit="crop"))
    )
    once = epistore.ingest(kept, tmp_path / "once", codec="h264")
    assert np.abs(once.read(1)["frames/top"] - raw.read(1)["frames/top"].astype(int)).mean() < 8
    assert_holds(epistore.ingest(once, tmp_path / "twice", codec="h264"), contents(once))


def test_the_summary_compares_sizes_and_names_what_other_codecs_cost(source, path):
    write_dataset(source, version=3)
    decoded = ingest(source, path, "--codec", "raw", "--drop", "frames/wrist")
    files = [*source.glob("data/*/*"), *source.glob("videos/*/*/*")]
    ratio = describe(epistore.open(path))["bytes"] / sum(file.stat().st_size for file in files)
    assert f"{ratio:.3g} times" in decoded
    assert "--codec keep stores its" in decoded
    kept = ingest(source, path, "--codec", "keep", "--overwrite")
    assert re.search(r"frames/top +uint8\[32, 48, 3\] +video", kept)
    assert re.search(r"frames/top +raw 115 kB +zstd .* jpeg .* h264 ", kept)
    assert "--codec keep stores its" not in kept
    assert re.search(r"frames/top +zstd .* jpeg .* h264 ", decoded)


def test_a_dry_run_knows_each_codec(source, path, set_limit):
    write_dataset(source, version=2)
    set_limit(1)
    text = ingest(source, path, "--dry-run", "--keep", "frames/top", "--codec", "h264:40")
    sizes = dict(re.findall(r"^  (\S+) +([\d.]+) kB$", text, re.M))
    assert {"raw", "keep", "h264", "h264:40", "jpeg"} <= sizes.keys()
    stored = describe(epistore.ingest(source, path, keep="frames/top", codec="keep"))["bytes"]
    assert float(sizes["keep"]) * 1000 == pytest.approx(stored, rel=0.2)
    text = ingest(source, path, "--dry-run", "--keep", "frames/top")
    assert re.search(rf"auto +{sizes['keep']} kB.*the video is kept", text, re.S)


def test_video_that_fits_only_when_kept(source, path, monkeypatch):
    write_dataset(source, version=2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 30_000}))
    with pytest.raises(EpistoreError, match=r"--codec keep \(about"):
        epistore.ingest(source, path, keep="frames/top", codec="raw")
    assert is_video(epistore.ingest(source, path, keep="frames/top", codec="keep"))
