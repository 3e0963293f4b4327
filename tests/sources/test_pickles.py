import collections
import contextlib
import os
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from epistore.core.errors import SourceError
from epistore.sources.containers.pickles import Unpickler, unpickle

PROTOCOLS = st.integers(0, pickle.HIGHEST_PROTOCOL)
DTYPES = (
    arrays.boolean_dtypes()
    | arrays.integer_dtypes()
    | arrays.floating_dtypes()
    | arrays.unicode_string_dtypes()
    | arrays.byte_string_dtypes()
)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
KEYS = st.text(max_size=5) | st.integers(-(2**63), 2**63)
PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)
SAMPLE = [
    {
        "observations": np.arange(6, dtype=np.float32).reshape(3, 2),
        "infos": np.array([{"a": np.float64(1)}, None, "x"], object),
        "text": np.array(["é", "bc"]),
        "rewards": [0.5, 1.5, 2],
    }
] * 2


class Calls:
    """Pickles as any call, with any state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def forged_array(shape, dtype, data):
    function, arguments, _ = np.zeros(1).__reduce__()
    return pickle.dumps(Calls(function, arguments, (1, shape, np.dtype(dtype), False, data)))


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


@given(PLAIN, PROTOCOLS)
def test_plain_values_come_back(value, protocol):
    assert repr(unpickle(pickle.dumps(value, protocol), "x")) == repr(value)


@given(ARRAYS, PROTOCOLS, st.data())
def test_arrays_come_back_in_native_order(array, protocol, data):
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    first, again = unpickle(pickle.dumps([array, array], protocol), "x")
    assert first is again
    assert (first.dtype, first.shape) == (array.dtype.newbyteorder("="), array.shape)
    np.testing.assert_array_equal(first, array)


@pytest.mark.parametrize("protocol", range(6))
def test_scalars_objects_and_other_containers(protocol):
    ordered, default = collections.OrderedDict(a=1), collections.defaultdict(list, b=[2])
    value = [np.float32(2), np.str_(""), np.array([{}, 1], object), ordered, default, {3}]
    found = unpickle(pickle.dumps(value, protocol), "x")
    assert repr(found) == repr([*value[:3], {"a": 1}, {"b": [2]}, [3]])


def test_numpy_1_and_python_2_are_understood():
    old = pickle.dumps(np.arange(3), 2).replace(b"numpy._core", b"numpy.core")
    assert unpickle(old, "x").tolist() == [0, 1, 2]
    assert unpickle(b"(dp1\nS'a\\n'\np2\n(lp3\nI01\naL5L\naU\x01\xe9as.", "x") == {
        "a\n": [True, 5, "é"]
    }


def test_pickles_in_a_row_with_more_globals_and_persistent_ids():
    data = b"\x80\x02cmine\ntwice\nK\x04Q\x85R." + pickle.dumps("next")
    unpickler = Unpickler(data, "x", {"mine.twice": lambda n: 2 * n}, lambda key: key + 1)
    assert (unpickler.load(), unpickler.load(), unpickler.position) == (10, "next", len(data))


def test_code_is_named_and_not_run(tmp_path):
    with pytest.raises(SourceError, match=r"here: .*\.mkdir', which is not allowed"):
        unpickle(pickle.dumps(Calls(os.mkdir, (str(tmp_path / "ran"),))), "here")
    assert not (tmp_path / "ran").exists()


HOSTILE = {
    "claimed length": (b"\x8e" + struct.pack("<Q", 2**62) + b"ab.", "cut off"),
    "claimed shape": (forged_array((2**40,), "f4", b"abcd"), "reshape"),
    "empty and endless": (forged_array((2**40, 0), "f4", b""), "claims the shape"),
    "pointers": (forged_array((1,), "O", b"A" * 8), "no list"),
    "too few objects": (forged_array((1000,), "O", [1]), "reshape"),
    "not Unicode": (forged_array((1,), "U1", b"\xff" * 4), "not Unicode"),
    "structured": (pickle.dumps(np.zeros(1, "f4,O")), "dtype"),
    "deep list": (b"]" * 10**5 + b"a" * (10**5 - 1) + b".", "nested"),
    "deep key": (b"})" + b"\x85" * 10**6 + b"Ns.", "key"),
    "cycle": (b"]\x94h\x00a.", "holds itself"),
    "shared lists": (pickle.dumps(doubled([1], 50)), "shared references"),
    "shared text": (pickle.dumps(["x" * 10**5] * 10**4), "shared references"),
    "copies": (
        b"c_codecs\nencode\n\x94X\0\0\1\0" + b"x" * 2**16 + b"\x85\x94" + b"h\0h\1R" * 10**4 + b".",
        "copies",
    ),
    "claimed bytearray": (b"\x96" + struct.pack("<Q", 2**40) + b"ab.", "cut off"),
    "an instance": (b"cnumpy\ndtype\n)\x81.", "misplaced"),
    "a function": (b"cnumpy\ndtype\n.", "function"),
    "state on a function": (b"cnumpy\ndtype\nN}\x86b.", "misplaced"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_pickle_is_refused(name):
    data, cause = HOSTILE[name]
    with pytest.raises(SourceError, match=cause):
        unpickle(data, "x")


def test_a_lack_of_memory_is_not_called_damage():
    def allocate():
        raise MemoryError

    with pytest.raises(MemoryError):
        Unpickler(b"cmine\nallocate\n)R.", "x", {"mine.allocate": allocate}).load()


def test_a_huge_memo_index_costs_nothing():
    assert unpickle(b"K\x07r\xff\xff\xff\x7f.", "x") == 7


@settings(max_examples=500)
@given(
    PROTOCOLS, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 3), st.binary(max_size=3)))
)
def test_any_damage_gives_a_value_or_a_source_error(protocol, edits):
    data = bytearray(pickle.dumps(SAMPLE, protocol))
    for at, size, new in edits[:3]:
        data[at % len(data) : at % len(data) + size] = new
    with contextlib.suppress(SourceError):
        repr(unpickle(bytes(data), "x"))
