"""An image's own contrast. SIFT's threshold and ALIKED's stretch follow it, so that exposure matters little."""

from collections.abc import Iterable

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.array import Array, empty, launch, limits
from tensight.graph import primitive
from tensight.vision.planes import WHITE, read_pixel

CONTRAST = 0.03
"""The default least difference of Gaussians, as a share of the standard deviation of the image's grey."""
_SAMPLES = 64  # along each side of the image
# However flat the image, a keypoint must stand out from rounding: that of integer pixels, and that of float32 sums.
_LEAST_IN_LEVELS = 0.1
_LEAST_OF_MEAN = 1e-5
# Samples this many deviations from the mean, such as a timestamp's, are left out of the next pass.
_OUTLYING, _PASSES = 5.0, 4
_LEAST_OF_UNTRIMMED = 1 / 16  # on a plain background, the outliers are all that there is to find
_MASKED_WEIGHT = 1e-6  # not 0, so that a mask that keeps no sample gets the whole image's contrast


@k.kernel(block=(256, 1))
def _measure_contrast(
    out: k.Ref,
    pixels: k.Ref,
    mask: k.Ref | None,
    width: k.Value,
    height: k.Value,
    share: k.Value,
    *,
    channels: int,
) -> None:
    """One workgroup measures the grey on a regular grid, so the cost does not grow with the image."""
    threads = k.workgroup.size()

    def sample(number: k.Value) -> tuple[k.Value, k.Value]:
        """Its grey and its weight."""
        x, y = (
            (2 * n + 1) * side // (2 * _SAMPLES)
            for n, side in ((number % _SAMPLES, width), (number // _SAMPLES, height))
        )
        at, one = y * width + x, k.constant(1, k.f32)
        weight = one if mask is None else k.where(mask[at] != 0, one, _MASKED_WEIGHT)
        return read_pixel(pixels, at * channels, channels, 1)[0], weight

    count_each = _SAMPLES**2 // threads

    def own_samples() -> Iterable[k.Operand]:
        """Unrolled on a GPU, so that it waits for memory once and keeps them in registers."""
        return range(count_each) if k.target().is_gpu else k.loop(0, count_each)

    greys, weights = k.local(count_each, k.f32), k.local(count_each, k.f32)
    for n in own_samples():
        greys[n], weights[n] = sample(n * threads + k.workgroup.index())
    # Measured from one of the samples, the sums do not cancel in an image with a large offset.
    origin = sample(k.constant(_SAMPLES * (_SAMPLES + 1) // 2, k.i32))[0]
    mean, deviation, untrimmed = k.var(k.where(k.is_finite(origin), origin, 0.0)), k.var(1e30), k.var(0.0)
    for step in k.loop(0, _PASSES):
        sums = [k.var(0.0) for _ in range(3)]
        for n in own_samples():
            value, weight = greys[n] - mean, weights[n]
            is_kept = k.is_finite(value) & (abs(value) <= _OUTLYING * deviation)
            for each, term in zip(sums, (weight, weight * value, weight * value * value), strict=True):
                each.set(each + k.where(is_kept, term, 0.0))
        count, total, squares = k.workgroup.sums(list(map(k.Var.get, sums)))
        shift, mean_square = (each / k.maximum(count, _MASKED_WEIGHT) for each in (total, squares))
        mean.set(mean + shift)
        deviation.set(k.sqrt(k.maximum(mean_square - shift * shift, 0.0)))
        untrimmed.set(k.where(step == 0, deviation, untrimmed))
    spread = k.maximum(deviation, _LEAST_OF_UNTRIMMED * untrimmed)
    least = _LEAST_IN_LEVELS / WHITE[pixels.dtype] if pixels.dtype in WHITE else 1e-12
    with k.if_(k.workgroup.index() == 0):
        out[0] = k.maximum(share * spread, _LEAST_OF_MEAN * abs(mean.get()), least)
        out[1] = mean.get()
        out[2] = spread


@primitive
def measure_contrast(image: Array, mask: Array | None, share: float = CONTRAST) -> Array:
    """SIFT's threshold, and the grey's mean and standard deviation: three float32 on the image's device.

    They leave out masked pixels and outliers. The image is (H, W) or (H, W, C), and the mask is contiguous.
    """
    if not limits.can_bind(image):
        grid = tuple(slice(None, None, max(1, side // _SAMPLES)) for side in image.shape[:2])
        image, mask = image[grid], None if mask is None else contiguous(mask[grid])
    (height, width, channels), device = (*image.shape, 1)[:3], image.device
    out, threads = empty((3,), k.f32, device), 256 if device.target.is_gpu else device.target.lanes
    launch(_measure_contrast, threads, out, contiguous(image), mask, width, height, share, channels=channels)
    return out
