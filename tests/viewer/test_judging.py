# ruff: noqa: RUF001 (the page writes a range with a dash)

import os
import resource

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

import epistore
from tests.processes import eventually, has_ended
from tests.viewer.stores import READ_CAMERAS, demonstrations, point_at, press, shows


@pytest.fixture
def store(path):
    return demonstrations(path)


@pytest.fixture
def viewer(store, serve):
    return serve(store.path)


@pytest.fixture
def new_tab(store, viewer, visit):
    """With the episodes in their own order, and the first of them paused at step 5."""

    def new_tab():
        page = visit(f"{viewer.address}#sort=episode&episode={store.ids[0]}&step=5")
        shows(page, 0, 5)
        expect(page.locator(".row b")).to_have_count(4)
        return page

    return new_tab


def saved(page, summary):
    expect(page.locator("#save-status")).to_have_text(f"Saved. {summary}")


def attr(path, name):
    store = epistore.open(path)
    return [store.attrs(episode).get(name) for episode in range(len(store))]


def steps_where(path, field, value):
    return np.flatnonzero(epistore.open(path).read(0, fields=[field])[field] == value).tolist()


def test_each_verdict_is_saved_and_can_be_undone(path, new_tab):
    page = new_tab()
    press(page, "s k")
    shows(page, 1)
    page.get_by_role("button", name="Failure").click()
    page.get_by_role("button", name="Reject R").click()
    shows(page, 2)
    press(page, "Space t")  # the space bar plays, and does not press the button again
    page.keyboard.type("pull, keep\n")
    saved(page, "Episode 2: task “pull, keep”")
    assert attr(path, "rejected") == [False, True, None, None]
    assert attr(path, "success") == [True, False, None, None]
    assert attr(path, "task") == ["push", "push", "pull, keep", "push"]
    expect(page.locator("#reviewed")).to_have_text("2 of 4 reviewed, 1 rejected")
    trained_on = eval(page.locator("#python").inner_text(), {"epistore": epistore})
    assert trained_on.indices.tolist() == [0, 2, 3]

    press(page, "u u u u u")
    saved(page, "Undo: Episode 0: success")
    shows(page, 0)
    assert attr(path, "rejected") == attr(path, "success") == [None] * 4
    assert attr(path, "task") == ["push"] * 4
    expect(page.locator("#reviewed")).to_have_text("0 of 4 reviewed")


def test_ranges_are_masked_and_labelled_and_undone(path, new_tab):
    page = new_tab()
    press(page, "i Shift+ArrowRight")
    shows(page, 0, 15)
    press(page, "o m")
    saved(page, "Episode 0: mask steps 5–15")
    assert steps_where(path, "masks", False) == [*range(5, 16)]
    for first, last, text in [(30, 12, "grasp"), (20, 35, "lift")]:
        point_at(page, first, 40, "#charts .track")
        page.mouse.down()
        point_at(page, last, 40, "#charts .track")
        page.mouse.up()
        press(page, "l")
        page.keyboard.type(f"{text}\n")
        expect(page.locator(".band", has_text=text)).to_be_visible()
    saved(page, "Episode 0: label “lift” on steps 20–35")
    assert steps_where(path, "subtask", "grasp") == [*range(12, 20)]
    assert steps_where(path, "subtask", "lift") == [*range(20, 36)]
    page.locator(".band.masked").click()
    page.get_by_role("button", name="Unmask").click()
    saved(page, "Episode 0: unmask steps 5–15")
    assert steps_where(path, "masks", False) == []

    press(page, "u u")
    saved(page, "Undo: Episode 0: label “lift” on steps 20–35")
    assert steps_where(path, "subtask", "grasp") == [*range(12, 31)]
    assert steps_where(path, "masks", False) == [*range(5, 16)]
    press(page, "Home")
    shows(page, 0, 0)
    assert page.evaluate(READ_CAMERAS) == [0]


def test_correcting_a_task_that_changes_leaves_the_others(path, new_tab):
    tasks = [(0, 20, "psuh"), (20, 40, "return")]
    epistore.edit(path, attrs={0: {"task": "psuh"}}, labels={0: {"task": tasks}})
    page = new_tab()
    expect(page.get_by_label("Task", exact=True).first).to_have_value("psuh")
    press(page, "t")
    page.keyboard.type("push\n")
    saved(page, "Episode 0: task “push”")
    assert steps_where(path, "task", "push") == [*range(20)]
    assert steps_where(path, "task", "return") == [*range(20, 40)]
    press(page, "u")
    saved(page, "Undo: Episode 0: task “push”")
    assert steps_where(path, "task", "psuh") == [*range(20)]
    assert attr(path, "task")[0] == "psuh"


