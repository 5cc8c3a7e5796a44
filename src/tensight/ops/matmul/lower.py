"""Gives a product of two operands to the kernel that suits its sizes, dtype and device."""

import math
from collections.abc import Callable

from tensight import kernel as k
from tensight.algorithms.copy import join
from tensight.algorithms.epilogue import Epilogue, accumulator_type, apply_epilogue
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.algorithms.views import broadcast
from tensight.array import Array, limits
from tensight.ops.elementwise.api import apply
from tensight.ops.matmul.kernels import (
    any_dots,
    any_tiny,
    cpu_panels,
    cuda_split,
    cuda_tensor,
    gpu_direct,
    gpu_tiled,
    library,
)
from tensight.ops.matmul.problem import LONGEST_SUM, Product
from tensight.ops.reduction.api import Total, reduced

_SHORTEST_PART = 256
_LEAST_FOR_BLAS = 256  # rows, columns and terms


def _side_by_side(product: Product) -> tuple[Array, Array]:
    """Both operands over (*batch, *rows, *columns, *inner), with axes of size 1 where one has none."""
    batch, rows = [slice(None)] * product.batch_axes, len(product.rows)
    return product.a[(*batch, *[slice(None)] * rows, *[None] * len(product.columns))], product.b[
        (*batch, *[None] * rows)
    ]


def _by_folding(product: Product, dtype: k.DType) -> Array:
    """Where an element feeds few outputs, a product is a reduction, and memory is its limit."""
    shape = (*product.shape, *product.inner)
    operands = [broadcast("product", x, shape) for x in _side_by_side(product)]
    return reduce_axes(
        Total((accumulator_type(product.a.dtype),)), operands, range(len(product.shape), len(shape)), (dtype,)
    )[0]


def _in_parts(product: Product, length: int) -> Array:
    """A long sum as a batch of shorter ones, added up."""
    (count, m, n, depth), held = product.sizes, accumulator_type(product.a.dtype)
    whole, flat = depth // length, product.flat()
    a, b = (x.restrided((whole, *x.shape[:2], length), (length * x.strides[2], *x.strides)) for x in flat)
    parts = _own(Product(a, b, 2, 1), Epilogue(), held)
    if depth % length:
        a, b = (x[..., whole * length :] for x in flat)
        parts = join([parts, _own(Product(a, b, 1, 1), Epilogue(), held)[None]])
    return reduced("sum", parts.restrided((len(parts), count * m * n)), 0, False, held).restrided(
        product.shape
    )


def _thin_kernel(product: Product) -> Callable[[Product, k.DType], Array] | None:
    if not limits.fits_launch(product.a.device, work=math.prod(product.sizes)):
        return None  # only the tiled kernel splits its launches
    return (
        any_dots.multiply
        if any_dots.suits(product)
        else gpu_direct.multiply
        if gpu_direct.suits(product)
        else None
    )


def _own(product: Product, epilogue: Epilogue, dtype: k.DType) -> Array:
    if thin := _thin_kernel(product):
        return apply_epilogue(thin(product, epilogue.before(dtype)), epilogue, dtype)
    if cuda_split.wins(product):
        return cuda_split.multiply(product, epilogue)
    if product.a.device.target.is_gpu:
        return gpu_tiled.multiply(product, epilogue, dtype)
    return apply_epilogue(cpu_panels.multiply(product, epilogue.before(dtype)), epilogue, dtype)


def _library_wins(product: Product) -> bool:
    device, dtype = product.a.device, product.a.dtype
    if not k.is_float(dtype) or max(product.sizes) >= 2**31:  # BLAS takes its sizes in 32 bits
        return False
    if device.kind == "cpu":
        # With AVX-512 ours is as fast as the best BLAS. Elsewhere that may have more, such as Apple's matrix unit.
        return device.target.lanes < 16 and dtype.itemsize >= 4 and min(product.sizes[1:]) >= _LEAST_FOR_BLAS
    return device.kind == "cuda"


def _parts(product: Product) -> int:
    """Few outputs cannot fill the device, unless the sum is shared out too."""
    (count, m, n, depth), device = product.sizes, product.a.device
    if device.target.is_gpu:
        filling = (
            device.parallelism
            * device.target.lanes
            * (8 if cuda_split.wins(product) else 4)
            // (count * m * n)
        )
    else:
        filling = cpu_panels.subgroups_wanted(product) // (
            count * ceil_div(m, cpu_panels.SHORTEST) * ceil_div(n, 64)
        )
    return int(max(ceil_div(depth, LONGEST_SUM), min(filling, depth // _SHORTEST_PART)))


def multiply(product: Product, epilogue: Epilogue) -> Array:
    """The operands are of one dtype, and not empty. The result may be a permuted view."""
    (_, m, n, depth), device, dtype = product.sizes, product.a.device, product.a.dtype
    if not product.inner_axes and (min(m, n) == 1 or (device.target.is_gpu and not any_tiny.suits(product))):
        return apply_epilogue(apply("multiply", *_side_by_side(product)), epilogue, dtype)
    if any_tiny.suits(product):
        return apply_epilogue(any_tiny.multiply(product), epilogue, dtype)
    if min(m, n) == 1 or (m * n <= 16 and depth > 256 and device.target.is_gpu):
        return apply_epilogue(_by_folding(product, epilogue.before(dtype)), epilogue, dtype)
    if not (_thin_kernel(product) or cuda_split.wins(product)):
        if cuda_tensor.wins(product, epilogue):
            return cuda_tensor.multiply(product, epilogue, dtype)
        if _library_wins(product):
            return apply_epilogue(library.multiply(product), epilogue, dtype)
    parts = _parts(product)
    if parts > 1:
        return apply_epilogue(_in_parts(product, round_up(ceil_div(depth, parts), 64)), epilogue, dtype)
    return _own(product, epilogue, dtype)
