"""The public elementwise functions. Those that are not one rule with a ufunc's keywords are in `compound`."""

from tensight.ops.elementwise.compound import around as around
from tensight.ops.elementwise.compound import astype as astype
from tensight.ops.elementwise.compound import clip as clip
from tensight.ops.elementwise.compound import divmod as divmod
from tensight.ops.elementwise.compound import erf as erf
from tensight.ops.elementwise.compound import gelu as gelu
from tensight.ops.elementwise.compound import hardsigmoid as hardsigmoid
from tensight.ops.elementwise.compound import hardswish as hardswish
from tensight.ops.elementwise.compound import imag as imag
from tensight.ops.elementwise.compound import isclose as isclose
from tensight.ops.elementwise.compound import nan_to_num as nan_to_num
from tensight.ops.elementwise.compound import real as real
from tensight.ops.elementwise.compound import round as round
from tensight.ops.elementwise.compound import sigmoid as sigmoid
from tensight.ops.elementwise.compound import silu as silu
from tensight.ops.elementwise.compound import where as where
from tensight.ops.elementwise.ufuncs import apply as apply
from tensight.ops.elementwise.ufuncs import binary, unary

add = binary("add", "The sum `a + b`.", "[1, 2, 3], 10", "[11, 12, 13]")
subtract = binary("subtract", "The difference `a - b`.", "[5, 7], [1, 2]", "[4, 5]")
multiply = binary("multiply", "The product `a * b`.", "[1, 2, 3], 2", "[2, 4, 6]")
divide = binary("divide", "The quotient `a / b`, as floats even for integers.", "[1, 3], 2", "[0.5, 1.5]")
floor_divide = binary(
    "floor_divide",
    "The quotient `a // b`, rounded down. An integer divided by 0 gives 0.",
    "[7, -7], 2",
    "[ 3, -4]",
)
remainder = binary("remainder", "The remainder `a % b`, which has the sign of `b`.", "[7, -7], 3", "[1, 2]")
power = binary("power", "`a` raised to the power `b`.", "[2, 3], 2", "[4, 9]")
maximum = binary("maximum", "The greater of `a` and `b`, or NaN if either is.", "[1, 5], 3", "[3, 5]")
minimum = binary("minimum", "The lesser of `a` and `b`, or NaN if either is.", "[1, 5], 3", "[1, 3]")
equal = binary("equal", "Whether `a == b`.", "[1, 2], 2", "[False,  True]")
not_equal = binary("not_equal", "Whether `a != b`.", "[1, 2], 2", "[ True, False]")
less = binary("less", "Whether `a < b`.", "[1, 2], 2", "[ True, False]")
less_equal = binary("less_equal", "Whether `a <= b`.", "[2, 3], 2", "[ True, False]")
greater = binary("greater", "Whether `a > b`.", "[2, 3], 2", "[False,  True]")
greater_equal = binary("greater_equal", "Whether `a >= b`.", "[1, 2], 2", "[False,  True]")
logical_and = binary(
    "logical_and", "Whether both `a` and `b` are nonzero.", "[0, 2], [1, 1]", "[False,  True]"
)
logical_or = binary("logical_or", "Whether `a` or `b` is nonzero.", "[0, 2], [0, 0]", "[False,  True]")
logical_xor = binary(
    "logical_xor", "Whether exactly one of `a` and `b` is nonzero.", "[0, 2], [1, 1]", "[ True, False]"
)
bitwise_and = binary("bitwise_and", "The bitwise `a & b` of integers or bools.", "[5, 6], 3", "[1, 2]")
bitwise_or = binary("bitwise_or", "The bitwise `a | b` of integers or bools.", "[4, 6], 1", "[5, 7]")
bitwise_xor = binary("bitwise_xor", "The bitwise `a ^ b` of integers or bools.", "[5, 6], 3", "[6, 5]")
left_shift = binary("left_shift", "The integers `a << b`.", "[1, 2], 2", "[4, 8]")
right_shift = binary("right_shift", "The integers `a >> b`, which keep their sign.", "[8, -8], 2", "[ 2, -2]")
arctan2 = binary(
    "arctan2",
    "The angle of the point x = `b`, y = `a`, in radians.",
    "[0, 1], [-1, 0]",
    "[3.14159265, 1.57079633]",
)
hypot = binary(
    "hypot", "`sqrt(a**2 + b**2)`, even where the squares would overflow.", "[3, 5], [4, 12]", "[ 5., 13.]"
)
copysign = binary(
    "copysign", "The magnitude of `a` with the sign of `b`.", "[1.0, -2.0], [-1.0, 1.0]", "[-1.,  2.]"
)
fmod = binary("fmod", "The remainder of `a / b`, which has the sign of `a`.", "[7, -7], 3", "[ 1, -1]")
fmax = binary("fmax", "The greater of `a` and `b`, or the one that is not NaN.", "[np.nan, 5], 3", "[3., 5.]")
fmin = binary("fmin", "The lesser of `a` and `b`, or the one that is not NaN.", "[np.nan, 1], 3", "[3., 1.]")
heaviside = binary(
    "heaviside",
    "0 where `a < 0`, 1 where `a > 0`, and `b` where `a` is 0.",
    "[-2, 0, 2], 0.5",
    "[0. , 0.5, 1. ]",
)
logaddexp = binary(
    "logaddexp", "`log(exp(a) + exp(b))`, without overflow.", "[0.0, 1000.0], -np.inf", "[   0., 1000.]"
)
nextafter = binary(
    "nextafter", "The next float after `a` in the direction of `b`.", "[0.0], 1.0", "[5.e-324]"
)

