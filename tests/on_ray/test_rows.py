"""What the read tasks of `ray_dataset` gather. Ray is not involved."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from epistore.core.errors import UsageError
from epistore.integrations.ray.dataset import blocks_of
from tests.expected import Expected
from tests.stores import episode, make_store, write

STEPS = st.tuples(st.booleans(), st.booleans(), st.booleans())
EPISODES = st.lists(
    st.tuples(st.lists(STEPS, min_size=1, max_size=5), st.booleans()), min_size=1, max_size=4
)


def gathered(source):
    blocks = blocks_of(source)
    return blocks, [blocks.gather(*edges) for edges in pairwise(blocks.items)]


@settings(max_examples=25)
@given(EPISODES, st.booleans(), st.booleans())
def test_rllib_never_gets_a_masked_value_to_learn_from(tmp_path_factory, drawn, has_next, is_mixed):
    episodes = []
    for number, (steps, has_final) in enumerate(drawn):
        flags = dict(zip(("terminated", "truncated", "masks"), np.array(steps).T, strict=True))
        fields = episode(number, len(steps)) | flags
        fields |= {"next/observations": fields["observations"] + 7} if has_next else {}
        episodes.append(Expected(fields, {"observations": np.ones(3)} if has_final else {}))
    store = write(tmp_path_factory.mktemp("rows") / "store.zarr", episodes, per_part=2)
    samples = store.transitions(fields="observations")
    if is_mixed:
        other = store.select([0]).transitions(fields="observations")
        samples = epistore.mix({"a": samples, "b": other}, {"a": 1, "b": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("epistore.integrations.ray.blocks.BLOCK_BYTES", 300)
        blocks, found = gathered(samples)
    assert [len(block["obs"]) for block in found] == np.diff(blocks.rows).tolist()

    batch = samples[:]
    has_real_next, terminates = batch["masks/next/observations"], batch["discount"] == 0
    kept = batch["masks/observations"] & (has_real_next | terminates)
    places = list(zip(batch["episode"], batch["step"], strict=True))
    expected = {
        "obs": batch["observations"],
        "new_obs": batch["next/observations"],
        "masks/new_obs": has_real_next,
        "terminateds": terminates,
        "truncateds": np.array([drawn[number][0][t][1] for number, t in places]),
        "t": batch["step"],
        "eps_id": 2 * batch["episode"] + batch["source"] if is_mixed else batch["episode"],
        **{key: batch[key] for key in ("actions", "rewards", "source") if key in batch},
    }
    assert found[0].keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(np.concatenate([b[key] for b in found]), values[kept], key)


def test_blocks_are_bounded_unless_one_row_is_not(path, monkeypatch):
    monkeypatch.setattr("epistore.integrations.ray.blocks.BLOCK_BYTES", 5000)
    store, _ = make_store(path, [3, 4, 5, 50, 9, 9, 9])
    blocks = [block["episode"].tolist() for block in gathered(store)[1]]
    assert blocks == [[0, 1, 2], [3], [4, 5], [6]]
    sizes = [sum(rows.nbytes for rows in block.values()) for block in gathered(store.windows(2))[1]]
    assert 4000 < max(sizes) <= 5000


def test_what_rllib_would_misread_is_refused(tmp_path):
    narrow, wide = (make_store(tmp_path / f"{n}.zarr", [3], width=n)[0] for n in (2, 3))
    with pytest.raises(UsageError, match="Use n_step=1"):
        blocks_of(narrow.transitions(n_step=2))
    with pytest.raises(UsageError, match="padded actions"):
        blocks_of(epistore.mix({"a": narrow.transitions(), "b": wide.transitions()}))
    with pytest.raises(UsageError, match="not a str"):
        blocks_of("store.zarr")
