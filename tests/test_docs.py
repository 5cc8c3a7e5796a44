"""The examples in the docs and in docstrings run, and the docs name every public function."""

import doctest
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

import tensight as ts
from support.devices import required

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_a_page_s_example_runs(code):
    if "import cupy" in code:
        required("cuda")
    for library in re.findall(r"^import (torch|jax)", code, re.MULTILINE):
        pytest.importorskip(library)
    exec(code, {"__name__": "example"})


def test_docstring_examples_run():
    attempted = 0
    for module in pkgutil.walk_packages(ts.__path__, "tensight."):
        if module.name.startswith(
            ("tensight.ops", "tensight.nn", "tensight.vision")
        ) and not module.name.endswith("_triton"):
            result = doctest.testmod(import_module(module.name))
            assert not result.failed, module.name
            attempted += result.attempted
    assert attempted >= 10


def test_every_public_name_is_in_the_docs():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    names = [*ts.__all__, *ts.collection.__all__, *ts.nn.__all__, *ts.vision.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
