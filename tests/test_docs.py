"""The examples in the docs and in docstrings run, and the reference has every public name."""

import doctest
import inspect
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image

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


MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    means (float[batch, 3, height, width] images) => (float[batch, 3] scores) {
        scores = ReduceMean <axes = [2, 3], keepdims = 0> (images)
    }"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Makes the working folder one with the files that the pages name."""
    onnx, data = pytest.importorskip("onnx"), pytest.importorskip("skimage.data")
    monkeypatch.chdir(tmp_path)
    for name, photo in zip("ab", data.stereo_motorcycle(), strict=False):
        Image.fromarray(photo).save(f"{name}.jpg")
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")


@pytest.mark.parametrize("code", EXAMPLES)
def test_a_page_s_example_runs(code, request):
    if '"a.jpg"' in code:
        request.getfixturevalue("files")
    if "import cupy" in code:
        required("cuda")
    for library in OPTIONAL_IMPORT.findall(code):
        pytest.importorskip(library)
    exec(code, {"__name__": "example"})


def migration_names():
    """What the calls in the tables of migrating.md take for granted."""
    rng = np.random.default_rng(0)
    image0, image1 = map(ts.vision.read_image, ("a.jpg", "b.jpg"))
    (height, width, _), fx, cx, cy = image0.shape, 900.0, 370.0, 250.0
    K = np.array([[fx, 0, cx], [0, fx, cy], [0, 0, 1]])
    points3d, translations = rng.uniform((-1, -1, 5), (1, 1, 9), (100, 3)), np.array([[0.0, 0, 0], [1, 0, 0]])
    points0, points1 = (rays[:, :2] / rays[:, 2:] for rays in (points3d + translations[:, None]) @ K.T)
    shapes = {"taps": (3, 3), "a": (50, 32), "b": (60, 32), "host": (4, 4), "batch": (1, 3, 8, 8), "bias": 4}
    shapes |= {"weight": (4, 3, 3, 3), "grid": (1, 2, 2, 2), "scores": 2, **dict.fromkeys("qkv", (2, 5, 8))}
    names = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    return names | {
        "ts": ts, "path": "a.jpg", "image": image0, "image0": image0, "image1": image1, "grey": image0[..., 0],
        "height": height, "width": width, "H": np.eye(3), "K": K, "fx": fx, "fy": fx, "cx": cx, "cy": cy,
        "k1": 0.1, "k2": 0, "p1": 0, "p2": 0, "points0": points0, "points1": points1, "points2d": points1,
        "points3d": points3d, "rotations": [np.eye(3)] * 2, "translations": translations,
        "x": ts.asarray(names["host"]), "indices": [0, 0, 2], "function": lambda x: x * x,
        "boxes": np.float32([[0, 0, 2, 2], [0, 0, 2, 3]]), "labels": np.int32([0, 0]),
        "folder": ".", "out": "out", "name0": "a.jpg", "name1": "b.jpg",
    }  # fmt: skip


@pytest.mark.exhaustive
@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("library", ["OpenCV", "CuPy", "PyTorch", "hloc"])
def test_our_calls_in_the_migration_tables_run(library):
    """But for those that download weights or need more photos, whose arguments are only checked."""
    section = (ROOT / "docs" / "migrating.md").read_text("utf-8").partition(f"## {library}\n")[2]
    rows = re.findall(r"^\|.*\|(.*)\|$", section.partition("\n## ")[0], re.MULTILINE)
    calls, names = re.findall(r"`(.*?)`", " ".join(rows)), migration_names()
    Path("pairs.txt").write_text("a.jpg b.jpg\n")
    assert len(calls) > 5
    for call in calls:
        is_long = re.search("aliked|retrieval|map=True", call)
        eval(
            call.replace("ts.collect", "bind") if is_long else call,
            names | {"bind": inspect.signature(ts.collect).bind},
        )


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


REFERENCE = ROOT / "docs" / "reference"
REFERENCE_TEXT = "".join(page.read_text("utf-8") for page in sorted(REFERENCE.glob("*.rst")))
# Sphinx reads a function's or a class's docstring. The other names, such as constants, are described in its pages.
GENERATED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (*MODULES, ts.language)
    for name in module.__all__
    if not (module is ts and f"`{name}`" in REFERENCE_TEXT.partition("Dtypes and constants")[2])
}


def test_every_public_name_is_documented():
    modules = [value.__name__ for value in GENERATED.values() if inspect.ismodule(value)]
    assert sorted(re.findall(r"automodule:: (.*)", REFERENCE_TEXT)) == sorted(["tensight", *modules])
    others = {name: value for name, value in GENERATED.items() if not inspect.ismodule(value)}
    assert [name for name, value in others.items() if not (callable(value) and value.__doc__)] == []


@pytest.mark.exhaustive
def test_the_reference_builds_and_has_every_public_name(tmp_path):
    pytest.importorskip("sphinx.application")
    subprocess.run(
        [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", REFERENCE, tmp_path], check=True
    )
    html = "".join(page.read_text("utf-8") for page in tmp_path.glob("*.html"))
    assert set(GENERATED) - set(re.findall(r'id="(?:module-)?([\w.]+)"', html)) == set()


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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_s_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
