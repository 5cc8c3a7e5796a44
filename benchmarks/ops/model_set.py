"""The models that `ts.onnx` is measured on, in PyTorch, and their export to ONNX."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn


class Outputs(nn.Module):
    """A model of `transformers` as a function from images to some of its outputs."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.model(images)
        return tuple(found[name] for name in self.names)


def _normed(
    inputs: int, outputs: int, size: int, activation: Any, stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class _InvertedResidual(nn.Module):
    """The block of MobileNetV3 and EfficientNet. `gate` has the width and the two activations of its excitation."""

    def __init__(
        self, inputs: int, inner: int, outputs: int, size: int, stride: int, activation: Any, gate: Any
    ) -> None:
        super().__init__()
        expansion = [_normed(inputs, inner, 1, activation)] * (inner != inputs)
        self.spatial = nn.Sequential(*expansion, _normed(inner, inner, size, activation, stride, inner))
        self.gate = gate and nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(inner, gate[0], 1),
            gate[1](),
            nn.Conv2d(gate[0], inner, 1),
            gate[2](),
        )
        self.projection = _normed(inner, outputs, 1, nn.Identity)
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.spatial(x)
        y = self.projection(y * self.gate(y) if self.gate else y)
        return y + x if self.is_residual else y


def _mobilenet_v3() -> nn.Module:
    """The large one. A row is a block's inner width, outputs, filter size, stride and excitation's width."""
    rows = [
        (16, 16, 3, 1, 0), (64, 24, 3, 2, 0), (72, 24, 3, 1, 0), (72, 40, 5, 2, 24), (120, 40, 5, 1, 32),
        (120, 40, 5, 1, 32), (240, 80, 3, 2, 0), (200, 80, 3, 1, 0), (184, 80, 3, 1, 0), (184, 80, 3, 1, 0),
        (480, 112, 3, 1, 120), (672, 112, 3, 1, 168), (672, 160, 5, 2, 168), (960, 160, 5, 1, 240),
        (960, 160, 5, 1, 240),
    ]  # fmt: skip
    layers, channels = [_normed(3, 16, 3, nn.Hardswish, 2)], 16
    for number, (inner, outputs, size, stride, squeezed) in enumerate(rows):
        activation, gate = (
            nn.ReLU if number < 6 else nn.Hardswish,
            squeezed and (squeezed, nn.ReLU, nn.Hardsigmoid),
        )
        layers.append(_InvertedResidual(channels, inner, outputs, size, stride, activation, gate))
        channels = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, _normed(160, 960, 1, nn.Hardswish), *head)


def _efficientnet_b0() -> nn.Module:
    """A row is a stage's expansion, outputs, filter size, stride and blocks."""
    rows = [
        (1, 16, 3, 1, 1), (6, 24, 3, 2, 2), (6, 40, 5, 2, 2), (6, 80, 3, 2, 3), (6, 112, 5, 1, 3), (6, 192, 5, 2, 4),
        (6, 320, 3, 1, 1),
    ]  # fmt: skip
    layers, channels = [_normed(3, 32, 3, nn.SiLU, 2)], 32
    for expansion, outputs, size, stride, blocks in rows:
        for step in (stride, *[1] * (blocks - 1)):
            gate = channels // 4, nn.SiLU, nn.Sigmoid
            layers.append(
                _InvertedResidual(channels, channels * expansion, outputs, size, step, nn.SiLU, gate)
            )
            channels = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, _normed(320, 1280, 1, nn.SiLU), *head)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_normed(inputs, outputs, 3, nn.ReLU), _normed(outputs, outputs, 3, nn.ReLU))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for block in self.down:
            skipped.append(block(nn.functional.max_pool2d(skipped[-1], 2) if skipped else x))
        x = skipped.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), enlarge(x)], 1))
        return self.head(x)


def _resnet(published: bool) -> nn.Module:
    kind = hf.ResNetForImageClassification
    return Outputs(
        kind.from_pretrained("microsoft/resnet-50") if published else kind(hf.ResNetConfig(num_labels=1000)),
        "logits",
    )


_DINO = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}


def _dinov2(published: bool) -> nn.Module:
    kind = hf.Dinov2Model
    model = kind.from_pretrained("facebook/dinov2-small") if published else kind(hf.Dinov2Config(**_DINO))
    return Outputs(model, "last_hidden_state")


def _detr(published: bool) -> nn.Module:
    """Its checkpoint names the backbone's weights as timm does, which is not needed otherwise."""
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    if not published:
        return Outputs(hf.DetrForObjectDetection(config), "logits", "pred_boxes")
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    renamings = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
        r"layer(\d)\.(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}",
        r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
        r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    for pattern, new in renamings.items():
        weights = {re.sub(pattern, new, name): value for name, value in weights.items()}
    model, report = hf.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return Outputs(model, "logits", "pred_boxes")


def _depth_anything() -> nn.Module:
    backbone = hf.Dinov2Config(**_DINO, out_indices=[9, 10, 11, 12], reshape_hidden_states=False)
    model = hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig(backbone_config=backbone))
    for layer in model.modules():  # with the library's own tiny weights, the last ReLU leaves only zeros
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    model.head.conv3.weight.data.abs_()
    return Outputs(model, "predicted_depth")


def _convnext() -> nn.Module:
    config = hf.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return Outputs(hf.ConvNextForImageClassification(config), "logits")


def _segformer() -> nn.Module:
    return Outputs(hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150)), "logits")


class Entry(NamedTuple):
    build: Callable[..., nn.Module]
    size: tuple[int, int]
    """The height and width that it is timed at."""
    is_published: bool = False


MODELS = {
    "ResNet-50": Entry(_resnet, (224, 224), True),
    "MobileNetV3": Entry(_mobilenet_v3, (224, 224)),
    "EfficientNet-B0": Entry(_efficientnet_b0, (224, 224)),
    "ConvNeXt-T": Entry(_convnext, (224, 224)),
    "DINOv2-small": Entry(_dinov2, (224, 224), True),
    "DETR": Entry(_detr, (480, 640), True),
    "SegFormer-B0": Entry(_segformer, (512, 512)),
    "Depth-Anything-small": Entry(_depth_anything, (364, 364)),
    "U-Net": Entry(UNet, (256, 256)),
}


def calibrated(model: nn.Module) -> nn.Module:
    """Give the batch norms of a seeded model real statistics, without which its activations vanish or explode."""
    model.eval()
    if norms := [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = None
        with torch.no_grad():
            model(torch.randn(4, 3, 96, 96))
    return model.eval()


def build(name: str, published: bool = False) -> nn.Module:
    """With the hub's weights if `published` and it has them, and otherwise with seeded ones."""
    torch.manual_seed(0)
    entry = MODELS[name]
    model = entry.build(published) if entry.is_published else entry.build()
    return (model.eval() if published and entry.is_published else calibrated(model)).requires_grad_(False)


def export(
    model: nn.Module, path: Path, size: tuple[int, int], *, dynamo: bool = False, opset: int = 17
) -> Path:
    """With a dynamic batch, height and width. `dynamo` chooses the newer of PyTorch's two exporters."""
    free = torch.export.Dim.AUTO
    axes: dict[str, Any] = (
        {"dynamic_shapes": [{0: free, 2: free, 3: free}], "verbose": False}
        if dynamo
        else {"dynamic_axes": {"images": {0: "batch", 2: "height", 3: "width"}}}
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        images = torch.randn(1 + dynamo, 3, *size)
        torch.onnx.export(
            model, (images,), path, input_names=["images"], opset_version=opset, dynamo=dynamo, **axes
        )
    return path
