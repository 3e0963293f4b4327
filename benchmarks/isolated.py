"""Calling a function in a new process, so that no contender inherits another's state."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}


def isolated(function, *arguments, python=sys.executable, first_on_path=None):
    """Arguments and result travel as JSON."""
    call = json.dumps([function.__module__, function.__name__, arguments], default=str)
    paths = [str(ROOT), *([os.environ.get("PYTHONPATH", "")] if python == sys.executable else [])]
    paths.insert(0, str(first_on_path or ""))
    environment = os.environ | _OFFLINE | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [python, "-P", "-m", "benchmarks.isolated", call]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    results = [line for line in done.stdout.splitlines() if line.startswith("result ")]
    if not results:
        raise SystemExit(f"{call} failed:\n{done.stderr[-4000:]}")
    return json.loads(results[-1].removeprefix("result "))


def peak_memory():
    """Of this process or its largest finished child, in bytes."""
    import resource

    children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    if sys.platform == "darwin":
        return max(children, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    # Linux's own ru_maxrss starts at that of the process that launched this one.
    own = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    return 1024 * max(children, int(own.split()[1]))


if __name__ == "__main__":
    module, name, given = json.loads(sys.argv[1])
    print(
        "\nresult", json.dumps(getattr(importlib.import_module(module), name)(*given)), flush=True
    )
