"""The tensor-core products without a GPU: they compile, fit each card, and are right in the interpreter."""

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.offline import CompileForCuda

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


@pytest.fixture(autouse=True)
def _compilers():
    pytest.importorskip("cupy")
    pytest.importorskip("triton")


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_compile_and_fit_the_card(capability):
    device = CompileForCuda(capability)

    def zeros(dtype, *shape):
        return ts.asarray(np.zeros(shape, dtype), device=device)

    for dtype in ("f4", "f2"):
        a = zeros(dtype, 1536, 1536)
        ts.matmul(a, a, bias=a[0], activation="gelu")
        a[:900, :75] @ a[:75, :57]
        for tokens, head in [(600, 64), (49, 32), (100, 256), (300, 80), (600, 128)]:
            q = zeros(dtype, 2, tokens, head)
            ts.attention(q, q, q, causal=head == 32)
    assert sum(cubin.block is None for cubin in device.built) >= 9
    assert max(cubin.shared_bytes for cubin in device.built) <= SHARED_MEMORY[capability]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("capability", "head", "dtype", "mask"),
    [
        (90, 128, "f2", "f4"),
        (90, 256, "f2", "f2"),
        (90, 64, "f4", "f8"),
        (89, 128, "f2", "?"),
        (89, 64, "f4", "f4"),
    ],
)
def test_attention_with_a_full_mask_fits_the_card(capability, head, dtype, mask):
    device = CompileForCuda(capability)
    q = ts.empty((64, 1024, head), dtype, device=device)
    ts.attention(q, q, q, mask=ts.empty((1024, 1024), mask, device=device))
    assert 0 < max(cubin.shared_bytes for cubin in device.built) <= SHARED_MEMORY[capability]


def test_portable_array_kernels_compile_as_cuda():
    device = CompileForCuda(75, tensor_cores=False)
    x = ts.asarray(np.zeros((3000, 8, 64), np.float32), device=device)
    ts.attention(x, x, x), ts.layer_norm(x), ts.top_k(x, 2), ts.cumsum(x), ts.argmax(x.T + ts.sin(x).T, 0)
    ts.matmul(x[..., :8], x)
    ts.matmul(x[..., :8], x[..., :8]), ts.matmul(x.astype("i4"), x.mT.astype("i2"))
    assert {
        "attention_tiled_kernel",
        "matmul_direct_kernel",
        "matmul_tiny_by_rows_kernel",
        "reduce_slices_kernel",
    } <= {c.name for c in device.built}


def test_the_split_product_and_its_fallback_in_the_interpreter():
    program = """
        import numpy as np
        import tensight as ts
        from support.offline import Interpreted
        from support.products import SPREADS, check_float32_product, product, spread
        from tensight.ops.matmul.kernels import cuda_split, cuda_tensor
        cuda_split.wins = lambda problem: problem.a.dtype == "f4"
        rng, device = np.random.default_rng(0), Interpreted(90, as_cuda=True)
        for kind in SPREADS:
            check_float32_product(device, spread(rng, (2, 150, 70), kind), spread(rng, (2, 133, 70), kind).mT)
        a, b = spread(rng, (140, 70), "normal"), spread(rng, (70, 150), "normal")
        a[130, :3], b[:3, 9], b[3:, 9] = (1e10, 1e-10, 0), (1e-10, 1e10, 0), 0
        check_float32_product(device, a, b)
        a[5, 5] = np.inf
        found = product(device, a, b, bias=b[0], activation="relu")
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(found, np.maximum(a.astype(float) @ b + b[0], 0), rtol=1e-5, atol=1e-4)
        a, b = spread(rng, (70, 140), "normal"), spread(rng, (140, 90), "normal")
        for scale in (1e-30, 1e25, 1e35):
            check_float32_product(device, a * np.float32(scale), b / np.float32(scale))
        stepped = ts.asarray(a.repeat(2, 1), device=device)[:, ::2]
        np.testing.assert_allclose(stepped @ ts.asarray(b, device=device), a.astype(float) @ b, atol=2e-5)
        cuda_tensor.is_large = lambda problem: True
        a, b = (rng.integers(-1, 2, shape).astype("f2") for shape in [(70, 133), (133, 45)])
        np.testing.assert_array_equal(product(device, a, b), a @ b)
        print(device.interpreted)
    """
    assert processes.run(program, TRITON_INTERPRET="1") == "23"


def test_products_of_strided_operands_in_the_interpreter():
    program = """
        import numpy as np
        import tensight as ts
        from support.offline import Interpreted
        from support.products import check_whole_range, product
        from tensight.ops.matmul.kernels import any_dots, any_small
        any_dots.suits, any_small.MOST_TERMS = lambda problem: False, 0
        rng, device = np.random.default_rng(0), Interpreted(90, as_cuda=True)
        check_whole_range(device)
        for dtype in ("f2", "f4", "f8"):
            a, b = (rng.integers(-1, 2, shape).astype(dtype) for shape in [(2, 3, 4, 19, 6), (3, 2, 5, 21, 19)])
            found = ts.einsum("xyakb,yxcdk->xyabcd", *(ts.asarray(x, device=device)[..., 1:, :, :] for x in (a, b)))
            np.testing.assert_array_equal(found, np.einsum("xyakb,yxcdk->xyabcd", a[:, :, 1:], b[:, :, 1:]))
        a, b = (rng.integers(-1, 2, shape).astype("f4") for shape in [(17, 2100), (2100, 9)])
        np.testing.assert_array_equal(product(device, a, b, bias=b[0]), a @ b + b[0])
        print(device.interpreted)
    """
    assert processes.run(program, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore") == "6"


def test_gelu_after_a_product_in_the_interpreter():
    program = """
        from support.offline import Interpreted
        from support.products import check_fused_gelu
        check_fused_gelu(device := Interpreted(90, as_cuda=True))
        print(device.interpreted)
    """
    assert int(processes.run(program, TRITON_INTERPRET="1")) == 1


@pytest.mark.exhaustive
def test_attention_in_the_interpreter():
    program = """
        import numpy as np
        from support.offline import Interpreted
        from support.products import check_attention
        rng, device = np.random.default_rng(0), Interpreted(90)
        for dtype in ("f4", "f2"):
            for queries, keys in [(20, 70), (9, 2), (140, 131), (20, 80)]:
                shapes = [(4, queries, 40), (2, keys, 40), (2, keys, 16 if keys < 99 else 72)]
                q, k, v = (rng.normal(size=shape).astype(dtype) for shape in shapes)
                mask = rng.normal(size=(queries, keys)).astype(dtype)
                for options in ({"scale": -0.1}, {"causal": True, "mask": mask}, {"mask": mask > 0}):
                    check_attention(device, q, k, v, **options)
        check_attention(device, *(rng.normal(size=(n, 120)).astype("f2") for n in (20, 520, 520)))
        channels = np.float32([1e9, 1e-9] * 20)
        check_attention(device, q * channels, k / channels, v.astype("f4"))
        print(device.interpreted)
    """
    assert int(processes.run(program, TRITON_INTERPRET="1")) >= 13
