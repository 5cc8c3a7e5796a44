"""The devices that tests run on."""

import os
from functools import cache

import pytest

from tensight import DeviceError
from tensight.backends import get_device
from tensight.kernel import Target


def required(name):
    """The device. A missing one skips the test, unless TENSIGHT_REQUIRE names it, or CI needs it."""
    try:
        return get_device(name)
    except DeviceError as error:
        needed = os.environ.get("TENSIGHT_REQUIRE", "cpu,webgpu" if os.environ.get("CI") else "")
        (pytest.fail if name in needed.split(",") else pytest.skip)(str(error))


@cache
def build_device(name):
    """A device by name. With a suffix, as in "cpu-neon", it takes the code paths of lesser hardware."""
    kind, _, flavour = name.partition("-")
    real = required(kind)
    if flavour == "minimal":
        from tensight.backends.webgpu.device import GUARANTEED_LIMITS

        return type(real)(real.index, real.adapter, GUARANTEED_LIMITS)
    if flavour == "portable":
        plain = type(real)(real.index)
        plain.tensor_cores = 0
        return plain
    if flavour == "avx2":
        if real.target.lanes < 8:
            pytest.skip("this processor has no AVX2")
        return type(real)(Target("cpu", 8, pair_dot=True))
    return type(real)(Target("cpu", 4)) if flavour == "neon" else real
