"""ResNet-18 as plain functions of NumPy weights. Run it as `python examples/resnet.py PHOTO`.

`ts.compile` folds each batch norm into its convolution, and fuses the ReLUs and residuals that follow.
"""

import argparse
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

import tensight as ts


def resnet18(source: str = "timm/resnet18.a1_in1k") -> Callable:
    """A function from images of shape (batch, 3, height, width) to logits."""
    weights = ts.nn.load_weights(source)

    def relu(x):
        return ts.maximum(x, 0)

    def conv(x, name, stride=1):
        weight = weights[f"{name}.weight"]
        return ts.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)

    def batch_norm(x, name):
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, gain, bias = (weights[f"{name}.{part}"][:, None, None] for part in parts)
        return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias

    def block(x, name, stride):
        y = relu(batch_norm(conv(x, f"{name}.conv1", stride), f"{name}.bn1"))
        y = batch_norm(conv(y, f"{name}.conv2"), f"{name}.bn2")
        if stride == 2:
            x = batch_norm(conv(x, f"{name}.downsample.0", stride), f"{name}.downsample.1")
        return relu(x + y)

    @ts.compile
    def network(images):
        x = relu(batch_norm(conv(images, "conv1", stride=2), "bn1"))
        x = ts.max_pool2d(x, 3, stride=2, padding=1)
        for stage in (1, 2, 3, 4):
            x = block(x, f"layer{stage}.0", stride=1 if stage == 1 else 2)
            x = block(x, f"layer{stage}.1", stride=1)
        return x.mean(axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]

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
