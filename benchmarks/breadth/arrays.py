"""Cases for NumPy's operations, and those along an axis."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

import tensight as ts
from benchmarks.breadth.case import FLOATS, INTEGERS, NUMBERS, Case, Draw, Operand, Operation

# PyTorch has next to no arithmetic on uint16.
_WHOLE = tuple(dtype for dtype in INTEGERS if dtype != "uint16")
_REAL = FLOATS + _WHOLE
_POSITIVE, _UNIT = (1, 7), (-0.9, 0.9)

_ELEMENTWISE = [
    (1, FLOATS, "normal", "ceil floor trunc rint exp exp2 expm1 sin cos arctan sinh cosh tanh isnan isinf isfinite"),
    (1, FLOATS, _POSITIVE, "sqrt reciprocal log log2 log10 log1p"),
    (1, FLOATS, _UNIT, "tan arcsin arccos"),
    (1, _REAL, "normal", "absolute negative sign square"),
    (1, ("bool",), "normal", "logical_not"),
    (1, _WHOLE, "normal", "invert"),
    (2, _REAL, "normal", "add subtract multiply maximum minimum equal not_equal less less_equal greater greater_equal"),
    (2, FLOATS, "normal", "hypot copysign arctan2"),
    (2, FLOATS, _POSITIVE, "divide power"),
    (2, ("float32", "float64", *_WHOLE), _POSITIVE, "floor_divide remainder"),
    (2, ("bool",), "normal", "logical_and logical_or logical_xor"),
    (2, _WHOLE, _POSITIVE, "bitwise_and bitwise_or bitwise_xor left_shift right_shift"),
]  # fmt: skip
_IN_TORCH = {
    "rint": "round", "invert": "bitwise_not", "equal": "eq", "power": "pow", "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift", "max": "amax", "min": "amin",
}  # fmt: skip


def _any(d: Draw, dtypes: tuple[str, ...], values: tuple[float, float] | str = "normal") -> Operand:
    return d.operand(d.shape(d.pick(1, 2, 2, 3, 4)), d.turn(dtypes), values)


def _along(d: Draw, dtypes: tuple[str, ...]) -> tuple[Operand, int]:
    """An array and an axis, which is now and then as short as a point or a colour."""
    shape = list(d.shape(d.pick(2, 2, 3, 4)))
    if d.pick(False, False, False, True):
        shape = [*d.shape(len(shape) - 1, d.elements / 4), d.between(2, 8)]
    return d.operand(shape, d.turn(dtypes)), int(d.pick(len(shape) - 1, d.rng.integers(len(shape))))


def _named(name: str, operands: list[Operand], *args: object, **checking: object) -> Case:
    """A function that all the libraries have."""
    ours, theirs = getattr(ts, name), getattr(torch, _IN_TORCH.get(name, name))
    return Case(
        operands,
        lambda *x: ours(*x, *args),
        lambda *x: theirs(*x, *args),
        ", ".join(map(str, args)),
        lambda xp, *x: getattr(xp, name)(*x, *args),
        **checking,
    )


def _elementwise(
    name: str, inputs: int, dtypes: tuple[str, ...], values: tuple[float, float] | str, d: Draw
) -> Case:
    first = _any(d, dtypes, values)
    broadcast = tuple(d.pick(1, side) for side in first.shape)
    return _named(
        name, [first, d.operand(d.pick(first.shape, first.shape, broadcast), first.dtype, values)][:inputs]
    )


def _where(d: Draw) -> Case:
    x = _any(d, _REAL)
    return _named("where", [d.operand(x.shape, "bool"), x, d.operand(x.shape, x.dtype)])


def _astype(d: Draw) -> Case:
    x = _any(d, NUMBERS, (0, 100))
    dtype = d.pick(*(other for other in ("float32", "float16", "int32", "uint8") if other != x.dtype))
    theirs = getattr(torch, dtype)
    return Case(
        [x], lambda x: ts.astype(x, dtype), lambda x: x.to(theirs), dtype, lambda _, x: x.astype(dtype)
    )


def _fuse(d: Draw) -> Case:
    def blend(a, b):
        return a * 0.25 + (b - a) * b

    x = _any(d, FLOATS)
    return Case(
        [x, d.operand(x.shape, x.dtype)], ts.fuse(blend), blend, "", lambda _, a, b: blend(a, b), slack=2
    )


def _compile(d: Draw) -> Case:
    def centre(x):
        return (x - x.mean(0)) * 2

    return Case(
        [_along(d, FLOATS)[0]], ts.compile(centre), centre, "", lambda _, x: centre(x), slack=2,
        dynamic=ts.compile(centre, dynamic=True),
    )  # fmt: skip


def _reduction(name: str, dtypes: tuple[str, ...], d: Draw) -> Case:
    x, axis = _along(d, dtypes)
    x = x._replace(values=(0, 9) if name in ("sum", "mean", "cumsum") and x.dtype != "float16" else x.values)
    whole = name != "cumsum" and d.pick(False, False, False, True)
    return _named(name, [x], *([] if whole else [axis]), slack=100 if name == "cumsum" else 20)


def _top_k(d: Draw) -> Case:
    x, axis = _along(d, _REAL)
    wanted = min(x.shape[axis], d.between(1, min(x.shape[axis] / 2, 2000)))
    return Case(
        [x], lambda x: ts.top_k(x, wanted, axis), lambda x: torch.topk(x, wanted, axis), f"{wanted}, {axis}",
        compared=lambda found: found[0],
    )  # fmt: skip


def _permuted(d: Draw) -> Case:
    x = d.operand(d.shape(d.pick(2, 3, 4, 5)), d.turn(NUMBERS))
    order = tuple(range(len(x.shape)))
    while order == tuple(sorted(order)):
        order = tuple(d.rng.permutation(len(order)).tolist())
    return Case(
        [x], lambda x: ts.ascontiguousarray(ts.transpose(x, order)), lambda x: x.permute(order).contiguous(),
        f"of transpose {order}", lambda xp, x: xp.ascontiguousarray(x.transpose(order)),
    )  # fmt: skip


def _copy(d: Draw) -> Case:
    compact = partial(torch.clone, memory_format=torch.contiguous_format)
    return Case([_any(d, NUMBERS)], ts.copy, compact, "", lambda _, x: x.copy())


def _reshape(d: Draw) -> Case:
    return _named(
        "reshape",
        [d.operand(d.shape(3), d.turn(NUMBERS))._replace(layout=d.pick("transposed", "cropped"))],
        (-1,),
    )


def _join(name: str, d: Draw) -> Case:
    count = d.between(2, 8)
    x = d.operand(d.shape(d.pick(1, 2, 3, 4), d.elements / count), d.turn(NUMBERS))
    axis = int(d.rng.integers(len(x.shape) + (name == "stack")))
    ours, theirs = getattr(ts, name), getattr(torch, name)
    return Case(
        [x] * count, lambda *x: ours(x, axis), lambda *x: theirs(x, axis), str(axis),
        lambda xp, *x: getattr(xp, name)(x, axis),
    )  # fmt: skip


def _pad(d: Draw) -> Case:
    x, mode = d.operand(d.shape(3, least=5), d.turn(FLOATS)), d.turn(("constant", "reflect", "edge", "wrap"))
    n, named = d.between(1, 4), {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    widths = ((0, 0), (n, n), (n, n))
    return Case(
        [x], lambda x: ts.pad(x, widths, mode), lambda x: functional.pad(x, (n,) * 4, named), f"{n}, {mode}",
        lambda xp, x: xp.pad(x, widths, mode),
    )  # fmt: skip


def _take(d: Draw) -> Case:
    x, axis = _along(d, _REAL)
    rows = Operand((d.between(max(1, x.shape[axis] / 4), x.shape[axis]),), "int64", values=(0, x.shape[axis]))
    return Case(
        [x, rows], lambda x, rows: ts.take(x, rows, axis), lambda x, rows: x.index_select(axis, rows), str(axis),
        lambda xp, x, rows: xp.take(x, rows, axis),
    )  # fmt: skip


def _masked(d: Draw) -> Case:
    x = _any(d, _REAL)
    return Case(
        [x, Operand(x.shape, "bool")],
        lambda x, m: ts.asarray(x)[m],
        lambda x, m: x[m],
        "",
        lambda _, x, m: x[m],
    )


def _like(name: str, d: Draw) -> Case:
    return _named(name, [_any(d, _REAL)], *[3] * (name == "full_like"))


def _made(name: str, d: Draw) -> Case:
    """The operand only says where, and of which dtype."""
    side = round(d.elements**0.5)
    args = {"arange": (d.elements,), "eye": (side,), "full": (d.shape(2), 3)}.get(name, (d.shape(2),))
    dtype = d.turn(("float32", "int32", "float64", "int64"))
    ours, theirs, kind = getattr(ts, name), getattr(torch, name), getattr(torch, dtype)
    has_shape, rest = isinstance(args[0], tuple), args[1:]
    return Case(
        [Operand((1,), dtype)],
        lambda x, *sides: ours(sides if has_shape else sides[0], *rest, dtype=dtype, device=d.device),
        lambda x, *sides: theirs(sides if has_shape else sides[0], *rest, dtype=kind, device=x.device),
        ", ".join(map(str, args)),
        sides=args[0] if has_shape else args,
    )


def _row_function(name: str, d: Draw) -> Case:
    x, axis = _along(d, FLOATS)
    if name == "layer_norm":
        x, affine = x.varying(*range(len(x.shape) - 1)), [Operand(x.shape[-1:], x.dtype).varying()] * 2
        return Case(
            [x, *affine], ts.layer_norm, lambda x, w, b: functional.layer_norm(x, w.shape, w, b), slack=4
        )
    theirs = partial(getattr(functional, name), dim=axis)
    return Case([x], partial(getattr(ts, name), axis=axis), theirs, str(axis), slack=4)


def operations() -> Iterator[Operation]:
    for inputs, dtypes, values, names in _ELEMENTWISE:
        for name in names.split():
            yield Operation(name, "elementwise", 2, partial(_elementwise, name, inputs, dtypes, values))
    yield Operation("clip", "elementwise", 2, lambda d: _named("clip", [_any(d, _REAL)], 0, 1))
    yield Operation("gelu", "elementwise", 5, lambda d: Case([_any(d, FLOATS)], ts.gelu, functional.gelu))
    yield Operation("silu", "elementwise", 2, lambda d: Case([_any(d, FLOATS)], ts.silu, functional.silu))
    yield Operation(
        "sigmoid", "elementwise", 2, lambda d: Case([_any(d, FLOATS)], ts.sigmoid, functional.sigmoid)
    )
    for name, draw in {"where": _where, "astype": _astype, "fuse": _fuse, "compile": _compile}.items():
        yield Operation(name, "elementwise", 5, draw)
    for name in ("zeros_like", "ones_like", "full_like"):
        yield Operation(name, "copies", 2, partial(_like, name))
    for name in ("zeros", "ones", "full", "arange", "eye"):
        yield Operation(name, "copies", 2, partial(_made, name))
    copies = {"ascontiguousarray": _permuted, "copy": _copy, "reshape": _reshape, "pad": _pad, "take": _take}
    copies |= {
        "concatenate": partial(_join, "concatenate"),
        "stack": partial(_join, "stack"),
        "x[mask]": _masked,
    }
    for name, draw in copies.items():
        yield Operation(name, "copies", 10, draw)
    for name in ("sum", "mean", "max", "min", "argmax", "argmin", "any", "all", "cumsum"):
        dtypes = {
            "mean": FLOATS,
            "any": ("bool",),
            "all": ("bool",),
            "cumsum": ("float32", "float64", *_WHOLE),
        }
        rows = 5 if name in ("min", "argmin", "any", "all") else 10
        yield Operation(name, "reductions", rows, partial(_reduction, name, dtypes.get(name, _REAL)))
    yield Operation("top_k", "reductions", 10, _top_k)
    for name in ("softmax", "layer_norm", "normalize"):
        yield Operation(name, "reductions", 10, partial(_row_function, name))
