"""A store that is opened by URL, or through a cache, against the episodes that were written."""

import gc
import json
import os
import pickle
import shutil
import threading
from unittest import mock

import numpy as np
import psutil
import pytest

import epistore
from epistore.core.slots import Slots
from epistore.format.codecs import ZSTD
from epistore.format.video import VideoColumn
from epistore.io.threads import BACKGROUND
from epistore.reading.view import episodes_of
from tests.expected import assert_same
from tests.format import every_kind
from tests.processes import eventually
from tests.sources.builders import lerobot
from tests.stores import cli, edit_record, episode, flip_bit, make_store, python, shard_of, write

CAMERA = "frames/top"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(found[name], values, name)


def assert_reads(store, episodes):
    assert len(store) == len(episodes)
    for number, written in enumerate(episodes):
        for name, values in store.read(number, fields=list(written)).items():
            np.testing.assert_array_equal(values, written.get(name, True))


def data_requests(server, name):
    return [request for request in server.requests if f"/{name}/c/" in request.path]


@pytest.mark.parametrize("kind", ["web", "s3", "gcs", "hub", "mount"])
def test_every_kind_of_column_reads_as_from_disk(kind, cache, request):
    address = every_kind.FROZEN
    if kind != "mount":
        server = request.getfixturevalue(kind)
        server.lacks = ("index",)
        address = server.upload(every_kind.FROZEN)
    store, local = epistore.open(address, cache=cache), epistore.open(every_kind.FROZEN)
    assert store.seq_lengths.tolist() == local.seq_lengths.tolist()
    for number in range(len(local)) if kind in ("web", "mount") else [3]:
        assert_equal(store.read(number), local.read(number))
        assert_equal(store.final(number), local.final(number))
        assert store.attrs(number) == local.attrs(number)
    assert str(store.path) == str(address)


@pytest.mark.parametrize("lacks", ["ranges", "version", "length"])
def test_a_simple_web_server_will_do(lacks, web, path, cache):
    _, episodes = make_store(path, [30, 40, 3], "raw")
    web.lacks = (lacks, "index")
    assert_reads(epistore.open(web.upload(path), cache=cache), episodes)
    assert_reads(epistore.open(web.upload(path), cache=cache, cache_size="40kB"), episodes)


@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_batches_equal_the_local_ones(codec, is_copied, web, path, cache, monkeypatch):
    monkeypatch.setattr("epistore.reading.cached.part._EXCERPT_BYTES", 100)
    if not is_copied:
        monkeypatch.setattr("epistore.reading.cached.files.MAX_COPIED_BYTES", 0)
    local, _ = make_store(path, [5, 1, 9, 4, 7, 2, 6], codec, per_part=3)
    store = epistore.open(web.upload(path), cache=cache)
    for samples in (
        lambda s: s.windows([-2, 0, 1], pad="edge"),
        lambda s: s.select([5, 0, 2]).windows(4, resize=(4, 4)),
        lambda s: s.transitions(n_step=2),
        lambda s: epistore.mix({"a": s.windows(3), "b": local.windows(3)}),
    ):
        loaders = [epistore.Loader(samples(s), 5, seed=1) for s in (store, local)]
        for found, expected in zip(*loaders, strict=True):
            assert_equal(found, expected)
        assert loaders[0].state_dict() == loaders[1].state_dict()
    assert_equal(store.stats("actions"), local.stats("actions"))
    assert store.returns.tolist() == local.returns.tolist()


@pytest.mark.parametrize("is_mapped", [True, False])
@pytest.mark.parametrize("codec", ["keep", "h264"])
def test_video_reads_as_from_disk_in_one_call(codec, is_mapped, web, path, cache, monkeypatch):
    if is_mapped:
        monkeypatch.setattr("epistore.reading.cached.part._MIN_MAPPED_BYTES", 0)
    lerobot.build(path.with_name("source"))
    local = epistore.ingest(path.with_name("source"), path, codec=codec)
    windows = epistore.open(web.upload(path), cache=cache).windows([-1, 0], fields=CAMERA)
    expected = local.windows([-1, 0], fields=CAMERA)[np.arange(0, len(windows), 5)]
    with mock.patch.object(VideoColumn, "read_runs", wraps=VideoColumn.read_runs) as read_runs:
        assert_equal(windows[np.arange(0, len(windows), 5)], expected)
    assert read_runs.call_count == 1
    del read_runs
    gc.collect()
    assert not [m.path for m in psutil.Process().memory_maps() if str(cache) in m.path]
    shutil.rmtree(cache)
    served = 0
    for batch in epistore.Loader(windows, 4, shuffle_buffer="100kB", numpy=True):
        for at, (number, step) in enumerate(zip(batch["episode"], batch["step"], strict=True)):
            assert_same(batch[CAMERA][at], local.read(number, [step - 1, step])[CAMERA])
            served += 1
    assert served == len(windows)


