"""Products by a constant matrix, as of a dense layer, where preparing it once makes each product faster."""

import math
from collections.abc import Callable
from functools import partial

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.split_float import SplitOperand
from tensight.algorithms.views import broadcast, reshaped
from tensight.algorithms.windows import check_window
from tensight.array import Array
from tensight.graph import primitive
from tensight.ops.conv.choice import prefers_in_place
from tensight.ops.conv.lower import ConvLayer, convolve_layers
from tensight.ops.matmul.kernels import cuda_split
from tensight.ops.matmul.problem import MatmulProblem

# The least m, n and depth. A thinner product goes to a kernel that packs nothing, so there is nothing to save.
_LEAST_FOR_PACKING = 16
_POINTWISE = check_window("matmul", 2, 1)


def _as_convolution(a: Array, b: Array, epilogue: Epilogue) -> Array:
    """The product as a 1x1 convolution, whose weights can be packed ahead of time."""
    (inputs, outputs), count = b.shape, math.prod(a.shape[:-1])
    if epilogue.residual is not None:
        epilogue = epilogue._replace(residual=reshaped(epilogue.residual, (1, count, outputs)))
    layer = ConvLayer(b.T[:, :, None, None], epilogue, _POINTWISE, 1, a.dtype, is_constant=True)
    return convolve_layers(reshaped(a, (1, count, inputs)), "channels_last", [layer])


@primitive
def split_weights(b: Array, is_fast: bool) -> SplitOperand:
    """Split `b` for tensor cores. It is a primitive of its own so that constant folding can run it once."""
    return cuda_split.presplit(b.T, is_fast)


@primitive
def product_by_split(a: Array, b: Array, split_b: SplitOperand, epilogue: Epilogue) -> Array:
    return cuda_split.multiply(MatmulProblem(a, b.T, 0, 1), epilogue, split_b)


def matmul_by_constant(a: Array, b: Array, epilogue: Epilogue) -> Callable[[], Array] | None:
    """A function that computes `a @ b` by primitives whose work on the constant `b` can be folded.

    Returns None if that would be no faster than the plain product.
    """
    if not (b.ndim == 2 and a.ndim > 1 and a.size and b.size and a.dtype == b.dtype and k.is_float(a.dtype)):
        return None
    shape = (*a.shape[:-1], b.shape[1])

    def run(multiply: Callable[[Epilogue], Array]) -> Array:
        bias, residual = epilogue.bias, epilogue.residual
        if residual is not None:
            residual = contiguous(broadcast("matmul: residual", residual, shape))
        return multiply(epilogue._replace(bias=None if bias is None else contiguous(bias), residual=residual))

    residual = epilogue.residual
    residual_suits = residual is None or (residual.dtype == a.dtype and residual.alignment == 16)
    if (
        a.device.kind == "cpu"
        and residual_suits
        and symbolic.min(math.prod(a.shape[:-1]), *b.shape) >= _LEAST_FOR_PACKING
    ):
        return partial(run, partial(_as_convolution, a, b))
    count, is_fast = math.prod(a.shape[:-1]), bool(epilogue.is_fast)
    is_wide = symbolic.min(count, *b.shape) >= _LEAST_FOR_PACKING
    if (
        residual_suits
        and is_wide
        and prefers_in_place(a.device, a.dtype, count, b.shape[0], b.shape[1], 1, is_fast)
    ):
        return partial(run, partial(_as_convolution, a, b))
    problem = MatmulProblem(a, b.T, 0, 1)
    if cuda_split.wins_with_presplit(problem) or cuda_split.wins_if_fast(problem, epilogue):
        return lambda: run(partial(product_by_split, a, b, split_weights(b, is_fast)))
    return None
