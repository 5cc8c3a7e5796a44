"""Matrix products."""

import tensight as ts
from tensight.onnx.table import Tensor, operator


@operator("MatMul", half="narrows")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return ts.matmul(a, b)


@operator("Gemm", half="narrows")
def gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    result = ts.matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype, copy=False)


@operator("Einsum", half="narrows")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return ts.einsum(equation.replace(" ", ""), *inputs)
