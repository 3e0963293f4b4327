import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture(scope="session")
def samples():
    """The folder of public sample datasets, which the project does not ship."""
    folder = os.environ.get("EPISTORE_SAMPLES")
    if not folder:
        pytest.skip("EPISTORE_SAMPLES is not set")
    return Path(folder)


@pytest.fixture
def path(tmp_path):
    """Where a test's store goes."""
    return tmp_path / "store.zarr"


@pytest.fixture
def small_tasks(monkeypatch):
    """Lets a tiny source be ingested in many tasks."""
    monkeypatch.setattr("epistore.writing.plan.MIN_TASK_BYTES", 1)
