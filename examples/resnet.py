"""ResNet-18 as a plain function. Run it as `python examples/resnet.py PHOTO`."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import tensight as ts
from tensight import nn


@ts.fuse
def add_and_relu(a: ts.Array, b: ts.Array) -> ts.Array:
    return ts.maximum(a + b, 0)


def resnet18(source: str = "timm/resnet18.a1_in1k") -> Callable[[Any], Any]:
    """A function from images of shape (batch, 3, height, width) to logits."""
    weights = nn.load_weights(source)

    def normed(conv: str, norm: str, stride: int = 1) -> nn.Sequential:
        weight = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return nn.Sequential(
            nn.Conv2d(weight, None, stride, weight.shape[-1] // 2), nn.BatchNorm2d(*statistics)
        )

    def block(name: str) -> tuple[nn.Sequential, nn.Sequential]:
        halves = f"{name}.downsample.0.weight" in weights
        first = normed(f"{name}.conv1", f"{name}.bn1", 2 if halves else 1)
        bypass = normed(f"{name}.downsample.0", f"{name}.downsample.1", 2) if halves else nn.Sequential()
        return nn.Sequential(first, nn.ReLU(), normed(f"{name}.conv2", f"{name}.bn2")), bypass

    stem = nn.Sequential(normed("conv1", "bn1", 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    blocks = [block(f"layer{stage}.{number}") for stage in (1, 2, 3, 4) for number in (0, 1)]
    head = nn.Sequential(nn.GlobalAvgPool(), nn.Dense(weights["fc.weight"], weights["fc.bias"]))

    @ts.compile
    def network(images: ts.Array) -> ts.Array:
        x = stem(images)
        for path, bypass in blocks:
            x = add_and_relu(path(x), bypass(x))
        return head(x)

    return network


def prepared(photo: Image.Image) -> np.ndarray:
    """The middle of the photo as a batch of one, in ImageNet's units."""
    square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
    pixels = (np.asarray(square) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.astype(np.float32).transpose(2, 0, 1)[None]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    with Image.open(parser.parse_args().photo) as photo, ts.on("auto"):
        chances = ts.softmax(resnet18()(prepared(photo)))[0]
    for label in np.argsort(-chances)[:3]:
        print(f"ImageNet class {label}: {chances[label]:.1%}")
