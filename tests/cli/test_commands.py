import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import epistore
from epistore.cli.app import app
from tests.expected import Expected
from tests.stores import cli, episode, make_store, npz_source, python, write


def test_ingest_summarises_and_info_describes(path, tmp_path):
    npz_source(tmp_path / "source", range(4))
    done = cli("ingest", tmp_path / "source", path, "--drop", "obs*", "--limit", "75%")
    assert done.returncode == 0
    assert "Ingested 3 episodes (9 steps) from episode_npz" in done.stdout
    assert "observations is dropped" in done.stdout
    assert re.search(r"actions +int64\[\] +raw", cli("info", path).stdout)
    facts = json.loads(cli("info", path, "--json").stdout)
    assert (facts["episodes"], facts["steps"], list(facts["fields"])) == (3, 9, ["actions"])


def test_a_terminal_gets_a_progress_bar(path, tmp_path):
    npz_source(tmp_path / "source", range(4))
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "epistore", "ingest", tmp_path / "source", path]
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    assert re.search(rb"Ingesting.*100%.*4 episodes", os.read(screen, 2**16), re.S)


def test_a_dry_run_estimates_and_writes_nothing(path, tmp_path):
    npz_source(tmp_path / "source", range(4), length=1000)
    done = cli("ingest", tmp_path / "source", path, "--dry-run")
    assert "4 episodes, about 4,000 steps" in done.stdout
    assert re.search(r"raw +160 kB", done.stdout)
    assert not path.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ingest nowhere out", "nowhere: no such file"),
        ("ingest notes.txt out", "notes.txt: not in any known format"),
        ("ingest cut.pkl out", "Read as trajectories"),
        ("ingest source notes.txt", "notes.txt: the target exists"),
        ("ingest source source", "the target exists"),
        ("ingest source", "name the store"),
        ("ingest source out -o relative", "'='"),
        ("ingest source gs://bucket/out", "cannot be at a URL"),
        ("ingest s3://key:secret@bucket/in", "ingest s3://bucket/in data.zarr"),
        ("verify ~nobody-at-all/store", "no such store"),
        pytest.param(f"verify {'x' * 300}", "cannot be reached", id="long name"),
        ("info nowhere", "nowhere: no such file"),
        ("verify source", "not an epistore store"),
        ("merge out", "name the stores"),
    ],
)
def test_a_failure_is_one_line_on_standard_error(tmp_path, arguments, message):
    npz_source(tmp_path / "source", [0])
    (tmp_path / "notes.txt").write_text("not a dataset")
    (tmp_path / "cut.pkl").write_bytes(b"\x80\x04\x95\xff\0\0\0\0\0\0\0]")
    before = sorted(tmp_path.rglob("*"))
    done = cli(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_text_from_a_dataset_cannot_drive_the_terminal(path):
    write(path, [Expected(episode(0, 1), attrs={"task": "\x1b[2J[red]push"})])
    assert r"\x1b[2J[red]push" in cli("info", path).stdout


def test_upkeep(path, tmp_path):
    make_store(tmp_path / "a", [1, 2, 3], per_part=1)
    assert "6 episodes" in cli("merge", tmp_path / "a", tmp_path / "a", path).stdout
    assert "in 1 part" in cli("compact", path, "--drop", "0,2-4").stdout
    assert epistore.open(path).seq_lengths.tolist() == [2, 3]
    assert re.match(r"Freed [1-9]", cli("clean", path).stdout)
    assert "intact" in cli("verify", path).stdout


def test_help_imports_no_framework():
    script = """if True:
        import atexit, runpy, sys
        heavy = {"torch", "tensorflow", "zarr", "pyarrow", "h5py", "av"}
        atexit.register(lambda: print(heavy & sys.modules.keys()))
        runpy.run_module("epistore", run_name="__main__")
    """
    printed = python(script, "--help")
    assert "ingest" in printed
    assert printed.endswith("set()\n")


def test_the_installed_command_runs_the_demo_and_its_loss_falls():
    pytest.importorskip("torch")
    command = [Path(sys.executable).with_name("epistore"), "demo", "--seconds", "3"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+)\.", printed).groups())
    assert last < first
    assert "windows/s" in printed


def test_the_demo_takes_a_real_source(samples):
    pytest.importorskip("torch")
    done = cli("demo", samples / "rlds" / "octo_bridge_debug", "--seconds", "0")
    assert "50 episodes" in done.stdout
    assert "loss" in done.stdout


def test_bench_names_the_best_setting(path):
    pytest.importorskip("torch")
    make_store(path, [50])
    printed = cli("bench", path, "--seconds", "0").stdout
    assert printed.count("windows/s") >= 4
    assert re.search(r"Best here: \w*Loader\(", printed)


@pytest.mark.parametrize(("step_ms", "verdict"), [(0, "Nothing here keeps"), (30, "keeps a step")])
def test_bench_says_what_keeps_a_trainer_fed(path, step_ms, verdict):
    pytest.importorskip("torch")
    make_store(path, [50])
    printed = cli(
        "bench", path, "--seconds", "0", "--step-ms", step_ms, "--field", "actions"
    ).stdout
    assert re.search(r"Loader\(workers=0\) +waits +\d+% of the time", printed)
    assert re.search(rf"{verdict}.*: Loader\(workers=\d\)", printed)


def test_a_picture_for_a_url_is_refused_without_its_login(path):
    make_store(path, [2])
    done = cli("show", path, "-o", "s3://key:secret@bucket/out.png")
    assert "cannot be a URL" in done.stderr
    assert "secret" not in done.stderr


@pytest.mark.parametrize("before", [(), ("verify", "store.zarr")], ids=["command", "extra"])
def test_a_misplaced_url_is_named_without_its_credentials(before):
    done = cli(*before, "https://key:secret@127.0.0.1:1/data?token=secret")
    assert done.returncode == 2
    assert "https://127.0.0.1:1/data" in done.stderr
    assert "secret" not in done.stderr


def test_o_means_one_thing_in_every_commands_help():
    commands = typer.main.get_command(app).commands.values()
    shown = [each.opts for c in commands for each in c.params if not getattr(each, "hidden", False)]
    assert {names[0] for names in shown if "-o" in names} == {"--option"}
