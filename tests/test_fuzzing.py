import re
import subprocess
import sys
from pathlib import Path


def test_mutated_input_raises_only_epistore_errors():
    command = [sys.executable, "-m", "tests.fuzzing", "--cases", "500"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr
    refused = [int(count) for count in re.findall(r"(\d+) refused", done.stdout)]
    assert len(refused) == 4
    assert min(refused) > 100
