"""The server as any client meets it."""

import http.client
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import epistore
from tests.processes import eventually
from tests.viewer.driving import viewing
from tests.viewer.stores import READ_CAMERAS, demonstrations, shows

ATTRS = [
    {"task": "Open the door", "operator": "ana", "success": True, "score": 10},
    {"task": 'say "hi"', "operator": "ben", "success": False, "score": 9, "rejected": True},
    {"task": "open the box", "splits": ["train", "easy"], "score": "n/a", "rejected": False},
    {"task": "close the box", "operator": "Ana", "score": float("nan")},
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    path = tmp_path_factory.mktemp("viewed") / "store.zarr"
    with epistore.Writer(path) as writer:
        for length, attrs in zip((3000, 10, 30, 20), ATTRS, strict=True):
            actions = np.zeros((length, 2))
            actions[length // 2] = 7, np.inf
            writer.add({"actions": actions, "rewards": -np.ones(length)}, attrs=attrs)
    with viewing(path, "--no-browser") as viewer:
        yield viewer, epistore.open(path)


def ask(viewer, name, body=None, headers=None):
    """A name that starts with a slash is the whole path."""
    address = urlsplit(viewer.address)
    connection = http.client.HTTPConnection(address.netloc)
    path = name if name.startswith("/") else address.path + name
    method, body = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, path, body, headers or {})
    with connection.getresponse() as reply:
        text = reply.read().decode(errors="replace")
    connection.close()
    return reply.status, json.loads(text) if "json" in reply.getheader("Content-Type") else text


def marking(id, name="success", before=None, after=True):
    attrs = [{"id": id, "name": name, "before": before, "after": after}]
    return {"summary": "", "attrs": attrs, "labels": []}


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({"search": "OPEN box"}, [2]),
        ({"search": '"the box"'}, [2, 3]),
        ({"search": 'task="say ""hi"""'}, [1]),
        ({"search": "operator=ana"}, [0, 3]),
        ({"search": "operator!=ana task~box"}, [2]),
        ({"search": "splits=easy"}, [2]),
        ({"search": "success=false"}, [1]),
        ({"search": "length>=20 return>-100"}, [2, 3]),
        ({"search": "score>9"}, [0]),
        ({"status": "unreviewed"}, [0, 3]),
        ({"status": "kept"}, [2]),
        ({"status": "rejected"}, [1]),
        ({"sort": "return"}, [0, 2, 3, 1]),
        ({"sort": "score"}, [1, 0, 2, 3]),
        ({"sort": "operator", "reverse": True}, [1, 0, 3, 2]),
    ],
    ids=str,
)
def test_the_list_is_filtered_and_sorted(shared, filter, expected):
    viewer, store = shared
    _, listing = ask(viewer, "api/listing", {"sort": "episode"} | filter)
    assert listing["ids"] == [store.ids[episode] for episode in expected]


def test_a_spike_of_one_step_shows_in_a_long_curve(shared):
    viewer, store = shared
    request = {"id": store.ids[0], "field": "actions", "steps": [0, 3000], "dimensions": [0, 16]}
    _, curves = ask(viewer, "api/curves", request)
    assert len(curves["steps"]) < 3000
    assert curves["steps"][curves["lines"][0].index(7)] == pytest.approx(1500, abs=2)
    assert curves["notFinite"] == [1500]


@pytest.mark.parametrize(
    ("prefix", "headers"),
    [
        ("/", {}),
        (f"/{'0' * 32}/", {}),
        ("", {"Host": "elsewhere.example"}),
        ("", {"Host": "localhost.elsewhere.example:80"}),
        ("", {"Origin": "http://elsewhere.example"}),
        ("", {"Origin": "http://127.0.0.1:1"}),
        ("", {"Origin": "null"}),
    ],
    ids=str,
)
def test_others_can_neither_read_nor_change(shared, prefix, headers):
    viewer, store = shared
    requests = {"": None, "main.js": None, "api/overview": {}, "api/save": marking(store.ids[3])}
    for name, body in requests.items():
        assert ask(viewer, prefix + name, body, headers)[0] == 403
    assert "success" not in epistore.open(store.path).attrs(3)