negative = unary("negative", "The negation `-x`.", "[1, -2]", "[-1,  2]")
positive = unary("positive", "`+x`, which is a copy.", "[1, -2]", "[ 1, -2]")
absolute = unary("absolute", "The absolute value.", "[1, -2]", "[1, 2]")
fabs = unary("fabs", "The absolute value, as a float.", "[1, -2]", "[1., 2.]")
conjugate = unary(
    "conjugate", "The complex conjugate, which for real numbers is a copy.", "[1, -2]", "[ 1, -2]"
)
signbit = unary("signbit", "Whether the sign bit is set, as it is in -0.", "[0.0, -0.0]", "[False,  True]")
sign = unary("sign", "-1, 0 or 1, by the sign of `x`. NaN stays NaN.", "[-5, 0, 3]", "[-1,  0,  1]")
square = unary("square", "The square `x * x`.", "[2, -3]", "[4, 9]")
reciprocal = unary(
    "reciprocal", "`1 / x`. For integers it is truncated to an integer.", "[2.0, 4.0]", "[0.5 , 0.25]"
)
sqrt = unary("sqrt", "The square root, or NaN if `x` is negative.", "[4.0, 9.0]", "[2., 3.]")
cbrt = unary("cbrt", "The real cube root.", "[27.0, -8.0]", "[ 3., -2.]")
exp = unary("exp", "The exponential `e**x`.", "[0.0, 1.0]", "[1.        , 2.71828183]")
exp2 = unary("exp2", "`2**x`.", "[1.0, 3.0]", "[2., 8.]")
expm1 = unary("expm1", "`exp(x) - 1`, accurate even for `x` near 0.", "[1e-20]", "[1.e-20]")
log = unary("log", "The natural logarithm.", "[1.0, np.e]", "[0., 1.]")
log2 = unary("log2", "The logarithm to base 2.", "[2.0, 8.0]", "[1., 3.]")
log10 = unary("log10", "The logarithm to base 10.", "[10.0, 1000.0]", "[1., 3.]")
log1p = unary("log1p", "`log(1 + x)`, accurate even for `x` near 0.", "[1e-20]", "[1.e-20]")
sin = unary("sin", "The sine of an angle in radians.", "[0.0, np.pi / 2]", "[0., 1.]")
cos = unary("cos", "The cosine of an angle in radians.", "[0.0, np.pi]", "[ 1., -1.]")
tan = unary("tan", "The tangent of an angle in radians.", "[0.0, np.pi / 4]", "[0., 1.]")
arcsin = unary("arcsin", "The inverse sine, from -pi/2 to pi/2.", "[1.0]", "[1.57079633]")
arccos = unary("arccos", "The inverse cosine, from 0 to pi.", "[-1.0]", "[3.14159265]")
arctan = unary("arctan", "The inverse tangent, from -pi/2 to pi/2.", "[1.0]", "[0.78539816]")
sinh = unary("sinh", "The hyperbolic sine.", "[1.0]", "[1.17520119]")
cosh = unary("cosh", "The hyperbolic cosine.", "[1.0]", "[1.54308063]")
tanh = unary("tanh", "The hyperbolic tangent.", "[1.0]", "[0.76159416]")
arcsinh = unary("arcsinh", "The inverse hyperbolic sine.", "[1.0]", "[0.88137359]")
arccosh = unary("arccosh", "The inverse hyperbolic cosine, or NaN if `x < 1`.", "[2.0]", "[1.3169579]")
arctanh = unary("arctanh", "The inverse hyperbolic tangent, or NaN if `abs(x) > 1`.", "[0.5]", "[0.54930614]")
sinc = unary("sinc", "`sin(pi * x) / (pi * x)`, and 1 at 0.", "[0.0, 0.5]", "[1.        , 0.63661977]")
deg2rad = unary("deg2rad", "An angle in degrees, in radians.", "[180.0]", "[3.14159265]")
rad2deg = unary("rad2deg", "An angle in radians, in degrees.", "[np.pi]", "[180.]")
floor = unary("floor", "`x` rounded down.", "[1.5, -1.5]", "[ 1., -2.]")
ceil = unary("ceil", "`x` rounded up.", "[1.5, -1.5]", "[ 2., -1.]")
trunc = unary("trunc", "`x` rounded toward zero.", "[1.5, -1.5]", "[ 1., -1.]")
rint = unary(
    "rint", "`x` rounded to the nearest whole number, with ties to even.", "[0.5, 1.5, 2.6]", "[0., 2., 3.]"
)
isnan = unary("isnan", "Whether `x` is NaN.", "[np.inf, np.nan]", "[False,  True]")
isinf = unary("isinf", "Whether `x` is infinite, of either sign.", "[-np.inf, np.nan]", "[ True, False]")
isposinf = unary("isposinf", "Whether `x` is positive infinity.", "[np.inf, -np.inf]", "[ True, False]")
isneginf = unary("isneginf", "Whether `x` is negative infinity.", "[np.inf, -np.inf]", "[False,  True]")
isfinite = unary(
    "isfinite", "Whether `x` is neither infinite nor NaN.", "[1.0, np.inf, np.nan]", "[ True, False, False]"
)
logical_not = unary("logical_not", "Whether `x` is zero.", "[0, 2]", "[ True, False]")
invert = unary("invert", "The bitwise `~x` of integers, or the logical not of bools.", "[0, 5]", "[-1, -6]")
bitwise_count = unary(
    "bitwise_count", "The number of set bits in the integer `abs(x)`.", "[7, -8]", "[3, 1], dtype=uint8"
)

# Other names, from NumPy and from the array API standard.
abs, pow, mod, true_divide, conj = absolute, power, remainder, divide, conjugate
asin, acos, atan, atan2 = arcsin, arccos, arctan, arctan2
asinh, acosh, atanh = arcsinh, arccosh, arctanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift
radians, degrees = deg2rad, rad2deg
