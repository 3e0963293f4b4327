"""The programs whose saved states and batches are pinned. They use the public interface only."""

import hashlib
from pathlib import Path

import numpy as np

import epistore
from tests.format.every_kind import FROZEN

HERE = Path(__file__).parent
STATES = HERE / "loader_states.json"
NORMALIZER = HERE / "normalizer.json"
INGESTS = HERE / "ingests.tar.xz"
# Receipts name their source files by absolute path. This is where those lay.
INGESTED_AT = "/tmp/epistore-first-release"

METHODS = {"actions/arm": "quantile", "frames/depth": "zscore", "observations": "minmax"}


def datasets():
    store = epistore.open(FROZEN)
    many = store.select(np.arange(20_000) % len(store))  # past 16,384 windows the shuffle differs
    offsets = {"frames/*": [-1, 0], "actions/arm": 3, "timesteps": [[0, 1], [2, 3]], "words": 1}
    return {
        "windows": store.windows(2),
        "padded windows": store.windows(
            offsets, pad={"frames/*": "edge", "actions/arm": -1.5}, align="right", attrs="task"
        ),
        "whole windows of a view": store.select([7, 2, 5, 1, 4]).windows(
            2, ["actions/arm", "terminated"], pad=None, anchors=slice(None, None, 1)
        ),
        "many windows": many.windows({"actions/arm": [0, 1]}, anchors=slice(-2, None)),
        "transitions": store.transitions(n_step=2, gamma=0.9),
        "mix": epistore.mix(
            {"a": store.windows(2, "actions"), "b": store.select([2, 4]).windows(2, "actions")},
            {"a": 0.45, "b": 0.55},
        ),
        "mix of transitions": epistore.mix(
            {"a": store.select([0, 1, 2]).transitions(), "b": store.transitions()}
        ),
    }


def loader(dataset, **options):
    return epistore.Loader(
        dataset, 3, numpy=True, transform=lambda batch, seed: summary(batch, seed), **options
    )


def summary(batch, seed):
    """Which windows a batch holds, the seed of its transform, and a digest of all its values."""
    digest = hashlib.sha256()
    for key, values in sorted(batch.items()):
        content = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
        digest.update(f"{key} {values.dtype} {values.shape}".encode() + content)
    places = {key: batch[key].tolist() for key in ("source", "episode", "step") if key in batch}
    return places | {"seed": seed, "values": digest.hexdigest()[:16]}
