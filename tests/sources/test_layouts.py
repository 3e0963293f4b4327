"""The same episodes give the same store, whatever their container, layout and names."""

import zlib

import numpy as np
import pytest

import epistore
from tests.expected import Expected, assert_holds
from tests.sources.layouts import CONTAINERS, LAYOUTS

NAMES = {
    "observations": ("observations", "obs", "Observation", "states", "STATE"),
    "actions": ("actions", "acts", "Action"),
    "rewards": ("rewards", "rews", "Reward"),
    "terminated": ("terminated", "terminals", "terminations", "is_terminal"),
    "truncated": ("truncated", "timeouts", "Truncations"),
}


@pytest.mark.parametrize(
    ("container", "layout"), [(name, each) for name, (_, of) in CONTAINERS.items() for each in of]
)
def test_every_container_and_layout(container, layout, tmp_path, path):
    rng = np.random.default_rng(zlib.crc32(f"{container} {layout}".encode()))
    names = {field: str(rng.choice(choices)) for field, choices in NAMES.items()}
    has_next = rng.random() < 0.5
    expected, written = [], []
    for number, length in enumerate(rng.permutation(np.arange(2, 12))[:4].tolist()):
        seen, is_last = rng.random((length + 1, 3)), np.arange(length) == length - 1
        is_terminal = bool(rng.integers(2))
        fields = {
            "observations": seen[:-1],
            "actions": rng.random((length, 2)),
            "rewards": rng.random(length),
            "terminated": is_last & is_terminal,
            "truncated": is_last & (not is_terminal),
        }
        after = {f"next_{names['observations']}": seen[1:]} if has_next else {}
        written.append({names[field]: rows for field, rows in fields.items()} | after)
        ids = {"episode_id": np.full(length, number)} if layout == "ids" else {}
        expected.append(Expected(fields | ids, {"observations": seen[-1]} if has_next else {}))
    (tmp_path / "source").mkdir()
    for number, content in enumerate(LAYOUTS[layout](written)):
        CONTAINERS[container][0](tmp_path / "source" / f"part_{number}", content)
    assert_holds(epistore.ingest(tmp_path / "source", path, format="table", workers=1), expected)
