import tarfile

import numpy as np
import pytest
from PIL import Image

import epistore
from epistore import EpistoreError
from tests.expected import Expected, assert_holds, assert_same, contents, files_of
from tests.stores import encoded, episode, npz_source, record_of


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def test_any_number_of_workers_makes_the_same_store(source, tmp_path, small_tasks):
    expected = npz_source(source, range(30))
    stores = [epistore.ingest(source, tmp_path / str(n), workers=n) for n in (1, 3)]
    assert_holds(stores[0], expected)
    assert_holds(stores[1], contents(stores[0]))
    counts = [[part["episodes"] for part in record_of(s.path)["parts"]] for s in stores]
    assert counts[0] == counts[1]
    assert 10 < len(counts[0]) <= 30


def test_lists_and_globs_keep_their_order(source, tmp_path):
    expected = npz_source(source, [1, 2, 10])
    assert_holds(epistore.ingest(f"{source}/*.npz", tmp_path / "a"), expected)
    assert_holds(
        epistore.ingest([source / "10.npz", source / "1.npz"], tmp_path / "b"), expected[::-2]
    )


def test_a_finished_ingest_is_not_done_again_and_a_changed_one_says_what_changed(source, path):
    npz_source(source, range(3))
    epistore.ingest(source, path)
    before = files_of(path)
    assert len(epistore.ingest(source, path, workers=2)) == 3
    with pytest.raises(EpistoreError, match="codec was 'auto' and is now 'raw'"):
        epistore.ingest(source, path, codec="raw")
    npz_source(source, [1, 7], length=4)
    with pytest.raises(EpistoreError, match=r"changed: \S+/1.npz; new: \S+/7.npz"):
        epistore.ingest(source, path)
    with pytest.raises(EpistoreError, match="1.npz: it has changed since"):
        epistore.ingest(source, path, append=True)
    assert files_of(path) == before


def test_a_store_inside_its_source_folder_is_no_change_to_the_source(source):
    expected = npz_source(source, range(3))
    for _ in range(2):
        assert_holds(epistore.ingest(source, source / "store.zarr"), expected)


def test_append_takes_only_what_is_new_also_after_merge_and_compact(source, path, tmp_path):
    expected = npz_source(source, range(3))
    epistore.merge([epistore.ingest(source, tmp_path / "first").path], path)
    epistore.compact(path, drop=[0])
    expected += npz_source(source, [3, 4])
    assert_holds(epistore.ingest(source, path, append=True), expected[1:])


def test_a_mismatched_append_and_a_failed_overwrite_change_nothing(source, path, tmp_path):
    npz_source(source, range(2))
    epistore.ingest(source, path)
    before = files_of(path)
    npz_source(tmp_path / "wide", range(2), width=5)
    with pytest.raises(EpistoreError, match=r"wide/0.npz.*float64\[5\], not float64\[4\]"):
        epistore.ingest(tmp_path / "wide", path, append=True)
    with pytest.raises(EpistoreError, match="differ in length"):
        epistore.ingest([episode(0, 2), {"a": [1], "b": [1, 2]}], path, overwrite=True)
    assert files_of(path) == before


@pytest.mark.parametrize("workers", [1, 2])
def test_a_shape_that_changes_is_never_skipped(source, path, workers, small_tasks):
    npz_source(source, range(3))
    npz_source(source, [3], width=5)
    with pytest.raises(EpistoreError, match="3.npz.*fields differ"):
        epistore.ingest(source, path, workers=workers, skip_bad=True)
    with pytest.raises(EpistoreError):
        epistore.open(path)


def test_skip_bad_goes_on_from_a_failed_run_and_lists_what_it_left(
    source, path, small_tasks, caplog
):
    expected = npz_source(source, range(5))
    (source / "3.npz").write_bytes((source / "3.npz").read_bytes()[:100])
    with pytest.raises(EpistoreError, match="3.npz"):
        epistore.ingest(source, path, workers=1)
    with pytest.raises(EpistoreError, match="unfinished.*resume.*partial=True"):
        epistore.open(path)
    assert_holds(epistore.open(path, partial=True), expected[:3])
    for other in (lambda: epistore.Writer(path, append=True), lambda: epistore.compact(path)):
        with pytest.raises(EpistoreError, match="unfinished"):
            other()
    with pytest.raises(EpistoreError, match="not the same one.*limit was None"):
        epistore.ingest(source, path, limit=2)
    assert_holds(epistore.ingest(source, path, skip_bad=True), expected[:3] + expected[4:])
    assert f"skipped: {source}/3.npz" in caplog.text
    epistore.verify(path, source)


