"""ResNet-50 as plain functions of NumPy weights."""

import numpy as np

import tensight as ts


def resnet50(width=64, blocks=(3, 4, 6, 3), conv2d=ts.conv2d, max_pool=None):
    """A function of images, with seeded weights. It runs on NumPy alone if given its convolution and pooling."""
    rng = np.random.default_rng(0)
    max_pool = max_pool or (lambda x: ts.max_pool2d(x, 3, 2, 1))

    def normed(inputs, outputs, size, stride=1):
        weight = rng.standard_normal((outputs, inputs, size, size), np.float32) / np.float32(
            size * inputs**0.5
        )
        mean, bias = rng.standard_normal((2, outputs, 1, 1), np.float32) / 10
        variance, gain = rng.uniform(0.5, 1.5, (2, outputs, 1, 1)).astype("f4")
        return lambda x: (
            (conv2d(x, weight, stride=stride, padding=size // 2) - mean) / np.sqrt(variance + 1e-5) * gain
            + bias
        )

    def bottleneck(inputs, inner, stride):
        first, second, third = (
            normed(inputs, inner, 1),
            normed(inner, inner, 3, stride),
            normed(inner, 4 * inner, 1),
        )
        bypass = normed(inputs, 4 * inner, 1, stride) if inputs != 4 * inner else lambda x: x
        return lambda x: np.maximum(third(np.maximum(second(np.maximum(first(x), 0)), 0)) + bypass(x), 0)

    stem, body, channels = normed(3, width, 7, 2), [], width
    for stage, count in enumerate(blocks):
        for number in range(count):
            body.append(bottleneck(channels, width << stage, 2 if stage and not number else 1))
            channels = 4 * width << stage
    weight, bias = rng.standard_normal((100, channels), np.float32) / 50, rng.standard_normal(100, np.float32)

    def network(x):
        x = max_pool(np.maximum(stem(x), 0))
        for block in body:
            x = block(x)
        return x.mean(axis=(2, 3)) @ weight.T + bias

    return network
