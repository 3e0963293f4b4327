"""`epistore show`, judged by the pixels that it writes."""

import av
import matplotlib
import numpy as np
import pytest
from matplotlib.axes import Axes
from PIL import Image, ImageSequence
from typer.testing import CliRunner

import epistore
from epistore.cli.app import app
from epistore.inspection import film
from tests.expected import Expected
from tests.inspection.kept import kept_store
from tests.stores import make_store, write

BLUE, MAGENTA = (31, 119, 180), (255, 0, 255)  # the first curve, and NaN


def show(*arguments):
    return CliRunner().invoke(app, ["show", *map(str, arguments)], catch_exceptions=False).stdout


def picture(path, *arguments):
    show(path, "-o", path.with_name("out.png"), *arguments)
    return np.asarray(Image.open(path.with_name("out.png")))


def where(pixels, colour, tolerance=0):
    """The rows and the columns."""
    return np.nonzero((np.abs(pixels.astype(int) - colour) <= tolerance).all(axis=2))


def coloured(length, green, size=(15, 21)):
    """Step t has the colour (9 t, green, 40)."""
    colours = np.array([(9 * t, green, 40) for t in range(length)], np.uint8)
    return np.broadcast_to(colours[:, None, None], (length, *size, 3))


def test_each_frame_is_above_its_step_on_the_curve(path):
    spike = (np.arange(28) == 18).astype(float)
    cameras = {"frames/a": coloured(28, 200), "frames/b": coloured(28, 100, (33, 9))}
    write(path, [cameras | {"actions": spike}])
    pixels = picture(path)
    shown = [t for t in range(28) if len(where(pixels, (9 * t, 200, 40))[0]) > 1000]
    assert shown == list(range(0, 28, 3))
    (a_rows, a), (b_rows, b) = (where(pixels, (9 * 18, green, 40)) for green in (200, 100))
    rows, columns = where(pixels, BLUE, 30)
    assert a_rows.max() < b_rows.min() < b_rows.max() < rows.min()
    peak = columns[rows <= rows.min() + 2].mean()
    assert [(a.min() + a.max()) / 2, (b.min() + b.max()) / 2] == pytest.approx([peak] * 2, abs=2)


def test_the_chosen_episodes_and_fields_are_drawn_in_order(path):
    write(path, [{"frames/a": coloured(1, 10 * n), "frames/b": coloured(1, 99)} for n in range(7)])

    def drawn(pixels):
        tops = {n: where(pixels, (0, 10 * n, 40))[0] for n in range(7)}
        return sorted((n for n in tops if len(tops[n])), key=lambda n: tops[n].min())

    assert drawn(picture(path)) == [0, 3, 6]
    pixels = picture(path, "--episodes", "5,1-2", "--field", "*/a")
    assert drawn(pixels) == [5, 1, 2]
    assert not len(where(pixels, (0, 99, 40))[0])


@pytest.mark.parametrize(
    ("pixel", "colour"),
    [
        (np.uint8([77]), (77, 77, 77)),
        (np.uint8([1, 1, 1, 2, 2, 2, 200, 50, 9]), (200, 50, 9)),
        (np.uint8([200, 50, 9, 255]), (200, 50, 9)),
        (np.float32([1, 0.2, 0]), (255, 51, 0)),
        (np.uint16([4000]), (253, 231, 36)),  # the far end of viridis
        (np.float16([np.nan]), MAGENTA),
    ],
)
def test_frames_of_every_kind(path, pixel, colour):
    frames = np.tile(pixel, (2, 9, 7, 1))
    frames[:, :4, :, :3] = 0
    write(path, [{"frames/a": frames}])
    assert len(where(picture(path), colour)[0]) > 10_000


def test_one_step_in_a_hundred_thousand_shows(path):
    actions = np.zeros(100_000)
    actions[[25_000, 75_000]] = 1, np.nan
    write(path, [{"actions": actions}])
    pixels = picture(path)
    rows, columns = where(pixels, BLUE, 90)
    blue = pixels[rows, columns, 2].astype(int) - pixels[rows, columns, 0] > 40  # and not grey text
    rows, columns = rows[blue], columns[blue]
    places = columns[rows < rows.max() - 20].mean(), where(pixels, MAGENTA, 60)[1].mean()
    shares = (np.array(places) - columns.min()) / np.ptp(columns)
    assert shares == pytest.approx([0.25, 0.75], abs=0.005)


