"""The derivatives of the elementwise rules that networks use."""

import math

from tensight.autodiff.rules.elementwise import DERIVATIVES

DERIVATIVES.update(
    erf=lambda g, y, x: g * (-x.square()).exp() * (2 / math.sqrt(math.pi)),
    hardsigmoid=lambda g, y, x: x.absolute().less(3).where(g / 6, 0),
    hardswish=lambda g, y, x: x.absolute().less(3).where(g * (x / 3 + 0.5), x.greater(0).where(g, 0)),
)
