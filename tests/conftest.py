"""Fixtures that run one suite on every device."""

import os
from pathlib import Path

import pytest

from support import exact_memory
from support.devices import build_device, required

if os.environ.get("TENSIGHT_TEST_EXACT_MEMORY"):
    exact_memory.switch_on()


@pytest.fixture(params=["cpu", "webgpu", "cuda"])
def device(request):
    required(request.param)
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
def shared_data():
    if "TENSIGHT_TEST_DATA" not in os.environ:
        pytest.skip("TENSIGHT_TEST_DATA does not name the folder of test photographs")
    return Path(os.environ["TENSIGHT_TEST_DATA"]) / "data"