def test_a_frame_that_does_not_decode_is_named_as_on_disk(web, path, cache):
    local, _ = make_store(path, [3, 4], "zstd")
    store = epistore.open(web.upload(path), cache=cache)
    broken = mock.patch.dict(vars(ZSTD), decode_into=mock.Mock(side_effect=ValueError("bad")))
    messages = []
    for each in (local, store):
        with broken, pytest.raises(epistore.EpistoreError, match="does not decode") as caught:
            each.read(1, [2])
        messages.append(str(caught.value).replace(str(each.path), ""))
    assert messages[0] == messages[1]


def test_a_window_that_does_not_decode_names_its_episode_and_step(web, path, cache):
    make_store(path, [3, 4, 2, 5], "zstd", per_part=2)
    windows = epistore.open(web.upload(path), cache=cache).windows(1)
    broken = mock.patch.dict(vars(ZSTD), decode_into=mock.Mock(side_effect=ValueError("bad")))
    with broken, pytest.raises(epistore.EpistoreError, match="of episode 3, step 2: .* does not"):
        windows[11]


def test_only_what_is_asked_for_is_fetched_and_only_once(web, path, cache):
    _, episodes = make_store(path, [20] * 12, "raw", per_part=3, size=32)
    url = web.upload(path)
    store = epistore.open(url, cache=cache)
    assert len(web.requests) == 1

    def use(store):
        np.testing.assert_array_equal(store.read(4, fields=CAMERA)[CAMERA], episodes[4][CAMERA])
        epistore.Loader(store.windows(1, fields="actions"), 2).state_dict()
        assert store.select(lambda attrs: True).final(0) == {}

    use(store)
    assert not data_requests(web, "observations")
    assert sum(r.sent for r in data_requests(web, CAMERA)) < 1.1 * episodes[4][CAMERA].nbytes
    web.requests.clear()
    use(epistore.open(url, cache=cache))
    assert len(web.requests) == 1


def meet(server, count, is_counted):
    """Hold the first requests of a kind until `count` of them are waiting."""
    barrier, met = threading.Barrier(count, timeout=20), threading.Event()

    def fault(request):
        if is_counted(request) and not met.is_set():
            barrier.wait()
            met.set()

    server.fault = fault
    return met


def test_the_parts_of_an_older_store_are_asked_at_once(web, path, cache):
    _, episodes = make_store(path, [2, 3, 4, 5, 6], per_part=1)
    edit_record(path, lambda record: [part.pop("lengths", None) for part in record["parts"]])
    met = meet(web, 5, lambda request: "seq_lengths" in request.path)
    store = epistore.open(web.upload(path), cache=cache)
    assert met.is_set()
    assert len(web.requests) == 1 + 2 * 5
    met = meet(web, 5, lambda request: "checksums" in request.path)
    assert not episodes_of(store).has_final(CAMERA).any()
    assert met.is_set()
    assert_reads(store, episodes)


def is_episode(request):
    return CAMERA in request.path and request.headers["range"].split("-")[1] not in ("", "3899")


def test_the_episodes_of_a_batch_are_fetched_at_once(web, path, cache):
    make_store(path, [4] * 6, "raw", size=32)
    windows = epistore.open(web.upload(path), cache=cache).windows(1, fields=CAMERA)
    met = meet(web, 6, is_episode)
    next(iter(epistore.Loader(windows, 24)))
    assert met.is_set()


