"""Ingest on two nodes. A transform is the means to act inside a worker."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import ray

import epistore
from epistore.core.errors import EpistoreError, SourceError, UsageError
from epistore.ingesting.executors import Executor
from epistore.ingesting.ingest import run_ingest
from epistore.ingesting.settings import Settings
from tests.expected import assert_holds, assert_same, contents
from tests.processes import eventually, has_ended
from tests.sources.builders.lerobot import write_dataset
from tests.stores import episode, npz_source, record_of

pytestmark = pytest.mark.usefixtures("cluster", "small_tasks")


@pytest.fixture
def source(tmp_path):
    """16 tasks of two episodes, so that the second finds a part half written."""
    npz_source(tmp_path / "source", range(32))
    return tmp_path / "source"


@pytest.fixture
def marks(tmp_path):
    """Where workers leave word."""
    (tmp_path / "marks").mkdir()
    return tmp_path / "marks"


def number_of(episode):
    return int(episode["actions"][0])


def assert_as_local(path, source):
    local = epistore.ingest(source, path.with_name("local.zarr"))
    assert_holds(epistore.open(path), contents(local))
    epistore.verify(path)
    listed = [part["path"] for part in record_of(path)["parts"]]
    assert len(listed) == len(record_of(local.path)["parts"])
    assert {f"parts/{f.name}" for f in (path / "parts").iterdir() if f.is_dir()} == set(listed)


def test_a_killed_worker_is_retried_and_leaves_nothing(source, path, marks):
    def die_once(episode):
        (marks / f"node {ray.get_runtime_context().get_node_id()}").touch()
        assert eventually(lambda: len(list(marks.glob("node *"))) == 2)
        if number_of(episode) == 9 and not (marks / "died").exists():
            (marks / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return episode

    epistore.ingest(source, path, executor="ray", transform=die_once)
    assert (marks / "died").exists()
    assert_as_local(path, source)


def test_video_is_kept_as_by_a_local_ingest(path, tmp_path):
    expected = write_dataset(tmp_path / "set", version=3, g="4")
    store = epistore.ingest(tmp_path / "set", path, executor="ray", codec="keep")
    local = epistore.ingest(tmp_path / "set", tmp_path / "local.zarr", codec="keep", workers=1)
    assert record_of(path)["format"] == 3
    assert_holds(store, expected)
    assert_same(*(each._snapshot.checksums("frames/top") for each in (store, local)))
    epistore.verify(path, tmp_path / "set")


def test_a_lambda_travels_and_progress_comes_back_from_within_a_task(source, path, marks):
    seen = []

    def progress(share, episodes):
        seen.append((share, episodes))
        (marks / str(episodes)).touch()

    def pause(episode):
        time.sleep(0.2 * (number_of(episode) < 2))
        assert number_of(episode) != 2 or eventually((marks / "1").exists)
        return episode

    npz_source(source, range(48))
    settings = Settings(transform=lambda e: {**pause(e), "twice": 2 * e["actions"]})
    run_ingest(source, path, settings, "new", Executor("ray", 1), False, progress)
    assert seen == sorted(seen)
    assert seen[-1] == (1, 48)
    assert epistore.open(path).read(47)["twice"].tolist() == [94] * 3


def test_workers_bounds_the_tasks_in_flight(source, path, marks):
    def count_others(episode):
        (mark := marks / str(number_of(episode))).touch()
        time.sleep(0.02)
        episode.attrs["at_once"] = len(os.listdir(marks))
        mark.unlink()
        return episode

    store = epistore.ingest(source, path, executor="ray", workers=1, transform=count_others)
    assert max(store.attrs(i)["at_once"] for i in range(32)) == 1


def test_a_task_that_always_dies_is_given_up_and_the_local_pool_resumes(source, path, marks):
    def die_on_ray(episode):
        with open(marks / str(number_of(episode)), "a") as mark:
            mark.write("x")
        if number_of(episode) == 5 and ray.get_runtime_context().get_task_id():
            os.kill(os.getpid(), signal.SIGKILL)
        return episode

    with pytest.raises(EpistoreError, match=r"4.npz: the Ray worker that read it died 4 times"):
        epistore.ingest(source, path, executor="ray", workers=1, transform=die_on_ray)
    assert len(list((path / "parts").glob("*-*"))) == 2
    epistore.ingest(source, path, transform=die_on_ray)
    assert [len((marks / str(n)).read_text()) for n in range(3, 7)] == [1, 5, 5, 1]
    assert_as_local(path, source)


def test_errors_are_those_of_a_local_ingest(source, path, tmp_path):
    with pytest.raises(ZeroDivisionError) as raised:
        epistore.ingest(source, path, executor="ray", workers=1, transform=lambda e: 1 / 0)
    assert raised.value.__notes__ == [f"raised by the transform on {source}/0.npz"]
    data = bytearray((source / "1.npz").read_bytes())
    data[200] ^= 1
    (source / "1.npz").write_bytes(data)
    errors = []
    for executor in ("ray", "local"):
        with pytest.raises(SourceError) as raised:
            epistore.ingest(source, path, executor=executor, workers=1)
        errors.append((type(raised.value), str(raised.value)))
    assert errors[0] == errors[1]
    assert not path.exists()


def test_what_cannot_travel_is_refused(source, path, tmp_path, monkeypatch):
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent to Ray"):
        epistore.ingest(source, path, executor="ray", transform=lambda e: lock and e)
    with pytest.raises(UsageError, match="Leave the executor out"):
        epistore.ingest([episode(0, 2)], path, executor="ray")
    (tmp_path / "only_here.py").write_text("def same(episode):\n    return episode\n")
    monkeypatch.syspath_prepend(tmp_path)
    same = __import__("only_here").same
    with pytest.raises(UsageError, match="No module named 'only_here'.*on every node"):
        epistore.ingest(source, path, executor="ray", workers=1, transform=same)
    assert not path.exists()


@pytest.mark.parametrize("can_cancel", [True, False])
def test_ctrl_c_stops_an_attempt_even_out_of_reach(source, path, marks, monkeypatch, can_cancel):
    driver, attempts = os.getpid(), []

    def interrupt(episode):
        (marks / "worker").write_text(str(os.getpid()))
        os.kill(driver, signal.SIGINT)
        time.sleep(0.2)
        eventually((marks / "go on").exists)
        return episode

    if not can_cancel:
        monkeypatch.setattr(ray, "cancel", lambda attempt, force: attempts.append(attempt))
        monkeypatch.setattr("epistore.ingesting.on_ray.executor._CANCEL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        epistore.ingest(source, path, executor="ray", workers=1, transform=interrupt)
    if can_cancel:
        worker = int((marks / "worker").read_text())
        assert eventually(
            lambda: not psutil.pid_exists(worker) or has_ended(psutil.Process(worker))
        )
    else:
        (marks / "go on").touch()
        with pytest.raises(EpistoreError, match="cannot reach this store"):
            ray.get(attempts[0])
    assert not path.exists()


def ingest_with_a_private_disk(disk, script):
    """Runs a shell script that has another file system at `disk` than the nodes have."""
    prelude = (
        f'mount -t tmpfs tmpfs {disk}; ingest() {{ {sys.executable} -m epistore ingest "$@"; }}'
    )
    command = ["unshare", "--mount", "sh", "-ec", f"{prelude}; {script} --executor ray"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return (done.stderr.splitlines()[-1] if done.returncode else done.stdout).replace("\n", " ")


def test_a_node_with_another_folder_of_the_same_name(source, path, tmp_path):
    disk = tmp_path / "disk"
    (disk / "store.zarr" / "parts").mkdir(parents=True)
    said = ingest_with_a_private_disk(disk, f"ingest {source} {disk}/store.zarr")
    assert "cannot reach this store" in said
    assert not os.listdir(disk / "store.zarr" / "parts")

    npz_source(disk / "source", [0], length=9)
    script = f"mkdir {disk}/source; cp {source}/0.npz {disk}/source; ingest {disk}/source {path}"
    assert "has no such file, or one of another size" in ingest_with_a_private_disk(disk, script)
    assert not path.exists()


def test_an_archive_that_the_driver_unpacks_where_no_node_can_see(source, path, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "gztar", source)
    (disk := tmp_path / "disk").mkdir()
    said = ingest_with_a_private_disk(disk, f"export TMPDIR={disk}; ingest {archive} {path}")
    assert "Ingested 32 episodes" in said
    local = epistore.ingest(archive, tmp_path / "local.zarr")
    assert_holds(epistore.open(path), contents(local))


def test_a_killed_node_is_retried(cluster, source, path, marks):
    """The last test, since it leaves one node."""
    (doomed,) = cluster.worker_nodes
    node_id = doomed.node_id

    def hang_on_that_node(episode):
        if number_of(episode) % 2 and ray.get_runtime_context().get_node_id() == node_id:
            (marks / "hanging").touch()
            time.sleep(300)
        assert number_of(episode) % 2 == 0 or eventually((marks / "hanging").exists)
        return episode

    def progress(share, episodes):
        if (marks / "hanging").exists() and doomed in cluster.worker_nodes:
            cluster.remove_node(doomed, allow_graceful=False)

    run_ingest(
        source, path, Settings(transform=hang_on_that_node), "new", Executor("ray"), False, progress
    )
    assert not cluster.worker_nodes
    assert_as_local(path, source)
