from typing import NamedTuple

import numpy as np
import pytest

import tensight as ts
from support.onnx_cases import onnx_cases, onnx_padding
from tensight.backends import get_device

FUNCTIONS = {
    ("max", 2): ts.max_pool2d, ("max", 3): ts.max_pool3d, ("avg", 2): ts.avg_pool2d, ("avg", 3): ts.avg_pool3d
}  # fmt: skip


class Case(NamedTuple):
    kind: str
    shape: tuple
    """Channels first."""
    size: tuple
    stride: tuple
    padding: tuple
    options: dict
    dtype: str = "float32"
    layout: str = "channels_first"


def random_case(seed, device):
    """Arguments that PyTorch takes too."""
    rng = np.random.default_rng(seed)
    kind, count = ("max", "avg")[seed % 2], 3 if seed % 3 == 2 else 2
    size = rng.choice([1, 2, 3, 3, 4, 5] if count == 2 else [1, 2, 3], count)
    options = {"ceil_mode": bool(rng.integers(2))}
    dilation = np.ones(count, int)
    if kind == "max":
        dilation = rng.choice([1, 1, 2, 3], count)
        options |= {"dilation": dilation.tolist(), "return_indices": bool(rng.integers(2))}
    else:
        options["count_include_pad"] = bool(rng.integers(2))
    lengths = size * dilation + rng.integers(0, [5, 12, 40][-count:])
    if rng.integers(2):
        lengths[-1] += -lengths[-1] % 8  # rows that a GPU reads in whole vectors
    dtypes = ["float32", "float32", "float16", "float64"] + ["uint8", "int16", "int64"] * (kind == "max")
    dtype = str(rng.choice(dtypes))
    return Case(
        kind,
        (int(rng.integers(1, 4)), int(rng.choice([1, 3, 8, 20])), *lengths.tolist()),
        tuple(size.tolist()),
        tuple(rng.choice([1, 1, 2, 2, 3, 5], count).tolist()),
        tuple(rng.integers(0, size // 2 + 1).tolist()),
        options,
        dtype if get_device(device).supports(np.dtype(dtype)) else "float32",
        str(rng.choice(["channels_first", "channels_last"])),
    )


def run(device, function, x, *args, layout="channels_first", **options):
    """Pool a channels-first batch in either layout, and give channels-first NumPy arrays."""
    last = layout == "channels_last"
    x = ts.asarray(np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x, device=device)
    results = function(x, *args, layout=layout, **options)
    results = [np.asarray(r) for r in (results if isinstance(results, tuple) else [results])]
    return [np.moveaxis(result, -1, 1) if last else result for result in results]


def check(device, case):
    torch = pytest.importorskip("torch")
    rng, count = np.random.default_rng(0), len(case.size)
    x = rng.normal(-1, 3, case.shape)
    # Whole numbers make ties, which indices must break as PyTorch does.
    if case.options.get("return_indices") or np.dtype(case.dtype).kind in "iu":
        x = x.astype(int)
    x = x.astype(case.dtype)
    window = (case.size, case.stride, case.padding)
    found = run(device, FUNCTIONS[case.kind, count], x, *window, layout=case.layout, **case.options)
    options = ({"count_include_pad": False} if case.kind == "avg" else {}) | case.options
    peer = getattr(torch.nn.functional, f"{case.kind}_pool{count}d")
    expected = peer(torch.from_numpy(x.astype(np.float64)), *window, **options)
    assert found[0].dtype == x.dtype
    if case.kind == "avg":
        tolerance = {"float64": 1e-14, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}[case.dtype]
        np.testing.assert_allclose(found[0].astype(float), expected, tolerance, tolerance, err_msg=str(case))
    else:
        for ours, theirs in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
            np.testing.assert_array_equal(ours.astype(float), theirs, err_msg=str(case))
