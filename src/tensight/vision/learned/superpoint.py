"""SuperPoint (DeTone et al. 2018), from weights under the names that `transformers` gives them."""

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.nn import Conv2d, MaxPool2d, ReLU, Sequential
from tensight.nn.weights import Weights
from tensight.vision.keypoints import Features, no_features
from tensight.vision.learned.pipeline import LearnedExtractor
from tensight.vision.learned.sample import Placement, sample_map
from tensight.vision.learned.select import Selection
from tensight.vision.planes import as_planes

_SELECTION = Selection(radius=4, threshold=0.005, border_before=4, border_after=4)
_CELL = 8
_CLASSES = _CELL * _CELL + 1  # a cell's pixels, and "no keypoint"


@k.kernel(block=(32, 2))
def _spread(out: k.Ref, logits: k.Ref, width: k.Value, plane: k.Value) -> None:
    """A softmax over each cell's classes, laid out as the cell's pixels."""
    x, y = k.position()
    cell = y * width + x
    peak, total = k.var(logits[cell]), k.var(0.0)
    for number in k.loop(1, _CLASSES):
        peak.set(k.maximum(peak, logits[number * plane + cell]))
    for number in k.loop(0, _CLASSES):
        total.set(total + k.exp(logits[number * plane + cell] - peak))
    for row in k.loop(0, _CELL):
        scores = [k.exp(logits[(row * _CELL + n) * plane + cell] - peak) / total for n in range(_CELL)]
        out.store_wide(((y * _CELL + row) * width + x) * _CELL, scores)


@primitive
def pixel_scores(logits: Array) -> Array:
    _, height, width = logits.shape
    scores = empty((height * _CELL, width * _CELL), k.f32, logits.device)
    launch(_spread, (width, height), scores, logits, width, width * height)
    return scores


def _convolution(
    weights: Weights, name: str, inputs: int, size: int, outputs: int | None = None
) -> tuple[Conv2d, int]:
    filters = weights.tensor(f"{name}.weight", (outputs, inputs, size, size))
    return Conv2d(filters, weights.tensor(f"{name}.bias", (len(filters),)), padding=size // 2), len(filters)


def _decoder(weights: Weights, name: str, inputs: int, outputs: int | None) -> tuple[Sequential, int]:
    first, hidden = _convolution(weights, f"{name}_a", inputs, 3)
    second, outputs = _convolution(weights, f"{name}_b", hidden, 1, outputs)
    return Sequential(first, ReLU(), second), outputs


class SuperPoint(LearnedExtractor):
    def __init__(self, weights: Weights) -> None:
        super().__init__(_SELECTION)
        layers: list[Conv2d | ReLU | MaxPool2d] = []
        channels = 1
        for block in range(4):
            for half in "ab":
                layer, channels = _convolution(
                    weights, f"encoder.conv_blocks.{block}.conv_{half}", channels, 3
                )
                layers += [layer, ReLU()]
            layers.append(MaxPool2d(2))
        self._encoder = Sequential(*layers[:-1])
        self._to_logits, _ = _decoder(weights, "keypoint_decoder.conv_score", channels, _CLASSES)
        self._to_descriptors, self._width = _decoder(
            weights, "descriptor_decoder.conv_descriptor", channels, None
        )

    def features(self, image: Array, mask: Array | None, wanted: int | None) -> Features:
        if min(image.shape[:2]) < _CELL:
            return no_features(self._width, image.device)
        return super().features(image, mask, wanted)

    def maps(self, image: Array) -> tuple[Array, tuple[Array, ...]]:
        encoded = self._encoder(as_planes(image, 1))
        return pixel_scores(contiguous(self._to_logits(encoded))), (self._to_descriptors(encoded),)

    def describe(self, maps: tuple[Array, ...], points: Array, size: tuple[int, ...]) -> Array:
        # The authors' mapping, which the weights were tuned with. It is close to the cells' centres.
        y_scale, x_scale = ((pixels / _CELL - 1) / (pixels - 4.5) for pixels in size)
        return sample_map(maps[0], points, Placement(x_scale, -3.5 * x_scale, y_scale, -3.5 * y_scale))