def test_wide_actions_are_a_heat_map(path):
    actions = np.ones((20, 1000))
    actions[10:] = -1
    write(path, [{"actions": {"hand": actions, "button": np.arange(20) > 5}, "words": ["a"] * 20}])
    pixels = picture(path)
    red, blue = (where(pixels, colour, 2)[1] for colour in ((103, 0, 31), (5, 48, 97)))
    assert min(len(red), len(blue)) > 50_000
    assert np.median(red) < np.median(blue)


def test_text_is_never_markup(tmp_path):
    def drawn(name, task):
        fields = {"$^^$": np.full(1, 1e308), "actions": np.full((1, 2), np.nan)}
        write(tmp_path / name, [Expected(fields, attrs={"task": task, "splits": [task]})])
        with matplotlib.rc_context({"text.usetex": True}):
            return np.flatnonzero((picture(tmp_path / name)[:30] < 128).any(axis=(0, 2))).max()

    assert drawn("math", "$x$") > drawn("plain", "x") + 15  # the dollar signs take room
    assert drawn("broken", "$\\frac{$ \x1b[2J \u628a \ud800 " * 99) > 1000


@pytest.mark.parametrize("suffix", [".mp4", ".GIF"])
def test_a_video_has_the_steps_in_order(path, suffix, monkeypatch):
    monkeypatch.setitem(film.MAX_FRAMES, suffix.lower(), 10)
    episodes = [
        Expected({"frames/a": coloured(n, green), "actions": np.arange(n)}, attrs={"fps": 25})
        for n, green in ((5, 60), (1, 120), (25, 180))
    ]
    write(path, episodes)
    show(path, "-o", output := path.with_suffix(suffix))
    if suffix == ".mp4":
        with av.open(output) as video:
            assert video.streams.video[0].average_rate == 25
            frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    else:
        with Image.open(output) as video:
            assert video.info["duration"] == 40
            frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(video)]
    steps = [(t, 60) for t in range(5)] + [(0, 120)] + [(t, 180) for t in range(0, 25, 3)]
    middles = np.array([frame[250, 512] for frame in frames])
    assert middles == pytest.approx(np.array([(9 * t, green, 40) for t, green in steps]), abs=4)
    cursors = [frame[450:500, 175:930].max(axis=2).sum(axis=0).argmin() for frame in frames[:5]]
    assert np.diff(cursors) == pytest.approx([764 / 5] * 4, abs=2)


def test_the_default_is_a_png_in_the_current_folder(path, tmp_path, monkeypatch):
    make_store(path, [3])
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert show(path) == "Wrote store.png: episode 0.\n"
    show(path, "-o", "a.jpg")
    kinds = {file.name: Image.open(file).format for file in (tmp_path / "here").iterdir()}
    assert kinds == {"store.png": "PNG", "a.jpg": "JPEG"}


