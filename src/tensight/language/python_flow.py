"""Finding Python that would silently mean something else in a branch or a loop that runs on the device.

Python runs such a block once, while tracing, whatever its condition. So an assignment in it would hold for all threads,
and a `return` in it would drop the rest of the kernel for them all.
"""

import ast
import dis
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from tensight.kernel.values import tracing
from tensight.language.values import Value

_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])


def _accesses(op: dis.Instruction) -> Iterator[tuple[str, bool]]:
    """The variables that an instruction names, and whether it reads each. One may be two, as STORE_FAST_LOAD_FAST."""
    if any(kind in op.opname for kind in ("FAST", "DEREF", "CLOSURE")) and "AND_CLEAR" not in op.opname:
        verbs = [word for word in op.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        yield from ((name, verb == "LOAD") for name, verb in zip(names, verbs, strict=False))


@lru_cache(1024)
def _is_live(code: CodeType, offset: int, name: str) -> bool:
    """Whether a variable may be read, on some path from this instruction, before it is assigned again."""
    ops = list(dis.get_instructions(code))
    numbers = {op.offset: number for number, op in enumerate(ops)}
    waiting, seen = [max(number for at, number in numbers.items() if at <= offset)], set()
    while waiting:
        if (number := waiting.pop()) in seen or number == len(ops):
            continue
        seen.add(number)
        op = ops[number]
        is_read = next((reads for each, reads in _accesses(op) if each == name), None)
        if is_read:
            return True
        if is_read is None:
            waiting += [numbers[op.argval]] if op.opcode in _JUMPS else []
            waiting += [] if op.opname.startswith(_NO_NEXT) else [number + 1]
    return False


def _contents(value: Any) -> list[Any]:
    """A variable's object and, for a list or a dict, the items that could be replaced."""
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return [value, *items]


class Assignments:
    """A frame's variables on entering a block. Make it just inside the block, and `check` it at the block's end."""

    def __init__(self, frame: FrameType, block: str) -> None:
        self._frame, self._block, self._entry, self._line = frame, block, frame.f_lasti, frame.f_lineno
        self._before = {name: _contents(value) for name, value in frame.f_locals.items()}
        self._first_statement = tracing.get().open_blocks[-2][-1].number

    def _is_made_inside(self, x: Any) -> bool:
        return isinstance(x, Value) and x._raw._op.number > self._first_statement

    def check(self, is_loop: bool = False, condition_reads: Iterable[str] = ()) -> None:
        frame = self._frame
        for name, value in list(frame.f_locals.items()):
            before, now = self._before.get(name, []), _contents(value)
            if list(map(id, before)) == list(map(id, now)):
                continue
            # The tracer refuses any later use of such a value, exactly. It cannot see a use by the next iteration.
            if self._is_made_inside(value) and not (is_loop and before):
                continue
            starts = (frame.f_lasti, self._entry) if is_loop and before else (frame.f_lasti,)
            if name in condition_reads or any(_is_live(frame.f_code, start, name) for start in starts):
                raise TypeError(
                    f"`{name}` is changed by Python inside the {self._block} on line {self._line} and used afterwards, "
                    f"but Python runs that block once, for all threads; make `{name} = var(...)` before it and change "
                    f"it with `{name}.set(...)`, or use where or a local array"
                )


def _exits(node: ast.AST, kinds: tuple[type, ...]) -> Iterator[ast.stmt]:
    """The statements of these kinds that would leave a node."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and isinstance(child, kinds):
            yield child
        elif not isinstance(child, ast.FunctionDef):
            yield from _exits(child, (ast.Return,) if isinstance(child, ast.For | ast.While) else kinds)


@lru_cache(16)
def _exits_by_line(source: str) -> dict[int, ast.stmt]:
    """For each line that opens a `with` block, a statement that leaves the block early, if one does."""
    try:
        blocks = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:
        return {}
    return {
        line: statement
        for block in blocks
        for statement in _exits(block, (ast.Return, ast.Break, ast.Continue))
        for line in range(block.lineno, (block.items[-1].context_expr.end_lineno or 0) + 1)
    }


def refuse_early_exit(frame: FrameType, block: str) -> None:
    """For a frame that is entering a `with` block. This needs the source: bytecode does not tell how a block ends."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    if statement := _exits_by_line(source).get(frame.f_lineno):
        raise TypeError(
            f"Python's {type(statement).__name__.lower()} on line {statement.lineno} cannot leave {block}, since it "
            "would act for all threads; put the rest under else_, or use while_ with a var in its condition"
        )
