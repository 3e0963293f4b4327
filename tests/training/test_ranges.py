import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from epistore.sampling.anchors import Ranges


@given(st.lists(st.sampled_from([0, 1, 2, 7, 64, 1000]), min_size=1).filter(any))
def test_every_number_is_found_in_its_range(sizes):
    owners = [number for number, size in enumerate(sizes) for _ in range(size)]
    ranges = Ranges(np.cumsum(sizes))
    for numbers in (np.arange(len(owners)).repeat(300)[::-1], np.array([len(owners) - 1])):
        np.testing.assert_array_equal(ranges.containing(numbers), np.take(owners, numbers))
