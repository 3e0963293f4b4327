"""Calling a function in a new process, so that no contender inherits another's state."""

import importlib
import inspect
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}


def isolated(function, *arguments, python=sys.executable):
    """Arguments and result travel as JSON."""
    command, environment = _command(function, arguments, python)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    results = [line for line in done.stdout.splitlines() if line.startswith("result ")]
    if not results:
        raise SystemExit(f"{command[-1]} failed:\n{done.stderr[-4000:]}")
    return json.loads(results[-1].removeprefix("result "))


def in_turns(contenders, rounds):
    """What some generators yield in each round, by name. Each runs in a process of its own.

    A contender is a function, its arguments, and a folder to put first on its path or None. A
    shared machine's speed drifts by a third within a minute, so only short turns are comparable.
    """
    with ExitStack() as stack:
        processes = {}
        for name, (function, arguments, first_on_path) in contenders.items():
            command, environment = _command(function, arguments, sys.executable, first_on_path)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(
                subprocess.Popen(command, env=environment, **pipes)
            )

        def turn(process):
            print(file=process.stdin, flush=True)
            line = next(line for line in process.stdout if line.startswith("result "))
            return json.loads(line.removeprefix("result "))

        turns = [{name: turn(each) for name, each in processes.items()} for _ in range(1 + rounds)]
    return turns[1:]  # the first warms up


def _command(function, arguments, python, first_on_path=None):
    call = json.dumps([function.__module__, function.__name__, arguments], default=str)
    own = os.environ.get("PYTHONPATH") if python == sys.executable else None
    paths = os.pathsep.join(str(path) for path in (first_on_path, ROOT, own) if path)
    environment = os.environ | _OFFLINE | {"PYTHONPATH": paths}
    return [python, "-P", "-m", "benchmarks.isolated", call], environment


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
    result = getattr(importlib.import_module(module), name)(*given)
    for each in (next(result) for _ in sys.stdin) if inspect.isgenerator(result) else [result]:
        print("\nresult", json.dumps(each), flush=True)
