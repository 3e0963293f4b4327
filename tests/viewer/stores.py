"""Stores whose frames show their own number, and how a test reads that off the page."""

import numpy as np
from playwright.sync_api import expect

import epistore

_BITS = 12

# What each camera's canvas shows in its upper half.
READ_CAMERAS = f"""() => [...document.querySelectorAll("#cameras canvas")].map((canvas) => {{
    const {{ width, height }} = canvas;
    const row = canvas.getContext("2d").getImageData(0, height / 4, width, 1).data;
    let number = 0;
    for (let bit = 0; bit < {_BITS}; bit++)
        if (row[4 * Math.floor(((bit + 0.5) * width) / {_BITS})] > 127) number += 2 ** bit;
    return number;
}})"""


def numbered(numbers):
    """A bar for each bit, above a grey half that tells which way is up."""
    bits = np.asarray(numbers)[:, None] >> np.arange(_BITS) & 1
    frames = np.full((len(bits), 64, 8 * _BITS, 3), 60, np.uint8)
    frames[:, :32] = 255 * bits.repeat(8, axis=1)[:, None, :, None]
    return frames


def demonstrations(path, count=4, length=40, **fields):
    """Episode e is `length + e` steps long, and its frame of step t shows 1000 e + t."""
    with epistore.Writer(path, fps=30, names={"actions": ["reach", "lift"]}) as writer:
        for episode in range(count):
            steps = np.arange(length + episode)
            actions = np.stack([steps + episode / 4, np.sin(steps / 5 + episode)], axis=1)
            values = {"frames/top": numbered(1000 * episode + steps), "actions": actions}
            values |= {name: make(episode, steps) for name, make in fields.items()}
            writer.add(values, attrs={"task": "push", "operator": ["ana", "ben"][episode % 2]})
    return epistore.open(path)


def shows(page, episode, step=None):
    expect(page.locator("#title")).to_have_text(f"Episode {episode}")
    expect(page.locator("#episode")).to_have_attribute("aria-busy", "false")
    if step is not None:
        expect(page.locator("#step")).to_have_text(f"{step:,}")


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def point_at(page, step, length, track="#ruler"):
    """Moves the mouse to a step of a time axis that shows all `length` steps."""
    axis, box = page.locator("#ruler").bounding_box(), page.locator(track).bounding_box()
    x = axis["x"] + axis["width"] * (step + 0.5) / length
    page.mouse.move(x, box["y"] + box["height"] / 2)
