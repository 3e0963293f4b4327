# ruff: noqa: RUF001 (the page writes a range with a dash)

import re

import av
import numpy as np
import pytest
import zarr
from playwright.sync_api import expect

import epistore
from tests.sources.videos import write_video
from tests.viewer.stores import READ_CAMERAS, demonstrations, numbered, point_at, press, shows

LENGTH = 130
# How each camera of the kept store is encoded, and what Chromium is sent of it.
KEPT = [
    ({"x264-params": "keyint=50:bframes=3:b-adapt=0:scenecut=0"}, "video"),
    ({"x264-params": "keyint=20:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}, None),
    ({"codec": "libsvtav1", "g": "2", "preset": "12", "svtav1-params": "lp=1"}, "video"),
    ({"codec": "libvpx-vp9", "g": "40", "deadline": "realtime"}, "video"),
    ({"codec": "libx265", "x265-params": "keyint=30:log-level=none"}, None),
    ({"codec": "mpeg4", "g": "12"}, "pictures"),
]


def kept(folder, path, write):
    buffer = zarr.open_group(folder / "replay_buffer.zarr", mode="w", zarr_format=2)
    buffer["data/action"] = np.arange(LENGTH, dtype=float)
    buffer["meta/episode_ends"] = np.array([LENGTH])
    (folder / "videos/0").mkdir(parents=True)
    write(folder / "videos/0")
    return epistore.ingest(folder, path, codec="keep", fps=30)


@pytest.mark.parametrize("codec", ["raw", "jpeg", "h264", "keep"])
def test_every_camera_shows_the_frame_of_the_step_shown(tmp_path, path, serve, visit, codec):
    def write(folder):
        for camera, (options, _) in enumerate(KEPT):
            write_video(folder / f"{camera}.mp4", frames[camera], **options)

    sent_as = [how for _, how in KEPT]
    frames = [numbered(500 * camera + np.arange(LENGTH)) for camera in range(len(KEPT))]
    if codec == "keep":
        kept(tmp_path / "source", path, write)
    else:
        sent_as = ["video" if codec == "h264" else "pictures"] * 2
        epistore.ingest([{"frames/a": frames[0], "frames/b": frames[1]}], path, codec=codec)
    trimmed = 7  # so that video starts between keyframes
    epistore.edit(path, trim={0: slice(trimmed, None)})
    length = LENGTH - trimmed

    def expected(step):
        return [500 * camera + trimmed + step for camera in range(len(sent_as))]

    page = visit(f"{serve(path).address}#episode={epistore.open(path).ids[0]}&step=41")
    moves = {"": 41, "ArrowRight ArrowRight": 43, "ArrowLeft": 42, "Shift+ArrowRight": 52}
    for keys, step in (moves | {"End": length - 1, "Home ArrowLeft": 0}).items():
        press(page, keys)
        shows(page, 0, step)
        assert page.evaluate(READ_CAMERAS) == expected(step)
    page.mouse.move(0, 0)
    point_at(page, 100, length)
    page.mouse.down()
    for step in (100, 12, 93, 92):
        point_at(page, step, length)
        shows(page, 0, step)
        assert page.evaluate(READ_CAMERAS) == expected(step)
    page.mouse.up()

    page.evaluate(f"""() => {{
        const label = document.querySelector("#step");
        window.seen = [];
        const note = () => seen.push([Number(label.textContent), ({READ_CAMERAS})()]);
        new MutationObserver(note).observe(label, {{ childList: true }});
    }}""")
    press(page, "Home + Space")
    shows(page, 0, length - 1)
    seen = page.evaluate("seen")
    assert len({step for step, _ in seen}) > 5
    assert [numbers for _, numbers in seen] == [expected(step) for step, _ in seen]
    for camera, how in enumerate(sent_as):
        assert how in (None, page.locator("figure").nth(camera).get_attribute("data-sent-as"))


def test_video_in_many_clips_is_found_at_any_step(path, serve, visit, monkeypatch):
    monkeypatch.setattr("epistore.format.h264.CLIP_BYTES", 5000)
    with epistore.Writer(path, codec="h264") as writer:
        writer.add({"frames/top": numbered(range(9))})
        writer.add({"frames/top": numbered(range(1500))})
    page = visit(f"{serve(path).address}#episode={epistore.open(path).ids[1]}&step=1000")
    shows(page, 1, 1000)
    for step in range(1010, 1200, 10):
        press(page, "Shift+ArrowRight")
        shows(page, 1, step)
        assert page.evaluate(READ_CAMERAS) == [step]
    expect(page.locator("figure")).to_have_attribute("data-sent-as", "video")


def test_video_with_a_rotation_tag_is_drawn_as_the_store_reads_it(tmp_path, path, serve, visit):
    def write(folder):
        for camera, (degrees, is_mirrored) in enumerate([(90, False), (180, False), (270, True)]):
            with av.open(folder / f"{camera}.mp4", "w") as container:
                stream = container.add_stream("libx264", 30, width=96, height=64)
                stream.set_display_rotation(degrees, hflip=is_mirrored)
                for frame in numbered(np.arange(LENGTH) + 100):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                container.mux(stream.encode())

    store = kept(tmp_path / "source", path, write)
    page = visit(f"{serve(path).address}#episode={store.ids[0]}&step=3")
    shows(page, 0, 3)
    pixels = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    for camera in range(3):
        stored = store.read(0, [3])[f"frames/camera_{camera}"][0]
        drawn = np.reshape(page.locator("figure canvas").nth(camera).evaluate(pixels), (-1, 4))
        assert np.abs(drawn[:, :3] - stored.reshape(-1, 3)).mean() < 3
    expect(page.locator("figure[data-sent-as=video]")).to_have_count(3)


def test_depth_curves_and_bands_share_the_step(path, serve, visit):
    fields = {
        "frames/depth": lambda _, steps: numbered(steps)[..., :1].astype(np.uint16) * 8,
        "speech": lambda _, steps: ["hello" if 10 <= step < 20 else "" for step in steps],
        "touching": lambda _, steps: steps >= 30,
    }
    store = demonstrations(path, **fields)
    page = visit(f"{serve(path).address}#episode={store.ids[1]}&step=25")
    shows(page, 1, 25)
    assert page.evaluate(READ_CAMERAS) == [1025, 25]
    expect(page.locator("figcaption").nth(1)).to_contain_text("0 to 2.04e+03")
    legend = page.get_by_label("actions").locator(".legend button")
    expect(legend).to_have_text(["reach25.25", f"lift{np.sin(6):.4f}"])
    expect(page.get_by_title("touching: steps 30–40")).to_be_visible()
    band, axis = page.get_by_text("hello").bounding_box(), page.locator("#ruler").bounding_box()
    plot = page.locator(".u-over").first.bounding_box()
    assert (band["x"] - axis["x"]) / axis["width"] == pytest.approx(10 / 41, abs=0.003)
    assert (plot["x"], plot["width"]) == pytest.approx((axis["x"], axis["width"]), abs=1)
    page.get_by_text("hello").click()
    expect(page.locator("#range")).to_have_text("steps 10–19")


def test_a_long_episode_of_wide_vectors_without_cameras(path, serve, visit):
    steps = np.arange(100_000)
    wide = (steps[:, None] % 1000 + np.arange(40) * 1000).astype(np.int32)
    store = epistore.ingest([{"observations": wide}], path)
    page = visit(f"{serve(path).address}#episode={store.ids[0]}&step=77123")
    shows(page, 0, 77_123)
    page.get_by_label("Dimensions of observations").select_option("32")
    page.locator("#list").focus()
    press(page, "i ArrowRight")
    shows(page, 0, 77_124)
    press(page, "o z")
    expect(page.locator(".legend data")).to_have_text([f"{d}124" for d in range(32, 40)])


def test_the_worst_come_first_and_a_finding_leads_to_its_steps(path, serve, visit):
    def force(episode, steps):
        return np.where((episode == 2) & (steps >= 17) & (steps < 20), np.nan, np.cos(steps / 9))

    demonstrations(path, force=force)
    page = visit(serve(path).address)
    expect(page.locator(".row").first).to_contain_text("non finite")
    expect(page.locator("#checking")).to_be_hidden()
    page.locator(".row").first.click()
    shows(page, 2)
    page.get_by_role("button", name="non finite").click()
    shows(page, 2, 17)
    assert page.evaluate(READ_CAMERAS) == [2017]
    page.get_by_label("Findings").select_option("non_finite")
    expect(page.locator(".row b")).to_have_text(["2"])


def test_a_reload_comes_back_to_the_filter_the_episode_and_the_step(path, serve, visit):
    demonstrations(path)
    page = visit(serve(path).address)
    page.get_by_label("Order").select_option("length")
    page.get_by_label("Reverse").check()
    page.get_by_label("Search").fill("operator=ben")
    expect(page.locator(".row b")).to_have_text(["3", "1"])
    page.locator(".row").last.click()
    shows(page, 1)
    press(page, "Home Shift+ArrowRight")
    expect(page).to_have_url(re.compile("step=10"))
    page.reload()
    shows(page, 1, 10)
    expect(page.locator(".row b")).to_have_text(["3", "1"])
    expect(page.locator(".row img").first).to_have_js_property("naturalWidth", 96)
    page.get_by_label("Search").fill("operater=ben")
    expect(page.locator("#search-error")).to_contain_text("Did you mean 'operator'?")


def test_a_long_list_is_scrolled_through_and_played_at_its_rate(path, serve, visit):
    store = epistore.ingest(({"x": np.full(90, number)} for number in range(2000)), path, fps=10)
    page = visit(f"{serve(path).address}#sort=episode&episode={store.ids[1234]}&step=5")
    shows(page, 1234, 5)
    expect(page.locator(".row[aria-selected=true] b")).to_have_text("1234")
    expect(page.locator(".row[aria-selected=true]")).to_be_in_viewport()
    page.locator("#list").evaluate("list => list.scrollTo(0, list.scrollHeight)")
    expect(page.locator(".row b").last).to_have_text("1999")
    assert page.locator(".row").count() < 30

    page.clock.install(time=0)
    page.clock.pause_at(3600)
    press(page, "+ Space")
    page.clock.run_for(2050)
    shows(page, 1234, 5 + 2 * 10 * 2)


def test_an_empty_store_says_so_and_shows_what_is_then_recorded(path, serve, visit):
    epistore.Writer(path).close()
    page = visit(serve(path).address)
    expect(page.get_by_text("The store is empty.")).to_be_visible()
    with epistore.Writer(path, append=True) as writer:
        writer.add({"frames/top": numbered([7])})
    shows(page, 0, 0)
    assert page.evaluate(READ_CAMERAS) == [7]


def test_text_from_a_dataset_stays_text(path, serve, visit):
    text = '<img src=x onerror="document.title=1"><b>"\'&amp; \udc80'
    episode = {"actions": np.zeros((5, 1)), "notes": [text[:-1]] * 5}
    with epistore.Writer(path, names={"actions": [text[:-1]]}) as writer:
        writer.add(episode, attrs={"task": text[:-1], text: text, "success": float("nan")})
    page = visit(serve(path).address)
    shows(page, 0)
    for place in (".row .name", "#attrs", ".band", ".legend"):
        expect(page.locator(place)).to_contain_text(text[:-2])
    expect(page.get_by_label("Task", exact=True)).to_have_value(text[:-1])
    expect(page.locator("img[src=x]")).to_have_count(0)
    page.locator("#attrs button").first.click()
    expect(page.get_by_label("Search")).not_to_be_empty()
    expect(page.locator("#shown")).to_have_text("1 episode")


def test_a_damaged_frame_is_named_and_the_rest_still_shows(path, serve, visit):
    store = epistore.ingest([{"frames/a": numbered(range(30)), "x": range(30)}], path, codec="h264")
    file = max(path.glob("parts/*/frames/a/c/**/*"), key=lambda f: f.is_file() and f.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    page = visit(f"{serve(path).address}#episode={store.ids[0]}&step=1")
    expect(page.locator("figure .problem")).to_contain_text("checksum")
    expect(page.locator(".legend data")).to_have_text("1")
