"""A store or a view as the source of an ingest."""

import numpy as np
import pytest
from typer.testing import CliRunner

import epistore
from epistore import Episode, EpistoreError
from epistore.cli.app import app
from epistore.core.rows import object_rows
from epistore.ingesting.task import Task
from tests.expected import assert_holds, assert_same, contents, files_of
from tests.stores import episode, flip_bit, make_store, shard_of


def rich(number):
    """With every kind of field. Odd episodes have final observations."""
    length = 3 + number
    fields = episode(number, length, size=16) | {
        "masks": np.arange(length) != 1,
        "said": [f"step {t}" for t in range(length)],
        "points": object_rows([np.ones((t, 2)) for t in range(length)]),
    }
    final = {name: fields[name][1] for name in ("frames/top", "observations", "said", "points")}
    attrs = {"source": f"robot {number}", "splits": ["val" if number % 3 == 0 else "train"]}
    return Episode(fields, attrs, final if number % 2 else {}, {"actions": ("x", "y")})


def rich_store(path, codec="auto", count=6):
    return epistore.ingest(map(rich, range(count)), path, codec=codec)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.zarr"


@pytest.mark.parametrize("codec", ["raw", "lz4", "zstd", "jpeg"])
def test_everything_comes_along_and_encoded_frames_are_untouched(source, path, codec):
    rich_store(source, codec)
    store = epistore.add_field(source, "double", lambda e: e["rewards"] * 2)
    before = files_of(source)
    copy = epistore.ingest(store, path)
    assert_holds(copy, contents(store))
    assert copy.fields["actions"].names == ("x", "y")
    for array in ("frames/top", "final/frames/top"):
        assert shard_of(path, array).read_bytes() == shard_of(source, array).read_bytes()
    epistore.verify(path, source)
    assert files_of(source) == before


def test_a_view_keeps_its_order_and_repeats_in_any_number_of_workers(source, path, small_tasks):
    view = rich_store(source, "jpeg").select([4, 1, 1, 3])
    assert_holds(epistore.ingest(view, path, codec="raw", workers=2), contents(view))


def test_the_options_of_an_ingest_apply(source, path):
    store = rich_store(source, "zstd")
    options = {"keep": ["frames", "actions"], "rename": {"actions": "moves"}, "limit": 2}
    copy = epistore.ingest(source, path, split="train", resize=(16, 20), fit="pad", **options)
    assert (len(copy), list(copy.fields)) == (2, ["frames/top", "moves"])
    assert copy.fields["moves"].names == ("x", "y")
    assert_same(copy.read(1)["frames/top"][:, :, 2:18], store.read(2)["frames/top"])
    assert_same(copy.final(0)["frames/top"][:, 2:18], store.final(1)["frames/top"])


def test_a_transform_sees_arrays_and_spares_the_frames_that_it_leaves(source, path):
    store = rich_store(source, "jpeg")
    copy = epistore.ingest(
        store, path, transform=lambda e: e | {"top": e["frames/top"].max((1, 2))}
    )
    assert_same(copy.read(5)["top"], store.read(5)["frames/top"].max((1, 2)))
    assert shard_of(path, "frames/top").read_bytes() == shard_of(source, "frames/top").read_bytes()


def test_shards_of_a_store_merge_to_the_whole(source, path, tmp_path):
    store = rich_store(source)
    shards = [epistore.ingest(source, tmp_path / str(i), shard=(i, 3)).path for i in range(3)]
    assert_holds(epistore.merge(shards[::-1], path), contents(store))


def test_it_resumes(source, path, small_tasks, monkeypatch):
    store, run, calls = rich_store(source), Task.run, []

    def counted(task, tick):
        calls.append(task.plan.spans[0].unit.index)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return run(task, tick)

    monkeypatch.setattr(Task, "run", counted)
    with pytest.raises(KeyboardInterrupt):
        epistore.ingest(store, path, workers=1)
    for _ in range(2):
        assert_holds(epistore.ingest(source, path, workers=1), contents(store))
    assert calls == [0, 1, 2, 2, 3, 4, 5]


def test_append_takes_only_new_episodes_and_refuses_renumbered_ones(source, path):
    make_store(source, [3, 4, 5], per_part=1)
    epistore.ingest(source, path)
    with epistore.Writer(source, append=True) as writer:
        writer.add(episode(7, 2))
    grown = epistore.compact(source)
    assert_holds(epistore.ingest(source, path, append=True), contents(grown))
    epistore.compact(source, drop=[1])
    with pytest.raises(EpistoreError, match="episode 1: it has changed since"):
        epistore.ingest(source, path, append=True)


@pytest.mark.parametrize("array", ["frames/top", "actions", "masks"])
def test_damage_is_not_copied(source, path, array):
    store = rich_store(source, "lz4")
    expected = contents(store)
    flip_bit(shard_of(source, array), 2)
    with pytest.raises(EpistoreError, match="episode 0: "):
        epistore.ingest(source, path)
    assert_holds(epistore.ingest(source, path, skip_bad=True), expected[1:])


def test_a_store_is_its_own_source_only_with_overwrite(source, tmp_path):
    store = rich_store(source, "lz4")
    expected = contents(store)
    (link := tmp_path / "link").symlink_to(source)
    for target, options in ((source, {}), (link, {"append": True}), (source / "inner", {})):
        with pytest.raises(EpistoreError, match="its own source|inside the source"):
            epistore.ingest(store, target, **options)
    assert not (source / "inner").exists()
    assert_holds(epistore.ingest(store.select([3, 0]), source, overwrite=True), expected[3::-3])


def test_the_command_takes_several_stores_but_no_mixture(source, path, tmp_path):
    store = rich_store(source, count=2)
    done = CliRunner().invoke(app, ["ingest", str(source), str(source), str(path)])
    assert "Ingested 4 episodes (14 steps) from epistore" in done.stdout
    assert_holds(epistore.open(path), contents(store) * 2)
    with pytest.raises(EpistoreError, match="other sources are not"):
        epistore.ingest([source, tmp_path / "other.npz"], tmp_path / "mixed")


@pytest.mark.parametrize("codec", ["raw", "h264"])
def test_a_store_on_a_server_is_fetched_once(source, path, tmp_path, web, monkeypatch, codec):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store, url = rich_store(source, codec), web.upload(source)
    copy = epistore.ingest(f"{url}?key=secret", path)
    assert_holds(copy, contents(store))
    assert not any(b"secret" in content for content, _ in files_of(path).values())
    frames = [(r.path, r.headers.get("range")) for r in web.requests if "/top/c/" in r.path]
    assert len(set(frames)) == len(frames)
    web.lacks = ("index",)
    for address in (url, f"{web.upload(tmp_path)}/source.zarr/"):
        assert len(epistore.ingest(address, path, limit=1, overwrite=True)) == 1
    view = epistore.open(url, cache=tmp_path / "other").select([5, 2])
    assert_holds(epistore.ingest(view, tmp_path / "some"), contents(store.select([5, 2])))


@pytest.mark.parametrize("array", ["frames/top", "actions"])
def test_damage_on_a_server_is_not_copied(source, path, tmp_path, web, array):
    rich_store(source)
    flip_bit(shard_of(source, array), 2)
    with pytest.raises(EpistoreError, match="episode 0: .*fails its checksum"):
        epistore.ingest(epistore.open(web.upload(source), cache=tmp_path / "cache"), path)
