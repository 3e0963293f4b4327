from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epistore.core.errors import SourceError
from epistore.sources.conventions import step_table


@given(st.lists(st.booleans()))
def test_bounds_agree_with_a_loop(flags):
    ends = [t + 1 for t, flag in enumerate(flags) if flag or t == len(flags) - 1]
    starts = [t for t, flag in enumerate(flags) if flag or t == 0]
    assert step_table.edges_from_ends(np.array(flags)).tolist() == [0, *ends]
    assert step_table.edges_from_starts(np.array(flags)).tolist() == [*starts, len(flags)]


@given(st.lists(st.tuples(*[st.sampled_from([0.0, np.nan])] * 2, st.booleans()), min_size=1))
def test_repetition_agrees_with_a_loop(rows):
    now, after, ends = map(np.array, zip(*rows, strict=True))
    expected = all(a[2] or str(a[1]) == str(b[0]) for a, b in pairwise(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_table, "BLOCK_BYTES", 24)
        found = step_table.repeats_following_row(now, after, step_table.edges_from_ends(ends))
    assert found == expected


@pytest.mark.parametrize("values", [[0, 2], [0, np.nan], [[0, 1]], ["yes"]])
def test_what_is_not_a_flag_is_refused(values):
    with pytest.raises(SourceError, match=r"^file, dones: "):
        step_table.as_flags(np.array(values), "file, dones")
