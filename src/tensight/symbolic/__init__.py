"""Symbolic sizes: integers that record their arithmetic, so that one plan serves a whole range of shapes.

A planner is ordinary Python. Given a `Size` in place of an int, it computes expressions, and each comparison that it
makes becomes a guard. The plan serves every later call that passes the guards, and for such a call it launches exactly
what planning afresh would.

Whatever needs a real int, such as `range`, `len`, `int`, `hash`, `str` or NumPy, *pins* the size: that is a guard that
only this one value passes. It is always correct, but a planner that pins a size of its data serves no other. So:

| In place of | Write |
|---|---|
| `len(array)` | `array.shape[0]` |
| `math.gcd`, `np.prod`, `np.broadcast_shapes` | `symbolic.gcd`, `math.prod`, `symbolic.broadcast_shapes` |
| `min` and `max`, which split the range in two | `symbolic.min` and `symbolic.max`, for a run-time argument |
| A search, or any long calculation of one number | `symbolic.computed(function, ...)` |
"""

from tensight.symbolic.functions import (
    broadcast_shapes,
    computed,
    concrete,
    deferred,
    example,
    gcd,
    index,
    max,
    min,
    typed,
)
from tensight.symbolic.printing import Code, Miss, Printer, is_symbolic
from tensight.symbolic.trace import SizeTrace
from tensight.symbolic.values import Real, Size, input_size, input_sizes

__all__ = [
    "Code",
    "Miss",
    "Printer",
    "Real",
    "Size",
    "SizeTrace",
    "broadcast_shapes",
    "computed",
    "concrete",
    "deferred",
    "example",
    "gcd",
    "index",
    "input_size",
    "input_sizes",
    "is_symbolic",
    "max",
    "min",
    "typed",
]
