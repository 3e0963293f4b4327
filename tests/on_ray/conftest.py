import os

import pytest

from tests.on_ray.sealed import is_sealed

# With a count given, Ray looks for no accelerator. For a TPU it would ask a metadata host.
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}


@pytest.fixture(scope="session")
def cluster():
    """The one place where Ray is started: two nodes, with this process connected to the first."""
    if not is_sealed():
        pytest.skip("Ray is only started under `python -m tests.on_ray.sealed`")
    import ray
    from ray.cluster_utils import Cluster

    # Learn of a dead node sooner, and do not let the other tests starve the workers.
    config = {"health_check_period_ms": 500, "worker_niceness": 0}
    head = NODE | {"include_dashboard": False, "_system_config": config}
    nodes = Cluster(initialize_head=True, connect=True, head_node_args=head)
    nodes.add_node(**NODE)
    os.environ["RAY_ADDRESS"] = nodes.address
    yield nodes
    ray.shutdown()
    nodes.shutdown()
