"""Ragged fields count in telling whether episodes are copies."""

import numpy as np
import pytest

import epistore
from epistore.core.rows import object_rows


@pytest.mark.parametrize("of", ["store", "source"])
def test_episodes_that_differ_in_a_ragged_field_alone_are_no_copies(path, of):
    def episode(*cells):
        points = object_rows([np.array(cell, float) for cell in cells])
        return {"observations": {"arm": np.ones((2, 3)), "points": points}, "actions": [0, 1]}

    source = [
        episode([1], [2, 3]),
        episode([1, 2], [3]),
        episode([1], [2, 4]),
        episode([1], [2, 3]),
    ]
    report = epistore.info(epistore.ingest(source, path) if of == "store" else source)
    assert [w["groups"] for w in report["warnings"] if w["kind"] == "duplicate"] == [[[0, 3]]]
