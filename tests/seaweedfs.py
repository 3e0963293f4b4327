"""SeaweedFS, a real S3 server, on 127.0.0.1. `tools/test` installs it."""

import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.processes import eventually

BUCKET = "bucket"
PUBLIC = "public"
"""Keys below this folder may be read without credentials."""
SECRETS = {"testing": "testing", "hunter1": "hunter1/+", "hunter2": "hunter2/+"}
_SERVICES = ("master", "volume", "filer", "s3")


@contextmanager
def running(folder):
    """The port of its S3 service, and a botocore client for that."""
    import botocore.config
    import botocore.handlers
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    ports = _free_ports([f"{name}.port{kind}" for name in _SERVICES for kind in ("", ".grpc")])
    (folder / "users.json").write_text(json.dumps({"identities": _users()}))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "volume.minFreeSpace": 0,
        "s3": "true",
        "s3.config": folder / "users.json",
        "s3.port.iceberg": 0,
    }
    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id="testing",
        aws_secret_access_key=SECRETS["testing"],
        config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
    )
    # After an empty upload with "Expect: 100-continue", some botocores hang on the next one.
    client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)

    def is_ready():
        """The first upload makes the bucket, and may wait 15 s for the server to settle."""
        try:
            return client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")
        except (BotoCoreError, ClientError):
            return False

    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        eventually(lambda: server.poll() is not None or is_ready())
        assert is_ready(), (folder / "log").read_text()
        yield ports["s3.port"], client
    finally:
        server.kill()
        server.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


def _users():
    users = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}]}
        for key, secret in SECRETS.items()
    ]
    public = [f"Read:{BUCKET}/{PUBLIC}/*", f"List:{BUCKET}"]
    anyone = {"name": "anonymous", "actions": public}
    return [*(user | {"actions": ["Admin"]} for user in users), anyone]


def _free_ports(names):
    with ExitStack() as stack:
        sockets = {n: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for n in names}
        return {name: listener.getsockname()[1] for name, listener in sockets.items()}