def test_an_unfinished_ingest_can_be_given_up(source, path, tmp_path, small_tasks):
    kept = contents(epistore.ingest([{"observations": np.ones((1, 4)), "actions": [1]}], path))
    npz_source(source, range(3))
    (source / "2.npz").write_bytes(b"PK\3\4")
    for target in (path, tmp_path / "new"):
        with pytest.raises(EpistoreError, match="2.npz"):
            epistore.ingest(source, target, append=True, workers=1)
    assert_holds(epistore.open(path), kept)
    assert epistore.clean(path) == 0
    assert epistore.clean(path, unfinished=True) > 0
    assert_holds(epistore.compact(path), kept)
    epistore.clean(tmp_path / "new", unfinished=True)
    assert not list((tmp_path / "new").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "rlsd"}, "Did you mean 'rlds'"),
        ({"format": "rlds"}, "not in rlds"),
        ({"options": {"nonsense": 1}}, "no option 'nonsense'"),
        ({"codec": "gzip"}, "no codec"),
        ({"limit": 0}, "limit takes"),
        ({"limit": "1%"}, "is none"),
        ({"resize": "big"}, "224x224"),
        ({"drop": "action"}, "Did you mean 'actions'"),
        ({"keep": "frames/*"}, "matches no field"),
        ({"drop": "*"}, "no fields"),
        ({"rename": {"actions": "observations"}}, "two fields"),
        ({"append": True, "overwrite": True}, "exclude"),
        ({"transform": lambda episode: None}, "no episodes"),
    ],
)
def test_a_bad_option_is_named_and_leaves_nothing(source, path, options, message):
    npz_source(source, range(2))
    with pytest.raises(EpistoreError, match=message):
        epistore.ingest(source, path, **options)
    assert not path.exists()


def test_names_from_a_source_are_mended_and_listed(path, caplog):
    names = {
        "step": "extra/step",
        "final/x": "extra/final/x",
        "action": "action/value",
        "action/x": "action/x",
        "../up": "%2E./up",
        "/abs": "%00/abs",
        "zarr.json": "%7Aarr.json",
        "__x": "%5F_x",
        "A/b": "A/b",
        "a/c": "a%2B/c",
    }
    store = epistore.ingest([{name: [at] for at, name in enumerate(names)}], path)
    assert list(store.fields) == list(names.values())
    assert [store.read(0)[name].item() for name in store.fields] == list(range(len(names)))
    assert len(caplog.records) == 8
    assert [each.name for each in path.parent.iterdir()] == [path.name]


def test_an_iterable_carries_attrs_final_and_masks(path):
    fields = episode(0, 2) | {"masks": np.array([True, False])}
    final = {"observations": np.ones(3)}
    items = [epistore.Episode(fields, {"task": "a"}, final), fields | {"attrs": {"task": "b"}}]
    expected = [Expected(fields, final, {"task": "a"}), Expected(fields, {}, {"task": "b"})]
    assert_holds(epistore.ingest(iter(items), path), expected)


def test_an_endless_iterable_can_be_limited_and_its_own_errors_stay_its_own(path, tmp_path):
    def endless():
        while True:
            yield episode(0, 1)

    assert len(epistore.ingest(endless(), path, limit=3)) == 3
    with pytest.raises(ZeroDivisionError):
        epistore.ingest((episode(0, 2 // n) for n in (1, 0)), tmp_path / "failed")
    assert not (tmp_path / "failed").exists()


def test_resize_is_antialiased_for_colour_and_exact_for_depth(path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), np.uint8)
    depth = np.arange(2 * 12 * 16, dtype=np.uint16).reshape(2, 12, 16, 1)
    fields = {"frames/a": [encoded(f, "PNG") for f in frames], "frames/d": depth}
    fields |= {"frames/stack": np.tile(frames, 2), "final": {"frames/a": frames[0]}}
    store = epistore.ingest([fields], path, resize=(6, 4))
    small = np.stack([Image.fromarray(f).resize((4, 6), Image.Resampling.BILINEAR) for f in frames])
    assert_same(store.read(0)["frames/a"], small)
    assert_same(store.final(0)["frames/a"], small[0])
    assert_same(store.read(0)["frames/stack"], np.tile(small, 2))
    assert_same(store.read(0)["frames/d"], depth[:, 1::2, 2::4])


def test_a_dropped_camera_is_not_decoded(path):
    store = epistore.ingest([{"frames/bad": [b"no image"], "x": [1]}], path, drop="frames")
    assert list(store.fields) == ["x"]


@pytest.mark.parametrize("workers", [None, 2])
def test_a_transform_changes_and_drops_episodes(source, path, workers, small_tasks):
    expected = npz_source(source, range(4))
    factor = 2

    def transform(episode):
        episode.attrs["number"] = number = int(episode["actions"][0])
        episode["observations"] *= factor
        return dict(episode) if number % 2 else None

    store = epistore.ingest(source, path, transform=transform, workers=workers)
    for number, each in enumerate(expected):
        each.fields["observations"] *= 2
        each.attrs["number"] = number
    assert_holds(store, expected[1::2])
    epistore.verify(path, source, transform=transform)
    epistore.ingest(source, path, transform=transform)
    factor = 3
    with pytest.raises(EpistoreError, match="transform was"):
        epistore.ingest(source, path, transform=transform)


def test_a_final_observation_that_a_transform_left_behind_is_not_served(tmp_path, caplog):
    def items():
        return [{"a": [1.0], "b": [2.0], "c": [3.0], "final": {"a": 4.0, "b": 5.0, "c": 6.0}}]

    def transform(episode):
        episode.final["b"] *= 2
        return {"a": episode["a"] * 2, "b": episode["b"] * 2, "c": episode["c"]}

    assert epistore.ingest(items(), tmp_path / "s", transform=transform).final(0) == {
        "b": 10,
        "c": 6,
    }
    assert "episode.final['a']" in caplog.text


def test_the_error_of_a_transform_is_its_own_and_is_never_skipped(source, path):
    npz_source(source, [0])
    with pytest.raises(KeyError, match="nothing") as caught:
        epistore.ingest(source, path, transform=lambda episode: episode["nothing"], skip_bad=True)
    assert "0.npz" in caught.value.__notes__[0]


def test_verify_compares_a_store_with_its_source(source, path, tmp_path):
    npz_source(source, range(4))
    epistore.ingest(source, path, rename={"actions": "moves"})
    epistore.verify(path, source)
    epistore.verify(path, source.rename(tmp_path / "moved"))
    (tmp_path / "moved").rename(source)
    changed = dict(np.load(source / "2.npz"))
    changed["actions"][-1] += 1
    np.savez(source / "2.npz", **changed)
    (source / "0.npz").unlink()
    npz_source(source, [9])
    with pytest.raises(EpistoreError) as caught:
        epistore.verify(path, source)
    assert [line.split(":")[0] for line in str(caught.value).splitlines()[1:]] == [
        "moves of episode 2",
        f"{source}/9.npz",
        "episodes 0",
    ]


def test_an_ingest_that_will_not_fit_says_so_before_it_starts(source, path, monkeypatch):
    npz_source(source, range(4), length=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 50_000}))
    with pytest.raises(EpistoreError, match=r"about 0.00016 GB.*--resize.*--codec jpeg"):
        epistore.ingest(source, path)
    assert not path.exists()


