"""Past a WebGPU limit an operation is right, or is refused by the limit's name. A lost device raises."""

from functools import cache

import numpy as np
import pytest
from PIL import Image

import tensight as ts
from support.devices import required
from support.periodic import CASES

BINDING = "max-storage-buffer-binding-size"
REFUSED = {
    "cumsum-rows", "cumsum-columns", "take-rows", "take-columns", "top_k", "attention-one-head",
    "max_pool-one-plane", "avg_pool-one-image", "resize-one-plane", "nearest", "nearest-cosine",
}  # fmt: skip
"""The cases that docs/devices.md says may be refused."""
QUICK = {
    "add",
    "transpose",
    "sum-rows",
    "take-rows",
    "softmax",
    "matmul-half",
    "max_pool",
    "conv-one-plane",
    "det",
}


def opened(limits):
    real = required("webgpu")
    return type(real)(real.index, real.adapter, limits)


@cache
def with_binding(size):
    from tensight.backends.webgpu.device import GUARANTEED_LIMITS

    return opened(GUARANTEED_LIMITS | {BINDING: size, "max-buffer-size": max(256 << 20, 8 * size)})


def check_past_a_binding(device, case):
    periods = case.periods_past(device.binding_limit // np.dtype(case.dtype).itemsize)
    x = ts.asarray(np.tile(case.period(), (periods, *[1] * len(case.item))), device=device)
    try:
        found = case.run(x)
    except ValueError as error:
        if case.name not in REFUSED or BINDING not in str(error):
            raise
    else:
        case.check([np.asarray(out) for out in found], periods)


@pytest.mark.sweep(keep=lambda case: case.name in QUICK)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_past_a_small_binding(case):
    check_past_a_binding(with_binding(1 << 19), case)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_past_the_guaranteed_binding(webgpu_hardware, case):
    check_past_a_binding(with_binding(128 << 20), case)


def test_unique_sorts_labels_whose_counts_would_pass_a_binding():
    labels = np.random.default_rng(0).integers(0, 70_000, 72_000, "i4")
    found = ts.unique(ts.asarray(labels, device=with_binding(400_000)))
    np.testing.assert_array_equal(found, np.unique(labels))


def test_past_the_adapter_s_own_limits(webgpu_hardware):
    device = webgpu_hardware
    with pytest.raises(MemoryError, match="max-buffer-size"):
        ts.zeros(device.buffer_limit + 1, "i1", device=device)
    size = device.binding_limit + (2 << 20)
    if size > device.buffer_limit:
        pytest.skip("this adapter can bind any buffer whole")
    count = size // 2
    x = ts.ones(count, "i2", device=device)
    x[-2] = 5
    assert ((x + x)[-3:].tolist(), x.max().item(), x.argmax().item()) == ([2, 10, 2], 5, count - 2)
    with pytest.raises(ValueError, match=BINDING):
        ts.take(x, [0, count - 2])


def test_past_32_bit_indices(minimal_webgpu):
    long = ts.broadcast_to(ts.ones(1, "f4", device=minimal_webgpu), (2**31 + 1,))
    with pytest.raises(ValueError, match=r"2\*\*31"):
        long.sum()


@pytest.mark.exhaustive
def test_a_24_megapixel_photo_under_the_guaranteed_limits(webgpu_hardware, minimal_webgpu):
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (400, 600), np.uint8))
    scene = np.asarray(texture.resize((6064, 4032), Image.BICUBIC).convert("RGB"))
    photos = scene[:4000, :6000], scene[32:, 64:]
    first, second = (ts.vision.extract(photo, device=minimal_webgpu) for photo in photos)
    pairs = np.asarray(ts.match(first.descriptors, second.descriptors, ratio=0.8, mutual=True).indices)
    points = np.asarray(first.keypoints)[pairs[:, 0]]
    right = np.abs(points - np.asarray(second.keypoints)[pairs[:, 1]] - (64, 32)).max(1) < 1
    assert right.mean() > 0.95
    counts, *_ = np.histogram2d(*points[right].T, bins=3, range=[(0, 6000), (0, 4000)])
    assert counts.min() > 5000
    assert len(first.scores) == pytest.approx(
        len(ts.vision.extract(photos[0], device="cpu").scores), rel=0.02
    )


AFTER_A_LOSS = {
    "read": np.asarray,
    "replay": lambda x: [x + x for _ in range(20)],
    "compile": ts.sin,
    "upload": lambda x: ts.asarray(np.ones(77_777, "f4"), device=x.device),
    "synchronize": lambda x: x.device.synchronize(),
}


@pytest.mark.parametrize("unfinished", [False, True])
@pytest.mark.parametrize("action", AFTER_A_LOSS)
def test_a_lost_device_raises(action, unfinished):
    device = opened(None)
    x = ts.asarray(np.ones(1000, "f4"), device=device)
    assert np.asarray(x + x)[-1] == 2
    x = x + x
    if not unfinished:
        device._queue.submit()
    device._gpu.destroy()
    for attempt in AFTER_A_LOSS[action], np.asarray:
        with pytest.raises(ts.DeviceError, match="webgpu:0 was lost"):
            attempt(x)
    assert ts.ones(3, "f4", device="webgpu").sum().item() == 3
