"""Cases for products, attention, linear algebra and descriptor matching."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

import tensight as ts
from benchmarks.breadth.case import FLOATS, Case, Draw, Operand, Operation

_EQUATIONS = (
    "bij,bjk->bik", "bnc,bmc->bnm", "bchw,bchw->bhw", "ij,nj->ni", "bhid,bhjd->bhij", "bchw,oc->bohw", "ni,nj->ij",
    "ni,ij,nj->n", "bi,bj->bij", "abc,cd,be->aed",
)  # fmt: skip


def _matmul(d: Draw) -> Case:
    kind, dtype = d.turn(("square", "square", "layer", "batch", "points", "vector", "small")), d.turn(FLOATS)
    side, few, width = (
        round((d.elements / 2) ** 0.5),
        d.between(2, 6),
        d.between(16, min(1024, d.elements**0.5)),
    )
    m, n, depth = (d.between(side / 2, side * 1.5) for _ in range(3))
    rows = max(1, d.elements // width)
    a, b = {
        "square": ((m, depth), (depth, n)),
        "layer": ((rows, width), (width, d.between(width / 2, width))),
        "batch": (
            (batch := d.between(2, 64), m // 8 + 1, depth // 4 + 1),
            (batch, depth // 4 + 1, n // 8 + 1),
        ),
        "points": ((d.elements // few, few), (few, few)),
        "vector": ((m, depth), (depth,)),
        "small": ((d.elements // few**2, few, few),) * 2,
    }[kind]
    operands = [d.operand(a, dtype), d.operand(b, dtype)]
    if kind in ("layer", "points", "small"):
        operands = [operands[0].varying(0), operands[1].varying(*[0] * (kind == "small"))]
    return Case(operands, ts.matmul, torch.matmul, kind, lambda xp, a, b: xp.matmul(a, b), slack=4)


def _einsum(d: Draw) -> Case:
    equation, dtype = d.turn(_EQUATIONS), d.turn(FLOATS)
    terms = equation.replace("->", ",").split(",")
    sizes = {label: d.between(2, 64) for label in sorted(set("".join(terms)))}
    # One label, which every large term has, grows until the largest is of the size wanted.
    while max(math.prod(sizes[label] for label in term) for term in terms) > d.elements:
        sizes[max(sizes, key=sizes.get)] //= 2
    long = "n" if equation.startswith(("n", "ij,n")) else terms[0][0]
    sizes[long] *= d.elements // max(
        math.prod(sizes[label] for label in term) for term in terms if long in term
    )
    return Case(
        [d.operand([sizes[label] for label in term], dtype) for term in terms[:-1]],
        partial(ts.einsum, equation), partial(torch.einsum, equation), equation,
        lambda xp, *x: xp.einsum(equation, *x, optimize=True), slack=10,
    )  # fmt: skip


def _attention(joined: bool, d: Draw) -> Case:
    dtype, head, heads = d.turn(FLOATS[:4]), d.turn((32, 64, 64, 40, 80, 128, 16)), d.between(1, 12)
    tokens = d.between(2, 8) if d.size == "tiny" else d.between(30, min(2500, d.elements / 4 / head / heads))
    batch = max(1, d.elements // (4 * head * heads * tokens))
    causal = d.turn((False, False, False, True))
    keys = tokens if causal else d.pick(tokens, tokens, d.between(tokens / 3 + 1, tokens * 2))
    attend = partial(functional.scaled_dot_product_attention, is_causal=causal)
    if not joined:
        operands = [Operand((batch, heads, count, head), dtype).varying(2) for count in (tokens, keys, keys)]
        return Case(operands, partial(ts.attention, causal=causal), attend, "causal" * causal, slack=4)

    def theirs(*qkv: torch.Tensor) -> torch.Tensor:
        return (
            attend(*(x.unflatten(2, (heads, head)).transpose(1, 2) for x in qkv)).transpose(1, 2).flatten(2)
        )

    operands = [Operand((batch, count, heads * head), dtype).varying(1) for count in (tokens, keys, keys)]
    ours = partial(ts.multi_head_attention, num_heads=heads, causal=causal)
    return Case(operands, ours, theirs, f"{heads} heads{', causal' * causal}", slack=4)


def _masked_attention(d: Draw) -> Case:
    """The mask pads each sequence, or is shared by all, or is a bias for each head."""
    dtype, head, heads = d.turn(FLOATS[:4]), d.turn((32, 64, 64, 80)), d.between(1, 12)
    # With fewer keys a mask might hide them all, for which PyTorch's answer differs from kernel to kernel.
    tokens = (
        d.between(24, 30) if d.size == "tiny" else d.between(30, min(2000, d.elements / 4 / head / heads))
    )
    batch = max(1, d.elements // (4 * head * heads * tokens))
    mask = d.turn((
        Operand((batch, 1, 1, tokens), "bool").varying(3), Operand((1, 1, tokens, tokens), "bool").varying(2, 3),
        *(Operand((1, count, tokens, tokens), dtype).varying(2, 3) for count in (1, heads)),
    ))  # fmt: skip
    return Case(
        [*[Operand((batch, heads, tokens, head), dtype).varying(2)] * 3, mask],
        lambda q, k, v, mask: ts.attention(q, k, v, mask=mask),
        functional.scaled_dot_product_attention,
        slack=4,
    )


def _matrices(d: Draw, budget: float) -> tuple[int, int, str]:
    """A count and an order, with about `budget` elements or, for larger orders, as much arithmetic."""
    low, high = d.turn(((2, 4), (3, 4), (5, 12), (13, 64), (65, 300), (300, 1500)))
    order = min(d.between(low, high), max(2, round(budget**0.5)))
    return max(1, int(budget / order**2 / max(1, order / 30))), order, d.turn(("float32", "float64"))


def _system(name: str, d: Draw) -> Case:
    count, order, dtype = _matrices(d, d.elements / 3)
    operands = [d.operand((count, order, order), dtype, "dominant")]
    operands += [Operand((count, order, d.pick(1, 1, 3, order)), dtype)] * (name == "solve")
    return Case(
        [x.varying(0) for x in operands], getattr(ts.linalg, name), getattr(torch.linalg, name), "",
        lambda xp, *x: getattr(xp.linalg, name)(*x), slack=50,
    )  # fmt: skip


def _svd(d: Draw) -> Case:
    # A tenth as much, because PyTorch takes seconds.
    count, order, dtype = _matrices(d, d.elements / (30 if d.device == "cpu" else 100))
    rows = d.pick(order, order, d.between(order, order * 4))
    return Case(
        [d.operand((max(1, count * order // rows), *d.pick((rows, order), (order, rows))), dtype).varying(0)],
        partial(ts.linalg.svd, full_matrices=False), partial(torch.linalg.svd, full_matrices=False),
        compared=lambda found: found[1], slack=50,
    )  # fmt: skip


def _search(matching: bool, d: Draw) -> Case:
    dtype, width = d.turn(("float32", "float32", "float16", "uint8")), d.turn((128, 64, 256, 32, 3, 96, 384))
    counts = d.shape(2, d.elements * 8, least=9)
    operands = [Operand((count, width), dtype, d.turn(("compact",) * 4 + ("cropped",))) for count in counts]
    operands, wanted = [x.varying(0) for x in operands], d.turn((1, 2, 2, 8))

    def nearest(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.cdist(a.float(), b.float()).topk(wanted, largest=False)

    def match(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        table = torch.cdist(a.float(), b.float())
        (two, at), rows = table.topk(2, largest=False), torch.arange(len(a), device=a.device)
        keep = (two[:, 0] < 0.99 * two[:, 1]) & (table.argmin(0)[at[:, 0]] == rows)
        return torch.stack([rows, at[:, 0]], 1)[keep], two[keep, 0]

    # PyTorch's distances are inexact, so a few matches may differ.
    if matching:
        ours = partial(ts.match, ratio=0.99, mutual=True)
        return Case(
            operands, ours, match, compared=lambda found: torch.tensor(len(found[0]) + 100.0), slack=1000
        )
    return Case(
        operands,
        partial(ts.nearest, k=wanted),
        nearest,
        f"k={wanted}",
        compared=lambda found: found[0],
        slack=300,
    )


def operations() -> Iterator[Operation]:
    yield Operation("matmul", "products", 28, _matmul)
    yield Operation("einsum", "products", 20, _einsum)
    yield Operation("attention", "attention", 15, partial(_attention, False))
    yield Operation("multi_head_attention", "attention", 10, partial(_attention, True))
    yield Operation("attention with a mask", "attention", 10, _masked_attention)
    for name in ("inv", "solve", "det"):
        yield Operation(f"linalg.{name}", "linear algebra", 12, partial(_system, name))
    yield Operation("linalg.svd", "linear algebra", 18, _svd)
    yield Operation("nearest", "matching", 15, partial(_search, False))
    yield Operation("match", "matching", 15, partial(_search, True))
