"""Runs the `python` blocks of each page in one namespace, and the docstrings' examples. `py` blocks are not run."""

import doctest
import re

import pytest
import torch

import engram
from tests.processes import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if BLOCK.search(page.read_text("utf-8"))])
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.compiler.reset()
    text, namespace = PAGES[name].read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], name, "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", PAGES[name].read_text("utf-8")):
        file = PAGES[name].parent / target if target else PAGES[name]
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("documented", [engram.EngramGate, engram.functional.engram_gate])
def test_docstring_examples(documented):
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(documented, extraglobs={"torch": torch}):
        runner.run(example)
    assert (runner.tries > 0, runner.failures) == (True, 0)
