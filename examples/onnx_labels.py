"""Name what a photo shows, with an ImageNet classifier in ONNX: `python examples/onnx_labels.py MODEL.onnx PHOTO`.

The names come from the `config.json` of the model's repository on the Hugging Face hub, or from a file like it.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import tensight as ts


def prepared(photo: np.ndarray) -> np.ndarray:
    """The middle of a photo as a batch of one, in ImageNet's units."""
    side = min(photo.shape[:2]) * 7 // 8
    top, left = ((length - side) // 2 for length in photo.shape[:2])
    middle = np.atleast_3d(photo)[top : top + side, left : left + side]
    small = ts.resize(middle, 224, mode="bicubic", antialias=True, layout="channels_last")
    pixels = (small - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    return pixels.transpose(2, 0, 1)[None]


def labels(model: str, photo: str, config: str, device: str = "auto") -> list[tuple[str, float]]:
    """The three likeliest names, each with its chance."""
    file = Path(config if Path(config).is_file() else hf_hub_download(config, "config.json"))
    names = json.loads(file.read_text("utf-8"))["id2label"]
    logits = ts.onnx.load(model, device=device)(prepared(ts.vision.read_image(photo)))
    chances, numbers = ts.top_k(ts.softmax(logits[0]), 3)
    return [
        (names[str(number)], chance)
        for number, chance in zip(numbers.tolist(), chances.tolist(), strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("--config", default="microsoft/resnet-50", help="a repository's name, or a file")
    for name, chance in labels(**vars(parser.parse_args())):
        print(f"{chance:6.1%}  {name}")
