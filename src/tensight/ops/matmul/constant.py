"""Products by a constant matrix, as of a dense layer, where preparing it once makes each product faster."""

import math
from collections.abc import Callable
from functools import partial

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.split_float import Planes
from tensight.algorithms.views import broadcast, reshaped
from tensight.algorithms.windows import check_window
from tensight.array import Array
from tensight.graph import primitive
from tensight.ops.conv.lower import Layer, convolve_layers
from tensight.ops.matmul.kernels import cuda_split
from tensight.ops.matmul.problem import Product

_LEAST_FOR_PANELS = 16  # vectors, inputs and outputs; thinner products have kernels that pack nothing
_POINTWISE = check_window("matmul", 2, 1)


def _as_convolution(a: Array, b: Array, epilogue: Epilogue) -> Array:
    """The CPU's 1x1 convolution is the same product, and takes its weights packed."""
    (inputs, outputs), count = b.shape, math.prod(a.shape[:-1])
    if epilogue.residual is not None:
        epilogue = epilogue._replace(residual=reshaped(epilogue.residual, (1, count, outputs)))
    layer = Layer(b.T[:, :, None, None], epilogue, _POINTWISE, 1, a.dtype, is_constant=True)
    return convolve_layers(reshaped(a, (1, count, inputs)), "channels_last", [layer])


@primitive
def split_weights(b: Array) -> Planes:
    return cuda_split.to_keep(b.T)


@primitive
def product_by_split(a: Array, b: Array, planes: Planes, epilogue: Epilogue) -> Array:
    return cuda_split.multiply(Product(a, b.T, 0, 1), epilogue, planes)


def by_constant(a: Array, b: Array, epilogue: Epilogue) -> Callable[[], Array] | None:
    """A function that gives the product by primitives whose work on `b` can be folded; or None if none is faster."""
    if not (b.ndim == 2 and a.ndim > 1 and a.size and b.size and a.dtype == b.dtype and k.is_float(a.dtype)):
        return None
    shape = (*a.shape[:-1], b.shape[1])

    def run(multiply: Callable[[Epilogue], Array]) -> Array:
        bias, residual = epilogue.bias, epilogue.residual
        if residual is not None:
            residual = contiguous(broadcast("matmul: residual", residual, shape))
        return multiply(epilogue._replace(bias=None if bias is None else contiguous(bias), residual=residual))

    is_alike = epilogue.residual is None or (epilogue.residual.dtype, epilogue.residual.alignment) == (
        a.dtype,
        16,
    )
    if a.device.kind == "cpu" and is_alike and min(a.size // len(b), *b.shape) >= _LEAST_FOR_PANELS:
        return partial(run, partial(_as_convolution, a, b))
    if cuda_split.kept_wins(Product(a, b.T, 0, 1)):
        return lambda: run(partial(product_by_split, a, b, split_weights(b)))
    return None
