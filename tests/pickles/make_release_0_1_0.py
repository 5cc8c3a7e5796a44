"""Writes release_0_1_0.pickle. Run it with release 0.1.0 of tensight on PYTHONPATH, never a later one.

The file holds only NumPy arrays and built-in types, with each of tensight's objects pickled again inside it.
"""

import inspect
import pickle
from pathlib import Path, PurePosixPath

import numpy as np

import tensight as ts
from tensight import nn

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.random(shape, np.float32)


def on_cpu(*shape):
    return ts.asarray(noise(*shape), device="cpu")


def results():
    a, b, matrices, points = on_cpu(6, 4), on_cpu(7, 4), on_cpu(2, 3, 3), noise(20, 2) * 100
    features = ts.vision.extract(noise(12, 12), lambda image: (image[0], image), device="cpu")
    batch = ts.asarray(points[None], device="cpu")
    skipped = [ts.collection.Skipped("notes.txt", "not an image")]
    with ts.on("cpu"):
        return [
            ts.match(a, b),
            ts.match_padded(a, b),
            ts.nearest(a, b, 2),
            ts.top_k(a, 2),
            ts.linalg.svd(matrices),
            ts.linalg.svd_ex(matrices),
            ts.linalg.inv_ex(matrices),
            nn.ViTOutput(noise(4), noise(2, 2, 4), None),
            ts.vision.find_homography(points, points + 5),
            ts.vision.find_geometry_padded(batch, batch + 5, geometry="homography"),
            features,
            ts.vision.match_features(features, features, geometry=None),
            skipped[0],
            # A path that loads on every system.
            ts.collection.Summary(
                PurePosixPath("out/database.db"), "cpu", 3, 90, 3, 1, 3, 3, skipped, ["c.jpg"], [], {"match": 0.5}
            ),
        ]  # fmt: skip


def network():
    features = nn.Sequential(
        nn.Conv2d(noise(4, 3, 3, 3) - 0.5, noise(4), padding=1),
        nn.BatchNorm2d(noise(4), noise(4) + 0.5, noise(4), noise(4)),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(noise(6, 2, 3, 3) - 0.5, stride=2, padding="same", dilation=2, groups=2),
        nn.SiLU(),
        nn.AvgPool2d(2, padding=1),
        nn.GlobalAvgPool(),
    )
    dense = [nn.Dense(noise(5, 6) - 0.5, noise(5)), nn.GELU(), nn.Dense(noise(3, 5) * 4 - 2), nn.Tanh()]
    return nn.Sequential(features, nn.Flatten(), *dense, ts.negative, nn.Sigmoid(), nn.Softmax())


def plain(value):
    if isinstance(value, ts.Array):
        return np.array(value)
    return [plain(each) for each in value] if isinstance(value, tuple | list) else value


def main():
    array, model, images = on_cpu(2, 3), network(), noise(2, 3, 10, 10)
    output = model(images)  # first, so that the layers are pickled after use
    functions = {
        f"{prefix}{name}": getattr(module, name)
        for prefix, module in {"": ts, "linalg.": ts.linalg, "nn.": nn, "vision.": ts.vision}.items()
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    contents = {
        "array": (pickle.dumps(array), plain(array)),
        "results": {type(result).__name__: (pickle.dumps(result), plain(result)) for result in results()},
        "network": (pickle.dumps(model), images, output),
        "functions": pickle.dumps(functions),
    }
    Path(__file__).with_name("release_0_1_0.pickle").write_bytes(pickle.dumps(contents))


if __name__ == "__main__":
    main()
