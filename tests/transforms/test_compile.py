import numpy as np
import pytest

import tensight as ts
from support.arrays import check
from tensight.graph import dispatch


def test_python_runs_once_a_shape_and_results_stay_the_caller_s(device):
    calls, weights = [], np.float32([1, 2, 3])

    @ts.compile
    def function(points, *, settings):
        calls.append(points.shape)
        total = ts.asarray(np.zeros(3, "f4"))
        total += (points * weights + ts.ones(3, "f4")).sum(0) * settings["gain"]
        return {"total": total, "more": [ts.max(points - settings["shift"]), "text"]}

    inputs = [np.full((4 + n // 5, 3), n, np.float32) for n in range(6)]
    shift = ts.ones((), "f4", device=device)
    results = [function(ts.asarray(x, device=device), settings={"gain": 2, "shift": shift}) for x in inputs]
    assert calls == [(4, 3), (5, 3)]
    for x, result in zip(inputs, results, strict=True):
        check(result["total"], (x * weights + 1).sum(0) * 2)
        assert [result["more"][0].item(), result["more"][1]] == [x.max() - 1, "text"]


def test_host_arrays_go_in_and_come_out(device):
    inner = ts.compile(lambda x: x * 2)
    with ts.on(device):
        found = ts.compile(lambda x: ts.match_padded(inner(x), x * 2))(np.eye(3, dtype="f4"))
    assert type(found.indices) is np.ndarray
    assert found.indices[: found.size[0]].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_one_array_given_twice_may_be_assigned_to_itself(device):
    @ts.compile
    def shift(target, source):
        target[1:] = source[:-1]

    x = ts.arange(5000, dtype="i4", device=device)
    shift(x, x)
    assert x.tolist() == [0, *range(4999)]


@pytest.mark.parametrize("read", [float, np.asarray, lambda x: x[x > 0], lambda x: x if x > 0 else -x])
def test_reading_on_the_host_is_a_clear_error(device, read):
    with pytest.raises(RuntimeError, match=r"cannot be read on the host .* ts\.compile"):
        ts.compile(lambda x: read(x + 1))(ts.ones(1, "f4", device=device))
    assert (ts.ones(1, "f4", device=device) + 1).item() == 2


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "PLANS_KEPT", 2)
    sizes = []
    function = ts.compile(lambda x: sizes.append(len(x)))
    for size in (1, 2, 2, 3, 1):
        function(np.ones(size))
    assert sizes == [1, 2, 3, 1]