class Scale:
    def __init__(self, factor):
        self.settings = {"factor": factor}

    def __call__(self, episode):
        return {"actions": episode["actions"] * self.settings["factor"]}


def test_other_options_are_never_taken_for_the_same_ingest(source, path, caplog):
    npz_source(source, [1])
    for _ in range(2):
        epistore.ingest(source, path, transform=Scale(2))
    for append in (False, True):
        with pytest.raises(EpistoreError, match="transform was"):
            epistore.ingest(source, path, transform=Scale(3), append=append)
    npz_source(source, [2])
    assert len(epistore.ingest(source, path, transform=Scale(3), append=True)) == 2
    assert "options differ from those of the earlier episodes" in caplog.text


def test_a_link_to_nowhere_is_missing_data_unless_it_is_a_stray(source, path):
    npz_source(source, range(2))
    (source / "latest").symlink_to("nowhere")
    (source / "loop").symlink_to(source)
    assert len(epistore.ingest(source, path)) == 2
    (source / "2.npz").symlink_to("nowhere")
    with pytest.raises(EpistoreError, match="2.npz: the link leads nowhere"):
        epistore.ingest(source, path, overwrite=True)


@pytest.mark.parametrize("is_on_a_server", [False, True])
def test_a_link_in_a_tar_is_an_episode_or_an_error(source, path, tmp_path, web, is_on_a_server):
    def ingest(links):
        with tarfile.open(tmp_path / "all.tar", "w") as tar:
            tar.add(source / "0.npz", "./set/0.npz")
            for name, (kind, target) in links.items():
                link = tarfile.TarInfo(f"./set/{name}")
                link.type, link.linkname = kind, target
                tar.addfile(link)
            tar.add(source / "4.npz", "./set/4.npz")
        folder = web.upload(tmp_path) if is_on_a_server else tmp_path
        return epistore.ingest(f"{folder}/all.tar", path, overwrite=True, workers=1)

    first, last = npz_source(source, [0, 4])
    links = {
        "1.npz": (tarfile.LNKTYPE, "./set/0.npz"),
        "2.npz": (tarfile.SYMTYPE, "3.npz"),
        "3.npz": (tarfile.SYMTYPE, "../set/4.npz"),
        "latest": (tarfile.SYMTYPE, "latest"),
    }
    assert_holds(ingest(links), [first, first, last, last, last])
    with pytest.raises(EpistoreError, match="1.npz: the link leads to no file"):
        ingest({"1.npz": (tarfile.SYMTYPE, str(source / "0.npz"))})


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_fit_keeps_the_aspect_ratio_of_steps_and_finals(path, fit):
    frames = np.random.default_rng(0).integers(1, 256, (3, 8, 16, 3), np.uint8)
    given = {"frames/top": frames[:2], "final": {"frames/top": frames[2]}}
    size = 16 if fit == "pad" else 8
    store = epistore.ingest([given], path, resize=(size, size), fit=fit)
    expected = (
        np.pad(frames, [(0, 0), (4, 4), (0, 0), (0, 0)]) if fit == "pad" else frames[:, :, 4:12]
    )
    assert np.array_equal(store.read(0)["frames/top"], expected[:2])
    assert np.array_equal(store.final(0)["frames/top"], expected[2])
