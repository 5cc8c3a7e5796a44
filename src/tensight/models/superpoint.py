"""SuperPoint's network (DeTone et al. 2018), from weights under the names that `transformers` gives them."""

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.nn import Conv2d, MaxPool2d, ReLU, Sequential
from tensight.nn.weights import Weights
from tensight.ops.shape.views import ascontiguousarray

CELL = 8
"""The side of the square of pixels that one position of the encoder's output stands for."""
_CLASSES = CELL * CELL + 1  # a cell's pixels, and "no keypoint"


@k.kernel(block=(32, 2))
def _softmax_to_pixels(out: k.Ref, logits: k.Ref, width: k.Value, cells: k.Value) -> None:
    """A thread takes the softmax over one cell's classes, and stores it as the cell's pixels."""
    x, y = k.position()
    cell = y * width + x
    peak, total = k.var(logits[cell]), k.var(0.0)
    for number in k.loop(1, _CLASSES):
        peak.set(k.maximum(peak, logits[number * cells + cell]))
    for number in k.loop(0, _CLASSES):
        total.set(total + k.exp(logits[number * cells + cell] - peak))
    for row in k.loop(0, CELL):
        scores = [k.exp(logits[(row * CELL + n) * cells + cell] - peak) / total for n in range(CELL)]
        out.store_wide(((y * CELL + row) * width + x) * CELL, scores)


@primitive
def pixel_scores(logits: Array) -> Array:
    """From contiguous logits (65, h, w) to scores (8 h, 8 w): a softmax and a pixel shuffle in one kernel."""
    _, height, width = logits.shape
    scores = empty((height * CELL, width * CELL), k.f32, logits.device)
    launch(_softmax_to_pixels, (width, height), scores, logits, width, width * height)
    return scores


def _convolution(
    weights: Weights, name: str, inputs: int, size: int, outputs: int | None = None
) -> tuple[Conv2d, int]:
    """A layer, and how many channels it gives. Without `outputs`, the weights decide."""
    filters = weights.tensor(f"{name}.weight", (outputs, inputs, size, size))
    return Conv2d(filters, weights.tensor(f"{name}.bias", (len(filters),)), padding=size // 2), len(filters)


def _decoder(weights: Weights, name: str, inputs: int, outputs: int | None) -> tuple[Sequential, int]:
    first, hidden = _convolution(weights, f"{name}_a", inputs, 3)
    second, outputs = _convolution(weights, f"{name}_b", hidden, 1, outputs)
    return Sequential(first, ReLU(), second), outputs


class SuperPoint:
    """One encoder, and a decoder each for the scores and the descriptors."""

    def __init__(self, weights: Weights) -> None:
        layers: list[Conv2d | ReLU | MaxPool2d] = []
        channels = 1
        for block in range(4):
            for half in "ab":
                name = f"encoder.conv_blocks.{block}.conv_{half}"
                layer, channels = _convolution(weights, name, channels, 3)
                layers += [layer, ReLU()]
            layers.append(MaxPool2d(2))
            if not block:
                self.stem_width = channels
        self._encoder = Sequential(*layers[:-1])
        self._to_logits, _ = _decoder(weights, "keypoint_decoder.conv_score", channels, _CLASSES)
        self._to_descriptors, self.descriptor_width = _decoder(
            weights, "descriptor_decoder.conv_descriptor", channels, None
        )

    def __call__(self, grey: Array) -> tuple[Array, Array]:
        """For a (1, H, W) image of h by w whole cells: scores (8 h, 8 w), and unnormalised descriptors (C, h, w)."""
        encoded = self._encoder(grey)
        return pixel_scores(ascontiguousarray(self._to_logits(encoded))), self._to_descriptors(encoded)
