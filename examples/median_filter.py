"""A median filter, written once as a kernel and run on any device.

python examples/median_filter.py photo.jpg filtered.png --radius 2
"""

import argparse

import numpy as np
from PIL import Image

import tensight as ts
from tensight import language as tl


@tl.kernel
def median_filter(out, image, *, radius=1):
    """Each pixel's median over a square window, for an image of (height, width) or (height, width, channels)."""
    y, x, *channel = tl.index()
    height, width = image.shape[:2]
    steps = range(-radius, radius + 1)
    rows = [tl.clip(y + step, 0, height - 1) for step in steps]
    columns = [tl.clip(x + step, 0, width - 1) for step in steps]
    window = [image[row, column, *channel] for row in rows for column in columns]
    # Python's loops unroll into a sorting network, which stops once the middle is in place.
    for i in range(len(window) // 2 + 1):
        for j in range(i + 1, len(window)):
            window[i], window[j] = tl.minimum(window[i], window[j]), tl.maximum(window[i], window[j])
    out[y, x, *channel] = window[len(window) // 2]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo")
    parser.add_argument("picture", help="the file to write")
    parser.add_argument("--radius", type=int, default=1)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args(arguments)

    image = ts.asarray(ts.vision.read_image(options.photo), device=options.device)
    filtered = np.asarray(median_filter(tl.Output(), image, radius=options.radius))
    Image.fromarray(np.rint(filtered * 255).astype(np.uint8)).save(options.picture)
    print(f"Filtered {image.shape[1]}x{image.shape[0]} pixels on {image.device}: {options.picture}")
    return filtered


if __name__ == "__main__":
    main()
