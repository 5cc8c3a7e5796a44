"""Draw a box around each face in a photo: `python examples/onnx_faces.py yunet.onnx PHOTO OUTPUT.png`.

The model is YuNet (Wu et al. 2023) with a dynamic size, from github.com/ShiqiYu/libfacedetection.train.
"""

import argparse

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import tensight as ts

STRIDES = (8, 16, 32)


def faces(model: ts.onnx.Model, photo: Image.Image, least_score: float = 0.7) -> np.ndarray:
    """Rows of (x1, y1, x2, y2), the surest first."""
    blue_first = np.asarray(photo, np.float32)[..., ::-1]
    padded = np.pad(blue_first, [(0, -photo.height % 32), (0, -photo.width % 32), (0, 0)])
    names = [output.name for output in model.get_outputs()]
    found = dict(zip(names, model(padded.transpose(2, 0, 1)[None]), strict=True))
    boxes, scores = [], []
    for stride in STRIDES:  # each cell of a grid proposes a box, relative to itself
        label, presence, box = (found[f"{kind}_{stride}"][0] for kind in ("cls", "obj", "bbox"))
        rows, columns = np.divmod(np.arange(len(box)), padded.shape[1] // stride)
        centres, halves = np.stack([columns, rows], 1) + box[:, :2], np.exp(box[:, 2:]) / 2
        boxes.append(np.hstack([centres - halves, centres + halves]) * stride)
        scores.append(np.sqrt(label * presence)[:, 0])
    likely = np.concatenate(scores) > least_score
    candidates = np.concatenate(boxes)[likely]
    return candidates[ts.nms(candidates, np.concatenate(scores)[likely], 0.3)]


def draw(model: str, photo: str, output: str, device: str = "auto") -> np.ndarray:
    with Image.open(photo) as opened:
        picture = ImageOps.exif_transpose(opened).convert("RGB")
    boxes = faces(ts.onnx.load(model, device=device), picture)
    for box in boxes:
        ImageDraw.Draw(picture).rectangle(box.tolist(), outline="lime", width=3)
    picture.save(output)
    return boxes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "photo", "output"):
        parser.add_argument(name)
    print(f"faces: {len(draw(**vars(parser.parse_args())))}")
