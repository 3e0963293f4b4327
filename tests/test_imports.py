"""`import epistore` is light, and its lazy names are the ones that type checkers see."""

import ast
from pathlib import Path

import pytest

import epistore
from tests.stores import python


def test_importing_the_package_imports_nothing_else():
    script = (
        "import sys, epistore; print(*(n for n in sys.modules if n.startswith(('epi', 'num'))))"
    )
    assert python(script).split() == ["epistore"]


def test_type_checkers_see_each_public_name_in_the_module_that_it_comes_from():
    nodes = ast.walk(ast.parse(Path(epistore.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    typed = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert typed.pop("__version__") == "epistore.core.version"
    assert typed == {name: getattr(epistore, name).__module__ for name in epistore.__all__}
    assert set(typed) <= set(dir(epistore))
    with pytest.raises(AttributeError, match="no attribute 'opne'"):
        _ = epistore.opne
