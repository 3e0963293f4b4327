"""Public datasets against the figures that each format's usual library gives for them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import epistore

FOLDER = os.environ.get("EPISTORE_SAMPLES")
EXPECTED = json.loads(Path(FOLDER, "expected.json").read_text()) if FOLDER else {}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_imports_to_its_known_figures(samples, path, name):
    expected = EXPECTED[name]
    store = epistore.ingest(samples / name, path)
    lengths = store.seq_lengths
    found = len(store), lengths.sum(), lengths.min(), lengths.max()
    assert found == tuple(expected[key] for key in ("episodes", "steps", "shortest", "longest"))

    # Weighting a step by its number shows a shift by one, which a plain sum would hide.
    def weighted(field, reduce):
        episodes = (store.read(i, fields=[field])[field] for i in range(len(store)))
        return sum(t * reduce(row) for rows in episodes for t, row in enumerate(rows, 1))

    for key in ("observations", "actions", "rewards"):
        fields = [field for field in store.fields if field.split("/")[0] == key]
        if key in expected:
            total = sum(weighted(field, lambda row: row.sum(dtype=float)) for field in fields)
            assert fields
            assert total == pytest.approx(expected[key], rel=1e-5, abs=1e-4)
        elif key != "observations":
            assert not fields

    weight = (lengths * (lengths + 1) // 2).sum()
    cameras = sorted(
        (list(spec.shape), list(weighted(field, mean_colour) / weight))
        for field, spec in store.fields.items()
        if field.startswith("frames/")
    )
    assert len(cameras) == len(expected.get("frames", []))
    for (shape, colour), camera in zip(cameras, expected.get("frames", []), strict=True):
        assert shape == camera["shape"]
        assert colour == pytest.approx(camera["rgb"], abs=0.5)


def mean_colour(frame):
    return frame.sum(axis=0, dtype=np.int64).sum(axis=0) / (frame.shape[0] * frame.shape[1])
