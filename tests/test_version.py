"""One version stands in the package, the command, the changelog and each new store."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import zarr

import epistore

TESTS = Path(__file__).parent


def test_the_command_and_the_changelog_name_the_packages_version():
    said = subprocess.check_output([sys.executable, "-m", "epistore", "--version"], text=True)
    assert said == f"epistore {epistore.__version__}\n"
    newest = (TESTS.parent / "CHANGELOG.md").read_text().split("\n## ")[1]
    assert newest.split()[0] == epistore.__version__


def test_each_part_keeps_the_release_that_wrote_it(tmp_path):
    old = shutil.copytree(TESTS / "format" / "format1.zarr", tmp_path / "old.zarr")
    assert epistore.info(old)["written_by"] == ["unknown"]
    epistore.ingest(old, tmp_path / "new.zarr")
    epistore.merge([old, tmp_path / "new.zarr"], both := tmp_path / "both.zarr")
    assert epistore.info(both)["written_by"] == [epistore.__version__, "unknown"]


def test_stock_zarr_shows_the_release_also_after_a_part_is_rewritten(path):
    epistore.ingest([{"actions": np.zeros((4, 2))}], path)
    for _ in range(2):
        (part,) = zarr.open_group(path, mode="r").attrs["epistore"]["parts"]
        assert part["written_by"] == epistore.__version__
        epistore.edit(path, trim={0: slice(1, None)})
