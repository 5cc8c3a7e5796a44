"""Grid positions, variables, branches and loops. Python's own `if` and `for` act while tracing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tensight.kernel.ir import DType, Op, Target, bool_
from tensight.kernel.values import Operand, Value, Var, convert, emit, tracing, type_of


def target() -> Target:
    """The machine that the kernel is being traced for."""
    return tracing.get().target


def position() -> tuple[Value, Value]:
    """This thread's (x, y) in the grid. Neighbours in x should touch neighbouring memory."""
    dtype = tracing.get().index_type
    return emit("x", dtype), emit("y", dtype)


def var(initial: Operand, dtype: DType | None = None) -> Var:
    """A mutable variable, which is how a value gets out of a branch or from one iteration to the next."""
    dtype = type_of(initial) if dtype is None else dtype
    return Var(emit("var", dtype, convert(initial, dtype)).op)


def if_(condition: Value) -> AbstractContextManager[None]:
    """A branch that is taken on the device: `with if_(x < n):`."""
    trace = tracing.get()
    branch = trace.append(Op("if", bool_, (convert(condition, bool_),), blocks=([], [])))
    return trace.inside(branch.blocks[0])


def else_() -> AbstractContextManager[None]:
    trace = tracing.get()
    block = trace.open_blocks[-1]
    if not block or block[-1].kind != "if":
        raise TypeError("else_ must directly follow an if_")
    return trace.inside(block[-1].blocks[1])


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    """A loop that runs on the device: `with while_(lambda: left > 0):`."""
    trace = tracing.get()
    head, body = trace.append(Op("loop", bool_, blocks=([], []))).blocks
    with trace.inside(head):
        emit("while", bool_, convert(condition(), bool_))
    with trace.inside(body):
        yield


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """A counted loop that runs on the device: `for i in loop(0, n)`."""
    trace, counter = tracing.get(), var(start, type_of(start, stop, step))
    with while_(lambda: counter < stop):
        try:
            yield counter.get()
        except GeneratorExit:
            # Python left the loop, so the counter would never step. An error raised here would be ignored, so a block
            # stays open, for which `Kernel.trace` refuses the kernel.
            trace.open_blocks.append([])
            raise
        counter.set(counter + step)


def all_lanes(condition: Value) -> Value:
    """On the CPU, whether `condition` holds in all active lanes of the vector. On a GPU, `condition` itself.

    Use it to choose between a fast branch and a general one that compute the same thing, such as an image's interior
    and its border. The CPU then runs just one of the two for a whole vector, with no extra mask.
    """
    return condition if target().is_gpu else emit("every", bool_, condition.op)
