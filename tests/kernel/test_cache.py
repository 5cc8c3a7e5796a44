import os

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
    monkeypatch.setattr(cache.Path, "touch", refuse)
    assert cache.cached(["a"], lambda: b"rebuilt") == b"kept"
    assert cache.cached(["b"], lambda: b"built") == b"built"


def test_a_cache_that_cannot_be_created_is_done_without(tmp_path):
    (tmp_path / "file").write_text("")
    assert processes.run(MATCH, TENSIGHT_CACHE_DIR=str(tmp_path / "file" / "below")) == "[1 0]"
