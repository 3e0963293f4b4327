"""SampleBatches of one step each, which are gathered and unpacked together."""

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from epistore.sources.formats.rllib.packing import unpacked_alike
from tests.expected import assert_holds, assert_same
from tests.sources.builders.rllib import episode, expected, pack, part, row, write


def test_they_give_the_episodes_and_a_bad_one_is_named(tmp_path, path):
    episodes = [episode(10**18 + number, length) for number, length in enumerate((4, 7, 3))]
    rows = [row(part(each, t, t + 1)) for each in episodes for t in range(len(each["t"]))]
    file = write(tmp_path / "a.json", rows)
    assert_holds(epistore.ingest(file, path), [expected(each) for each in episodes])
    rows[5]["obs"] = rows[5]["obs"][:-12]
    with pytest.raises(SourceError, match="a.json, line 6, obs"):
        epistore.ingest(write(file, rows), path, overwrite=True)


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4", ">f4"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(1,), (2, 3)])
@pytest.mark.parametrize("first", [0, 1, 5])
def test_unpacking_together_is_right_or_declines(dtype, order, shape, first):
    arrays = np.random.default_rng(0).integers(9, size=(4, *shape)).astype(dtype)
    arrays[0] = first  # such bytes are also among a pickle's opcodes
    found = unpacked_alike([pack(np.array(array, order=order)) for array in arrays])
    if found is not None or (dtype, order, first) == ("f4", "C", 5):
        assert_same(found, arrays)


def test_arrays_of_one_size_and_another_type_are_not_unpacked_together():
    assert unpacked_alike([pack(np.full(3, 7, "f4")), pack(np.ones(3, "i4"))]) is None
