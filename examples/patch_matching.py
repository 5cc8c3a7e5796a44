"""Match DINOv2's patches between two photos, and draw the matches.

python examples/patch_matching.py left.jpg right.jpg matches.png
"""

import argparse

import numpy as np

import tensight as ts
from tensight.nn import ViT


def describe(model, image, patches):
    """The (x, y) centre in `image` of each patch, and its token at length 1."""
    height, width = image.shape[:2]
    rows, columns = (max(1, round(patches * side / max(height, width))) for side in (height, width))
    pixels = model.preprocess(image, size=(rows * model.patch_size, columns * model.patch_size))
    tokens = model.forward(ts.asarray(pixels, device=model.device)).patch_tokens
    y, x = np.mgrid[:rows, :columns].reshape(2, -1) + 0.5
    centres = np.stack([x * width / columns, y * height / rows], axis=1) - 0.5
    return centres, ts.normalize(tokens.reshape(rows * columns, -1))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs=2, metavar="photo")
    parser.add_argument("picture", help="the file to write")
    parser.add_argument("--weights", default="facebook/dinov2-small", help="a hub name or a folder")
    parser.add_argument("--patches", type=int, default=37, help="along a photo's longer side")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)

    model = ViT.from_pretrained(options.weights, device=options.device)
    images = [ts.vision.read_image(path) for path in options.photos]
    (centres0, tokens0), (centres1, tokens1) = (describe(model, image, options.patches) for image in images)
    pairs = np.asarray(ts.match(tokens0, tokens1, ratio=0.9, mutual=True).indices)
    points0, points1 = centres0[pairs[:, 0]], centres1[pairs[:, 1]]
    ts.vision.draw_matches(*images, points0, points1, max_lines=40).save(options.picture)
    print(f"{len(pairs)} matches among {len(centres0)} and {len(centres1)} patches: {options.picture}")
    return points0, points1


if __name__ == "__main__":
    main()
