"""Running pytest where Ray can reach nothing but loopback, and leaves no process behind.

    python -m tests.on_ray.sealed tests/on_ray/ingesting.py -k killed

Left to itself, Ray asks cloud metadata addresses what machine it is on, even with usage statistics
off, and finds its own address by way of a public name server. The settings here give it no cause
to, and a network namespace gives it no way to. The PID namespace ends with pytest, whatever is
left in it.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Not below a test's own folder, since the paths of Ray's sockets must be short. Only the
# namespace sees what is mounted here.
HOME = Path("/dev/shm/home")
ENVIRONMENT = {
    "HOME": str(HOME),
    "RAY_TMPDIR": str(HOME),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes every node's address 127.0.0.1
    "AWS_EC2_METADATA_DISABLED": "true",
    "RLLIB_TEST_NO_TF_IMPORT": "1",  # seconds in each worker
    "OMP_NUM_THREADS": "1",
}
# Start-up looks up a name that /etc/hosts may lack, and that must not go to a name server.
_RESOLVER = {"nsswitch.conf": "hosts: files\n", "resolv.conf": "nameserver 127.0.0.1\n"}
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def command(*arguments):
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["--net", "--pid", "--kill-child", "--mount-proc"]
    return ["unshare", *user, *namespaces, sys.executable, __file__, "--inside", *arguments]


def obstacle():
    """Why no such place can be made here, if it cannot."""
    try:
        done = subprocess.run(command(), capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return done.stderr.strip() or "unshare failed" if done.returncode else None


def is_sealed():
    return (
        not Path("/proc/net/route").read_text().splitlines()[1:]
        and ENVIRONMENT.items() <= os.environ.items()
        and (HOME / "ray_bootstrap_config.yaml").exists()
    )


def _inside(arguments):
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", HOME.parent], check=True)
    HOME.mkdir()
    (HOME / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name, text in _RESOLVER.items():
        if Path("/etc", name).exists():
            (HOME / name).write_text(text)
            subprocess.run(["mount", "--bind", HOME / name, f"/etc/{name}"], check=True)
    if not arguments:
        return 0
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
    }
    environment = inherited | ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    child = subprocess.Popen(pytest, env=environment)
    while (ended := os.wait())[0] != child.pid:  # as process 1, this inherits every orphan
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"] and os.getpid() == 1:
        sys.exit(_inside(sys.argv[2:]))
    os.execvp("unshare", command(*sys.argv[1:]))
