"""The examples in the docs and in docstrings run, and the docs name every public function."""

import doctest
import inspect
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import tensight as ts
from support.devices import required
from tensight.array.dtypes import named
from tensight.array.launching import empty
from tensight.array.recording import Recording, recording

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL_IMPORT = re.compile(r"^import (torch|jax)", re.MULTILINE)
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_a_page_s_example_runs(code):
    if "import cupy" in code:
        required("cuda")
    for library in OPTIONAL_IMPORT.findall(code):
        pytest.importorskip(library)
    exec(code, {"__name__": "example"})


MODULES = (ts, ts.collection, ts.linalg, ts.nn, ts.onnx, ts.random, ts.vision)
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC |= {"tensight.nn.ViT.from_pretrained": ts.nn.ViT.from_pretrained}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isroutine(value)}


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")])
def test_a_docstring_s_example_runs(name, tmp_path, monkeypatch):
    """Examples may take `np` and `ts` for granted."""
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(
        inspect.getdoc(PUBLIC[name]), {"np": np, "ts": ts}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert not failed
    assert attempted


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_gives_its_arguments_its_result_and_an_example(name):
    text, signature = inspect.getdoc(FUNCTIONS[name]), inspect.signature(FUNCTIONS[name])
    described = re.findall(
        r"\w+", " ".join(re.findall(r"^    ([\w*, ]+):", text.partition("Args:")[2], re.MULTILINE))
    )
    assert [each for each in signature.parameters if each not in described] == []
    assert "Returns:" in text or signature.return_annotation is None
    assert ">>>" in text
    types = [signature.return_annotation, *(each.annotation for each in signature.parameters.values())]
    assert not any(each in (Any, "Any", signature.empty) for each in types)


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [name for module in MODULES for name in module.__all__]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_table_of_dtypes_is_true(device, monkeypatch):
    """For the first operation of each row. It is only planned, since the other tests run it."""
    calls = {
        "concatenate": lambda x: ts.concatenate([x, x]),
        "attention": lambda x: ts.attention(x, x, x),
        "max_pool2d": lambda x: ts.max_pool2d(x, 2),
        "avg_pool2d": lambda x: ts.avg_pool2d(x, 2),
        "conv2d": lambda x: ts.conv2d(x[0], x[0]),
        "resize": lambda x: ts.resize(x, 3),
        "linalg.det": ts.linalg.det,
        "nearest": lambda x: ts.nearest(x[0], x[0]),
        "max": ts.max,
        "softmax": ts.softmax,
    }
    planning = required(device)
    table = (ROOT / "docs" / "api.md").read_text("utf-8").partition("| Operations |")[2]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    assert len(rows) > 10
    for label, *marks in rows:
        name = label.split("`")[1]
        call = calls.get(name, lambda x: getattr(ts, name)(x, x))  # noqa: B023
        for dtypes, mark in zip(header, marks, strict=True):
            for dtype in map(named, dtypes.split(", ")):
                token = recording.set(Recording(planning))
                try:
                    with nullcontext() if mark else pytest.raises(TypeError):
                        call(empty((1, 4, 4), dtype, planning))
                finally:
                    recording.reset(token)


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
