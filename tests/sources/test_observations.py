import numpy as np
import pytest

from epistore.core.rows import field_of, sliced_rows, to_array
from epistore.sources.conventions.observations import classify
from tests.expected import assert_same


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "stored_name", "stored_shape"),
    [
        ("", "uint8", (64, 48, 3), "frames/image", (64, 48, 3)),
        ("", "uint8", (3, 64, 48), "frames/image", (64, 48, 3)),
        ("", "uint8", (9, 8, 8), "frames/image", (8, 8, 9)),
        ("", "uint8", (9, 4, 4), "frames/image", (4, 4, 9)),
        ("", "uint8", (9, 6, 8), "frames/image", (6, 8, 9)),
        ("", "uint8", (8, 6, 9), "frames/image", (8, 6, 9)),
        ("pixels", "uint8", (3, 4, 4), "frames/pixels", (4, 4, 3)),
        ("", "uint8", (48, 64, 9), "frames/image", (48, 64, 9)),
        ("", "uint8", (84, 84), "frames/image", (84, 84, 1)),
        ("top_depth", "float32", (16, 24), "frames/top_depth", (16, 24, 1)),
        ("", "uint8", (128,), "observations", (128,)),
        ("board", "uint8", (8, 8), "observations/board", (8, 8)),
        ("depth_camera_pose", "float32", (4, 4), "observations/depth_camera_pose", (4, 4)),
        ("depth_points", "float32", (99, 3), "observations/depth_points", (99, 3)),
        ("rgb", "float32", (16, 16, 3), "observations/rgb", (16, 16, 3)),
    ],
)
def test_name_and_shape(name, dtype, shape, stored_name, stored_shape):
    steps = np.zeros((2, *shape), dtype)
    target = classify(name, steps, lambda line: None)
    assert target.name == stored_name
    assert target.rows(steps).shape[1:] == stored_shape


def test_lazy_rows_get_their_channels_last_lazily():
    steps = np.random.default_rng(0).integers(256, size=(5, 3, 8, 12), dtype=np.uint8)
    lazy, notes = sliced_rows(steps, 1, 4), []
    rows = classify("top", lazy, notes.append).rows(lazy)
    assert not isinstance(rows, np.ndarray)
    assert field_of(rows).shape == (8, 12, 3)
    assert_same(to_array(rows), steps[1:4].transpose(0, 2, 3, 1))
    assert "channels first" in notes[0]
