import math

import pytest

from tensight.cli import compiling


@pytest.fixture(autouse=True)
def _no_compile_report():
    """Whether it is printed depends on the kernel cache and on the machine's speed."""
    usual, compiling._QUIET_SECONDS = compiling._QUIET_SECONDS, math.inf
    yield
    compiling._QUIET_SECONDS = usual
