"""Over 200 sizes, each operation makes few traces and few variants of its kernels, and launches what exact plans do."""

import numpy as np
import pytest

import tensight as ts
from support.offline import CompileForCuda
from support.planning import KINDS, census, survey
from tensight.array import empty

nn, linalg = ts.nn, ts.linalg


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assigned(x, index, value):
    x[index] = value


NETWORK = nn.Sequential(
    nn.Conv2d(weights(32, 3, 3, 3), padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(weights(64, 32, 3, 3)),
    nn.GlobalAvgPool(), nn.Dense(weights(10, 64)),
)  # fmt: skip
DENSE = nn.Dense(weights(768, 256), weights(768))
FUSED = ts.fuse(lambda x, y: ts.maximum(x * 2 + y, 0))

# `new` makes an array of a shape; n and m are counts, such as of keypoints.
ON_COUNTS = {
    "add": lambda new, n, m: new(n, 3) + new(n, 3),
    "add a row": lambda new, n, m: new(n, 3) + new(3),
    "add a column": lambda new, n, m: new(n, m) + new(n, 1),
    "outer difference": lambda new, n, m: new(n, 1, 2) - new(m, 2),
    "new number": lambda new, n, m: new(n, 3) * (m / 7),
    "new integer": lambda new, n, m: new(n, dtype="int32") + m,
    "where": lambda new, n, m: ts.where(new(n, 1, dtype="bool"), new(n, 128), 0),
    "clip": lambda new, n, m: ts.clip(new(n, 2), 0, m),
    "astype": lambda new, n, m: ts.astype(new(n, m, dtype="uint8"), "float32"),
    "fuse": lambda new, n, m: FUSED(new(n, 4), new(n, 4)),
    "transposed copy": lambda new, n, m: ts.ascontiguousarray(new(n, m).T),
    "views": lambda new, n, m: ts.squeeze(ts.expand_dims(ts.reshape(new(n, 6), (-1, 2, 3)), 0)),
    "broadcast_to": lambda new, n, m: ts.broadcast_to(new(n, 1), (n, m)),
    "slice": lambda new, n, m: new(n, 3)[: m // 4, :2] * 2,
    "row": lambda new, n, m: new(n, 128)[m // 4] * 2,
    "gather": lambda new, n, m: new(n, 128)[new(m, dtype="int32")],
    "take": lambda new, n, m: ts.take(new(n, 2), new(m, dtype="int32"), 0),
    "assign": lambda new, n, m: assigned(new(n, 3), np.s_[:, 0], new(n)),
    "concatenate": lambda new, n, m: ts.concatenate([new(n, 128), new(m, 128)]),
    "homogeneous": lambda new, n, m: ts.concatenate([new(n, 2), ts.ones_like(new(n, 1))], 1),
    "stack": lambda new, n, m: ts.stack([new(n), new(n)], 1),
    "zeros": lambda new, n, m: ts.zeros((n, 3), "float32", device=new().device),
    "full": lambda new, n, m: ts.full(n, m, device=new().device),
    "sort": lambda new, n, m: ts.sort(new(n)),
    "nms": lambda new, n, m: ts.nms(new(n, 4), new(n), 0.5),
    "median": lambda new, n, m: ts.median(new(n, 3), 0),
    "add.at": lambda new, n, m: ts.add.at(new(m, 3), new(n, dtype="int32"), new(n, 3)),
    "std": lambda new, n, m: ts.std(new(n, 3), 0),
    "arange": lambda new, n, m: ts.arange(n, dtype="int32", device=new().device),
    "eye": lambda new, n, m: ts.eye(n, dtype="float32", device=new().device),
    "sum of rows": lambda new, n, m: ts.sum(new(n, 128), 1),
    "sum of columns": lambda new, n, m: ts.sum(new(n, 128), 0),
    "mean of points": lambda new, n, m: ts.mean(new(n, 3), 0),
    "max": lambda new, n, m: ts.max(new(n, m)),
    "argmin": lambda new, n, m: ts.argmin(new(n, m), 1),
    "any": lambda new, n, m: ts.any(new(n, dtype="bool")),
    "cumsum": lambda new, n, m: ts.cumsum(new(n)),
    "softmax": lambda new, n, m: ts.softmax(new(n, m)),
    "layer_norm": lambda new, n, m: ts.layer_norm(new(n, 384), new(384), new(384)),
    "normalize": lambda new, n, m: ts.normalize(new(n, 128)),
    "top_k": lambda new, n, m: ts.top_k(new(n), 100),
    "top_k of rows": lambda new, n, m: ts.top_k(new(n, m), 2),
    "dense": lambda new, n, m: new(n, 256) @ new(256, 768),
    "dense, float16": lambda new, n, m: new(n, 256, dtype="float16") @ new(256, 768, dtype="float16"),
    "Dense": lambda new, n, m: DENSE(new(n, 256)),
    "points": lambda new, n, m: new(n, 3) @ new(3, 3),
    "similarities": lambda new, n, m: new(n, 128) @ new(m, 128).T,
    "product of three sizes": lambda new, n, m: new(n, m) @ new(m, (n + m) // 2),
    "product of three sizes, float16": lambda new, n, m: (
        new(n, m, dtype="float16") @ new(m, (n + m) // 2, dtype="float16")
    ),
    "normal equations": lambda new, n, m: new(n, m).T @ new(n, m),
    "covariance": lambda new, n, m: new(n, 3).T @ new(n, 3),
    "small matrices": lambda new, n, m: new(n, 3, 3) @ new(n, 3, 3),
    "einsum": lambda new, n, m: ts.einsum("ni,ij,nj->n", new(n, 3), new(3, 3), new(n, 3)),
    "attention": lambda new, n, m: ts.attention(new(1, 4, n, 64), new(1, 4, m, 64), new(1, 4, m, 64)),
    "multi_head_attention": lambda new, n, m: ts.multi_head_attention(
        *(new(1, size, 256, dtype="float16") for size in (n, m, m)), num_heads=4
    ),
    "match": lambda new, n, m: ts.match(new(n, 128), new(m, 128), ratio=0.8, mutual=True),
    "nearest": lambda new, n, m: ts.nearest(new(n, 3), new(m, 3), 4),
    "hamming": lambda new, n, m: ts.match(new(n, 32, dtype="uint8"), new(m, 32, dtype="uint8"), metric="hamming"),
    "inv": lambda new, n, m: linalg.inv(new(n, 4, 4)),
    "solve": lambda new, n, m: linalg.solve(new(n, 6, 6), new(n, 6, 1)),
    "det": lambda new, n, m: linalg.det(new(n, 3, 3)),
    "svd": lambda new, n, m: linalg.svd(new(n, 3, 3)),
    "svd of points": lambda new, n, m: linalg.svd(new(n, 3), full_matrices=False),
    "svd of equations": lambda new, n, m: linalg.svd(new(n, 9), full_matrices=False),
    "find_homography": lambda new, n, m: ts.vision.find_homography(new(n, 2), new(n, 2)),
    "find_geometry_padded": lambda new, n, m: ts.vision.find_geometry_padded(new(8, n, 2), new(8, n, 2)),
}  # fmt: skip
ON_SIDES = {
    "conv2d": lambda new, h, w: ts.conv2d(new(1, 64, h, w), new(64, 64, 3, 3), padding=1),
    "conv2d, float16": lambda new, h, w: ts.conv2d(
        new(1, h, w, 64, dtype="float16"), new(64, 64, 3, 3, dtype="float16"), layout="channels_last"
    ),
    "pointwise": lambda new, h, w: ts.conv2d(new(1, 64, h, w), new(128, 64, 1, 1)),
    "stem": lambda new, h, w: ts.conv2d(new(1, 3, 4 * h + 1, w + 500), new(64, 3, 7, 7), stride=2, padding=3),
    "depthwise": lambda new, h, w: ts.conv2d(new(1, 32, h, w), new(32, 1, 3, 3), padding=1, groups=32),
    "filter": lambda new, h, w: ts.conv2d(new(h + 500, w + 700), new(5, 5), padding="same"),
    "batch": lambda new, h, w: ts.conv2d(new(h // 4, 64, 56, 56), new(64, 64, 3, 3), padding=1),
    "max_pool2d": lambda new, h, w: ts.max_pool2d(new(1, 64, h, w), 3, 2, 1),
    "peaks": lambda new, h, w: ts.max_pool2d(new(1, h + 500, w + 700), 9, 1, 4),
    "avg_pool2d": lambda new, h, w: ts.avg_pool2d(new(1, h, w, 64), 2, layout="channels_last"),
    "max_pool3d": lambda new, h, w: ts.max_pool3d(new(1, 4, 16, h, w), 2),
    "global_avg_pool": lambda new, h, w: ts.global_avg_pool(new(1, 64, h, w)),
    "resize": lambda new, h, w: ts.resize(new(1, 3, h, w), (2 * h, 2 * w)),
    "antialias": lambda new, h, w: ts.resize(new(1, 3, h + 500, w + 700), (224, 224), antialias=True),
    "grid_sample": lambda new, h, w: ts.grid_sample(new(1, 128, h, w), new(1, 1, 5 * h + w, 2)),
    "pad": lambda new, h, w: ts.pad(new(h, w, 3), ((2, 2), (2, 2), (0, 0)), "reflect"),
    "planes": lambda new, h, w: ts.ascontiguousarray(new(h, w, 3, dtype="uint8").transpose(2, 0, 1)),
    "gradient": lambda new, h, w: new(h, w)[:, 1:] - new(h, w)[:, :-1],
    "network": lambda new, h, w: NETWORK(new(1, 3, h, w)),
    "sift": lambda new, h, w: ts.vision.extract(new(h + 500, w + 700, dtype="uint8"), max_keypoints=4000),
}  # fmt: skip
CALLS = ON_COUNTS | ON_SIDES


# These have a kernel for each pair of alignments or of tap counts. A network has the guards of all its layers.
LIMITS = {
    "transposed copy": (20, 9),
    "antialias": (20, 12),
    "add.at": (20, 10),
    "network": (64, 8),
    "sift": (24, 6),
    "top_k of rows": (24, 6),
}


def sizes_for(kind, name, count):
    counts, sides = ((300, 1200), (40, 120)) if kind == "cpu" else ((1500, 4000), (100, 300))
    return np.random.default_rng(0).integers(*(counts if name in ON_COUNTS else sides), (count, 2)).tolist()


def surveyed(kind, name, count=200):
    sizes = sizes_for(kind, name, count)
    return survey(kind, lambda device, *size: CALLS[name](device.array, *size), sizes)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "kind", [*KINDS[:2], *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in KINDS[2:])]
)
def test_few_traces_and_variants(kind, name):
    made, (traces, variants) = surveyed(kind, name), LIMITS.get(name, (14, 8))
    assert made.traces <= traces, made.pins
    assert max(made.variants.values(), default=0) <= variants, made.variants
    assert made.exact_plans <= 12 or name == "network", made.pins


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_network_is_traced_once_and_a_new_size_plans_only_some_layers(kind):
    """Each level has sizes of its own, so hardly any two images take the same kernels in all the layers."""
    level = nn.Conv2d(weights(32, 32, 3, 3), padding=1), nn.ReLU(), nn.AvgPool2d(3, 2, 1)
    network = ts.compile(nn.Sequential(*level * 4), dynamic=True)
    sizes = np.random.default_rng(0).integers(100, 400, (40, 2)).tolist()
    made = survey(kind, lambda device, h, w: network(device.array(1, 32, h, w)), sizes)
    assert made.traces == 1
    assert 8 <= made.part_traces < 64, made.pins


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["svd of points", "any", "mean of points"])
def test_a_few_points_need_no_kernel_for_each_count(kind, name):
    made = survey(kind, lambda device, n: CALLS[name](device.array, n, n), [[n] for n in range(10, 60)])
    assert max(made.variants.values(), default=0) <= 4, made.variants


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "most"), [("attention", 3), ("conv2d", 12)])
def test_the_offline_cuda_compiler_is_asked_for_few_kernels(name, most):
    pytest.importorskip("triton")
    device = CompileForCuda(90)
    for size in sizes_for("cuda", name, 200):
        CALLS[name](lambda *shape: empty(shape, np.dtype("float32"), device), *size)
    assert 0 < len(device.built) <= most


def test_sizes_that_become_numbers_need_few_plans():
    with census() as made:
        for n in range(300, 400):
            assert ts.full(2, n, "float16").tolist() == [n, n]
            assert ts.unique(np.arange(n) // 200, return_counts=True)[1].tolist() == [200, n - 200]
            assert linalg.lstsq(np.ones((n, 1)), np.full(n, 2.0)).x == pytest.approx(2)
    assert made.traces + made.exact_plans < 60, made.pins
