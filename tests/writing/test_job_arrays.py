import importlib
import shutil

import pytest

import epistore
from epistore import EpistoreError
from epistore.sources.registry import formats
from tests.expected import assert_holds
from tests.stores import cli, episode, npz_source, shard_of


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def ingest_shards(source, count, **options):
    folder = source.with_name("shards")
    return [
        epistore.ingest(source, folder / f"{i}.zarr", shard=f"{i}/{count}", workers=1, **options)
        for i in range(count)
    ]


@pytest.mark.parametrize("format", list(formats()))
def test_the_shards_of_every_format_join_to_the_whole(source, path, format):
    source.mkdir()
    expected = importlib.import_module(f"tests.sources.builders.{format}").build(source)
    shards = ingest_shards(source, 3)
    assert max(map(len, shards)) < len(expected)
    assert_holds(epistore.merge([shard.path for shard in shards], path), expected)
    epistore.verify(path, source)


def test_a_job_array_is_merged_in_source_order_without_a_copy(source, path):
    expected = npz_source(source, range(24))
    shards = ingest_shards(source, 12)
    assert [len(shard) for shard in shards] == [2] * 12
    done = cli("merge", *sorted(str(shard.path) for shard in shards), path)
    assert done.returncode == 0, done.stderr
    assert_holds(epistore.open(path), expected)
    assert shard_of(path, "actions", 10).samefile(shard_of(shards[10].path, "actions"))
    assert_holds(epistore.ingest(source, path, append=True), expected)


def test_more_jobs_than_episodes_leave_empty_shards(source, path):
    expected = npz_source(source, range(2))
    shards = ingest_shards(source, 5)
    assert sorted(map(len, shards)) == [0, 0, 0, 1, 1]
    assert list(map(len, ingest_shards(source, 5))) == list(map(len, shards))
    assert_holds(epistore.merge([shard.path for shard in shards], path), expected)
    done = cli("ingest", source, path.with_name("empty"), "--shard", "0/5")
    assert (done.returncode, "0 episodes" in done.stdout) == (0, True)


def test_limit_counts_over_the_whole_source(source, path):
    expected = npz_source(source, range(9))
    shards = ingest_shards(source, 2, limit=5)
    assert_holds(epistore.merge([shard.path for shard in shards], path), expected[:5])


def test_a_missing_or_repeated_shard_is_refused(source, path):
    expected = npz_source(source, range(6))
    a, b, c = (shard.path for shard in ingest_shards(source, 3))
    with pytest.raises(EpistoreError, match=r"one of 3 shards.*: 1\."):
        epistore.merge([a, c], path)
    with pytest.raises(EpistoreError, match="holds shard 1/3, as"):
        epistore.merge([a, b, c, b], path)
    assert not path.exists()
    assert_holds(epistore.merge([c, a], path, append=True), expected[:2] + expected[4:])


def test_jobs_may_read_their_own_copy_but_not_a_changed_source(source, path, tmp_path):
    expected = npz_source(source, range(4))
    first = epistore.ingest(source, tmp_path / "0", shard=(0, 2)).path
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    second = epistore.ingest(copy, tmp_path / "1", shard=(1, 2)).path
    assert_holds(epistore.merge([second, first], path), expected)
    npz_source(copy, [4, 5])
    epistore.ingest(copy, second, shard=(1, 2), overwrite=True)
    with pytest.raises(EpistoreError, match="had other options or source files"):
        epistore.merge([first, second], tmp_path / "gap")


def test_verify_compares_every_shard_of_a_merged_store(source, path):
    npz_source(source, range(4))
    epistore.merge([shard.path for shard in ingest_shards(source, 2)], path)
    npz_source(source, [0], length=2, width=6)
    with pytest.raises(EpistoreError, match="episode 0: differs"):
        epistore.verify(path, source)


def test_append_after_a_shard_takes_the_rest_of_a_file(source, path):
    source.mkdir()
    expected = importlib.import_module("tests.sources.builders.trajectories").build(source)
    count = len(expected)
    epistore.ingest(source, path, shard=(count - 1, count))
    store = epistore.ingest(source, path, append=True)
    assert sorted(store.seq_lengths) == sorted(len(e.fields["actions"]) for e in expected)


@pytest.mark.parametrize("shard", ["2/2", "1", "-1/2", "a/b", "0/0", (1, 2, 3)])
def test_a_wrong_shard_is_refused(source, path, shard):
    with pytest.raises(EpistoreError, match="I from 0 to N-1"):
        epistore.ingest(source, path, shard=shard)


def test_an_iterable_has_no_shards(path):
    with pytest.raises(EpistoreError, match="shard is about files"):
        epistore.ingest([episode(0, 3)], path, shard="0/2")


def test_a_shard_within_a_merged_store_is_not_taken_again(source, path):
    expected = npz_source(source, range(6))
    a, b, c = (shard.path for shard in ingest_shards(source, 3))
    epistore.merge([a, b], path, append=True)
    with pytest.raises(EpistoreError, match="holds shard 0/3, as"):
        epistore.merge([a, b, c], path, append=True)
    with pytest.raises(EpistoreError, match="holds shard 0/3, as"):
        epistore.merge([path, a, b, c], path.with_name("other"))
    assert_holds(epistore.merge([c], path, append=True), expected)


def test_verify_finds_a_surplus_episode_among_merged_shards(source, path):
    npz_source(source, range(4))
    epistore.merge([shard.path for shard in ingest_shards(source, 2)], path)
    with epistore.Writer(path, append=True) as writer:
        writer.add(epistore.open(path).read(0))
    with pytest.raises(EpistoreError, match="episodes 4: they are not in this source"):
        epistore.verify(path, source)


def test_shards_from_copies_of_a_source_equal_any_of_them(source, path, tmp_path):
    npz_source(source, range(4))
    copies = [source, shutil.copytree(source, tmp_path / "copy")]
    shards = [epistore.ingest(c, tmp_path / str(i), shard=(i, 2)) for i, c in enumerate(copies)]
    epistore.merge([shard.path for shard in shards], path)
    for copy in copies:
        epistore.verify(path, copy)
