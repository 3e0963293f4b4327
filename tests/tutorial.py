"""Reading docs/tutorial.md, whose data the docstrings' examples and some guides use too."""

import contextlib
import re
import runpy
from pathlib import Path

import epistore

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


def blocks():
    """Each fenced block in order, as its language, the file that it is to be saved as, and text."""
    return re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', PAGE.read_text(), re.S | re.M)


def make_demos(folder):
    """The folder `demos` and the store `demos.zarr`, as the tutorial makes them."""
    script = next(text for _, file, text in blocks() if file == "reaching.py")
    (folder / "reaching.py").write_text(script)
    with contextlib.chdir(folder):
        runpy.run_path("reaching.py", run_name="__main__")
        return epistore.ingest("demos", "demos.zarr", fps=10)
