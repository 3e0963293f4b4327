"""The PushT example closes the loop: a short run of it already beats standing still."""

import re

import epistore
from tests.test_examples import ROOT, run


def test_a_policy_run_from_its_saved_files_pushes_the_block(samples, tmp_path):
    replay = samples / "dp_zarr/pusht_cchi_v7/pusht_cchi_v7_replay.zarr"
    epistore.ingest(replay, tmp_path / "pusht.zarr", drop="frames", workers=0)
    printed = run(tmp_path, ROOT / "examples/pusht.py", "pusht.zarr", 1000, 6)
    printed += run(tmp_path, ROOT / "examples/pusht_by_hand.py", replay, 1000, 6)
    scores = {name: float(score) for name, score in re.findall(r"(.*): score (\S+)", printed)}
    assert min(scores["policy"], scores["by hand"]) > scores["standing still"] + 0.15
