"""Every family of CUDA kernel at small odd sizes: what compute-sanitizer is given."""

import pytest

from support.devices import build_device
from support.tour import STOPS
from support.tour_long import LONG_STOPS

ALL = STOPS | LONG_STOPS


@pytest.mark.parametrize("stop", ALL)
@pytest.mark.parametrize("path", ["cuda", "cuda-portable"])
def test_kernels_run(path, stop):
    device = build_device(path)
    ALL[stop](device)
    device.synchronize()
