"""Finds how each value varies across the lanes of a CPU vector.

A stride of 0 means that all lanes hold the same value, another number that each lane holds that much more
than the one before, and None that they are arbitrary. It decides whether a load is a broadcast, a vector load
or a gather, and whether a branch needs a mask.
"""

from tensight.kernel.ir import Function, Op, i64


class LaneStrides:
    """Maps each statement of a function to its stride across the lanes."""

    def __init__(self, function: Function) -> None:
        self._strides: dict[Op, int | None] = {}
        self._declared_at: dict[Op, int] = {}
        self._varying: set[Op] = set()
        self.masked: set[Op] = set()
        """Assignments that only some of their variable's lanes make."""
        # Variables start out uniform, and one that turns out to vary can make others vary.
        known = -1
        while known != len(self._varying):
            known = len(self._varying)
            self._block(function.body, 0)

    def __getitem__(self, op: Op) -> int | None:
        return self._strides.get(op, 0)

    def _block(self, block: list[Op], depth: int) -> None:
        """`depth` counts the enclosing branches and loops that lanes can disagree about."""
        for op in block:
            if op.kind in ("if", "loop"):
                condition = op.args[0] if op.kind == "if" else op.blocks[0][-1].args[0]
                if op.kind == "loop":
                    self._block(op.blocks[0], depth)
                for inner in op.blocks:
                    self._block(inner, depth + (self[condition] != 0))
            elif op.kind == "var":
                self._declared_at[op] = depth
                if self[op.args[0]] != 0:
                    self._varying.add(op)
                self._strides[op] = None if op in self._varying else 0
            elif op.kind == "assign":
                variable, value = op.args
                if depth > self._declared_at[variable]:
                    self.masked.add(op)
                if op in self.masked or self[value] != 0:
                    self._varying.add(variable)
            elif depth and op.kind in ("shuffle_xor", "shuffle_up", "ballot"):
                raise TypeError(
                    "a subgroup operation is inside a branch or loop that lanes can disagree about"
                )
            else:
                self._strides[op] = self._derive(op)

    def _derive(self, op: Op) -> int | None:
        if op.kind in ("x", "lane"):
            return 1
        if op.kind in ("every", "first_lane", "ballot"):
            return 0
        strides = [self[arg] for arg in op.args]
        if all(stride == 0 for stride in strides):
            return 0
        if op.dtype.kind != "i":
            return None
        match op.kind, strides:
            case "add", [int(a), int(b)]:
                return a + b
            case "sub", [int(a), int(b)]:
                return a - b
            case "mul", [int(a), 0] if op.args[1].kind == "const":
                return a * int(op.args[1].attr)
            case "cast", [int(a)] if op.dtype == i64:
                return a
        return None
