import pickle

import numpy as np
import pytest
from PIL import Image

import epistore
from tests.expected import Expected, assert_same
from tests.stores import write

FRAMES = np.random.default_rng(0).integers(0, 256, (4, 12, 24, 3), np.uint8)


def by_pillow(frame, fit):
    image = Image.fromarray(frame)
    if fit == "crop":
        image = image.crop((6, 0, 18, 12))
    if fit != "pad":
        return np.asarray(image.resize((8, 8), Image.Resampling.BILINEAR))
    return np.pad(image.resize((8, 4), Image.Resampling.BILINEAR), [(2, 2), (0, 0), (0, 0)])


@pytest.mark.parametrize("codec", ["raw", "lz4", "jpeg"])
@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_windows_and_transitions_serve_frames_at_another_size(path, codec, fit):
    store = write(path, [Expected({"frames/top": FRAMES[:3]}, {"frames/top": FRAMES[3]})], codec)
    stored = [*store.read(0)["frames/top"], store.final(0)["frames/top"]]
    expected = np.stack([by_pillow(frame, fit) for frame in stored])
    windows = pickle.loads(pickle.dumps(store.windows([-1, 0, 1], resize=(8, 8), fit=fit)))
    assert_same(windows[1]["frames/top"], expected[:3])
    assert_same(windows[0]["frames/top"], np.stack([expected[0] * 0, *expected[:2]]))
    batch = store.transitions(resize="8x8", fit=fit)[:]
    assert_same(batch["frames/top"], expected[:3])
    assert_same(batch["next/frames/top"], expected[1:])


def test_resized_depth_holds_only_depths_that_were_there(path):
    depth = np.tile(np.uint16([100, 5000]), (2, 6, 3))[..., None]
    window = write(path, [{"frames/depth": depth}]).windows(1, resize=(5, 5))[0]
    assert set(window["frames/depth"].flat) == {100, 5000}


def test_a_resize_that_cannot_work_is_refused(path):
    store = write(path, [{"pixels": FRAMES}])
    for options, message in [
        ({"resize": (8, 8)}, "frames/<camera>"),
        ({"resize": 8}, "height and a width"),
        ({"fit": "pad"}, "needs a size"),
        ({"resize": (8, 8), "fit": "pads"}, "Did you mean 'pad'"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            store.windows(1, **options)
