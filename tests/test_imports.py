"""What a new process loads before its first result."""

import pytest

from support import processes


def loaded_by(program):
    return processes.run(f"import sys, tensight as ts; {program}; print(*sys.modules)").split()


def test_importing_the_package_loads_none_of_its_layers():
    modules = loaded_by("pass")
    assert not {"numpy", "tensight.array", "tensight.backends", "tensight.kernel", "PIL"} & set(modules)


def test_an_operator_loads_no_other_family():
    modules = loaded_by("assert (ts.asarray([1.0]) * 2).item() == 2")
    assert not {"tensight.ops.conv", "tensight.ops.linalg", "tensight.transforms", "PIL", "wgpu"} & set(
        modules
    )


@pytest.mark.parametrize("files", [(), ("null",)])
def test_the_best_device_starts_wgpu_only_if_a_gpu_may_be_there(files):
    modules = loaded_by(
        f"import tensight.backends as b; b._GPU_FILES = {files}; b._found['cuda'] = 'none'; b.get_device('auto')"
    )
    assert ("wgpu" in modules) == (bool(files) or processes.sys.platform != "linux")