def test_all_that_the_filter_shows_are_rejected(path, new_tab):
    page = new_tab()
    press(page, "k")
    page.get_by_label("Search").fill("operator=ana")
    page.get_by_role("button", name="Reject all").click()
    expect(page.get_by_role("dialog")).to_contain_text("Reject 2 episodes?")
    expect(page.get_by_role("dialog")).to_contain_text("includes 1 that you kept")
    page.get_by_role("dialog").get_by_role("button", name="Reject").click()
    saved(page, "Reject 2 episodes")
    assert attr(path, "rejected") == [True, None, True, None]
    press(page, "u")
    saved(page, "Undo: Reject 2 episodes")
    assert attr(path, "rejected") == [False, None, None, None]


@pytest.mark.parametrize("obstacle", ["another writer", "File too large"])
def test_a_failed_save_is_shown_and_loses_nothing(path, viewer, new_tab, obstacle):
    page, server = new_tab(), psutil.Process(viewer.process.pid)
    unlimited = server.rlimit(resource.RLIMIT_FSIZE)
    if obstacle == "another writer":
        recorder = epistore.Writer(path, append=True)
    else:  # to the server, as a full disk is
        server.rlimit(resource.RLIMIT_FSIZE, (0, unlimited[1]))
    press(page, "t")
    page.keyboard.type("typed with care\n")
    press(page, "r")
    expect(page.locator("#unsaved")).to_contain_text("2 changes not saved")
    page.on("dialog", lambda warning: warning.accept())
    page.reload()
    expect(page.locator("#unsaved")).to_contain_text(obstacle)
    expect(page.locator("#unsaved")).to_contain_text("typed with care")
    assert attr(path, "task") == ["push"] * 4
    if obstacle == "another writer":
        recorder.close()
    server.rlimit(resource.RLIMIT_FSIZE, unlimited)
    saved(page, "Episode 0: reject")
    assert (attr(path, "task")[0], attr(path, "rejected")[0]) == ("typed with care", True)
    expect(page.locator("#unsaved")).to_be_hidden()


def test_two_tabs_do_not_overwrite_each_other(path, new_tab):
    one, other = new_tab(), new_tab()
    press(one, "t")
    one.keyboard.type("mine")
    press(other, "s t")
    other.keyboard.type("theirs\n")
    expect(one.locator(".row").first).to_contain_text("theirs")
    press(one, "Enter")
    expect(one.locator("#unsaved")).to_contain_text("its 'task' is now theirs")
    assert attr(path, "task")[0] == "theirs"
    one.get_by_role("button", name="Save mine over it").click()
    saved(one, "Episode 0: task “mine”")

    press(other, "u")
    expect(other.locator("#unsaved")).to_contain_text("its 'task' is now mine")
    other.get_by_role("button", name="Discard").click()
    expect(other.get_by_label("Task", exact=True)).to_have_value("mine")
    assert (attr(path, "task")[0], attr(path, "success")[0]) == ("mine", True)


def test_what_was_saved_outlives_a_kill_and_the_rest_waits(path, viewer, new_tab, serve):
    page, helpers = new_tab(), psutil.Process(viewer.process.pid).children()
    press(page, "o m r")
    saved(page, "Episode 0: reject")
    shows(page, 1)
    viewer.process.kill()
    viewer.process.wait()
    assert (attr(path, "rejected")[0], steps_where(path, "masks", False)) == (True, [*range(6)])
    epistore.verify(path)
    assert eventually(lambda: all(map(has_ended, helpers)))

    press(page, "s")
    expect(page.locator("#unsaved")).to_contain_text("The server does not answer")
    port = viewer.address.split(":")[2].split("/")[0]
    page.on("dialog", lambda warning: warning.accept())
    page.goto(serve(path, "--port", port).address)
    saved(page, "Episode 1: success")
    assert attr(path, "success") == [None, True, None, None]


@pytest.mark.parametrize("cause", ["at a URL", "cannot write"])
def test_a_store_that_cannot_be_changed_says_so(tmp_path, store, web, serve, visit, cause):
    if cause == "at a URL":
        place = web.upload(store.path)
        viewer = serve(place, "--cache", tmp_path / "cache")
    else:
        place = store.path
        place.chmod(0o555)
        as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
        viewer = serve(place, before=as_a_user)
    page = visit(f"{viewer.address}#episode={store.ids[2]}&step=9")
    shows(page, 2, 9)
    assert page.evaluate(READ_CAMERAS) == [2009]
    expect(page.locator("#read-only")).to_contain_text(cause)
    expect(page.get_by_role("button", name="Keep")).to_be_disabled()
    press(page, "r ArrowRight")
    shows(page, 2, 10)
    assert attr(store.path, "rejected") == [None] * 4
    expect(page.locator("#python")).to_contain_text(f"open('{place}')")