def test_it_listens_on_loopback_and_answers_through_a_tunnel(shared):
    viewer, _ = shared
    sockets = psutil.Process(viewer.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert ask(viewer, "api/overview", {}, tunnel)[1]["reviewed"] == 2


def test_only_the_page_and_the_store_are_served(shared):
    viewer, store = shared
    for name in ("../server.py", "%2e%2e/server.py", "uplot/../../guard.py", "uplot/"):
        assert ask(viewer, name)[0] == 404
    frames = {"id": store.ids[0], "camera": "../episode/attrs", "step": 0, "takesVideo": True}
    for name, body in [
        ("frames", frames),
        ("episode", {"id": "nobody"}),
        ("episode", {"id": 0}),
        ("save", marking(store.ids[0], "operator", "ana", "ben")),
    ]:
        assert ask(viewer, f"api/{name}", body)[0] == 400


@pytest.mark.parametrize("name", ["format1.zarr", "format2.zarr"])
def test_every_kind_of_field_of_a_released_store_is_shown(path, serve, name):
    shutil.copytree(Path(__file__).parents[1] / "format" / name, path)
    store, viewer = epistore.open(path), serve(path)
    about = {"id": store.ids[0]}
    _, episode = ask(viewer, "api/episode", about)
    assert episode["cameras"]
    for camera in episode["cameras"]:
        for takes_video in (True, False):
            frames = about | {"camera": camera["name"], "step": 0, "takesVideo": takes_video}
            assert ask(viewer, "api/frames", frames)[0] == 200
    for field in episode["curves"]:
        request = about | {"field": field["name"], "steps": [0, 99], "dimensions": [0, 1]}
        stored = store.read(0, slice(99))[field["name"]].astype(float)
        first = stored.reshape(len(stored), -1)[:, 0].tolist()
        _, curves = ask(viewer, "api/curves", request)
        assert curves["lines"] == [[value if np.isfinite(value) else None for value in first]]


def test_a_port_in_use_is_named(shared):
    viewer, store = shared
    port = str(urlsplit(viewer.address).port)
    command = [sys.executable, "-m", "epistore", "view", store.path, "--port", port]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"port {port} cannot be used (Address already in use)" in done.stderr


def test_marks_follow_their_episodes_through_other_programs_changes(path, serve):
    ids = demonstrations(path).ids
    viewer = serve(path)
    epistore.compact(path, drop=[0])
    epistore.edit(path, trim={ids[1]: slice(5, None)}, labels={ids[3]: {"masks": [(2, 4, False)]}})
    assert ask(viewer, "api/save", marking(ids[2]))[0] == 200
    assert epistore.open(path).select(success=True).ids[0] == ids[2]
    assert ask(viewer, "api/save", marking(ids[0]))[0] == 400
    for id, length, status in [(ids[1], 41, 400), (ids[3], 43, 409)]:
        spans = {"before": [[0, 9, True]], "after": [[0, 9, False]]}
        labels = [{"id": id, "length": length, "field": "masks", **spans}]
        change = {"summary": "", "attrs": [], "labels": labels}
        assert ask(viewer, "api/save", change)[0] == status
    assert [epistore.open(path).read(e)["masks"].sum() for e in range(3)] == [36, 42, 41]


def test_the_token_is_on_no_command_line(tmp_path, shared):
    _, store = shared
    browser, told = tmp_path / "browser", tmp_path / "told"
    browser.write_text(f'#!/bin/sh\necho "$1" > {told}.draft && mv {told}.draft {told}\n')
    browser.chmod(0o700)
    environment = os.environ | {"BROWSER": str(browser), "HOME": str(tmp_path)}
    with viewing(store.path, env=environment) as viewer:
        assert eventually(told.exists)
        page = Path(told.read_text().strip().removeprefix("file://"))
        assert viewer.address in page.read_text()
        assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert viewer.process.returncode == 0
    assert not page.exists()


def test_it_runs_from_a_wheel_outside_the_checkout(tmp_path, path, serve, visit):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    site, (wheel,) = tmp_path / "site", tmp_path.glob("*.whl")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", site, wheel], check=True, capture_output=True)
    (site / "epistore/viewer/page/icon.svg").write_text("of the wheel")
    store = demonstrations(path)
    viewer = serve(path, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert ask(viewer, "icon.svg")[1] == "of the wheel"
    assert "MIT" in ask(viewer, "uplot/LICENSE")[1]
    page = visit(f"{viewer.address}#episode={store.ids[1]}&step=8")
    shows(page, 1, 8)
    assert page.evaluate(READ_CAMERAS) == [1008]
    page.locator(".uplot canvas").wait_for()
