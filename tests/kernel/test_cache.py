import os
import shutil
from pathlib import Path

import pytest

from support import processes
from tensight.kernel import cache

MATCH = """
    import numpy as np, tensight as ts
    print(ts.nearest(np.float32([[0], [7]]), np.float32([[6], [1]])).indices.ravel())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_an_entry_is_built_once(folder):
    assert cache.cached(["a"], lambda: b"first") == b"first"
    assert cache.cached(["a"], lambda: b"second") == b"first"
    assert cache.cached(["b"], lambda: b"third") == b"third"


def test_the_entries_used_longest_ago_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 3500)
    for name in "abc":
        cache.cached([name], lambda: bytes(1000))
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    for name in "ade":
        cache.cached([name], lambda: bytes(1000))
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 3500
    assert cache.cached(["a"], lambda: b"rebuilt") != b"rebuilt"


def test_two_processes_fill_an_empty_cache_and_a_truncated_one_is_rebuilt(folder):
    both = [processes.start(MATCH) for _ in range(2)]
    assert [processes.finish(process) for process in both] == ["[1 0]"] * 2
    entries = list(folder.iterdir())
    assert entries
    assert not any("draft" in entry.name for entry in entries)
    for number, entry in enumerate(entries):
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2 if number else 0])
    assert processes.run(MATCH) == "[1 0]"


def test_a_read_only_cache_is_read_and_not_written(folder, monkeypatch):
    cache.cached(["a"], lambda: b"kept")

    def refuse(*args, **options):
        raise PermissionError  # permission bits would not stop root

    monkeypatch.setattr(cache.Path, "write_bytes", refuse)
    monkeypatch.setattr(cache.os, "utime", refuse)
    assert cache.cached(["a"], lambda: b"rebuilt") == b"kept"
    assert cache.cached(["b"], lambda: b"built") == b"built"


def test_a_cache_that_cannot_be_created_is_done_without(tmp_path):
    (tmp_path / "file").write_text("")
    assert processes.run(MATCH, TENSIGHT_CACHE_DIR=str(tmp_path / "file" / "below")) == "[1 0]"


COUNTING_TRACES = """
    import sys, numpy as np, tensight as ts
    from tensight.kernel import Kernel
    traced, code = [], Kernel.trace.__code__
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is code and traced.append(1))
    print(ts.sign(np.float32([-3]))[0], len(traced))
"""


def test_a_warm_cache_traces_nothing_until_the_package_changes(folder, tmp_path):
    package = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "copy" / "tensight")

    def run():
        return processes.run(
            COUNTING_TRACES, PYTHONPATH=f"{package.parent}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
        )

    assert [run(), run()] == ["-1.0 1", "-1.0 0"]
    rules = package / "ops" / "elementwise" / "rules.py"
    rules.write_text(rules.read_text() + "RULES['sign'] = lambda x: x\n")
    assert run() == "-3.0 1"


USERS_KERNEL = """
    import os, numpy as np, tensight as ts
    from tensight import kernel as k
    from tensight.array import launch

    @k.kernel()
    def fill(out: k.Ref):
        out[k.position()[0]] = float(os.environ["VALUE"])

    launch(fill, 1, out := ts.zeros(1, "f4"))
    print(out.item())
"""


def test_a_user_s_kernel_is_traced_since_it_can_read_anything(folder):
    assert [processes.run(USERS_KERNEL, VALUE=value) for value in "12"] == ["1.0", "2.0"]
