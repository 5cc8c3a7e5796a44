"""Fixtures that run one suite on every device."""

import gc
import inspect
import os
import re
from functools import cache
from pathlib import Path

import pytest

from support import exact_memory, planning
from support.devices import build_device, required
from tensight.backends import builds

if os.environ.get("TENSIGHT_TEST_EXACT_MEMORY"):
    exact_memory.switch_on()
if os.environ.get("TENSIGHT_TEST_SYMBOLIC"):
    planning.make_every_size_symbolic()


_source = cache(inspect.getsource)


def _names_torch(item, parameters):
    texts = [_source(item.function), *item.fixturenames]
    texts += [value for value in parameters.values() if isinstance(value, str)]
    is_imported = inspect.ismodule(getattr(item.module, "torch", None))
    return is_imported or any(re.search(r"\btorch\b", text) for text in texts)


def _is_left_out(sweep, parameters):
    """Whether a `sweep` mark makes this case exhaustive. It names devices by the start of their names."""
    device = parameters.get("device") or parameters.get("every_path")
    if sweep.args and not device.startswith(sweep.args):
        return False
    keep = sweep.kwargs.get("keep", lambda: False)
    return not keep(*(parameters[name] for name in inspect.signature(keep).parameters))


def pytest_itemcollected(item):
    """Adds the marks that the Makefile's targets select by."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if _names_torch(item, parameters):
        item.add_marker(pytest.mark.torch)
    if any(_is_left_out(sweep, parameters) for sweep in item.iter_markers("sweep")):
        item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    """Tracing makes many small objects, and each full collection would walk every test and library again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """An unmarked test that needs PyTorch would be skipped by one target and left out of the other."""
    report = yield
    if report.skipped and "import 'torch'" in str(report.longrepr) and not item.get_closest_marker("torch"):
        report.outcome, report.longrepr = "failed", "This test needs PyTorch: give it the `torch` fixture."
    return report


@pytest.fixture(autouse=True)
def _no_fingerprints_while_patched(request):
    """A fingerprint knows the package by its files, so the cache would mistake a patched kernel for the real one."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr(builds, "fingerprint", lambda *_: None)


@pytest.fixture(params=["cpu", "webgpu", "cuda"])
def device(request):
    if required(request.param).software and request.node.get_closest_marker("slow_in_software"):
        pytest.skip("this takes too long on a software adapter, and runs on a GPU")
    return request.param


@pytest.fixture(params=["cpu", "cpu-avx2", "cpu-neon", "webgpu-minimal", "cuda", "cuda-portable"])
def every_path(request):
    return build_device(request.param)


@pytest.fixture
def minimal_webgpu():
    return build_device("webgpu-minimal")


@pytest.fixture
def cupy():
    required("cuda")
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def shared_data():
    if "TENSIGHT_TEST_DATA" not in os.environ:
        pytest.skip("TENSIGHT_TEST_DATA does not name the folder of test photographs")
    return Path(os.environ["TENSIGHT_TEST_DATA"]) / "data"
