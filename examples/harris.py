"""Harris corners, written as plain NumPy: `python examples/harris.py PHOTO [--device NAME]`.

Only `main` mentions tensight. Given its arrays, NumPy's functions run on their device.
"""

import argparse
from typing import Any

import numpy as np

import tensight as ts


def blurred(image: Any, sigma: float) -> Any:
    radius = int(3 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights = (weights / weights.sum()).astype(np.float32)
    for _ in range(2):
        padded = np.pad(image, ((radius, radius), (0, 0)), mode="reflect")
        image = sum(weight * padded[n : n + len(image)] for n, weight in enumerate(weights)).T
    return image


def harris_corners(image: Any, count: int = 500, sigma: float = 1.5, k: float = 0.04) -> tuple[Any, Any]:
    """The (x, y) of a grey image's strongest corners, and their responses."""
    dy, dx = np.gradient(image.astype(np.float32))
    xx, yy, xy = (blurred(product, sigma) for product in (dx * dx, dy * dy, dx * dy))
    response = xx * yy - xy**2 - k * (xx + yy) ** 2
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(response, 2, mode="edge"), (5, 5))
    is_corner = (response == windows.max(axis=(2, 3))) & (response > 0.01 * response.max())
    is_corner[:3] = is_corner[-3:] = is_corner[:, :3] = is_corner[:, -3:] = False
    y, x = np.nonzero(is_corner)
    strongest = np.argsort(-response[y, x])[:count]
    return np.column_stack([x, y])[strongest], response[y, x][strongest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    grey = np.atleast_3d(ts.vision.read_image(args.photo)).mean(axis=2)
    corners, responses = harris_corners(ts.asarray(grey, "float32", device=args.device))
    print(f"{len(corners)} corners on {corners.device}")
    for corner, response in zip(corners[:5], responses, strict=False):
        print(f"{corner}: {response:.3g}")


if __name__ == "__main__":
    main()
