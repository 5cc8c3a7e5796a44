"""The Gaussian pyramid of a grey image, which tracking and the corner detector read.

All its levels are in one float32 array, one below the other. Each has a border of repeated pixels, so that a window
near the edge needs no clamping. Pixel x of a level is at 2x in the level before.
"""

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import round_up
from tensight.array import Array, asarray, empty, launch
from tensight.array.interop.kinds import default_device
from tensight.backends import Device, get_device
from tensight.graph import primitive
from tensight.vision.image import ImageLike, as_pixels
from tensight.vision.planes import read_pixel

BORDER = 32
DEFAULT_LEVELS = 6

_SHORTEST_SIDE = 12  # of any level but the first


class Pyramid(NamedTuple):
    """An image as `track` and `find_corners` read it, on a device. `build_pyramid` makes one."""

    pixels: Array
    width: int
    height: int
    levels: int


class Level(NamedTuple):
    """Where a level is in its pyramid's array. In a kernel or on the host."""

    top: Any
    """The row at which its border starts."""
    width: Any
    height: Any

    def at(self, pitch: Any, x: Any, y: Any) -> Any:
        return (self.top + BORDER + y) * pitch + BORDER + x

    def following(self) -> "Level":
        return Level(self.top + self.height + 2 * BORDER, (self.width + 1) // 2, (self.height + 1) // 2)


def _levels(width: int, height: int, most: int) -> Iterator[Level]:
    yield (level := Level(0, width, height))
    for _ in range(most - 1):
        level = level.following()
        if level.width < _SHORTEST_SIDE or level.height < _SHORTEST_SIDE:
            return
        yield level


def _fill(out: k.Ref, pitch: k.Value, level: Level, pixel: Callable[[k.Value, k.Value], k.Value]) -> None:
    """A thread writes one element of a level or of its border."""
    column, row = k.position()
    x, y = column - BORDER, k.clamp(row - BORDER, 0, level.height - 1)
    at = (level.top + row) * pitch + column
    if k.target().is_gpu:
        out[at] = pixel(k.clamp(x, 0, level.width - 1), y)
        return
    # A clamped x would make every load a gather.
    inside = (x >= 0) & (x < level.width)
    with k.if_(k.all_lanes(inside)):
        out[at] = pixel(x, y)
    with k.else_():
        out[at] = pixel(k.where(k.all_lanes(x < 0), 0, level.width - 1), y)
        with k.if_(inside):
            out[at] = pixel(x, y)


@k.kernel(block=(32, 8))
def _pyramid_base(
    out: k.Ref, pitch: k.Value, level: Level, image: k.Ref, stride: k.Value, *, channels: int
) -> None:
    def grey(x: k.Value, y: k.Value) -> k.Value:
        (value,) = read_pixel(image, y * stride + x * channels, channels, 1)
        return k.where(k.is_finite(value), value, 0.0)

    _fill(out, pitch, level, grey)


def _binomial(taps: list[k.Value]) -> k.Value:
    return (taps[0] + taps[4]) * (1 / 16) + (taps[1] + taps[3]) * (4 / 16) + taps[2] * (6 / 16)


@k.kernel(block=(32, 8))
def _pyramid_halve(pixels: k.Ref, pitch: k.Value, level: Level, source: Level) -> None:
    def blurred(x: k.Value, y: k.Value) -> k.Value:
        corner = source.at(pitch, 2 * x - 2, 2 * y - 2)
        return _binomial([_binomial(pixels.load_wide(corner + row * pitch, 5)) for row in range(5)])

    _fill(pixels, pitch, level, blurred)


@primitive
def pyramid_of(image: Array, most_levels: int) -> Pyramid:
    height, width, channels = (*image.shape, 1)[:3]
    levels, pitch = list(_levels(width, height, most_levels)), round_up(width, 32) + 2 * BORDER
    pixels = empty((levels[-1].following().top, pitch), k.f32, image.device)
    image = image if image[0].is_contiguous else contiguous(image)
    for number, level in enumerate(levels):
        grid = round_up(level.width, 32) + 2 * BORDER, level.height + 2 * BORDER
        if number == 0:
            launch(_pyramid_base, grid, pixels, pitch, level, image, image.strides[0], channels=channels)
        else:
            launch(_pyramid_halve, grid, pixels, pitch, level, levels[number - 1])
    return Pyramid(pixels, width, height, len(levels))


def check_levels(operation: str, levels: object) -> int:
    if not (isinstance(levels, Integral) and 1 <= int(levels) <= 16):
        raise ValueError(f"{operation}: levels must be an integer from 1 to 16, not {levels!r}")
    return int(levels)


def device_of(*arrays: Array | Pyramid) -> Device:
    """Where to work: on the device of a pyramid, of an array on a GPU, or else where NumPy's arrays go."""
    for x in arrays:
        if isinstance(x, Pyramid):
            return x.pixels.device
    return (
        next((x.device for x in arrays if isinstance(x, Array) and x.device.kind != "cpu"), None)
        or default_device()
    )


def size_of(image: Array | Pyramid) -> tuple[int, ...]:
    """The height and width."""
    return (image.height, image.width) if isinstance(image, Pyramid) else image.shape[:2]


def as_image(image: ImageLike | Pyramid) -> Array | Pyramid:
    return image if isinstance(image, Pyramid) else asarray(as_pixels(image))


def build_pyramid(
    image: ImageLike, *, levels: int = DEFAULT_LEVELS, device: str | Device | None = None
) -> Pyramid:
    """Prepare a video's frame once, for `find_corners` and for `track`'s second image and then its first.

    Args:
        image: As in `extract`. Colour is converted to grey.
        levels: As in `track`. A small image gets fewer.
        device: Where to keep it, and so where it is tracked. None is the image's GPU, or else where NumPy's arrays go.

    Returns:
        A `Pyramid`, which does not share the image's memory.

    >>> ts.vision.build_pyramid(np.zeros((48, 64), np.uint8)).levels
    3
    """
    pixels: Array = asarray(as_pixels(image))
    where = device_of(pixels) if device is None else get_device(device)
    return pyramid_of(pixels.to(where), check_levels("build_pyramid", levels))
