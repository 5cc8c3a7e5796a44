"""The rows that the performance page and the README's chart show."""

import re
from typing import NamedTuple


class Headline(NamedTuple):
    label: str
    op: str
    pattern: str
    """A regular expression for the start of a row's name. Its first group, if any, is the size that the page shows.

    Where it matches several rows of a device, the page gives their geometric mean and their range.
    """
    devices: str = "cuda cpu webgpu"
    is_charted: bool = False

    def match(self, kind: str, op: str, row: str) -> re.Match[str] | None:
        return re.match(self.pattern, row) if op == self.op and kind in self.devices.split() else None


_NATIVE = "cuda cpu"
_MODEL = r"(?!YuNet)[\w-]+, batch \d+, "  # YuNet has no PyTorch model to be compared with

# fmt: off
HEADLINES = (
    Headline("SVD", "linalg", r"svd (100000 x 3x3), float32$", is_charted=True),
    Headline("SIFT", "sift", r"(1600x1080, best 5,000 keypoints|741x500)$", is_charted=True),
    Headline("Descriptor matching", "match", r"((?:8192|4096) x \d+ x 128) float32, half planted, mutual and ratio$",
             is_charted=True),
    Headline("Homography", "geometry", r"homography, (2,000 matches, 25% inliers)", _NATIVE),
    Headline("Relative pose", "poses", r"relative pose, (castle, in a batch)", "cuda"),
    Headline("Relative pose", "poses", r"relative pose, (castle, in turn)", "cpu"),
    Headline("Tracking", "tracking", r"track (2,000 points at 1024x682), one way", _NATIVE, True),
    Headline("ALIKED-n16", "aliked", r"ALIKED-n16, (800x600, 2,048 keypoints)", is_charted=True),
    Headline("LightGlue", "aliked", r"LightGlue, (one pair of 2,048 keypoints)", is_charted=True),
    Headline("3x3 convolution", "conv", r"3x3, (64 to 64, 1x\d+x\d+), float32, channels_last", is_charted=True),
    Headline("Matmul", "products", r"matmul (\((?:4096, 4096|2048, 2048)\)) by \(.*\), float32$", is_charted=True),
    Headline("Attention", "attention", r"(\([18], 6, 1370, 64\)), float32$", is_charted=True),
    Headline("Attention in float16", "attention", r"(\(8, 6, 1370, 64\)), float16$", "cuda"),
    Headline("3x3 max pooling", "pool", r"max pool (\(\d+, 64, 112, 112\)) k3 s2, channels first$", _NATIVE),
    Headline("Sort", "everyday", r"sort (\(10+,\))", _NATIVE),
    Headline("Gradients of a 3x3 convolution", "gradients",
             r"3x3 convolution of (\(\d+, 64, 56, 56\)), stride 1, .* ts.value_and_grad$", _NATIVE),
    Headline("ONNX models", "onnx_models", _MODEL + "float32", "cuda webgpu", True),
    Headline("ONNX models", "onnx_models", r"[\w-]+, batch 1, float32", "cpu", True),
    Headline('ONNX models with `precision("fast")`, against TF32', "onnx_models", _MODEL + "fast", "cuda"),
    Headline("ONNX models in float16", "onnx_models", _MODEL + "float16", "cuda"),
    Headline("Matmul of awkward data", "corners", r"matmul, (?!normal).*\(3072, 3072\)$", "cuda"),
    Headline("New sizes: add", "sizes", r"add (\(n, 3\)), through PyTorch", _NATIVE),
    Headline("New sizes: large matmul", "corners", r"matmul, normal entries, a new size", "cuda"),
    Headline("New sizes: matching", "sizes", r"match (n x m x 128).* through PyTorch", _NATIVE),
    Headline("New sizes: attention", "sizes", r"attention (.* keys), through PyTorch", _NATIVE),
    Headline("New sizes: SIFT", "sizes", r"SIFT of (about 850x600), through PyTorch", _NATIVE),
    Headline("New sizes: ALIKED-n16", "aliked", r"ALIKED-n16, a new size", _NATIVE),
    Headline("New sizes: LightGlue", "aliked", r"LightGlue, a new pair", _NATIVE),
    Headline("New sizes: DETR from ONNX", "onnx_models", r"DETR, a new size", "cuda"),
    Headline("First result of ResNet-50, with an empty cache", "first_calls", r"ResNet-50's first result, ", "cuda"),
    Headline("`tensight match` with an empty cache", "startup", r"`tensight match`, (two \w+ photos), empty", "cpu"),
    Headline("`tensight match` with a warm cache", "startup", r"`tensight match`, (two \w+ photos), warm", "cpu"),
    Headline("`tensight collect`", "collect", r"`tensight collect`, (the fountain's 11 photos)", "cpu"),
    Headline("`collect`: photos a second", "collect", r"(12-megapixel JPEGs)", "cuda"),
    Headline("`collect`: pairs a second", "collect", r"44 photos of (8,192 keypoints)", "cuda"),
    Headline("`collect`: pairs a second with LightGlue", "aliked", r"LightGlue in collect", "cuda"),
    Headline("A tiny call and its wait", "arrays", r"add (\(64,\))$", "webgpu"),
    Headline("Correct matches a pair", "quality", r"correct matches a pair", "cpu"),
    Headline("Share of matches that are correct", "quality", r"precision, pooled", "cpu"),
    Headline("Hard pairs solved by ALIKED and LightGlue", "aliked", r"hard pairs solved, (of 14)", "cpu"),
)
# fmt: on


def is_headline(kind: str, op: str, row: str) -> bool:
    return any(headline.match(kind, op, row) for headline in HEADLINES)
