"""Large batches of tiny matrices, which run at the speed of memory."""

import math

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.copy import contiguous
from tensight.ops.products.form import Product, held_type

LARGEST = {"cpu": 8, "cuda": 16, "webgpu": 8}


def _multiply(a: list[k.Value], b: list[k.Value], n: int, dtype: k.DType) -> list[k.Value]:
    """Row-major matrices as flat lists."""
    depth = len(b) // n
    a, b = ([value.to(held_type(dtype)) for value in values] for values in (a, b))
    return [
        k.add_up(map(k.Value.__mul__, a[row : row + depth], b[column::n]))
        for row in range(0, len(a), depth)
        for column in range(n)
    ]


@k.kernel()
def _by_rows(
    out: k.Ref, a: k.Ref, b: k.Ref, rows: k.Value, *, n: int, depth: int, chunks: tuple[int, int, int]
) -> None:
    """An item makes a row. Its neighbours read the same matrix of `b`, so memory sees that once."""
    row, _ = k.position()

    def read(source: k.Ref, start: k.Value, size: int, chunk: int) -> list[k.Value]:
        return [x for at in range(0, size, chunk) for x in source.load_wide(start + at, chunk, aligned=True)]

    own, theirs = (
        read(a, row * depth, depth, chunks[1]),
        read(b, row // rows * (n * depth), n * depth, chunks[2]),
    )
    result = _multiply(own, theirs, n, out.dtype)
    for at in range(0, n, chunks[0]):
        out.store_wide(row * n + at, result[at : at + chunks[0]], aligned=True)


@k.kernel(team=True)
def _by_lanes(
    out: k.Ref, a: k.Ref, b: k.Ref, count: k.Value, *, m: int, n: int, depth: int, shared: bool
) -> None:
    """A lane makes a matrix. Matrices are loaded whole and turned over in registers, which beats gathering."""
    (lane, team), lanes = k.position(), k.target().lanes
    items = [k.minimum(team * lanes + item, count - 1) for item in range(lanes)]

    def read(source: k.Ref, size: int) -> list[k.Value]:
        values = []
        for at in range(0, size, lanes):
            mask = lane < size - at if size - at < lanes else None
            values += k.team.transposed([source.load(item * size + at + lane, mask) for item in items])
        return values[:size]

    theirs = b.load_wide(0, n * depth) if shared else read(b, n * depth)
    result = _multiply(read(a, m * depth), theirs, n, out.dtype)
    for at in range(0, m * n, lanes):
        turned = k.team.transposed((result[at:] + result[:1] * lanes)[:lanes])
        with k.if_(lane < m * n - at):
            for item, value in zip(items, turned, strict=True):
                out[item * (m * n) + at + lane] = value


def suits(product: Product) -> bool:
    count, m, n, depth = product.sizes
    device = product.a.device
    if (
        max(product.a.nbytes, product.b.nbytes, count * m * n * product.a.dtype.itemsize)
        > device.window_limit
    ):
        return False
    largest = LARGEST[device.kind]
    return max(n, depth) <= largest and (m <= largest or count == 1 or device.target.is_gpu)


def multiply(product: Product) -> Array:
    (count, m, n, depth), (a, b) = product.sizes, product.flat()
    a, b, out = contiguous(a), contiguous(b.mT), empty(product.shape, a.dtype, a.device)
    if a.device.target.is_gpu:
        runs = ((out, n), (a, depth), (b, n * depth))
        chunks = tuple(math.gcd(size, x.alignment // x.dtype.itemsize) for x, size in runs)
        launch(_by_rows, count * m, out, a, b, m, n=n, depth=depth, chunks=chunks)
    else:
        shared = count == 1  # then each row is a matrix of its own
        count, m = (m, 1) if shared else (count, m)
        launch(
            _by_lanes,
            -(-count // a.device.target.lanes),
            out,
            a,
            b,
            count,
            m=m,
            n=n,
            depth=depth,
            shared=shared,
        )
    return out
