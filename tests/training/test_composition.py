"""Everything at once, through each way of loading, against plain indexing of the same dataset."""

import numpy as np
import pytest

import epistore
from tests.expected import Expected
from tests.stores import episode, write


def source(path, codec, fps, width, ticks):
    episodes = [episode(number, 20, size=32, width=width) for number in range(4)]
    episodes = [each | {"moving": np.arange(20) % 5 > 0} for each in episodes]
    store = write(path, [Expected(e, attrs={"fps": fps, "task": codec}) for e in episodes], codec)
    windows = store.select([3, 0, 1][: width - 1]).windows(
        {"frames": range(-width, 1), "observations": [0], "actions": ticks},
        anchors="moving",
        attrs="task",
        rate=10,
        resize=(48, 48),
        goals={"goal": epistore.Goals(0.2, 0.5, 0.3)},
    )
    windows = windows.rename({"frames/top": "frames/base"})
    windows = windows.map(epistore.Relative({"actions": "observations"}, dims=[0]))
    return windows.map(epistore.Normalizer.fit(windows, {"actions": "minmax"}, clip=True))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composition")
    return {"a": source(folder / "a", "h264", 30, 4, 10), "b": source(folder / "b", "raw", 5, 2, 6)}


def assert_rows_of(mixed, batches, epoch):
    mixed.set_epoch(epoch)
    everything = mixed[:]

    def places(batch):
        return zip(*(batch[key].tolist() for key in ("source", "episode", "step")), strict=True)

    index_of = {place: index for index, place in enumerate(places(everything))}
    for batch in batches:
        rows = [index_of[place] for place in places(batch)]
        for key, values in everything.items():
            np.testing.assert_array_equal(batch[key], values[rows], err_msg=key)


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": "2MB"}], ids=str)
def test_an_exact_mix_of_unlike_robots_loads_and_resumes(sources, options):
    mixed = epistore.mix(sources, {"a": 1, "b": 1}, pad_to={"actions": 8}, exact=True)
    loader, resumed = (epistore.Loader(mixed, 4, numpy=True, **options) for _ in range(2))
    loader.set_epoch(3)
    batches = [next(running := iter(loader))]
    resumed.load_state_dict(loader.state_dict())
    batches += running
    np.testing.assert_equal(list(resumed), batches[1:])
    assert [batch["source"].sum() for batch in batches] == [2] * 24
    assert_rows_of(mixed, batches, epoch=3)


def test_weights_choose_among_the_same_samples(sources):
    mixed = epistore.mix(sources)
    batches = list(epistore.Loader(mixed, 8, numpy=True, weights=np.arange(len(mixed))))
    assert_rows_of(mixed, batches, epoch=0)


def test_tensorflow_gets_the_same_samples(sources):
    pytest.importorskip("tensorflow")
    mixed = epistore.mix(sources)
    batches = list(epistore.tf_dataset(mixed, 8).as_numpy_iterator())
    assert_rows_of(mixed, [b | {"task": b["task"].astype(str)} for b in batches], epoch=0)
