"""Finds the conditions that a WebGPU compiler cannot prove to be the same in all threads of a workgroup.

WGSL, and Direct3D's FXC after it, allow no barrier under such a condition. That the threads do agree, as they do
about the result of a reduction, is not enough.
"""

import math

from tensight.kernel.ir import SHUFFLES, Function, Op, walk


def has_barrier(block: list[Op]) -> bool:
    return any(op.kind == "barrier" for op in walk(block))


def _test(op: Op) -> Op:
    """The statement that tests the condition of a branch or a loop."""
    return op if op.kind == "if" else op.blocks[0][-1]


def unproven_tests(function: Function, *, all_writable: bool) -> set[Op]:
    """The `if` and `while` statements around a barrier whose condition must be broadcast from one thread."""
    around_barrier = {op for op in walk(function.body) if op.blocks and has_barrier([op])}
    varying: set[Op] = set()

    def varies(op: Op) -> bool:
        # Infinity and NaN are printed with a private variable.
        return not math.isfinite(op.attr) if op.kind == "const" else op in varying

    def varies_by_itself(op: Op) -> bool:
        if op.kind == "load":
            return bool(op.attr.memory.space != "argument" or op.attr.memory.written or all_writable)
        return op.kind in ("x", *SHUFFLES) or (op.kind == "y" and function.block[1] > 1)

    def mark(block: list[Op], divergent: bool) -> None:
        for op in block:
            for inner in op.blocks:
                mark(inner, divergent or (op not in around_barrier and varies(_test(op).args[0])))
            if divergent or varies_by_itself(op) or any(map(varies, op.args)):
                varying.add(op.args[0] if op.kind == "assign" else op)

    # Variables start out uniform, and one that turns out to vary can make others vary.
    known = -1
    while around_barrier and known != len(varying):
        known = len(varying)
        mark(function.body, False)
    return {test for test in map(_test, around_barrier) if varies(test.args[0])}
