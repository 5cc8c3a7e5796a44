"""A side-by-side picture of two images and their matches."""

import colorsys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from tensight.vision.image import ImageLike, as_pixels

_Colour = tuple[int, int, int]

# Each image is fitted into this box, so that marks have the same weight on a thumbnail and on a huge photo.
_BOX_WIDTH, _BOX_HEIGHT = 960, 800
_MARGIN = 12
_CAPTION_HEIGHT = 32
_DOT_RADIUS = 2.5

# Pillow's lines are not anti-aliased, so marks are drawn this many times too large and averaged down.
_OVERSAMPLING = 3

_BACKGROUND = (24, 24, 28)
_TEXT = (230, 230, 230)
# They differ in brightness and blueness too, which tells them apart with red-green colour blindness.
_GOOD = (40, 255, 170)
_BAD = (255, 50, 40)


class _ScaledImage(NamedTuple):
    picture: Image.Image
    scale: tuple[float, float]
    """The picture's pixels for each of the original image's, along x and y."""


def draw_matches(
    image0: ImageLike,
    image1: ImageLike,
    points0: ArrayLike,
    points1: ArrayLike,
    *,
    good: ArrayLike | None = None,
    labels: tuple[str, str] = ("good", "bad"),
    max_lines: int = 100,
) -> Image.Image:
    """Draw two images side by side, with a dot at both ends of every match.

    Args:
        image0, image1: Each a path, a Pillow image or an array, as in `extract`.
        points0, points1: (m, 2), as (x, y) in each image.
        good: (m,) flags, such as the inliers: True is a green dot, and False a red cross. Without them, a match's
            colour follows its position in the first image.
        labels: What the caption calls the matches whose flags are True and False.
        max_lines: Lines join at most this many matches, spread from top to bottom, since more would hide the images.

    Returns:
        An RGB Pillow image, in which each of the two is scaled to fit 960x800 pixels.

    >>> image, points = np.zeros((60, 80), np.uint8), [[10, 20], [50, 40]]
    >>> picture = ts.vision.draw_matches(image, image, points, points, good=[True, False])
    >>> picture.size
    (1956, 764)
    """
    starts, ends = np.asarray(points0, dtype=np.float64), np.asarray(points1, dtype=np.float64)
    flags = None if good is None else np.asarray(good, dtype=np.bool_)
    _check_arguments(starts, ends, flags, max_lines)

    left, right = _fit(image0), _fit(image1)
    width = left.picture.width + right.picture.width + 3 * _MARGIN
    height = max(left.picture.height, right.picture.height)
    canvas = Image.new("RGB", (max(width, _BOX_WIDTH // 2), _MARGIN + height + _CAPTION_HEIGHT), _BACKGROUND)
    starts = _paste(canvas, left, _MARGIN, height, starts)
    ends = _paste(canvas, right, left.picture.width + 2 * _MARGIN, height, ends)

    colours = _rainbow(starts) if flags is None else [_GOOD if flag else _BAD for flag in flags]
    # Chosen without regard to the flags, so that the lines show the true share of bad matches.
    ranks = np.linspace(0, len(starts) - 1, min(len(starts), max_lines)).round().astype(np.intp)
    joined = np.argsort(starts[:, 1], kind="stable")[ranks]
    _draw_marks(canvas, starts, ends, colours, joined)

    ImageDraw.Draw(canvas).text(
        (_MARGIN, _MARGIN + height + 7),
        _caption(len(starts), len(joined), flags, labels),
        fill=_TEXT,
        font=ImageFont.load_default(16),
    )
    return canvas


def _check_arguments(
    starts: NDArray[Any], ends: NDArray[Any], flags: NDArray[Any] | None, max_lines: int
) -> None:
    if starts.shape[1:] != (2,) or starts.shape != ends.shape:
        raise ValueError(
            f"draw_matches: points0 and points1 must both be (m, 2), not {starts.shape} and {ends.shape}"
        )
    if not (np.isfinite(starts).all() and np.isfinite(ends).all()):
        raise ValueError("draw_matches: points0 and points1 must be finite")
    if flags is not None and flags.shape != (len(starts),):
        raise ValueError(f"draw_matches: good must have shape ({len(starts)},), not {flags.shape}")
    if max_lines < 0:
        raise ValueError(f"draw_matches: max_lines must be 0 or more, not {max_lines}")


def _fit(image: ImageLike) -> _ScaledImage:
    # A device array passes `as_pixels` unchanged, so it is converted by a second call after its download.
    pixels = np.asarray(as_pixels(np.asarray(as_pixels(image))))
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype == np.float32:
        pixels = (pixels.clip(0, 1) * 255 + 0.5).astype(np.uint8)
    height, width = pixels.shape[:2]
    zoom = min(_BOX_WIDTH / width, _BOX_HEIGHT / height)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    picture = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    dimmed = picture.convert("RGB").point(lambda value: value * 3 // 4)  # Lets the marks stand out.
    return _ScaledImage(dimmed, (size[0] / width, size[1] / height))


def _paste(
    canvas: Image.Image, scaled: _ScaledImage, x: int, row_height: int, points: NDArray[Any]
) -> NDArray[Any]:
    """Paste an image, centred in its row, and return its points measured from the canvas's corner."""
    corner = x, _MARGIN + (row_height - scaled.picture.height) // 2
    canvas.paste(scaled.picture, corner)
    placed: NDArray[Any] = (points + 0.5) * scaled.scale + corner
    return placed


def _rainbow(points: NDArray[Any]) -> list[_Colour]:
    """Neighbours share a hue, so a wrong match shows in the second image as a dot of the wrong colour."""
    hues = points.sum(axis=1) / _BOX_WIDTH % 1
    shades = (colorsys.hsv_to_rgb(hue, 0.75, 255) for hue in hues.tolist())
    return [(int(red), int(green), int(blue)) for red, green, blue in shades]


def _draw_marks(
    canvas: Image.Image,
    starts: NDArray[Any],
    ends: NDArray[Any],
    colours: list[_Colour],
    joined: NDArray[np.intp],
) -> None:
    layer = Image.new("RGBA", (canvas.width * _OVERSAMPLING, canvas.height * _OVERSAMPLING))
    pen = ImageDraw.Draw(layer)
    segments = np.floor(np.hstack([starts, ends]) * _OVERSAMPLING).tolist()
    for index in joined:
        pen.line(segments[index], fill=(*colours[index], 200), width=_OVERSAMPLING + 1)
    # Dots are smaller where there are thousands, so that they leave the images visible.
    radius = round(_OVERSAMPLING * (_DOT_RADIUS if len(segments) <= 2000 else _DOT_RADIUS / 2))
    arm = radius * 3 // 2
    for (x0, y0, x1, y1), colour in zip(segments, colours, strict=True):
        for x, y in (x0, y0), (x1, y1):
            if colour == _BAD:
                for rise in arm, -arm:
                    pen.line((x - arm, y - rise, x + arm, y + rise), fill=colour, width=radius // 2 + 1)
            else:
                pen.circle((x, y), radius, fill=colour)
    marks = layer.reduce(_OVERSAMPLING)
    canvas.paste(marks, mask=marks)


def _caption(count: int, lines: int, flags: NDArray[np.bool_] | None, labels: tuple[str, str]) -> str:
    if count == 0:
        return "No matches"
    caption = "1 match" if count == 1 else f"{count:,} matches"
    if flags is not None:
        caption += f": {flags.sum():,} {labels[0]} (green), {count - flags.sum():,} {labels[1]} (red)"
    return caption if lines == count else f"{caption}. Lines join {lines:,} of them."
