"""Every public name's docstring describes its arguments, and has an example that runs."""

import doctest
import inspect
import re
import shutil

import numpy as np
import pytest

import epistore
from tests.tutorial import make_demos


def public_names():
    for name in epistore.__all__:
        value = getattr(epistore, name)
        yield name, value
        for base in value.__mro__ if inspect.isclass(value) else ():
            if base.__module__.startswith("epistore."):
                for key in vars(base):
                    member = inspect.getattr_static(value, key)
                    is_documented = callable(member) or hasattr(member, "__get__")
                    if is_documented and not key.startswith("_"):
                        yield f"{name}.{key}", getattr(value, key)


PUBLIC = dict(public_names())
NEVER_CONSTRUCTED = ("EpistoreError", "Normalizer", "Preprocessing", "Store", "Windows")  # by users


@pytest.fixture(scope="module")
def tutorial_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    make_demos(folder)
    return folder


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in NEVER_CONSTRUCTED])
def test_every_argument_is_described(name):
    value = PUBLIC[name]
    arguments = set(inspect.signature(value).parameters) - {"self"} if callable(value) else set()
    section = re.search(r"^Args:\n((?:    .*\n)+)", f"{inspect.getdoc(value)}\n", re.M)
    assert set(re.findall(r"^    \**(\w+):", section[1], re.M) if section else ()) == arguments


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tutorial_data, tmp_path, monkeypatch):
    if name == "ray_dataset":  # starts Ray, so tests/on_ray runs it in a network of its own
        assert ">>> " in PUBLIC[name].__doc__
        return
    (tmp_path / "demos").symlink_to(tutorial_data / "demos")
    shutil.copytree(tutorial_data / "demos.zarr", tmp_path / "demos.zarr")
    monkeypatch.chdir(tmp_path)
    assert_example_runs(name)


def assert_example_runs(name):
    given = {"epistore": epistore, "np": np, "store": epistore.open("demos.zarr")}
    text = inspect.getdoc(PUBLIC[name]) or ""
    example = doctest.DocTestParser().get_doctest(text, given, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried
    assert not failed
