import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.servers", "tests.sources.stand_ins"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A script starts its background jobs with SIGINT ignored, and their children inherit that. The
# tests of Ctrl-C need it to arrive, in this process and in those that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

_HEAVY = "accelerate|cpprb|gym_pusht|jax|lightning|minari|mkdocs|tensorflow_datasets|torchrl"
# `--quick` leaves out these files, which start servers, trainers, TensorFlow or many processes, or
# run long searches. Of every other test it runs the first few cases.
_SLOW = (
    "cli/test_commands.py",
    "format/test_video.py",
    "inspection/test_findings.py",
    "on_ray",
    "reading/test_by_url.py",
    "reading/test_checking.py",
    "reading/test_cluster.py",
    "reading/test_damage.py",
    "sources/test_remote*.py",
    "sources/test_rlds*.py",
    "sources/test_rllib.py",
    "sources/test_samples.py",
    "test_docstrings.py",
    "test_examples.py",
    "test_fuzzing.py",
    "test_manual.py",
    "test_staging.py",
    "test_tutorial.py",
    "test_wheel.py",
    "training/test_dataloader.py",
    "training/test_decoders.py",
    "training/test_other_frameworks.py",
    "training/test_pusht_policy.py",
    "training/test_sequences.py",
    "training/test_trainers.py",
    "viewer",
    "writing/test_faults.py",
    "writing/test_job_arrays.py",
    "writing/test_joining.py",
    "writing/test_kill.py",
    "writing/test_state_machine.py",
)
_QUICK_CASES = 2


@pytest.fixture(scope="session")
def samples():
    """The folder of public sample datasets, which the project does not ship."""
    folder = os.environ.get("EPISTORE_SAMPLES")
    if not folder:
        pytest.skip("EPISTORE_SAMPLES is not set")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """So that no test writes to the user's."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    """Each part takes some 50 syncs. Commands make real ones, and `FaultyDisk` tests for each."""
    monkeypatch.setattr("os.fsync", lambda fd: None)


@pytest.fixture
def path(tmp_path):
    """Where a test's store goes."""
    return tmp_path / "store.zarr"


@pytest.fixture
def small_tasks(monkeypatch):
    """Lets a tiny source be ingested in many tasks."""
    monkeypatch.setattr("epistore.ingesting.plan.MIN_TASK_BYTES", 1)


def pytest_addoption(parser):
    parser.addoption("--skip-missing", action="store_true", help="skip what needs another tool")
    parser.addoption("--quick", action="store_true", help="run a selection of about two minutes")


def pytest_ignore_collect(collection_path, config):
    is_slow = any(collection_path.match(f"tests/{name}") for name in _SLOW)
    return (is_slow and config.getoption("--quick")) or None  # None leaves it to pytest's rules


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        cases, kept, dropped = Counter(), [], []
        for item in items:
            test = item.nodeid.partition("[")[0]
            cases[test] += 1
            (kept if cases[test] <= _QUICK_CASES else dropped).append(item)
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_missing((yield), item)


def _skipped_if_missing(report, node):
    """By the report's text, since the import may have failed in a subprocess."""
    may_skip = report.failed and node.config.getoption("--skip-missing")
    if may_skip and (missing := re.search(rf"No module named '({_HEAVY})", report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {missing[1]}")
    return report
