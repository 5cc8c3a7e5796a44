"""A long, seeded stream of calls whose shapes hardly recur, and what memory is held along the way."""

import gc
import os
import random
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tensight as ts
from tensight.backends import get_device
from tensight.graph import dispatch

WIDTH = 16
_ROWS = 2000
_fused = ts.fuse(lambda a, b: a * b + 1)
_compiled = ts.compile(lambda a, b: ts.softmax(ts.layer_norm(a + b) @ b[:WIDTH]).sum(0) * 2)
_dynamic = ts.compile(lambda a, b: ts.softmax(a @ b.T).max(1), dynamic=True)
_gradient = ts.grad(lambda a, b: (ts.tanh(a @ b) ** 2).sum(), 1)

CALLS = [
    lambda a, b: ts.add(a, b[:1]),
    lambda a, b: ts.multiply(a, float(len(b))),
    lambda a, b: _fused(a, b[:1]),
    lambda a, b: _compiled(a, a),
    lambda a, b: ts.ascontiguousarray(a.T),
    lambda a, b: ts.sum(a, 0),
    lambda a, b: ts.argmax(a, 1),
    lambda a, b: ts.cumsum(a, 0),
    lambda a, b: ts.take(a, [0, len(a) - 1], 0),
    lambda a, b: ts.concatenate([a, b]),
    lambda a, b: ts.top_k(a, 2),
    lambda a, b: ts.softmax(a),
    lambda a, b: ts.matmul(a, b[:WIDTH]),
    lambda a, b: ts.einsum("ij,kj->ik", a, b[:40]),
    lambda a, b: ts.attention(a[None], b[None, :64], b[None, :64]),
    lambda a, b: ts.max_pool2d(a[None], 3, 2, 1),
    lambda a, b: ts.conv2d(a[None, None], b[None, None, :3, :3], padding=1),
    lambda a, b: ts.resize(a[None], (len(b), 8)),
    lambda a, b: ts.linalg.inv_ex(a.reshape(-1, 4, 4)),
    lambda a, b: ts.nearest(a, b[:200]),
    lambda a, b: ts.match(a[:200], b, mutual=True),
    lambda a, b: _dynamic(a, b[:100]),
    lambda a, b: _gradient(a, b[:WIDTH]),
    lambda a, b: ts.argsort(a, 0),
    lambda a, b: ts.bincount(ts.argmax(a, 1), a[:, 0]),
    lambda a, b: ts.nonzero(ts.greater(a, 1)),
]


def _operands(device):
    """The same values as each kind of array that the device takes."""
    host = np.random.default_rng(0).standard_normal((_ROWS, WIDTH), np.float32)
    kinds = [ts.asarray(host, device=device), host]
    if find_spec("torch"):
        import torch

        kinds.append(torch.from_numpy(host))
        if device.kind == "cuda" and torch.cuda.is_available():
            kinds.append(kinds[-1].cuda())
    if device.kind == "cuda":
        import cupy

        kinds.append(cupy.asarray(host))
    return kinds


def _held(device):
    ts.synchronize()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    held = {"host bytes": pages * os.sysconf("SC_PAGE_SIZE"), "Python blocks": sys.getallocatedblocks()}
    if device.kind == "cuda":
        import cupy

        held["device bytes"] = cupy.get_default_memory_pool().total_bytes()
        if torch := sys.modules.get("torch"):
            held["device bytes"] += torch.cuda.memory_reserved()
    else:
        held["device bytes"] = sum(block.size for block in device._pool._owned.values())
    return held | {"kernels": len(device._compiled)}


def run(name, count):
    """What is held after each quarter of the calls."""
    device, rng, made, readings = get_device(name), random.Random(0), 0, []
    kinds = _operands(device)
    # A host array's trip to a GPU and back takes ten times as long as another call.
    weights = [1 if str(x.device) == "cpu" else 16 for x in kinds]
    # They also have plans of their own, which would otherwise still be piling up at the end.
    on_host = [(call, kinds[1], 1) for call in CALLS for _ in range(dispatch.PLANS_KEPT)]
    while made < count:
        # Repeats are what turn a call into a graph.
        drawn = rng.choice(CALLS), *rng.choices(kinds, weights), rng.choice([1, 1, 5, 40])
        call, x, repeats = on_host.pop() if on_host else drawn
        a, b = (x[: rng.randrange(256, _ROWS)] for _ in range(2))
        with ts.on(device) if str(x.device) == "cpu" != name else nullcontext():
            for _ in range(repeats):
                call(a, b)
        made += repeats
        if made >= count * (len(readings) + 1) // 4:
            readings.append(_held(device))
    return readings
