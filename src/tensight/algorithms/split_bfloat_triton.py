# mypy: allow-untyped-decorators, allow-untyped-calls, allow-untyped-defs, allow-incomplete-defs
"""Products of tiles that are lists of the terms of `split_bfloat`: three for float32, and one for half precision."""

import triton
import triton.language as tl


@triton.jit
def load_terms(addresses, mask, step, count: tl.constexpr):
    """A tile whose terms lie `step` elements apart."""
    terms = [tl.load(addresses, mask, 0.0)]
    for number in tl.static_range(1, count):
        terms += [tl.load(addresses + number * step, mask, 0.0)]
    return terms


@triton.jit
def as_terms(tile, like):
    """A float32 tile in the form of the tile `like`."""
    terms = [tile.to(like[0].dtype)]
    for _ in tl.static_range(1, len(like)):
        tile -= terms[len(terms) - 1].to(tl.float32)
        terms += [tile.to(like[0].dtype)]
    return terms


@triton.jit
def transposed(tile):
    return [tl.trans(term) for term in tile]


@triton.jit
def add_product(total, a, b, mirrored: tl.constexpr = False):
    """`total + a @ b`. `total` may be None. If `mirrored`, it rounds as the transposed product `b.T @ a.T` does."""
    if len(a) == 1:
        product = tl.dot(a[0], b[0], total)
    else:
        # The smallest products come first. The three that are left out are below 2^-22 of the whole.
        i: tl.constexpr = 1 if mirrored else 0
        product = tl.dot(a[1], b[1], tl.dot(a[2 * i], b[2 - 2 * i], tl.dot(a[2 - 2 * i], b[2 * i])))
        product = tl.dot(a[0], b[0], tl.dot(a[i], b[1 - i], tl.dot(a[1 - i], b[i], product)))
        # Tensor cores truncate when they add, so the total is kept outside them. Triton would fuse a plain sum back in.
        if total is not None:
            product = tl.fma(product, 1.0, total)
    return product
