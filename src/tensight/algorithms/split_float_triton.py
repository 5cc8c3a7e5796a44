# mypy: allow-untyped-decorators, allow-untyped-calls
"""What the tensor-core kernels share: float32 products from float16 ones, and activations.

A float32 is scaled by a power of two and split into a high and a low float16. Three tensor-core products then give each
term to a relative error of 2^-22, as long as the element is within a factor of 2^17 of the largest that shares its
scale. A smaller element underflows, and is off by at most `UNDERFLOW_ERROR` in scaled units.
"""

import triton
import triton.language as tl

UNDERFLOW_ERROR = tl.constexpr(2.0**-25)
# The factor on a TF32 split's low part. With it, the low parts' products still overflow no sooner than the whole.
TF32_LOW_SCALE = tl.constexpr(2.0**9)
# A minimax polynomial, highest power first, for the base-2 logarithm of the chance that a standard normal variable
# exceeds x >= 0. The chance is within 7e-8, and up to x = 5.5 within 5e-4 of its size. It falls to 0 beyond.
_LOG2_TAIL = tl.constexpr((
    -9.9322142e-07, 1.73475364e-05, -8.43047019e-05, -0.000369680172, 0.00734156836, -0.0526650846, -0.459162116,
    -1.15110922, -1.0,
))  # fmt: skip


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The power of two that brings a magnitude to between 2^14 and 2^15, or as near as a float32 can."""
    exponent = largest.to(tl.int32, bitcast=True) >> 23 & 255
    # 268 is 14 plus twice float32's exponent bias. The limit of 253 keeps the scale's inverse a normal number.
    return (tl.minimum(268 - exponent, 253) << 23).to(tl.float32, bitcast=True)


@triton.jit
def inverse_scale(scale: tl.tensor) -> tl.tensor:
    """Exactly 1 / scale."""
    return ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def split(scaled: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16)


@triton.jit
def triple_product(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """The product of two split tiles, less the negligible low-by-low term.

    Add it to the running sum with `+`, not as a dot's accumulator: tensor cores truncate when they add.
    """
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def split_tf32(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A float32 as a high and a low TF32 number. The low one is scaled up, so that it does not underflow."""
    # Round to 11 bits by adding half of the last one's weight, unless that could give infinity. Adding 0.0 makes a
    # NaN quiet, which sets a bit among those that are kept.
    bits = tl.where(
        tl.abs(x) < 3.4e38, x.to(tl.int32, bitcast=True) + 0x1000, (x + 0.0).to(tl.int32, bitcast=True)
    )
    high = (bits & -0x2000).to(tl.float32, bitcast=True)
    return high, (x - high) * TF32_LOW_SCALE


@triton.jit
def add_tf32_products(
    total: tl.tensor, small: tl.tensor, a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Add the product of two tiles, split as by `split_tf32`, to a sum of large terms and a sum of small ones.

    Tensor cores truncate when they add, so only the small terms accumulate in them. The large one is added by an fma,
    because Triton would fuse a plain sum back into the dot.
    """
    large = tl.dot(a_high, b_high, input_precision="tf32")
    small = tl.dot(a_high, b_low, small, input_precision="tf32")
    small = tl.dot(a_low, b_high, small, input_precision="tf32")
    return tl.fma(large, 1.0, total), small


@triton.jit
def joined_tf32_sums(total: tl.tensor, small: tl.tensor) -> tl.tensor:
    """An infinity's low part is NaN, and the high parts' product is then the whole answer."""
    return total + tl.where(tl.abs(small) < float("inf"), small * (1 / TF32_LOW_SCALE), 0.0)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """In half the instructions of the form with `erf`, which can take longer than a short product in half precision."""
    exponent = tl.full(x.shape, _LOG2_TAIL[0], x.dtype)
    for term in tl.static_range(1, 9):
        exponent = exponent * tl.abs(x) + _LOG2_TAIL[term]
    tail = tl.exp2(exponent)
    return x * tl.where(x < 0, tail, 1 - tail)


@triton.jit
def activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """The Triton version of `epilogue.activate`."""
    if activation == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif activation == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)) if x.dtype == tl.float64 else _gelu(x)
    elif activation == "sigmoid":
        x = tl.sigmoid(x)
    elif activation == "silu":
        x = x * tl.sigmoid(x)
    elif activation == "relu6":
        x = tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif activation == "hardsigmoid" or activation == "hardswish":
        gate = tl.where(x < -3, 0.0, tl.where(x > 3, 1.0, (x + 3) * tl.full((), 1 / 6, x.dtype)))
        x = x * gate if activation == "hardswish" else gate
    elif activation == "tanh":
        square = x * x
        # Near zero the form with a sigmoid cancels, so use Taylor's series there.
        series = x - x * square * (1 / 3 - square * (2 / 15 - square * (17 / 315 - square * (62 / 2835))))
        x = tl.where(square < (0.002 if x.dtype == tl.float64 else 0.0625), series, 2 * tl.sigmoid(2 * x) - 1)
    return x
