"""The Python blocks of each page run in order, and the examples in docstrings pass.

`make docs` checks the links.
"""

import doctest
import inspect

import pytest
from sybil import Sybil
from sybil.parsers.markdown import PythonCodeBlockParser, SkipParser

import optax_ext as ox
from tests.helpers import ROOT

SYBIL = Sybil([PythonCodeBlockParser(), SkipParser()])
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    if "```python" in page.read_text(encoding="utf-8")
]
DOCUMENTED_OBJECTS = {
    name: value
    for module in (ox, ox.contrib)
    for name, value in vars(module).items()
    if callable(value) and inspect.unwrap(value).__module__.startswith("optax_ext.")
    if name in module.__all__ and name != "inject_stateful_hyperparams"
    if inspect.isfunction(value) or ">>>" in value.__doc__
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = list(SYBIL.parse(page).examples())
    assert len(examples) >= page.read_text(encoding="utf-8").count("```python")
    for example in examples:
        example.evaluate()


@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_has_a_passing_example(name):
    (examples,) = doctest.DocTestFinder(recurse=False).find(DOCUMENTED_OBJECTS[name], globs={})
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted
    assert not results.failed
