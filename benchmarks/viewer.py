"""`epistore view` in a real browser, while its checks run in the background."""

import time

import numpy as np
import psutil

import epistore
from benchmarks import footage
from benchmarks.report import Section, Target
from benchmarks.scale import private_memory
from tests.viewer.driving import LAPTOP, chromium, viewing

# The seconds from a key press until an element's attribute gets a value and that is painted.
_TIME_A_KEY = """([key, id, attribute, value]) => new Promise((resolve) => {
    const element = document.getElementById(id), start = performance.now();
    const observer = new MutationObserver(() => {
        if (element.getAttribute(attribute) !== value) return;
        observer.disconnect();
        requestAnimationFrame(() => resolve((performance.now() - start) / 1000));
    });
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    observer.observe(element, { attributeFilter: [attribute] });
})"""
# What the page asks of the server for some episodes, without the time that drawing takes. One in
# 25 is taken as pictures, as by a browser that cannot decode the video.
_FETCH_EPISODES = """async ([start, stop]) => {
    const api = await import("./api.js"), { ids } = await api.listing({ sort: "episode" });
    for (let at = start; at < stop; at++) {
        const id = ids[at], { length, cameras } = await api.episode(id);
        await fetch(api.thumbnailAddress(id));
        await api.curves({ id, field: "actions", steps: [0, length], dimensions: [0, 16] });
        const takesVideo = at % 25 > 0;
        await Promise.all(cameras.map(async ({ name }) => {
            for (let step = 0; step < length; )
                step = (await api.stretch({ id, camera: name, step, takesVideo })).stop;
        }));
    }
}"""
_MARKS = 20


def viewer(options):
    many, fetched, watched = map(options.scaled, (100_000, 500, 20))
    with chromium() as browser:
        page = browser.new_page(viewport=LAPTOP)
        targets = _listing_and_marking(page, _many_episodes(options, many))
        for codec in ("jpeg", "h264"):
            path = _three_cameras(options, codec, 1 + (fetched if codec == "h264" else watched))
            with viewing(path, "--no-browser") as server:
                targets += _watching(page, server, codec, watched)
                targets += _memory(page, server, fetched) if codec == "h264" else []
    about = (
        f"Headless Chromium, on the same cores. The list and the marks are of {many:,} episodes "
        "of 50 steps. The episodes that are watched have three 640x480 cameras."
    )
    return Section("The viewer", about, targets)


def _listing_and_marking(page, path):
    start = time.perf_counter()
    with viewing(path, "--no-browser") as server:
        printed = time.perf_counter()
        page.goto(server.address, wait_until="commit")
        page.wait_for_function("() => document.querySelector('.row b')")
        listed = time.perf_counter()
        page.locator("#episode[aria-busy=false]").wait_for()
        # Success and failure in turn, so that each is a change.
        marks = [_time(page, key, "save-status", "data-state", "saved") for key in "sf" * _MARKS]
    return [
        Target("from the command to a usable list: s", listed - start, at_most=2),
        Target("of that, after the address is printed: s", listed - printed),
        Target("from a key to its mark being saved: s, median", np.median(marks), at_most=0.3),
        Target("from a key to its mark being saved: s, slowest", max(marks)),
    ]


def _watching(page, server, codec, count):
    page.goto(f"{server.address}#sort=episode")
    page.locator("#episode[aria-busy=false]").wait_for()
    seconds = [_time(page, "ArrowDown", "episode", "aria-busy", "false") for _ in range(count)]
    assert page.locator("#title").inner_text() == f"Episode {count}"
    assert page.locator("figure[data-sent-as]").count() == 3
    what = f"from a key to the next episode's first frames, {codec}: s"
    return [
        Target(f"{what}, median", np.median(seconds), at_most=0.5),
        Target(f"{what}, slowest", max(seconds)),
    ]


def _memory(page, server, count):
    half, sizes = count // 2, []
    for episodes in ((0, half), (half, count)):
        page.evaluate(_FETCH_EPISODES, episodes)
        sizes.append(private_memory(psutil.Process(server.process.pid)))
    return [
        Target(f"the server's private memory after {count} episodes: MB", sizes[1] / 1e6),
        Target(f"that / after {half} episodes", sizes[1] / sizes[0], at_most=1.1),
    ]


def _time(page, *what):
    return page.evaluate(_TIME_A_KEY, what)


def _many_episodes(options, count):
    path, random = options.work / "viewed-many.zarr", np.random.default_rng(0)
    if not path.exists():
        with epistore.Writer(path, fps=30) as writer:
            for number in range(count):
                values = random.standard_normal((50, 8), np.float32).cumsum(axis=0)
                attrs = {"task": f"task {number % 50}", "operator": f"operator {number % 7}"}
                writer.add({"actions": values[:, :7], "rewards": values[:, 7]}, attrs=attrs)
    return path


def _three_cameras(options, codec, count):
    """A few episodes, linked many times over, since encoding them all would take minutes."""
    few, path = (options.work / f"viewed-{codec}-{name}.zarr" for name in ("few", "all"))
    if not path.exists():
        frames = footage.clip(options.footage, 480, 640)[: max(10, options.scaled(60))]
        episode = {f"frames/{name}": np.roll(frames, at, axis=0) for at, name in enumerate("abc")}
        episode["actions"] = np.random.default_rng(0).standard_normal((len(frames), 14))
        epistore.ingest([episode], few, codec=codec, fps=30, overwrite=True)
        epistore.merge([few] * count, path)
    return path