def test_fields_that_find_no_room_are_named(path, tmp_path):
    write(path, [{f"actions/{n}": np.zeros(2) for n in range(7)} | {"rewards": np.zeros(2)}])
    assert "no room for actions/5, actions/6." in show(path, "-o", tmp_path / "out.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "inside the store"),
        ("-o parts/../a.mp4", "inside the store"),
        ("-o ../a.pdf", "Use .png, .jpg, .mp4 or .gif"),
        ("-o ../nowhere/a.png", "cannot be written"),
        ("-o ../a.png --episodes 1-2", "takes episodes below 2"),
        ("-o ../a.png --field action", "Did you mean 'actions'"),
        ("-o ../a.png --episodes " + ",".join(["0-1"] * 99), "pixels high"),
    ],
)
def test_a_refusal_writes_nothing(path, tmp_path, monkeypatch, arguments, message):
    make_store(path, [3, 3])
    monkeypatch.chdir(path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(epistore.EpistoreError, match=message):
        show(".", *arguments.split())
    assert sorted(tmp_path.rglob("*")) == before


def test_curves_are_labelled_with_their_names_which_fit_the_picture(path, monkeypatch):
    names = [f"_left_wrist_rotate_{n}" for n in range(14)]
    actions = np.arange(70.0).reshape(5, 14)
    epistore.ingest([epistore.Episode({"actions": actions}, names={"actions": names})], path)
    legends, legend = [], Axes.legend
    monkeypatch.setattr(Axes, "legend", lambda *a, **k: legends.append(legend(*a, **k)))
    pixels = picture(path)
    assert [text.get_text() for text in legends[0].get_texts()] == names
    assert legends[0].get_window_extent().x1 <= pixels.shape[1]


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_kept_video_is_drawn_as_its_decoded_frames_are(path, tmp_path, suffix):
    kept = kept_store(tmp_path / "source", path, coloured(12, 200, (32, 48)).copy(), 250)
    raw = epistore.ingest(tmp_path / "source", tmp_path / "raw.zarr", codec="raw")
    for store in (kept, raw):
        show(store.path, "-o", store.path.with_suffix(suffix))
    assert path.with_suffix(suffix).read_bytes() == raw.path.with_suffix(suffix).read_bytes()


def test_a_store_at_a_url_is_drawn_from_the_episodes_asked_for(path, tmp_path, web):
    make_store(path, [20] * 10, "raw", size=64)
    output = tmp_path / "remote.png"
    show(web.upload(path), "--episodes", "3", "-o", output, "--cache", tmp_path / "cache")
    assert np.array_equal(Image.open(output), picture(path, "--episodes", "3"))
    assert web.sent < 2 * 20 * 64 * 64 * 3


def test_a_source_is_drawn_as_its_store_is(tmp_path, path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{t // 4},{t / 3},{t % 5 / 2}" for t in range(20))
    (tmp_path / "runs.csv").write_text("\n".join(["run,obs,u", *rows]))
    options = ["--option", "ids=run", "--option", "actions=u"]
    said = show("runs.csv", *options)
    assert "runs-episodes.png: episodes 0-2" in said
    assert "cut by run" in said
    assert "codec" not in said
    epistore.ingest("runs.csv", path, options={"ids": "run", "actions": "u"})
    drawn = picture(tmp_path / "runs.csv", "--episodes", "1,3", *options)
    assert np.array_equal(drawn, picture(path, "--episodes", "1,3"))
    with pytest.raises(epistore.EpistoreError, match="below 5"):
        show("runs.csv", "--episodes", "9", *options)
    with pytest.raises(epistore.EpistoreError, match="for sources"):
        show(path, *options)


def test_a_text_field_is_a_band_over_its_steps(path):
    write(path, [{"actions": np.arange(100.0)}])
    epistore.edit(path, labels={0: {"subtask": [(20, 50, "reach"), (50, 100, "grasp")]}})
    pixels = picture(path)
    blue = where(pixels, BLUE, 30)
    row = pixels[blue[0].min() - 36]  # the top of the band, above its letters
    colours, counts = np.unique(row[(row.min(axis=1) < 240)], axis=0, return_counts=True)
    bands = [np.flatnonzero((row == colour).all(axis=1)) for colour in colours[counts > 100]]
    edges = sorted((band.min(), band.max()) for band in bands)
    steps = (np.array(edges) - blue[1].min()) / np.ptp(blue[1]) * 99 + 0.5
    np.testing.assert_allclose(steps, [(20, 50), (50, 100)], atol=0.5)


def test_bands_name_their_texts_and_labels_are_drawn_by_default(path, monkeypatch):
    write(path, [{"actions": np.arange(20.0), "phase": ["$x$"] * 10 + ["lift " * 99] * 10}])
    plain = picture(path)
    epistore.edit(path, labels={0: {"intervention": [(5, 9, True)]}})
    assert len(picture(path)) > len(plain)
    texts = []
    monkeypatch.setattr(Axes, "text", lambda _, x, y, text, **look: texts.append(text.strip()))
    picture(path, "--field", "phase", "--episodes", epistore.open(path).ids[0])
    assert (texts[0], texts[1][:9], texts[1][-3:]) == ("$x$", "lift lift", "...")


def test_a_masked_frame_says_so(path):
    write(path, [{"frames/a": coloured(10, 200)}])
    before = picture(path)
    epistore.edit(path, labels={0: {"masks": [(3, 4, False)]}})
    columns = np.flatnonzero((picture(path) != before).any(axis=(0, 2)))
    tile = where(before, (9 * 3, 200, 40))[1]
    assert tile.min() <= columns.min() < columns.max() <= tile.max()
