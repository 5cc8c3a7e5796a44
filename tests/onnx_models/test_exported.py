"""Exported models agree with ONNX Runtime, at two sizes.

The set that is measured takes minutes to export and compile, so it runs only if TENSIGHT_TEST_MODELS is set. Small
models with the same parts always do.
"""

import os

import numpy as np
import pytest

import tensight as ts

runtime = pytest.importorskip("onnxruntime")
SET = "ResNet-50 MobileNetV3 EfficientNet-B0 ConvNeXt-T DINOv2-small DETR SegFormer-B0 Depth-Anything-small U-Net"
on_request = pytest.mark.skipif(
    "TENSIGHT_TEST_MODELS" not in os.environ, reason="TENSIGHT_TEST_MODELS is not set"
)


@pytest.fixture(scope="module")
def model_set():
    pytest.importorskip("torch")
    return pytest.importorskip("benchmarks.ops.model_set")


def check(path, device, sizes, scale=1):
    model, session = ts.onnx.load(path, device=device), runtime.InferenceSession(path)
    for size in sizes:
        feed = {
            model.get_inputs()[0].name: scale * np.random.default_rng(0).random((1, 3, *size), np.float32)
        }
        for found, expected in zip(model.run(None, feed), session.run(None, feed), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            # ONNX Runtime's sigmoid has an absolute error of 1e-7, which shows in an output of only tiny scores.
            floor = 1e-7 * expected.size**0.5 * (0 <= expected.min() <= expected.max() <= 1)
            assert np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected) + floor


@on_request
@pytest.mark.parametrize("name", SET.split())
def test_a_model_of_the_set(torch, model_set, device, name, tmp_path):
    sizes = (
        [(112, 140), (84, 98)] if name in ("DINOv2-small", "Depth-Anything-small") else [(96, 128), (64, 96)]
    )
    check(
        model_set.export(model_set.build(name, published=True), tmp_path / "model.onnx", sizes[0]),
        device,
        sizes,
    )


@on_request
def test_yunet(device, shared_data):
    check(shared_data.parent / "models" / "yunet.onnx", device, [(96, 128), (128, 96)], 255)


@pytest.mark.slow_in_software
def test_a_small_segformer_from_the_older_exporter(torch, model_set, device, tmp_path):
    hf = model_set.hf
    config = hf.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[16, 16], patch_sizes=[3, 3],
        strides=[2, 2], num_attention_heads=[2, 2], mlp_ratios=[1, 1], decoder_hidden_size=16, num_labels=16,
        initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(0)
    model = model_set.calibrated(model_set.Outputs(hf.SegformerForSemanticSegmentation(config), "logits"))
    check(model_set.export(model, tmp_path / "model.onnx", (32, 40), opset=14), device, [(32, 40), (36, 44)])


@pytest.mark.slow_in_software
def test_a_small_u_net_from_the_newer_exporter(torch, model_set, device, tmp_path):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    model = model_set.calibrated(model_set.UNet((4, 8)))
    path = model_set.export(model, tmp_path / "model.onnx", (8, 12), dynamo=True, opset=18)
    assert (tmp_path / "model.onnx.data").exists()
    check(path, device, [(8, 12), (10, 14)])
