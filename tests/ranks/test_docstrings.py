"""The examples in all docstrings run on every rank, and every public name has one."""

import doctest
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest
from job import SIZE, WORLD

import hpcshard as hs
import hpcshard.paddle

PACKAGE = Path(hs.__file__).parent
PUBLIC = {name: getattr(hs, name) for name in hs.__all__}
EVERYTHING = PUBLIC | {
    f"paddle.{name}": thing
    for name in hpcshard.paddle.__all__
    if callable(thing := getattr(hpcshard.paddle, name)) and thing is not PUBLIC.get(name)
}


def examples():
    """Find the docstrings with examples. Those of internal names see their module's names too."""
    found, finder = {}, doctest.DocTestFinder()
    for name, thing in EVERYTHING.items():
        for test in finder.find(thing, name, module=False, globs=PUBLIC):
            found.setdefault(test.docstring, test)
    for path in sorted(path for path in PACKAGE.rglob("*.py") if ">>> " in path.read_text()):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for test in finder.find(importlib.import_module(module)):
            found.setdefault(test.docstring, test)
    return [
        pytest.param(test, id=test.name, marks=[pytest.mark.peer] * ("import torch" in text))
        for text, test in found.items()
        if test.examples
    ]


@pytest.mark.skipif(SIZE > 4, reason="the examples are written for up to 4 ranks")
@pytest.mark.parametrize("test", examples())
def test_the_example_runs(test, shared, monkeypatch, request):
    if request.config.getoption("device") != "cpu":
        pytest.skip("the examples show arrays on the host")
    monkeypatch.chdir(shared)
    mesh, report = hs.get_mesh(), []
    test.globs |= {"np": np, "hs": hs}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.FAIL_FAST)
    failed = runner.run(test, out=report.append).failed
    hs.set_mesh(mesh)
    assert not failed, "".join(report)
    WORLD.Barrier()


@pytest.mark.once
@pytest.mark.parametrize("name", EVERYTHING)
def test_it_has_an_example_and_says_whether_it_is_collective(name):
    text = inspect.cleandoc(EVERYTHING[name].__doc__ or "")
    assert doctest.DocTestParser().get_examples(text), "it has no example"
    assert "collective" in text.lower()
