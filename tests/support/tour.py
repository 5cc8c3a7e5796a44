"""Small calls at odd sizes that between them launch every family of kernel."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file
from skimage import data

import tensight as ts
from support.albums import album
from support.periodic import CASES, draw
from tensight.ops.linalg.kernels import cpu_blocked_lu, cuda_cusolver, gpu_blocked_lu
from tensight.ops.neighbors.lower import SetPairs
from tensight.ops.neighbors.match import match_sets


def on(device, *shape, dtype="f4"):
    return ts.asarray(draw(shape, dtype), device=device)


def _case(case):
    return lambda device: case.run(ts.asarray(np.concatenate([case.period()] * 3)[1:], device=device))


def arrays(device):
    x = on(device, 70_001)
    (
        x.sum(),
        ts.cumsum(x),
        ts.softmax(x),
        ts.log_softmax(x),
        ts.top_k(x, 70),
        x[x > 0],
        ts.sin(x),
        ts.arange(9, device=device),
    )


def sorting(device):
    x = on(device, 70_001)
    (
        ts.sort(x),
        ts.argsort(x[:603].reshape(3, -1)),
        ts.sort(x[:6003].reshape(-1, 3)),
        ts.searchsorted(x, x[:99]),
    )
    labels = (x * 40).astype("i4") % 37
    ts.add.at(on(device, 37), labels, x), ts.maximum.at(on(device, 37, 3), labels[:99], 1)
    x[labels] = x[::-1]


def factorisations(device):
    for shape in (5, 3, 3), (9, 13, 13):
        a = on(device, *shape)
        ts.linalg.eigh_ex(a), ts.linalg.qr(a), ts.linalg.cholesky_ex(a)
    ts.linalg.qr(on(device, 2, 1031, 5))


def products(device):
    a = on(device, 1031, 517)
    ts.matmul(a, a.T, bias=a[:, 0], activation="gelu"), a[:37, :41] @ a[:41, :43]
    a[:, :3] @ a[:3, :3], a[:, :7] @ a[:7, :7], (a[:, :9].reshape(-1, 3, 3) @ a[:, :9].reshape(-1, 3, 3))


def other_products(device):
    on(device, 301, 3, 75) @ on(device, 301, 5, 75).mT
    for dtype, m, depth, n in ("f4", 300_001, 3, 3), ("i4", 1031, 5, 517), ("i4", 301, 131, 203):
        on(device, m, depth, dtype=dtype) @ on(device, depth, n, dtype=dtype)


def attention(device):
    x = on(device, 2, 261, 24)
    ts.attention(x, x, x, mask=on(device, 261, 261) > 0), ts.attention(x[:, :1], x, x)


def convolution(device):
    x = on(device, 2, 67, 29, 31)
    ts.conv2d(x, on(device, 65, 67, 3, 3), padding=1), ts.conv2d(x, on(device, 33, 67, 5, 5), stride=2)
    layers = ts.nn.Conv2d(draw((35, 67, 3, 3), "f4"), padding=1), ts.nn.ReLU(), ts.nn.MaxPool2d(2)
    ts.nn.Sequential(*layers)(x)


def pooling(device):
    ts.avg_pool2d(on(device, 2, 9, 301), (3, 131), 1)


def linalg(device):
    for shape in (5, 7, 7), (9, 13, 13):
        a = on(device, *shape)
        ts.linalg.svd_ex(a), ts.linalg.inv_ex(a), ts.linalg.det(a), ts.linalg.solve_ex(a, a[0, :, :5])
    ts.linalg.svd_ex(on(device, 1, 261, 5), full_matrices=False), ts.linalg.svd_ex(on(device, 9, 3, 3))
    ts.linalg.solve(on(device, 5, 3, 3), on(device, 5, 3, 41))


def large_systems(device):
    """Their schedules are called by name, as the sizes that choose them take minutes under a race checker."""
    a, x, failed = on(device, 2, 67, 67), on(device, 2, 67, 3), on(device, 2) > 0
    kernels = gpu_blocked_lu if device.target.is_gpu else cpu_blocked_lu
    kernels.solve(a, on(device, 2, 67, 3), x, failed), kernels.det(a, on(device, 2))
    ts.linalg.inv_ex(a[0, :33, :33])
    if device.kind == "cuda":
        cuda_cusolver.solve(a[0, :5, :5], None, on(device, 5, 5), failed[0, ...])
    ts.linalg.inv(on(device, 33_001, 1, 1))


def matching(device):
    for metric, dtype, width in ("l2", "f4", 127), ("hamming", "i1", 61):
        a = on(device, 301, width, dtype=dtype)
        ts.match(a, a[5:], metric=metric, ratio=0.8, mutual=True)
    ts.nearest(a, a[:0])
    spans = ts.asarray(np.int32([[0, 99, 7], [99, 57, 0], [99, 200, 0], [57, 101, 3]]), device=device)
    match_sets(on(device, 301, 128, dtype="i1").astype("u1"), SetPairs(spans, 101), 0.8)


def sift(device):
    photo = data.astronaut()[60:161, 170:297]
    ts.vision.extract(photo, mask=photo[..., 0] > 20, max_keypoints=19, device=device)


def _extract(device, name, shapes):
    """With seeded weights, positive so that they can stand for variances."""
    tensors = {
        key: np.abs(draw(shape, "f4")) / np.float32(np.prod(shape[1:])) for key, shape in shapes.items()
    }
    with TemporaryDirectory() as folder:
        save_file(tensors, weights := Path(folder, "model.safetensors"))
        ts.vision.extract(
            data.astronaut()[60:135, 170:277], name, weights=weights, max_keypoints=19, device=device
        )


def superpoint(device):
    layers = {f"encoder.conv_blocks.{block}.conv_{half}": (8, 8, 3, 3) for block in range(4) for half in "ab"}
    layers["encoder.conv_blocks.0.conv_a"] = (8, 1, 3, 3)
    for name in "keypoint_decoder.conv_score", "descriptor_decoder.conv_descriptor":
        layers |= {f"{name}_a": (8, 8, 3, 3), f"{name}_b": (65, 8, 1, 1)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    _extract(device, "superpoint", shapes | {f"{name}.bias": shape[:1] for name, shape in layers.items()})


def alike(device):
    shapes = {"convhead2.weight": (33, 32, 1, 1)}
    for n in range(1, 5):
        shapes |= {f"conv{n}.weight": (8, 8, 1, 1), f"block{n}.downsample.weight": (8, 8, 1, 1)}
        shapes |= {f"block{n}.conv{half}.weight": (8, 8, 3, 3) for half in (1, 2)}
        shapes[f"block{n}.downsample.bias"] = (8,)
        for part in "running_mean", "running_var", "weight", "bias":
            shapes |= {f"block{n}.bn{half}.{part}": (8,) for half in (1, 2)}
    _extract(device, "alike", shapes | {"block1.conv1.weight": (8, 3, 3, 3)})


def collection(device):
    with TemporaryDirectory() as folder:
        ts.collect(album(Path(folder, "photos"), 3), Path(folder, "out"), max_keypoints=99, device=device)


def geometry(device):
    points = on(device, 53, 2) * 100
    ts.vision.find_homography(points, points + 5), ts.vision.find_fundamental(points, points[::-1])


def poses(device):
    world = on(device, 53, 3) + 3
    camera = ts.vision.Camera("OPENCV_FISHEYE", 99, 77, [50, 50, 49, 38, 0.01, 0, 0, 0])
    views = [camera.project(world), camera.project(world + 0.5)]
    ts.vision.find_relative_pose(*views, camera, camera, max_samples=32)
    ts.vision.triangulate(views, [np.eye(3)] * 2, [[0, 0, 0], [0.5] * 3], camera)


def tracking(device):
    photo = ts.asarray(data.astronaut()[60:137, 170:269], device=device)
    points = on(device, 19, 2) * 50 + 40
    ts.vision.track(photo, photo[::-1], points), ts.vision.find_corners(photo, 19, avoid=points)
    ts.vision.undistort(photo, ts.vision.Camera("RADIAL", 99, 77, [50, 49, 38, -0.1, 0]))


STOPS = {case.name: _case(case) for case in CASES} | {
    stop.__name__: stop
    for stop in (
        arrays,
        sorting,
        factorisations,
        products,
        other_products,
        attention,
        convolution,
        pooling,
        linalg,
        large_systems,
        matching,
        sift,
        superpoint,
        alike,
        geometry,
        poses,
        tracking,
        collection,
    )
}
