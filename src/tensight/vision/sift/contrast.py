"""SIFT's threshold, which follows the image's own contrast, so that exposure does not change what is found."""

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.array import Array, empty, launch, limits
from tensight.vision.planes import WHITE, read_pixel

CONTRAST = 0.03
"""The default least difference of Gaussians, as a share of the standard deviation of the image's grey."""
_SAMPLES = 64  # along each side of the image
# However flat the image, a keypoint must stand out from rounding: that of integer pixels, and that of float32 sums.
_LEAST_IN_LEVELS = 0.1
_LEAST_OF_MEAN = 1e-5


@k.kernel(block=(256, 1))
def _sift_least_contrast(
    out: k.Ref, pixels: k.Ref, width: k.Value, height: k.Value, share: k.Value, *, channels: int
) -> None:
    """One workgroup measures the grey on a regular grid, so the cost does not grow with the image."""
    threads, sums = k.workgroup.size(), [k.var(0.0) for _ in range(3)]

    def grey(sample: k.Value) -> k.Value:
        x, y = (
            (2 * n + 1) * side // (2 * _SAMPLES)
            for n, side in ((sample % _SAMPLES, width), (sample // _SAMPLES, height))
        )
        return read_pixel(pixels, (y * width + x) * channels, channels, 1)[0]

    # Measured from one of the samples, the sums do not cancel in an image with a large offset.
    origin = grey(k.constant(_SAMPLES * (_SAMPLES + 1) // 2, k.i32))
    origin = k.where(k.is_finite(origin), origin, 0.0)
    for first in k.loop(0, _SAMPLES**2, 4 * threads):
        for value in [grey(first + n * threads + k.workgroup.index()) - origin for n in range(4)]:
            for each, term in zip(sums, (k.constant(1, k.f32), value, value * value), strict=True):
                each.set(each + k.where(k.is_finite(value), term, 0.0))
    count, total, squares = k.workgroup.sums(list(map(k.Var.get, sums)))
    mean, mean_square = total / k.maximum(count, 1.0), squares / k.maximum(count, 1.0)
    deviation = k.sqrt(k.maximum(mean_square - mean * mean, 0.0))
    least = _LEAST_IN_LEVELS / WHITE[pixels.dtype] if pixels.dtype in WHITE else 1e-12
    with k.if_(k.workgroup.index() == 0):
        out[0] = k.maximum(share * deviation, _LEAST_OF_MEAN * abs(origin + mean), least)


def least_contrast(image: Array, share: float) -> Array:
    """The threshold for a contiguous (H, W) or (H, W, C) image, as one float32 on its device."""
    if not limits.can_bind(image):
        image = contiguous(
            image[tuple(slice(None, None, max(1, side // _SAMPLES)) for side in image.shape[:2])]
        )
    (height, width, channels), device = (*image.shape, 1)[:3], image.device
    out, threads = empty((1,), k.f32, device), 256 if device.target.is_gpu else device.target.lanes
    launch(_sift_least_contrast, threads, out, image, width, height, share, channels=channels)
    return out
