import subprocess
import sys
import zipfile
from pathlib import Path

import epistore

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_package_and_nothing_else(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("epistore/**/*.py")}
    page = ROOT.glob("epistore/viewer/page/**/*")
    sources |= {str(path.relative_to(ROOT)) for path in page if path.is_file()}
    assert {name for name in names if ".dist-info/" not in name} == {*sources, "epistore/py.typed"}
    assert wheel.name.startswith(f"epistore-{epistore.__version__}-")
    assert any(name.endswith("/LICENSE") for name in names)
