import numpy as np

from support.numpy_cases import Case

UNARY = "acos asin atan asinh arcsinh acosh arccosh atanh arctanh cbrt conj conjugate deg2rad radians rad2deg degrees"
TESTS = "fabs signbit isposinf isneginf sinc real imag round around nan_to_num"
BINARY = "atan2 pow mod true_divide fmod fmax fmin heaviside logaddexp nextafter divmod isclose"


def cases(rng):
    x, y = (
        np.float32([*rng.normal(size=15) * 1.5, 0, 1, np.inf, -np.inf, np.nan]),
        np.float32(rng.normal(size=20)),
    )
    whole, counts = rng.integers(-(2**31), 2**31, 20, np.int32), rng.integers(0, 32, 20, np.int32)
    yield from (Case(name, x) for name in f"{UNARY} {TESTS}".split())
    yield from (Case(name, x, y) for name in BINARY.split())
    yield from (Case(name, whole) for name in ("bitwise_invert", "bitwise_count"))
    yield from (Case(name, whole, counts) for name in ("bitwise_left_shift", "bitwise_right_shift", "fmod"))
    yield Case("round", x, 2)
    yield Case("round", np.int32([-25, -15, -14, 5, 15, 25, 26]), decimals=-1)
    yield Case("isclose", x, x * np.float32(1 + y / 100), rtol=0.01, equal_nan=True)
    yield Case("nan_to_num", x, nan=1.5, posinf=2, neginf=-3.0)
    yield Case("clip", x, a_min=-0.5, a_max=0.5)
    yield Case("astype", x, np.float32, copy=False)
    yield Case("add", np.uint8([200, 100]), np.uint8([100, 200]), dtype="float32")
    yield Case("divide", x, y, out=y, where=y > 0)
