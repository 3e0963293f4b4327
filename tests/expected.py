"""What a store should hold, as plain values, and the check that it does."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Expected:
    fields: dict
    """Every field of the episode, and "masks" if some are false. Text is a list of strings."""
    final: dict = field(default_factory=dict)
    attrs: dict = field(default_factory=dict)
    """Some of the attrs."""


def assert_same(found, expected, what=""):
    """Equal in dtype, shape and every bit."""
    if isinstance(expected, str | bytes):
        assert found == expected, what
    elif isinstance(expected, list) or np.asarray(expected).dtype == object:
        assert len(found) == len(expected), what
        for found_cell, expected_cell in zip(found, expected, strict=True):
            assert_same(found_cell, expected_cell, what)
    else:
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
        if found.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(found, expected, err_msg=what)


def assert_holds(store, episodes):
    assert len(store) == len(episodes)
    for index, episode in enumerate(episodes):
        found = store.read(index)
        fields = {"masks": np.ones(store.seq_lengths[index], bool), **episode.fields}
        assert sorted(found) == sorted(fields)
        for name, values in fields.items():
            assert_same(found[name], values, f"episode {index}, {name}")
        final = store.final(index)
        assert sorted(final) == sorted(episode.final)
        for name, value in episode.final.items():
            assert_same(final[name], value, f"episode {index}, final/{name}")
        attrs = store.attrs(index)
        assert {key: attrs.get(key) for key in episode.attrs} == episode.attrs


def contents(store):
    """A store as the episodes that another store should equal."""
    return [Expected(store.read(i), store.final(i), store.attrs(i)) for i in range(len(store))]


def files_of(folder):
    """Every file with its content and time, to show that nothing was touched."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): (f.read_bytes(), f.stat().st_mtime_ns) for f in files}