def test_will_need_fetches_in_the_background_and_leaves_errors_to_the_read(web, path, cache):
    _, episodes = make_store(path, [4] * 3, "raw", size=32)
    flip_bit(shard_of(path, CAMERA), 9 * 32 * 32 * 3)
    store = epistore.open(web.upload(path), cache=cache, cache_size="1 MiB")
    reader, may_answer = episodes_of(store).values(CAMERA), threading.Event()
    assert reader.cost().cache_size == 2**20
    assert not any(map(is_episode, web.requests))
    web.fault = lambda request: None if may_answer.wait(20) else 500
    reader.will_need(Slots(np.zeros(2, int), np.array([[5], [9]])))
    may_answer.set()
    eventually(lambda: BACKGROUND.is_idle)
    web.requests.clear()
    np.testing.assert_array_equal(store.read(1, fields=CAMERA)[CAMERA], episodes[1][CAMERA])
    assert not data_requests(web, CAMERA)
    with pytest.raises(epistore.EpistoreError, match="episode 2 of this part fails its checksum"):
        store.read(2)


@pytest.mark.parametrize("name", [CAMERA, "actions", "episode/attrs/bytes", "episode/checksums"])
def test_damage_is_refused_and_not_remembered(name, web, path, cache):
    _, episodes = make_store(path, [3, 4], "raw")
    url = web.upload(path)
    flip_bit(shard_of(path, name), 1)
    store = epistore.open(url, cache=cache)
    with pytest.raises(epistore.EpistoreError, match=f"{url}/parts/.*{name}.*damaged"):
        store.read(0), store.attrs(0)
    flip_bit(shard_of(path, name), 1)
    assert_reads(store, episodes)
    assert store.attrs(0) == {}


def test_the_same_store_may_be_uploaded_again(web, path, cache):
    _, episodes = make_store(path, [4, 4, 4], "raw", size=32)
    store = epistore.open(web.upload(path), cache=cache)
    store.read(0)
    os.utime(shard_of(path, CAMERA), (1, 1))
    assert_reads(store, episodes)


def test_a_replaced_store_is_an_error_and_never_a_mixture(web, path, cache):
    _, episodes = make_store(path, [4, 4], "raw", size=32)
    url = web.upload(path)
    store = epistore.open(url, cache=cache)
    store.read(0)
    shutil.rmtree(path)
    with pytest.raises(epistore.EpistoreError, match="the file is missing"):
        store.read(1)
    others = [episode(number, 4, size=32) for number in (7, 8)]
    write(path, others, "raw")
    assert_reads(epistore.open(url, cache=cache), others)
    assert_reads(store.select([0]), episodes[:1])
    with pytest.raises(epistore.EpistoreError, match="the file is missing"):
        store.read(1)
    with pytest.raises(epistore.EpistoreError, match="replaced"):
        pickle.loads(pickle.dumps(store))


def test_a_server_that_stalls_is_an_error(web, path, cache, monkeypatch):
    _, episodes = make_store(path, [4])
    store, may_answer = epistore.open(web.upload(path), cache=cache), threading.Event()
    web.fault = lambda request: may_answer.wait(20) and None
    with monkeypatch.context() as patch:
        patch.setattr("epistore.io.transfer.TIMEOUT_SECONDS", 0.02)
        with pytest.raises(epistore.EpistoreError, match="could not be fetched"):
            store.read(0)
    may_answer.set()
    assert_reads(store, episodes)


def test_a_store_follows_its_url_as_it_grows(web, path, cache):
    _, episodes = make_store(path, [3, 4])
    store = epistore.open(web.upload(path), cache=cache)
    with epistore.Writer(path, append=True) as writer:
        writer.add(added := episode(2, 5))
    assert_reads(epistore.Store(episodes_of(store).refreshed()), [*episodes, added])
    epistore.compact(path, drop=[0])
    assert_reads(epistore.Store(episodes_of(store).refreshed()), [episodes[1], added])


def test_a_pickle_is_the_same_snapshot_in_another_process(web, path, cache, tmp_path):
    make_store(path, [3, 4])
    store = epistore.open(web.upload(path), cache=cache).select([1])
    (tmp_path / "pickle").write_bytes(pickle.dumps(store))
    epistore.compact(path, drop=[1])
    script = "import sys, pickle; print(pickle.load(open(sys.argv[1], 'rb')).read(0)['actions'][3])"
    assert python(script, tmp_path / "pickle").split() == ["[1003.", "1003.25]"]


