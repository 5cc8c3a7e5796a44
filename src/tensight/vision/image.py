"""Images and masks, from files or arrays, checked and brought to the forms that the extractors take."""

import os
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from tensight.array import Array
from tensight.vision.decoding import MAX_PIXELS, check_pixel_count, decode_file, decode_image
from tensight.vision.depth import stretched

__all__ = [
    "MAX_PIXELS",
    "CudaArray",
    "ImageLike",
    "Pixels",
    "as_mask",
    "as_pixels",
    "flattened",
    "not_black",
    "read_image",
    "white_of",
]


class CudaArray(Protocol):
    """Another library's array in CUDA memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


Pixels: TypeAlias = NDArray[Any] | Array | CudaArray
ImageLike: TypeAlias = str | os.PathLike[str] | Image.Image | Array | CudaArray | ArrayLike

# Transparent pixels become mid-grey, against which both black and white artwork keep their edges.
_BACKGROUND = 0.5

# Resampling and sharpening overshoot [0, 1] a little. Floats beyond this are on some other scale.
_LARGEST_FLOAT = 2.0


def read_image(path: str | os.PathLike[str]) -> NDArray[np.float32]:
    """Read an image file as floats.

    EXIF orientation is applied, transparency is composited over mid-grey, and integers are scaled over the full range
    of their type.

    Args:
        path: A JPEG, PNG, TIFF, WebP, AVIF, HEIC, PBM/PGM/PPM or BMP file.

    Returns:
        float32 in [0, 1]: (H, W) if the image is grey, otherwise (H, W, 3) RGB.

    Raises:
        OSError: The file is missing, damaged or not an image.
        ValueError: It has more than 250 million pixels, or holds NaN or infinity.

    >>> from PIL import Image
    >>> Image.new("RGB", (3, 2), "red").save("red.png")
    >>> image = ts.vision.read_image("red.png")
    >>> image.shape, image[0, 0].tolist()
    ((2, 3, 3), [1.0, 0.0, 0.0])
    """
    pixels = flattened(decode_file(path))
    scaled = pixels.astype(np.float32)
    scaled *= np.float32(1 / white_of(pixels))
    return scaled


def as_pixels(image: ImageLike) -> Pixels:
    """Check an image and return its pixels at their own bit depth.

    A path, a Pillow image or a host array gives a contiguous NumPy array, (H, W) or (H, W, 3), of uint8,
    uint16 or float32. It may be read-only or share the caller's memory. Only a path is rotated by its EXIF
    orientation: pixels already in memory are taken as given. Deep pixels that use little of their range are
    `stretched`, except for an array of floats, whose range is its caller's choice.

    A `ts.Array` or a CUDA array is returned as it is, so it may also be float16, or have 1 or 4 channels.
    Its values are not looked at, which would mean waiting for the device.
    """
    if _is_on_device(image):
        shape, dtype = _layout(image)
        _check_shape(shape)
        if dtype not in (np.uint8, np.uint16, np.float16, np.float32):
            raise _dtype_error(dtype)
        return image
    if isinstance(image, str | os.PathLike):
        pixels = decode_file(image)
    elif isinstance(image, Image.Image):
        pixels = decode_image(image, "image")
        _check_shape(pixels.shape[:2])
    else:
        pixels = _host_array(image, "image")
        _check_shape(pixels.shape)
        pixels = _to_pixel_dtype(pixels)
        if pixels.dtype == np.float32:
            return np.ascontiguousarray(flattened(pixels))
    return np.ascontiguousarray(stretched(flattened(pixels)))


def as_mask(mask: ImageLike, shape: tuple[int, ...]) -> Pixels:
    """Check a mask for an image of `shape`, and return it as (H, W), nonzero where features are kept.

    A host array gives bool. So does a file or a Pillow image, where black and transparent pixels are
    left out. A `ts.Array` or a CUDA array must be bool or uint8, and is returned as it is.
    """
    if _is_on_device(mask):
        mask_shape, dtype = _layout(mask)
        _check_mask_shape(mask_shape, shape, "mask")
        if dtype not in (np.bool_, np.uint8):
            raise TypeError(f"mask: one on a device must be bool or uint8, not {dtype}; pass mask != 0")
        return mask
    name = "mask"
    if isinstance(mask, str | os.PathLike):
        name = f"mask {os.fspath(mask)}"
        keep = not_black(decode_file(mask))
    elif isinstance(mask, Image.Image):
        keep = not_black(decode_image(mask, name))
    else:
        keep = _host_array(mask, name) != 0
    _check_mask_shape(keep.shape, shape, name)
    return np.ascontiguousarray(keep)


def _is_on_device(x: object) -> TypeGuard[Array | CudaArray]:
    return isinstance(x, Array) or hasattr(x, "__cuda_array_interface__")


def _layout(x: Array | CudaArray) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if isinstance(x, Array):
        return x.shape, np.dtype(x.dtype)
    interface = x.__cuda_array_interface__
    return tuple(interface["shape"]), np.dtype(interface["typestr"])


def _host_array(x: object, name: str) -> NDArray[Any]:
    array = np.asarray(x)
    if array.dtype.kind not in "buifc":
        given = f"an array of {array.dtype}" if array.ndim else type(x).__name__
        raise TypeError(f"{name}: expected a path, a Pillow image or an array of numbers, not {given}")
    return array


def _check_shape(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise ValueError(f"image: shape {shape} is empty; it needs at least one pixel")
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4)):
        check_pixel_count(shape[0], shape[1], "image")
    elif len(shape) == 3 and shape[0] in (1, 3, 4):
        raise ValueError(
            f"image: shape {shape} looks channels-first; put the channels last with transpose(1, 2, 0)"
        )
    else:
        raise ValueError(
            f"image: expected one image of shape (H, W), or (H, W, C) with 1, 3 or 4 channels, not {shape}"
        )


def _check_mask_shape(mask_shape: tuple[int, ...], image_shape: tuple[int, ...], name: str) -> None:
    size = tuple(image_shape[:2])
    if mask_shape != size:
        raise ValueError(f"{name}: shape {mask_shape} differs from the image's height and width {size}")


def _dtype_error(dtype: np.dtype[Any]) -> TypeError:
    return TypeError(
        f"image: dtype {dtype} is not supported; convert it to uint8, uint16, or float32 in [0, 1]"
    )


def _to_pixel_dtype(pixels: NDArray[Any]) -> NDArray[Any]:
    if pixels.dtype.kind == "b":
        return np.where(pixels, np.uint8(255), np.uint8(0))
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    if pixels.dtype.kind != "f":
        raise _dtype_error(pixels.dtype)
    low, high = float(pixels.min()), float(pixels.max())
    if not (np.isfinite(low) and np.isfinite(high)):
        raise ValueError("image: holds NaN or infinity; replace them, for example with numpy.nan_to_num")
    if max(-low, high) > _LARGEST_FLOAT:
        raise ValueError(
            f"image: float pixels belong in [0, 1], but these run from {low:g} to {high:g}; "
            "divide by the value of white (255 for 8-bit data) or pass uint8"
        )
    return pixels.astype(np.float32, copy=False)


def white_of(pixels: NDArray[Any]) -> int:
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


def flattened(pixels: NDArray[Any], background: float = _BACKGROUND) -> NDArray[Any]:
    """Reduce 1 to 4 channels to grey or RGB."""
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        pixels = _composite(pixels[..., :-1], pixels[..., -1:], background)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _composite(colour: NDArray[Any], alpha: NDArray[Any], background: float) -> NDArray[Any]:
    """Blend over a flat background, so that colour hidden under transparent pixels gives no features."""
    white = white_of(colour)
    if alpha.min() == white:
        return colour
    result = np.empty(colour.shape, colour.dtype)
    rows = max(1, 2**18 // colour.shape[1])  # In bands, so that a large photo is never held as floats.
    for top in range(0, len(result), rows):
        band = slice(top, top + rows)
        opacity = alpha[band] / np.float32(white)
        blend = colour[band] * opacity + (1 - opacity) * (background * white)
        result[band] = blend if result.dtype.kind == "f" else np.rint(blend)
    return result


def not_black(pixels: NDArray[Any]) -> NDArray[Any]:
    lit: NDArray[Any] = flattened(pixels, background=0) != 0
    return lit if lit.ndim == 2 else lit[..., 0] | lit[..., 1] | lit[..., 2]
