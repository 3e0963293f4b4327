"""The manual's commands and Python run as they stand, and its site has the whole API."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import epistore
from epistore.demo.pushing import write_dataset
from tests.sources.builders import maze
from tests.test_docstrings import PUBLIC
from tests.test_examples import ROOT, for_rl
from tests.tutorial import make_demos

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Their examples need a server or a cluster, and run in the tests that start those.
ELSEWHERE = ("remote.md", "ray.md", "tutorial.md")


def built(format, file=None):
    def make(path):
        folder = path.with_name("built") if file else path
        folder.mkdir(parents=True)
        importlib.import_module(f"tests.sources.builders.{format}").build(folder)
        if file:
            min(folder.glob(file)).rename(path)

    return make


def ingested(transform=None):
    def make(path):
        write_dataset(path.with_suffix(".source"), episodes=12)
        epistore.ingest(path.with_suffix(".source"), path, transform=transform)

    return make


def maze_archives(path):
    loose = path.with_name("loose")
    lines, _ = maze.play(loose / "images", 3, 0)
    (loose / "tables").mkdir()
    for split in ("all_routes", "shortest_route"):
        maze.write(loose / "tables" / f"{split}.jsonl", lines)
    shutil.make_archive(path / "dataset", "gztar", loose / "tables")
    shutil.make_archive(path / "images", "gztar", loose, "images")


def recordings(path):
    path.mkdir()
    shutil.copy(ROOT / "tests/sources/data/rllib_multiagent.json", path)


# What a page takes for granted, by the name that it gives it.
GIVEN = {
    "pusht_dataset": lambda path: write_dataset(path, episodes=12),
    "pusht.zarr": ingested(),
    "rl.zarr": ingested(for_rl),
    'open("demos.zarr")': lambda path: make_demos(path.parent),
    "pusht_noise": built("pusht"),
    "language_table/0.1.0": built("rlds"),
    "my_dataset": built("lerobot"),
    ".minari/datasets/D4RL/door/human-v2": built("minari"),
    "pusht_cchi_v7_replay.zarr": built("replay_buffer"),
    "hopper-medium-v2.pkl": built("trajectories", "*.pkl"),
    "cartpole-out": built("rllib"),
    "imagetest": maze_archives,
    "recordings": recordings,
    "runs.csv": lambda path: path.write_text("run,x,y,speed,u_x,u_y\n1,0,0,0,1,0\n2,1,0,1,0,1\n"),
}


def examples_of(page):
    blocks = re.findall(r"```(console|python)\n(.*?)```", page.read_text(), re.S)
    commands = [c for _, code in blocks for c in re.findall(r"^\$ (epistore .*)", code, re.M)]
    # The test of its format runs the one that downloads.
    python = [code for kind, code in blocks if kind == "python" and "https://" not in code]
    return "\n".join(commands), "\n".join(python)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in ELSEWHERE and any(examples_of(page))],
    ids=lambda page: page.stem,
)
def test_the_examples_of_a_page_run(tmp_path, page):
    commands, python = examples_of(page)
    for name, make in GIVEN.items():
        is_made_here = re.search(rf"ingest.* \"?{name}\b(\"\)|$| -)", f"{commands}\n{python}", re.M)
        if name in commands + python and not (name == "pusht.zarr" and is_made_here):
            make(tmp_path / name)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    for command in (["bash", "-ec", commands], [sys.executable, "-c", python]):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


def test_the_links_of_the_readme_lead_somewhere():
    """`mkdocs build --strict` checks those of every other page."""
    readme = ROOT / "README.md"
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", readme.read_text()):
        target = ROOT / file if file else readme
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^::: epistore\.(.*)", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(epistore.__all__)


def test_the_site_has_every_public_method_and_fetches_nothing(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    described = re.findall(r' id="epistore\.([\w.]+)"', (tmp_path / "api/index.html").read_text())
    assert set(PUBLIC) - set(described) == set()
    for page in tmp_path.rglob("*.html"):
        html = page.read_text()
        assert not re.search(r'<(?:link|script|img)[^>]*="(?:https?:)?//', html), page
        assert "```" not in html, f"{page} has a broken block of code, which no test would run"
