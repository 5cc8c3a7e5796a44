import os

import filelock
import pytest

from support.devices import required

_ROOM = 19 << 30


@pytest.fixture
def large_cuda(cupy, tmp_path_factory):
    """CuPy, with room for one large test. Workers take turns, as many at once as the card holds."""
    turns = cupy.cuda.Device().mem_info[1] // _ROOM
    if not turns:
        pytest.skip(f"this card has less than {_ROOM >> 30} GiB")
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    folder = tmp_path_factory.getbasetemp().parent if worker else tmp_path_factory.getbasetemp()
    with filelock.FileLock(folder / f"gpu{int(worker[2:]) % turns if worker else 0}.lock"):
        yield cupy
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def webgpu_hardware():
    device = required("webgpu")
    if device.software:
        pytest.skip("a software adapter would take too long")
    return device