def test_forked_workers_share_what_they_fetch(web, path, cache):
    from torch.utils.data import DataLoader

    local, episodes = make_store(path, [6] * 5, "raw", size=32)
    store = epistore.open(web.upload(path), cache=cache)
    np.testing.assert_array_equal(store.get_frames(0, [1])[0], local.get_frames(0, [1])[0])
    loader = DataLoader(store.windows(1), 2, num_workers=2, multiprocessing_context="fork")
    frames = np.concatenate([batch[CAMERA][:, 0].numpy().copy() for batch in loader])
    np.testing.assert_array_equal(frames, np.concatenate([each[CAMERA] for each in episodes]))
    assert len(list(filter(is_episode, web.requests))) == 5


def test_credentials_are_sent_and_never_shown_or_kept(web, path, cache):
    _, episodes = make_store(path, [3])
    url = web.upload(path)
    store = epistore.open(url.replace("//", "//me:secret@") + "?token=secret", cache=cache)
    assert_reads(store, episodes)
    assert all(r.query == "token=secret" and "authorization" in r.headers for r in web.requests)
    assert f"'{url}'" in repr(store)
    assert not any(b"secret" in f.read_bytes() for f in cache.rglob("*") if f.is_file())
    web.requests.clear()
    assert_reads(epistore.open(f"{url}?token=another", cache=cache), episodes)
    assert len(web.requests) == 1


def test_a_store_at_a_url_is_staged_and_not_changed(web, path, cache, tmp_path):
    _, episodes = make_store(path, [3, 2])
    store = epistore.open(web.upload(path), cache=cache)
    for change in (epistore.compact, epistore.clean, lambda s: epistore.add_field(s, "x", len)):
        with pytest.raises(epistore.EpistoreError, match="needs a store on disk"):
            change(store)
    assert_reads(epistore.stage(store, tmp_path / "copy.zarr"), episodes)


def test_a_store_at_a_url_is_a_source_whose_frames_are_fetched_once(web, path, cache, tmp_path):
    _, episodes = make_store(path, [3, 2], "raw", size=32)
    store = epistore.open(web.upload(path), cache=cache)
    assert_reads(epistore.ingest(store, tmp_path / "copy.zarr", workers=1), episodes)
    assert len(list(filter(is_episode, web.requests))) == 2


def test_the_commands_that_only_read_take_a_url(web, path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    lerobot.build(tmp_path / "source")
    epistore.ingest(tmp_path / "source", path, codec="keep")
    web.lacks = ("index",)
    url = web.upload(path)
    signed = f"{url}?token=secret"
    there, here = (json.loads(cli("info", each, "--json").stdout) for each in (signed, path))
    assert there == here | {"path": url}
    assert cli("show", signed).returncode == 0
    assert (tmp_path / f"{url.rpartition('/')[2]}.png").exists()
    assert len(epistore.ingest(epistore.open(url), tmp_path / "copy.zarr", workers=1)) == 4
    epistore.verify(signed)
    flip_bit(shard_of(path, "actions"), 1)
    with pytest.raises(epistore.EpistoreError, match=f"actions of episode 0: {url}/parts"):
        epistore.verify(epistore.open(signed))


def test_the_default_cache_is_the_users(web, path, tmp_path, monkeypatch):
    _, episodes = make_store(path, [3])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert_reads(epistore.open(web.upload(path)), episodes)
    assert (tmp_path / "home/epistore").is_dir()


def test_what_cannot_be_opened_says_why(web, path, cache, tmp_path):
    make_store(path, [3])
    url = web.upload(path)
    (tmp_path / "file").touch()
    for address, options, message in [
        (f"{url}/nothing", {}, "has no zarr.json"),
        (f"{url}/parts", {}, "not an epistore store"),
        (url, {"cache_size": "much"}, "cache_size takes a size"),
        (url, {"cache": f"{url}/cache"}, "cannot be a URL"),
        (url, {"cache": tmp_path / "file"}, "the cache cannot be written"),
        (path, {"cache": path / "cache"}, "inside the store"),
        (path, {"cache": None, "cache_size": "1GB"}, "give cache="),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            epistore.open(address, **{"cache": cache, **options}).read(0)
    edit_record(path, lambda record: record.update(complete=False))
    with pytest.raises(epistore.EpistoreError, match="unfinished"):
        epistore.open(url, cache=cache)
    assert len(epistore.open(url, cache=cache, partial=True)) == 1
